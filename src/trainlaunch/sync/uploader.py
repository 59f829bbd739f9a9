"""The helper process. Its stdin is a connection to the launcher, for orders and reports.

Usage: uploader LAUNCHER_PID SWEEP_DESCRIPTOR
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from trainlaunch.sync.backlog import Backlog
from trainlaunch.sync.files import Ledger
from trainlaunch.sync.reports import Report
from trainlaunch.sync.watchers import CannotWatch, Listener, Poller


def main(launcher: int, sweep: int) -> None:
    connection: Connection[object, Any] = Connection(sys.stdin.fileno())
    lock = threading.Lock()

    def send(*report: object) -> None:
        with lock, contextlib.suppress(OSError):
            connection.send(report)

    def crash(error: BaseException | None) -> NoReturn:
        """The launcher starts another process, which is safer than going on a thread short."""
        send(Report.ENDED, f"{type(error).__name__}: {error}")
        os._exit(1)

    def start_workers() -> None:
        from trainlaunch.sync.workers import Workers

        Workers(target, backlog, ledger, send).run()

    sys.excepthook = lambda kind, error, traceback: crash(error)
    threading.excepthook = lambda raised: crash(raised.exc_value)
    threading.Thread(target=_die_with, args=(launcher,), name="parent", daemon=True).start()
    target, receipts = connection.recv()
    backlog, ledger = Backlog(), Ledger(target.directory, receipts)
    # The script does not wait for boto3 to load, so the watching must not either.
    threading.Thread(target=start_workers, name="workers", daemon=True).start()
    try:
        Listener(target.directory, backlog, ledger, sweep).run()
    except CannotWatch as reason:
        send(Report.NOTICE, f"Polling for intermediate output, because {reason}")
        Poller(target.directory, backlog, ledger, sweep).run()
    backlog.wait_until_empty()
    send(Report.ENDED)
    # boto3 may still be loading.
    os._exit(0)


def _die_with(launcher: int) -> NoReturn:
    """The connection would not tell: the launcher's forks hold it open."""
    while os.getppid() == launcher:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
