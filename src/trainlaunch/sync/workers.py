"""The threads that empty the backlog, and what each kind of failure leads to."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
from functools import partial
from typing import BinaryIO

from retrying import Retrying

from trainlaunch.sync.backlog import Backlog
from trainlaunch.sync.bucket import Bucket
from trainlaunch.sync.files import Ledger
from trainlaunch.sync.reports import Report, Send, Target
from trainlaunch.sync.source import Rewritten, Source
from trainlaunch.system.s3 import is_transient

_THREADS = 8
_READS_OF_A_CHANGING_FILE = 3
_SECONDS_AFTER_REFUSAL = 300


class Workers:
    def __init__(self, target: Target, backlog: Backlog, ledger: Ledger, send: Send) -> None:
        self._directory, self._backlog, self._ledger = target.directory, backlog, ledger
        self._send, self._report_progress = send, partial(send, Report.PROGRESS)
        self._bucket = Bucket(target, self._report_progress)
        self._refused: set[str] = set()

    def run(self) -> None:
        for number in range(_THREADS):
            threading.Thread(target=self._work, name=f"upload-{number}", daemon=True).start()
        # If the job is over already, our start-up must not count as a stall.
        self._report_progress()
        # Someone may mend a policy or a permission, but the end of the job does not wait for that.
        while True:
            time.sleep(_SECONDS_AFTER_REFUSAL)
            for name in self._refused.copy():
                self._backlog.add(name)

    def _work(self) -> None:
        while True:
            self._backlog.serve(self._update)

    def _update(self, name: str, held: BinaryIO | None) -> None:
        """Tries until the file is uploaded or refused."""
        retrying = Retrying(
            retry_on_exception=partial(self._report_failure, name),
            wait_exponential_multiplier=50,
            wait_exponential_max=2000,
        )
        self._refused.discard(name)
        try:
            retrying.call(self._attempt, name, held)
        except Exception:
            self._refused.add(name)

    def _attempt(self, name: str, held: BinaryIO | None) -> None:
        path = os.path.join(self._directory, name)
        try:
            # Opening a pipe or a device would disturb whoever uses it.
            if stat.S_ISREG(os.stat(path).st_mode):
                with open(path, "rb") as file:
                    self._upload(name, file)
        except (FileNotFoundError, NotADirectoryError):
            if held:
                self._upload(name, held)
            elif not os.path.islink(path):
                self._send(Report.VANISHED, name)

    def _upload(self, name: str, file: BinaryIO) -> None:
        # If its writer is still at work after these, the close, a poll or the sweep brings it back.
        for _ in range(_READS_OF_A_CHANGING_FILE):
            source = Source(file, self._report_progress)
            with contextlib.suppress(Rewritten):
                if not source.matches(self._ledger.receipts.get(name)):
                    self._bucket.store(name, source)
                    self._ledger.record(name, source.receipt())
                    self._send(Report.UPLOADED, name, source.receipt())
                return

    def _report_failure(self, name: str, error: Exception) -> bool:
        """Returns whether to try again."""
        # A request can take effect though its answer is lost, so S3 may hold either version.
        self._ledger.forget(name)
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        self._send(Report.FAILED, name, " ".join(reason.split()))
        return is_transient(error)
