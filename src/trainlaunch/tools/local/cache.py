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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from typing import Any, Callable, Iterable, Iterator, Sequence

from trainlaunch.model.errors import LaunchError, counted, size_in_words
from trainlaunch.system.s3 import Object, Reader, explained
from trainlaunch.tools.local.files import check_room

log = logging.getLogger("trainlaunch")

_AT_A_TIME = 10
_LARGE = 10**9


class Cache:
    """The copies. Each carries its upload's time, so that a script's change to it shows."""

    def __init__(self, directory: str | None, region: str | None) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.directory = os.path.abspath(directory or os.path.join(home, "trainlaunch", "s3"))
        self._region = region

    def list(self, uri: str, limit: int | None = None) -> Sequence[Object]:
        """The objects whose addresses begin so, in S3's order."""

        def ask() -> Iterator[Object]:
            yield from (one for one in self._reader.list(uri) if not one.uri.endswith("/"))

        return self._remembered(uri, ["list", uri, limit], itertools.islice(ask(), limit))

    def find(self, uris: Sequence[str]) -> Sequence[Object]:
        """The objects at exactly these addresses."""

        def head(uri: str) -> Object:
            if stored := self._reader.find(uri):
                return stored.replace(uri=uri)
            raise LaunchError(f"{uri} does not exist. Check the address.")

        def ask() -> Iterator[Object]:
            # In this thread, because making a client is not safe in several.
            assert self._reader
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
            *(what, self.directory, counted(len(missing), "file"), size_in_words(size)),
            f"; {cached:,} more in the cache" if cached else "",
            f". {remedy}" if remedy and size > _LARGE else "",
        )
        with explained(what), progress(size) as advance:
            self._transfer(missing, advance)

    def _transfer(self, objects: Sequence[Object], advance: Callable[[int], None]) -> None:
        by_uri = {stored.uri: stored for stored in objects}
        for stored in objects:
            os.makedirs(os.path.dirname(self.path(stored)), exist_ok=True)
        targets = ((stored.uri, self.path(stored)) for stored in objects)
        for uri in self._reader.download(targets, advance):
            stored = by_uri[uri]
            os.utime(self.path(stored), (stored.modified, stored.modified))

    def _has(self, stored: Object) -> bool:
        try:
            status = os.stat(self.path(stored))
        except OSError:
            return False
        return (status.st_size, status.st_mtime) == (stored.size, stored.modified)

    def _remembered(self, uri: str, question: Any, answer: Iterator[Object]) -> Sequence[Object]:
        """Gives S3's answer, and stores it.

        Without a network or a login, an earlier answer serves if all its objects are here.
        """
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
    def _reader(self) -> Reader:
        """The reader, made on first use because boto3 loads slowly and most runs need none."""
        return Reader(self._region)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _in_parallel(ask: Callable[[str], Object], uris: Sequence[str]) -> Iterator[Object]:
    with ThreadPoolExecutor(_AT_A_TIME, thread_name_prefix="s3") as pool:
        # In batches, so that an error or Ctrl-C has little to wait for.
        for start in range(0, len(uris), 10 * _AT_A_TIME):
            yield from pool.map(ask, uris[start : start + 10 * _AT_A_TIME])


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
