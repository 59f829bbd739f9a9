"""Reads an S3 object, or everything under a prefix, with several requests at a time."""

from __future__ import annotations

import io
import logging
import shutil
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Callable, Iterable, Iterator, TypeVar

from botocore import exceptions
from retrying import Retrying

from trainlaunch.model.errors import LaunchError
from trainlaunch.staging.folder import Folder
from trainlaunch.staging.limits import Budget
from trainlaunch.system import s3

log = logging.getLogger("trainlaunch")

T = TypeVar("T")

PART = 8 << 20
_AT_A_TIME = 6
_RETRY_SECONDS = 60
_PROGRESS_SECONDS = 5

_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name",
    "AccessDenied": "Let the job's role read it (s3:GetObject and s3:ListBucket)",
}


class NoSuchObject(LaunchError):
    pass


class Source:
    def __init__(self, uri: str, region: str | None = None) -> None:
        self._uri = uri
        self._bucket, self._key = s3.split_uri(uri)
        # We retry by ourselves, because botocore gives up on a body that breaks off.
        self._client = _persist(
            lambda: s3.client(region, read_timeout=20, retries={"max_attempts": 0})
        )
        self._reported = time.monotonic()

    def open(self) -> io.BufferedReader:
        if not self._key or self._key.endswith("/"):
            raise NoSuchObject("it is a prefix")
        first, size, version = self._read(self._key, 0)
        Budget().spend(size)

        def parts() -> Iterator[bytes]:
            yield first
            starts = range(len(first), size, PART)
            for start, (data, _, _) in zip(
                starts, _ahead(lambda start: self._read(self._key, start, version), starts)
            ):
                self._show_progress(start, size)
                yield data

        return io.BufferedReader(_Joined(parts()), 1 << 16)

    def copy_prefix(self, folder: Folder) -> None:
        prefix = self._key.rstrip("/") + "/" if self._key else ""
        sizes = dict(self._list(prefix, folder.budget))
        if not sizes:
            raise LaunchError("there is no such key, and nothing under it. Check the address")

        def copy(key: str) -> int:
            name = key[len(prefix) :]
            if not name or name.endswith("/"):
                folder.add_directory(name)
            elif file := folder.create(name):
                with file:
                    version = None
                    for start in range(0, sizes[key], PART):
                        data, _, version = self._read(key, start, version)
                        file.write(data)
            return sizes[key]

        done, total = 0, sum(sizes.values())
        for size in _ahead(copy, sizes):
            done += size
            self._show_progress(done, total)

    def _list(self, prefix: str, budget: Budget) -> Iterator[tuple[str, int]]:
        request = {"Bucket": self._bucket, "Prefix": prefix}
        while True:
            page = _persist(lambda: self._client.list_objects_v2(**request))
            for entry in page.get("Contents", ()):
                budget.spend(entry["Size"])
                yield entry["Key"], entry["Size"]
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _read(self, key: str, start: int, version: str | None = None) -> tuple[bytes, int, str]:
        """One part, with the object's size and version."""
        request = {"Bucket": self._bucket, "Key": key, "Range": f"bytes={start}-{start + PART - 1}"}

        def get() -> tuple[bytes, int, str]:
            try:
                answer = self._client.get_object(
                    **request, **({"IfMatch": version} if version else {})
                )
            except exceptions.ClientError as error:
                # An empty object has no first byte.
                if _code(error) == "InvalidRange" and not start:
                    return b"", 0, ""
                raise
            data = answer["Body"].read()
            size = answer.get("ContentRange", "").rpartition("/")[2] or len(data)
            return data, int(size), answer["ETag"]

        return _persist(get)

    def _show_progress(self, done: int, size: int) -> None:
        if time.monotonic() - self._reported >= _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            log.info("Fetched %d of %d MB of %s", done / 1e6, size / 1e6, self._uri)


def download(uri: str, path: str) -> None:
    try:
        with Source(uri).open() as source, open(path, "wb") as file:
            shutil.copyfileobj(source, file, PART)
    except LaunchError as error:
        raise LaunchError(f"Cannot download {uri}: {error}.") from error


class _Joined(io.RawIOBase):
    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = parts
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._parts, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _ahead(work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """The results in order. Unlike a pool's map, it holds only a few that nobody has taken."""
    with ThreadPoolExecutor(_AT_A_TIME) as pool:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) == _AT_A_TIME:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _persist(request: Callable[[], T]) -> T:
    retrying = Retrying(
        retry_on_exception=_is_transient,
        stop_max_delay=_RETRY_SECONDS * 1000,
        wait_exponential_multiplier=50,
        wait_exponential_max=3000,
    )
    try:
        result: T = retrying.call(request)
    except exceptions.ClientError as error:
        code = _code(error)
        remedy = _REMEDIES.get(code, "Check the address, and the job's role")
        said = error.response["Error"].get("Message", "").rstrip(".")
        kind = NoSuchObject if code == "NoSuchKey" else LaunchError
        raise kind(f"{said} ({code}). {remedy}") from error
    except Exception as error:
        problem = " ".join(str(error).split())[:300].rstrip(".")
        raise LaunchError(f"{problem}. Check the job's role and its route to S3") from error
    return result


def _is_transient(error: BaseException) -> bool:
    passing = s3.is_transient(error)
    if passing:
        log.info("Trying S3 again after: %s", " ".join(str(error).split())[:200])
    return passing


def _code(error: Any) -> str:
    return str(error.response["Error"].get("Code"))
