"""The ``train`` command."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from trainlaunch.runners.base import Runner


def main(runner: Runner | None = None) -> NoReturn:
    """Be ``train``: read ``sys.argv``, run the job as PID 1 must, and exit.

    A framework container passes its own runner. Call this before starting any thread.
    """
    arguments = sys.argv[1:]
    # As an ENTRYPOINT, we get the word that would otherwise name the command.
    if arguments[:1] == ["train"]:
        del arguments[0]
    if arguments:
        from trainlaunch.cli.commands import dispatch

        sys.exit(dispatch(arguments, runner))
    from trainlaunch.cli.train import train

    train(runner)
