"""Downloads an S3 object, or everything under a prefix."""

from __future__ import annotations

import logging
import textwrap
import threading
import time
from typing import Callable, Mapping, TypeVar, cast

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
