"""The helper process. It reads its orders from stdin, and writes its reports to stdout.

Usage: uploader LAUNCHER_PID SWEEP_DESCRIPTOR
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
import time
from typing import NoReturn

from trainlaunch.sync.backlog import Backlog
from trainlaunch.sync.files import Ledger, Notice
from trainlaunch.sync.scanners import CannotWatch, Listener, Poller


def main(launcher: int, sweep: int) -> None:
    # What a library prints must not get among the reports.
    reports = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    lock = threading.Lock()

    def send(*report: object) -> None:
        with lock, contextlib.suppress(OSError):
            pickle.dump(report, reports)
            reports.flush()

    def crash(error: BaseException | None) -> NoReturn:
        """The launcher starts another process, which is safer than going on a thread short."""
        send(Notice.ENDED, f"{type(error).__name__}: {error}")
        os._exit(1)

    def start_workers() -> None:
        from trainlaunch.sync.workers import Workers

        Workers(target, backlog, ledger, send).run()

    sys.excepthook = lambda kind, error, traceback: crash(error)
    threading.excepthook = lambda raised: crash(raised.exc_value)
    threading.Thread(target=_die_with, args=(launcher,), name="parent", daemon=True).start()
    target, receipts = pickle.load(sys.stdin.buffer)
    backlog, ledger = Backlog(), Ledger(target.directory, receipts)
    # The script does not wait for boto3 to load, so the watching must not either.
    threading.Thread(target=start_workers, name="workers", daemon=True).start()
    try:
        Listener(target.directory, backlog, ledger, sweep).run()
    except CannotWatch as reason:
        send(Notice.NOTICE, f"Polling for intermediate output, because {reason}")
        Poller(target.directory, backlog, ledger, sweep).run()
    backlog.wait_until_empty()
    send(Notice.ENDED)
    # boto3 may still be loading.
    os._exit(0)


def _die_with(launcher: int) -> NoReturn:
    """Exits when the launcher has gone. The pipes would not tell: its forks hold them open."""
    while os.getppid() == launcher:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
