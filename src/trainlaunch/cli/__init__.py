"""The ``train`` command."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, NoReturn

from trainlaunch.platforms.run import RUN_FILE_VARIABLE, RUN_VARIABLE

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
    # A script of ``train run`` that starts us means a job of its own.
    for name in (RUN_VARIABLE, RUN_FILE_VARIABLE):
        os.environ.pop(name, None)
    if arguments:
        from trainlaunch.cli.commands import dispatch

        sys.exit(dispatch(arguments, runner))
    train(runner)


def train(runner: Runner | None = None) -> NoReturn:
    """Runs the job. It forks before it imports, which keeps init small and quick."""
    from trainlaunch.system import init

    status = 1
    try:
        init.fork_launcher(_report_killed_launcher)
        from trainlaunch.job.container import run_and_report

        status = run_and_report(runner, init=os.getppid())
    except BaseException:
        import traceback

        traceback.print_exc()
    finally:
        # Nothing is buffered, and the interpreter's own shutdown would wait for threads.
        os._exit(status)


def _report_killed_launcher(number: int) -> int:
    from trainlaunch.job.container import report_killed_launcher

    return report_killed_launcher(number)
