"""The uploader's threads: they store each file as one object, and deal with each failure."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import threading
import time
from functools import partial
from typing import Any, BinaryIO, Callable

from boto3.s3.transfer import create_transfer_manager
from retrying import Retrying

from trainlaunch.sync.backlog import Backlog
from trainlaunch.sync.files import Ledger, Notice, Rewritten, Send, Source, Target
from trainlaunch.system import s3
from trainlaunch.system.s3 import is_transient

_THREADS = 8
_READS_OF_A_CHANGING_FILE = 3
_SECONDS_AFTER_REFUSAL = 300

_PARTS_IN_MEMORY = 8


class Workers:
    """The threads that empty the backlog."""

    def __init__(self, target: Target, backlog: Backlog, ledger: Ledger, send: Send) -> None:
        self._directory, self._backlog, self._ledger = target.directory, backlog, ledger
        self._send, self._report_progress = send, partial(send, Notice.PROGRESS)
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
                self._send(Notice.VANISHED, name)

    def _upload(self, name: str, file: BinaryIO) -> None:
        # If its writer is still at work after these, the close, a poll or the sweep brings it back.
        for _ in range(_READS_OF_A_CHANGING_FILE):
            source = Source(file, self._report_progress)
            with contextlib.suppress(Rewritten):
                if not source.matches(self._ledger.receipts.get(name)):
                    self._bucket.store(name, source)
                    self._ledger.record(name, source.receipt())
                    self._send(Notice.UPLOADED, name, source.receipt())
                return

    def _report_failure(self, name: str, error: Exception) -> bool:
        """Returns whether to try again."""
        # A request can take effect though its answer is lost, so S3 may hold either version.
        self._ledger.forget(name)
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        self._send(Notice.FAILED, name, " ".join(reason.split()))
        return is_transient(error)


class Bucket:
    """Stores one file as one object. A file rewritten on its way never becomes an object."""

    def __init__(self, target: Target, on_progress: Callable[[], None]) -> None:
        self._name, self._prefix = s3.split_uri(target.prefix)
        self._on_progress = on_progress
        # Our caller retries, and by then there may be a newer version to send.
        self._client = s3.client(target.region, target.endpoint, attempts=1)
        self._client.meta.events.register("before-sign.s3.PutObject", _drop_expect_header)
        # But one lost part should not cost all those that are already sent.
        patient = s3.client(target.region, target.endpoint, attempts=10)
        patient.meta.events.register("after-call.s3.UploadPart", self._note_part)
        patient.meta.events.register(
            "provide-client-params.s3.CompleteMultipartUpload", self._check
        )
        self._config = s3.transfer_config()
        self._config.max_in_memory_upload_chunks = _PARTS_IN_MEMORY
        self._manager = create_transfer_manager(patient, self._config)
        self._under_way: dict[str, Source] = {}

    def store(self, name: str, source: Source) -> None:
        key = f"{self._prefix}/{_as_unicode(name)}"
        if source.size < self._config.multipart_threshold:
            data = source.read(source.size)
            source.check_whole()
            self._client.put_object(Bucket=self._name, Key=key, Body=data)
            return
        self._under_way[key] = source
        try:
            self._manager.upload(source, self._name, key, subscribers=[_Size(source.size)]).result()
        finally:
            del self._under_way[key]

    def _note_part(self, parsed: dict[str, Any], **_: object) -> None:
        if "Error" not in parsed:
            self._on_progress()

    def _check(self, params: dict[str, Any], **_: object) -> None:
        """Runs just before the parts become an object. An exception here aborts the upload."""
        self._under_way[params["Key"]].check_whole()


class _Size:
    """Tells the transfer manager a stream's size, so that it keeps within S3's 10,000 parts."""

    def __init__(self, size: int) -> None:
        self._size = size

    def on_queued(self, future: Any, **_: object) -> None:
        future.meta.provide_transfer_size(self._size)


def _as_unicode(name: str) -> str:
    """Turns a file's name into a key.

    A key must be UTF-8, and a file's name need not be. Other bytes become ``%XX``.
    """
    text = os.fsencode(name).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", text)


def _drop_expect_header(request: Any, **_: object) -> None:
    # After an empty file sent with "Expect: 100-continue", older botocore misreads the
    # connection and stalls for a minute.
    del request.headers["Expect"]
