"""The ``train`` command, inside the caller's own process."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading

from trainlaunch.job.container import run_and_report as _run_and_report
from trainlaunch.system import signals as _stops

SUCCESS_CODE = 0
DEFAULT_FAILURE_CODE = 1


def train() -> None:
    with contextlib.ExitStack() as restore:
        handlers = {number: signal.getsignal(number) for number in _stops.USUAL_STOPS}
        # A caller that handles SIGTERM itself keeps doing so.
        unclaimed = handlers[signal.SIGTERM] == signal.SIG_DFL
        if unclaimed and threading.current_thread() is threading.main_thread():
            _stops.install()
            for number, handler in handlers.items():
                restore.callback(signal.signal, number, handler)
        status = _run_and_report()
    _exit_processes(status)


def _exit_processes(exit_code: int) -> None:
    """Ends this process. Containers' test suites patch this."""
    try:
        sys.stdout.flush()
    finally:
        os._exit(exit_code)
