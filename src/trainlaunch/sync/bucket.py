"""Stores one file as one object. A file rewritten on its way never becomes an object."""

from __future__ import annotations

import os
import re
from typing import Any, Callable

from boto3.s3.transfer import create_transfer_manager

from trainlaunch.sync.reports import Target
from trainlaunch.sync.source import Source
from trainlaunch.system import s3

_PARTS_IN_MEMORY = 8


class Bucket:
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
    """A key must be UTF-8, and a file's name need not be. Other bytes become ``%XX``."""
    text = os.fsencode(name).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", text)


def _drop_expect_header(request: Any, **_: object) -> None:
    # After an empty file sent with "Expect: 100-continue", older botocore misreads the
    # connection and stalls for a minute.
    del request.headers["Expect"]
