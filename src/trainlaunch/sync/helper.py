"""Keeps one uploader process alive, and passes its reports to the account."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import time

from trainlaunch.sync import reports
from trainlaunch.sync.account import Account

log = logging.getLogger("trainlaunch")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 60
_DEATHS_IN_SWEEP = 3


class Helper:
    def __init__(self, orders: dict[str, str | None], account: Account) -> None:
        self._orders, self._account = orders, account
        # Nobody reads the byte that asks for the sweep, so a restarted process sees it too.
        self._sweep_reader, self._sweep_writer = os.pipe()
        self._sweeping = threading.Event()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = False
        #: Why the latest process ended without completing the sweep.
        self.death: str | None = None
        self._thread = threading.Thread(target=self._keep_alive, name="sync", daemon=True)
        self._thread.start()

    def sweep(self) -> None:
        """Ask it to upload what is left, and end."""
        os.write(self._sweep_writer, b".")
        self._sweeping.set()

    def wait(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        with self._lock:
            self._killed = True
            if self._process:
                self._process.kill()
        # A process stuck on a dead disk cannot be killed, and must not hold the job open.
        self.wait(1)
        os.close(self._sweep_reader)
        os.close(self._sweep_writer)

    def _keep_alive(self) -> None:
        pause, deaths_in_sweep = _FIRST_PAUSE, 0
        while True:
            began = time.monotonic()
            try:
                self.death = self._run()
            except OSError as error:
                self.death = str(error)
            deaths_in_sweep += self._sweeping.is_set()
            if not self.death or self._killed or deaths_in_sweep == _DEATHS_IN_SWEEP:
                return
            log.warning("Restarting the uploader of intermediate output: %s", self.death)
            was_steady = time.monotonic() - began > _LONGEST_PAUSE
            pause = _FIRST_PAUSE if was_steady else min(2 * pause, _LONGEST_PAUSE)
            self._sweeping.wait(pause)

    def _run(self) -> str | None:
        """Runs one process to its end, and returns what went wrong."""
        with self._lock:
            if self._killed:
                return None
            process = self._process = subprocess.Popen(
                [sys.executable, "-m", "trainlaunch.sync.uploader"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[self._sweep_reader],
                cwd="/",
                # Keeps a Ctrl-C from it.
                start_new_session=True,
            )
        assert process.stdin and process.stdout
        orders = {
            **self._orders,
            "launcher": os.getpid(),
            "sweep_descriptor": self._sweep_reader,
            "receipts": self._account.ledger.copy(),
        }
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.dumps(orders).encode() + b"\n")
        crash, done = None, False
        with process:
            for line in process.stdout:
                try:
                    kind, *details = json.loads(line)
                except (TypeError, ValueError):
                    # Cut short by a kill, or printed by the image's start-up hooks.
                    continue
                if kind == reports.CRASHED:
                    crash = str(details[0])
                done = done or kind == reports.DONE
                self._account.enter(kind, *details)
        if done:
            return None
        status = process.returncode
        return crash or (f"killed by signal {-status}" if status < 0 else f"exit status {status}")
