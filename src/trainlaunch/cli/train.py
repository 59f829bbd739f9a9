"""``train`` with no arguments. It forks before it imports, which keeps init small and quick."""

from __future__ import annotations

import os
import traceback
from typing import TYPE_CHECKING, NoReturn

from trainlaunch.system import init

if TYPE_CHECKING:
    from trainlaunch.runners.base import Runner


def train(runner: Runner | None = None) -> NoReturn:
    status = 1
    try:
        init.fork_launcher(_report_killed_launcher)
        from trainlaunch.job.container import run_and_report

        status = run_and_report(runner, init=os.getppid())
    except BaseException:
        traceback.print_exc()
    finally:
        # Nothing is buffered, and the interpreter's own shutdown would wait for threads.
        os._exit(status)


def _report_killed_launcher(number: int) -> None:
    from trainlaunch.job.container import report_killed_launcher

    report_killed_launcher(number)
