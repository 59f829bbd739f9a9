"""Stores one file as one object. A file rewritten on its way never becomes an object."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Callable

from botocore import exceptions
from retrying import retry

from trainlaunch.sync.backlog import LONGEST_PAUSE
from trainlaunch.sync.shortcut import ANSWER_SECONDS, Shortcut
from trainlaunch.sync.source import Source
from trainlaunch.system import s3

_PART_SENDERS = 8
_PART_RETRY_SECONDS = 60


class Bucket:
    def __init__(
        self,
        prefix: str,
        region: str | None,
        endpoint: str | None,
        callers: int,
        on_progress: Callable[[], None],
    ) -> None:
        self._name, self._prefix = s3.split_uri(prefix)
        self._on_progress = on_progress
        self._client = s3.client(
            region,
            endpoint,
            max_pool_connections=callers + _PART_SENDERS,
            read_timeout=ANSWER_SECONDS,
            # The backlog retries, and by then there may be a newer version to send.
            retries={"mode": "standard", "total_max_attempts": 1},
        )
        self._client.meta.events.register("before-sign.s3.PutObject", _send_without_asking)
        self._shortcut = Shortcut(self._client, self._name)
        self._part_senders = ThreadPoolExecutor(_PART_SENDERS)

    def store(self, name: str, source: Source) -> None:
        key = f"{self._prefix}/{_as_unicode(name)}"
        if source.parts == 1:
            data = source.read(0)
            source.check_whole()
            self._shortcut.put(key, data)
        else:
            self._store_in_parts(key, source)

    def _store_in_parts(self, key: str, source: Source) -> None:
        upload = {"Bucket": self._name, "Key": key}
        upload["UploadId"] = self._client.create_multipart_upload(**upload)["UploadId"]
        try:
            parts = self._send_parts(upload, source)
            source.check_whole()
            _persist(
                self._client.complete_multipart_upload, **upload, MultipartUpload={"Parts": parts}
            )
        except Exception:
            with contextlib.suppress(exceptions.BotoCoreError, exceptions.ClientError):
                self._client.abort_multipart_upload(**upload)
            raise

    def _send_parts(self, upload: dict[str, str], source: Source) -> list[object]:
        failed = threading.Event()

        def send(part: int) -> object:
            if failed.is_set():
                return None
            try:
                number, data = part + 1, source.read(part)
                answer = _persist(self._client.upload_part, **upload, PartNumber=number, Body=data)
            except Exception:
                failed.set()
                raise
            self._on_progress()
            return {"PartNumber": number, "ETag": answer["ETag"]}

        sent = [self._part_senders.submit(send, part) for part in range(source.parts)]
        # The caller closes the file next, so even after a failure no reader may be left.
        wait(sent)
        return [part.result() for part in sent]


def _persist(request: Callable[..., Any], **parameters: object) -> Any:
    """Rides out an outage, which would otherwise cost all the parts that are already sent."""
    return retry(
        retry_on_exception=lambda error: (
            s3.is_transient(error) and "NoSuchUpload" not in str(error)
        ),
        stop_max_delay=_PART_RETRY_SECONDS * 1000,
        wait_exponential_multiplier=50,
        wait_exponential_max=LONGEST_PAUSE * 1000,
    )(request)(**parameters)


def _as_unicode(name: str) -> str:
    """A key must be UTF-8, and a file's name need not be. Other bytes become ``%XX``."""
    text = os.fsencode(name).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", text)


def _send_without_asking(request: Any, **_: object) -> None:
    # After an empty file sent with "Expect: 100-continue", older botocore misreads the
    # connection and stalls for a minute.
    del request.headers["Expect"]
