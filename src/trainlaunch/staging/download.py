"""Downloads an S3 object, or everything under a prefix."""

from __future__ import annotations

import logging
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, TypeVar, cast

from botocore.exceptions import ClientError
from retrying import Retrying

from trainlaunch.model.errors import LaunchError
from trainlaunch.staging.folder import Folder
from trainlaunch.staging.limits import Budget
from trainlaunch.system import s3

log = logging.getLogger("trainlaunch")

T = TypeVar("T")

_FILES_AT_A_TIME = 8
_RETRY_SECONDS = 60
_PROGRESS_SECONDS = 5
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name",
    "AccessDenied": "Let the job's role read it (s3:GetObject and s3:ListBucket)",
}


class Download:
    def __init__(self, uri: str, region: str | None) -> None:
        self._uri = uri
        self._bucket, self._key = s3.split_uri(uri)
        self._client = _with_retries(lambda: s3.client(region))
        self._received = self._size = 0
        self._reported_at = time.monotonic()
        self._lock = threading.Lock()

    def save_object(self, path: str) -> bool:
        """Returns False if no object has this very key."""
        if not self._key or self._key.endswith("/") or not _with_retries(self._find_object):
            return False
        self._save(self._key, path)
        return True

    def save_prefix(self, folder: Folder) -> None:
        prefix = self._key.rstrip("/") + "/" if self._key else ""
        sizes = _with_retries(lambda: self._list(prefix))
        if not sizes:
            raise LaunchError("there is no such key, and nothing under it. Check the address")
        self._size = sum(sizes.values())
        paths = {}
        for key in sizes:
            name = key[len(prefix) :]
            if not name or name.endswith("/"):
                folder.add_directory(name)
            elif path := folder.add_file(name):
                paths[key] = path
        with ThreadPoolExecutor(_FILES_AT_A_TIME, thread_name_prefix="download") as pool:
            list(pool.map(self._save, paths.keys(), paths.values()))

    def _find_object(self) -> bool:
        # Not head_object, whose refusals give no reason.
        try:
            answer = self._client.get_object(Bucket=self._bucket, Key=self._key)
        except self._client.exceptions.NoSuchKey:
            return False
        answer["Body"].close()
        self._size = answer["ContentLength"]
        Budget().spend(self._size)
        return True

    def _list(self, prefix: str) -> dict[str, int]:
        sizes, budget = {}, Budget()
        paginator = self._client.get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix):
            for entry in page.get("Contents", ()):
                budget.spend(entry["Size"])
                sizes[entry["Key"]] = entry["Size"]
        return sizes

    def _save(self, key: str, path: str) -> None:
        options = {"Callback": self._show_progress, "Config": s3.transfer_config()}
        _with_retries(lambda: self._client.download_file(self._bucket, key, path, **options))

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
