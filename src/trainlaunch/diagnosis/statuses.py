"""Exit statuses, which are negative for a signal, as numbers and in words."""

import signal


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def exit_code(status: int) -> int:
    """As a shell reports it."""
    return 128 - status if status < 0 else status


def in_words(status: int) -> str:
    if status < 0:
        return f"was killed by {signal_name(-status)}"
    suffix = f" ({signal_name(status - 128)})" if 128 < status < 128 + 32 else ""
    return f"exited with status {status}{suffix}"
