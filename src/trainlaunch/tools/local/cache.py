"""Lists S3 objects, and keeps copies of them between runs. It only ever reads from S3."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.record import Record
from trainlaunch.tools.local.files import check_room, counted, in_words

log = logging.getLogger("trainlaunch")

_AT_A_TIME = 10
_LARGE = 10**9


@dataclass(frozen=True)
class Object(Record):
    uri: str
    size: int
    etag: str
    #: When it was uploaded. The copy carries this time, so a script's change to it shows.
    modified: int


class Cache:
    def __init__(self, directory: str | None, region: str | None) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.directory = os.path.abspath(directory or os.path.join(home, "trainlaunch", "s3"))
        self._region = region

    def list(self, uri: str, limit: int | None = None) -> Sequence[Object]:
        """The objects whose addresses begin so, in S3's order."""

        def ask() -> Iterator[Object]:
            bucket, prefix = self._s3.split_uri(uri)
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix):
                for entry in page.get("Contents", ()):
                    if not entry["Key"].endswith("/"):
                        yield _object(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry)

        return self._remembered(uri, ["list", uri, limit], itertools.islice(ask(), limit))

    def find(self, uris: Sequence[str]) -> Sequence[Object]:
        """The objects at exactly these addresses."""

        def head(uri: str) -> Object:
            bucket, key = self._s3.split_uri(uri)
            try:
                answer = self._client.head_object(Bucket=bucket, Key=key)
            except self._client.exceptions.ClientError as error:
                if self._s3.error_code(error) == "404":
                    raise LaunchError(f"{uri} does not exist. Check the address.") from None
                raise
            return _object(uri, answer["ContentLength"], answer)

        def ask() -> Iterator[Object]:
            # In this thread, because making a client is not safe in several.
            assert self._client
            yield from _in_parallel(head, uris)

        return self._remembered(uris[0], ["find", *uris], ask()) if uris else []

    def path(self, stored: Object) -> str:
        name = _digest([stored.uri, stored.etag, stored.size])
        return os.path.join(self.directory, "objects", name[:2], name[2:])

    def download(self, objects: Iterable[Object], what: str, remedy: str = "") -> None:
        """Brings those that are not here yet, if they all fit."""
        wanted = dict.fromkeys(objects)
        missing = [stored for stored in wanted if not self._has(stored)]
        if not missing:
            return
        size = sum(stored.size for stored in missing)
        os.makedirs(self.directory, exist_ok=True)
        advice = f"Choose another disk with --cache DIR. {remedy}".rstrip()
        check_room(self.directory, size, f"Downloading {what}", advice)
        cached = len(wanted) - len(missing)
        log.info(
            "Downloading %s to %s: %s, %s%s%s",
            *(what, self.directory, counted(len(missing), "file"), in_words(size)),
            f"; {cached:,} more in the cache" if cached else "",
            f". {remedy}" if remedy and size > _LARGE else "",
        )
        with explained(what), progress(size) as advance:
            self._transfer(missing, advance)

    def _transfer(self, objects: Sequence[Object], advance: Callable[[int], None]) -> None:
        from boto3.s3.transfer import ProgressCallbackInvoker, create_transfer_manager

        started: deque[tuple[Object, Any]] = deque()

        def finish_oldest() -> None:
            stored, future = started.popleft()
            with explained(stored.uri):
                future.result()
            os.utime(self.path(stored), (stored.modified, stored.modified))

        subscribers = [ProgressCallbackInvoker(advance)]
        # It renames each file into place, and cancels the rest after an error or Ctrl-C.
        with create_transfer_manager(self._client, self._s3.transfer_config()) as manager:
            for stored in objects:
                os.makedirs(os.path.dirname(path := self.path(stored)), exist_ok=True)
                bucket, key = stored.uri[len("s3://") :].split("/", 1)
                started.append((stored, manager.download(bucket, key, path, None, subscribers)))
                if len(started) > 2 * _AT_A_TIME:
                    finish_oldest()
            while started:
                finish_oldest()

    def _has(self, stored: Object) -> bool:
        try:
            status = os.stat(self.path(stored))
        except OSError:
            return False
        return (status.st_size, status.st_mtime) == (stored.size, stored.modified)

    def _remembered(self, uri: str, question: Any, answer: Iterator[Object]) -> Sequence[Object]:
        """Without a network or a login, an earlier answer serves if all its objects are here."""
        from botocore.exceptions import BotoCoreError

        path = os.path.join(self.directory, "listings", _digest(question))
        with explained(uri):
            try:
                objects = [*answer]
            except BotoCoreError as error:
                with contextlib.suppress(OSError, ValueError), open(path) as file:
                    earlier = [Object(*fields) for fields in json.load(file)]
                    if earlier and all(map(self._has, earlier)):
                        log.warning("%s comes from the cache, unchecked: %s", uri, error)
                        return earlier
                raise
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w") as file:
            json.dump([astuple(stored) for stored in objects], file)
        return objects

    @functools.cached_property
    def _s3(self) -> Any:
        """boto3 takes a while to load, and most runs need none."""
        from trainlaunch.system import s3

        return s3

    @functools.cached_property
    def _client(self) -> Any:
        return self._s3.client(self._region)


def _object(uri: str, size: int, answer: Mapping[str, Any]) -> Object:
    return Object(uri, size, answer["ETag"], int(answer["LastModified"].timestamp()))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _in_parallel(ask: Callable[[str], Object], uris: Sequence[str]) -> Iterator[Object]:
    with ThreadPoolExecutor(_AT_A_TIME, thread_name_prefix="s3") as pool:
        # In batches, so that an error or Ctrl-C has little to wait for.
        for start in range(0, len(uris), 10 * _AT_A_TIME):
            yield from pool.map(ask, uris[start : start + 10 * _AT_A_TIME])


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns S3's errors into ours."""
    from botocore.exceptions import BotoCoreError, ClientError
    from s3transfer.exceptions import RetriesExceededError

    try:
        yield
    except (BotoCoreError, ClientError, RetriesExceededError) as error:
        raise LaunchError(
            f"Cannot read {what}: {str(error).rstrip('.')}. Check the address and your AWS "
            "credentials."
        ) from error


@contextlib.contextmanager
def progress(size: int) -> Iterator[Callable[[int], None]]:
    """Shows a bar in a terminal. Gives the function that advances it by some bytes."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    try:
        from tqdm import tqdm
    except ImportError:
        log.info("For a progress bar, install trainlaunch with its extra: pip install '.[local]'")
        yield lambda count: None
        return
    with tqdm(total=size, unit="B", unit_scale=True, leave=False, dynamic_ncols=True) as bar:

        def advance(count: int) -> None:
            with bar.get_lock():
                bar.update(count)

        yield advance
