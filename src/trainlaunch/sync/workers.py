"""The threads that empty the backlog, and what each kind of failure leads to."""

from __future__ import annotations

import os
import stat
import threading
import time
from functools import partial

from trainlaunch.sync import reports
from trainlaunch.sync.backlog import Backlog
from trainlaunch.sync.bucket import Bucket
from trainlaunch.sync.files import Ledger
from trainlaunch.sync.source import Rewritten, Source
from trainlaunch.system.s3 import is_transient

_THREADS = 8
_READS_OF_A_CHANGING_FILE = 3
_FIRST_PAUSE_AFTER_REFUSAL, _LONGEST_PAUSE_AFTER_REFUSAL = 30, 600

_report_progress = partial(reports.send, reports.PROGRESS)


class Workers:
    def __init__(
        self,
        directory: str,
        backlog: Backlog,
        ledger: Ledger,
        prefix: str,
        region: str | None,
        endpoint: str | None,
    ) -> None:
        self._directory, self._backlog, self._ledger = directory, backlog, ledger
        self._bucket = Bucket(prefix, region, endpoint, _THREADS, _report_progress)
        self._refused: set[str] = set()

    def start(self) -> None:
        for target in [self._work] * _THREADS + [self._offer_refused_again]:
            threading.Thread(target=target, daemon=True).start()

    def _work(self) -> None:
        while True:
            name = self._backlog.take()
            self._refused.discard(name)
            held = self._backlog.held.take(name)
            try:
                self._update(name, held)
            except Exception as error:
                self._fail(name, error)
                if held is not None and is_transient(error):
                    self._backlog.held.give_back(name, held)
                    held = None
            if held is not None:
                os.close(held)
            self._backlog.release(name)

    def _update(self, name: str, held: int | None) -> None:
        path = os.path.join(self._directory, name)
        for _ in range(_READS_OF_A_CHANGING_FILE):
            try:
                # Opening a pipe or a device would disturb whoever uses it.
                if not stat.S_ISREG(os.stat(path).st_mode):
                    return
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            except (FileNotFoundError, NotADirectoryError):
                if held is None:
                    if not os.path.islink(path):
                        reports.send(reports.VANISHED, name)
                    return
                descriptor = os.dup(held)
            try:
                return self._upload(name, Source(descriptor, _report_progress))
            except Rewritten:
                # Its writer is still at work. The close, a poll or the sweep brings it back.
                continue
            finally:
                os.close(descriptor)

    def _upload(self, name: str, source: Source) -> None:
        if not source.matches(self._ledger.get(name)):
            self._bucket.store(name, source)
            receipt = source.receipt()
            self._ledger.record(name, receipt)
            self._backlog.resume()
            reports.send(reports.UPLOADED, name, *receipt)

    def _fail(self, name: str, error: Exception) -> None:
        # A request can take effect though its answer is lost, so S3 may hold either version.
        self._ledger.forget(name)
        reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        reports.send(reports.FAILED, name, " ".join(reason.split()) or type(error).__name__)
        if is_transient(error):
            self._backlog.back_off()
            self._backlog.add(name)
        else:
            self._refused.add(name)

    def _offer_refused_again(self) -> None:
        """Someone may mend a policy or a permission, but the end of the job does not wait."""
        pause = _FIRST_PAUSE_AFTER_REFUSAL
        while True:
            time.sleep(pause)
            refused = self._refused.copy()
            for name in refused:
                self._backlog.add(name)
            longer = min(2 * pause, _LONGEST_PAUSE_AFTER_REFUSAL)
            pause = longer if refused else _FIRST_PAUSE_AFTER_REFUSAL
