"""Downloads an S3 object, or everything under a prefix."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import tempfile
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Callable, Iterator, Mapping, TypeVar, cast

from botocore.exceptions import ClientError
from retrying import Retrying

from trainlaunch.model.errors import LaunchError
from trainlaunch.staging.folder import Budget, Folder
from trainlaunch.system import s3

log = logging.getLogger("trainlaunch")

T = TypeVar("T")

_RETRY_SECONDS = 60
_PROGRESS_SECONDS = 5
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name",
    "AccessDenied": "Let the job's role read it (s3:GetObject and s3:ListBucket)",
}


class _ArrivingFile(io.RawIOBase):
    """A file that is read while its parts arrive in any order. A read waits for its bytes."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size, self._position = descriptor, size, 0
        #: All is there up to this offset. Each later part's end is kept under its start.
        self._whole = 0
        self._later: dict[int, int] = {}
        self._changed = threading.Condition()
        self._is_over = False

    def put(self, offset: int, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.pwrite(self._descriptor, view, offset + len(data) - len(view)) :]
        with self._changed:
            self._later[offset] = max(offset + len(data), self._later.get(offset, 0))
            for start in sorted(self._later):
                if start <= self._whole:
                    self._whole = max(self._whole, self._later.pop(start))
            self._changed.notify_all()

    def end(self) -> None:
        """Nothing more will arrive."""
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("there is nothing before the file's start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._whole > self._position or self._is_over)
            count = max(0, min(len(buffer), self._whole - self._position))
        data = os.pread(self._descriptor, count, self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _PartWriter:
    """What boto3 takes for a file, to which it writes each part at its place."""

    def __init__(self, file: _ArrivingFile) -> None:
        self._file, self._offset = file, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int) -> None:
        self._offset = offset

    def write(self, data: bytes) -> None:
        self._file.put(self._offset, data)
        self._offset += len(data)


class Download:
    """The download of one address, which rides out outages and reports its progress."""

    def __init__(self, uri: str, region: str | None) -> None:
        self._uri = uri
        self._bucket, self._key = s3.split_uri(uri)
        self._reader = _with_retries(lambda: s3.Reader(region))
        self._received = self._size = 0
        self._reported_at = time.monotonic()
        self._lock = threading.Lock()

    def find_object(self) -> s3.Object | None:
        """The object that has this very key, if there is one."""
        found = _with_retries(lambda: self._reader.find(self._uri))
        if found:
            self._size = found.size
            Budget().spend(found.size)
        return found

    @contextlib.contextmanager
    def reading(self, stored: s3.Object, scratch: str) -> Iterator[IO[bytes]]:
        """Gives the object as a file at once, so that it can be unpacked while it arrives."""
        with tempfile.TemporaryFile(dir=scratch) as disk, ThreadPoolExecutor(1, "fetch") as pool:
            file = _ArrivingFile(disk.fileno(), stored.size)
            saved = pool.submit(self.save, {stored.uri: _PartWriter(file)})
            saved.add_done_callback(lambda _: file.end())
            try:
                yield io.BufferedReader(file, 1 << 20)
            finally:
                # If the download has failed, that is why the archive has seemed cut short.
                saved.result()

    def save_prefix(self, folder: Folder) -> None:
        prefix = f"s3://{self._bucket}/{self._key}".rstrip("/") + "/"
        sizes = _with_retries(lambda: self._list(prefix))
        if not sizes:
            raise LaunchError("there is no such key, and nothing under it. Check the address")
        self._size = sum(sizes.values())
        paths = {}
        for uri in sizes:
            name = uri[len(prefix) :]
            if not name or name.endswith("/"):
                folder.add_directory(name)
            elif path := folder.add_file(name):
                paths[uri] = path
        self.save(paths)

    def save(self, targets: Mapping[str, object]) -> None:
        """Takes a path or a file for each address."""
        left = dict(targets)

        def save_the_rest() -> None:
            for uri in self._reader.download(list(left.items()), self._show_progress):
                del left[uri]

        _with_retries(save_the_rest)

    def _list(self, prefix: str) -> dict[str, int]:
        sizes, budget = {}, Budget()
        for stored in self._reader.list(prefix):
            budget.spend(stored.size)
            sizes[stored.uri] = stored.size
        return sizes

    def _show_progress(self, count: int) -> None:
        with self._lock:
            # A download that starts over counts some bytes twice.
            self._received = min(self._received + count, self._size)
            if time.monotonic() - self._reported_at >= _PROGRESS_SECONDS:
                self._reported_at = time.monotonic()
                megabytes = self._received / 1e6, self._size / 1e6
                log.info("Fetched %d of %d MB of %s", *megabytes, self._uri)


def _with_retries(request: Callable[[], T]) -> T:
    """Rides out an outage that outlasts boto3's own retries, and words the last error."""
    retrying = Retrying(
        retry_on_exception=_should_retry,
        # Even a download that had run for longer gets a second attempt.
        stop_func=lambda attempts, ms: attempts > 1 and ms > _RETRY_SECONDS * 1000,
        wait_exponential_multiplier=50,
        wait_exponential_max=3000,
    )
    try:
        return cast(T, retrying.call(request))
    except ClientError as error:
        code = s3.error_code(error)
        remedy = _REMEDIES.get(code, "Check the address, and the job's role")
        message = error.response["Error"].get("Message", "").rstrip(".")
        raise LaunchError(f"{message} ({code}). {remedy}") from error
    except Exception as error:
        # Only the disk's errors have an errno.
        if isinstance(error, LaunchError) or getattr(error, "errno", None):
            raise
        raise LaunchError(
            f"{_one_line(error)}. Check the job's role and its route to S3"
        ) from error


def _should_retry(error: BaseException) -> bool:
    transient = s3.is_transient(error)
    if transient:
        log.info("Trying S3 again after: %s", _one_line(error))
    return transient


def _one_line(error: BaseException) -> str:
    return textwrap.shorten(str(error), 300).rstrip(".")
