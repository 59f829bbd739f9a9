"""The ``train`` command."""

from trainlaunch.cli import train as _train


def main() -> None:
    """Ignores ``sys.argv``, which belongs to whatever wrapper calls this."""
    _train()


if __name__ == "__main__":
    main()
