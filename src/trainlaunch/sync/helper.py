"""Keeps one uploader process alive, and passes its reports to the account."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import subprocess
import sys
import threading

from trainlaunch.sync.account import Account
from trainlaunch.sync.reports import Report, Target

log = logging.getLogger("trainlaunch")

# Seconds before each restart. The last stands for all later ones.
_PAUSES = (0.2, 1, 5, 60)
_DEATHS_IN_SWEEP = 3

UPLOADER = (sys.executable, "-m", "trainlaunch.sync.uploader")


class Helper:
    def __init__(self, target: Target, account: Account) -> None:
        self._target, self._account = target, account
        # Nobody reads the byte that asks for the sweep, so a restarted process sees it too.
        self._sweep_reader, self._sweep_writer = os.pipe()
        self._sweeping = threading.Event()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        #: Why the latest process ended without completing the sweep.
        self.death: str | None = None
        self._thread = threading.Thread(target=self._keep_alive, name="sync", daemon=True)
        self._thread.start()

    def sweep(self) -> None:
        """Asks it to upload what is left, and end."""
        os.write(self._sweep_writer, b".")
        self._sweeping.set()

    def wait(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process:
                self._process.kill()
        # A process stuck on a dead disk cannot be killed, and must not hold the job open.
        self.wait(1)
        os.close(self._sweep_reader)
        os.close(self._sweep_writer)

    def _keep_alive(self) -> None:
        pauses, deaths_in_sweep = iter(_PAUSES), 0
        while True:
            try:
                self.death = self._run()
            except OSError as error:
                self.death = str(error)
            if self._sweeping.is_set():
                deaths_in_sweep += 1
            if not self.death or self._closed or deaths_in_sweep == _DEATHS_IN_SWEEP:
                return
            log.warning("Restarting the uploader of intermediate output: %s", self.death)
            self._sweeping.wait(next(pauses, _PAUSES[-1]))

    def _run(self) -> str | None:
        """Runs one process to its end, and returns what went wrong."""
        ours, theirs = multiprocessing.Pipe()
        with self._lock, theirs:
            if self._closed:
                return None
            process = self._process = subprocess.Popen(
                [*UPLOADER, str(os.getpid()), str(self._sweep_reader)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[self._sweep_reader],
                cwd="/",
                # Keeps a Ctrl-C from it.
                start_new_session=True,
            )
        with process, ours, contextlib.suppress(EOFError, OSError):
            ours.send((self._target, self._account.ledger.receipts))
            while True:
                kind, *details = ours.recv()
                if kind is Report.ENDED:
                    return str(details[0]) if details else None
                self._account.enter(kind, *details)
        status = process.returncode
        return f"killed by signal {-status}" if status < 0 else f"exit status {status}"
