"""Finds the hosts' reports in a folder, in an archive or in S3. Nothing is written to the disk."""

from __future__ import annotations

import contextlib
import gzip
import io
import logging
import os
import posixpath
import tarfile
import zlib
from typing import IO, Any, Callable, ContextManager, Iterator, Protocol, cast

from trainlaunch.model.environment import EARLIER_FOLDER, REPORT_FOLDER
from trainlaunch.model.errors import LaunchError, size_in_words
from trainlaunch.model.report import Report
from trainlaunch.staging.archive import StrictMember
from trainlaunch.system.s3 import Reader, explained
from trainlaunch.tools.local.cache import progress
from trainlaunch.tools.report import records

log = logging.getLogger("trainlaunch")

# What can lie between the place that the user names and the reports: for a local run, for an
# unpacked archive, for the SDK's local mode, and for a job whose output is not compressed.
# A deeper search would find the reports of earlier runs, or of jobs whose output this one copied.
_PARENTS = ("output/data/", "", "data/", "output/", "output/output/")
_FOLDERS = tuple(f"{parent}{REPORT_FOLDER}/" for parent in _PARENTS)
_ARCHIVES = ("output.tar.gz", "output/output.tar.gz")
_LARGE = 100e6
_BLOCK = 1 << 16


class Haul:
    """The reports that have been read so far, and what could not be."""

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.problems: list[str] = []

    def add(self, name: str, stream: IO[bytes]) -> None:
        data = stream.read(records.LARGEST_FILE + 1)
        try:
            self.reports.append(records.parse(data))
        except ValueError as error:
            self.problems.append(f"{name} {error}.")

    @property
    def has_every_host(self) -> bool:
        present = {report.host for report in self.reports}
        return any(present.issuperset(report.hosts) for report in self.reports)


class _Store(Protocol):
    """A place that holds files: the disk, or S3."""

    def size(self, path: str) -> int | None:
        """A file's size, or None if it is no file."""

    def names(self, folder: str, beginning: str) -> list[str]:
        """The names of the files that lie right in the folder."""

    def open(self, path: str) -> ContextManager[IO[bytes]]: ...


def find_reports(location: str, region: str | None = None) -> Haul:
    """``location`` is a path or an S3 address."""
    store = _store_of(location, region)
    haul, top = Haul(), location.rstrip("/") + "/"
    if store.size(location) is not None:
        _read(store, location, haul)
        return haul

    def read_all(folder: str, beginning: str = "") -> None:
        for name in sorted(filter(_is_report, store.names(top + folder, beginning))):
            _read(store, top + folder + name, haul)

    for folder in _FOLDERS:
        read_all(folder)
    if not (haul.reports or haul.problems):
        # The folder of the reports themselves may have been copied under any name.
        read_all("", "algo-")
    if haul.reports or haul.problems:
        return haul
    for name in _ARCHIVES:
        if store.size(top + name) is not None:
            _read(store, top + name, haul)
            break
    return haul


def find_earlier_reports(location: str) -> list[Report]:
    """Those that the launcher has moved aside when a job began again in the same folder."""
    store, found = _store_of(location, None), Haul()
    for parent in _FOLDERS if store.size(location) is None else ():
        folder = f"{location.rstrip('/')}/{parent}{EARLIER_FOLDER}/"
        for name in filter(_is_report, store.names(folder, "")):
            _read(store, folder + name, found)
    return found.reports


def _store_of(location: str, region: str | None) -> _Store:
    return _S3Store(region) if location.startswith("s3://") else _DiskStore()


def unzipped(stream: io.BufferedReader) -> io.BufferedReader:
    """The content decides, because some browsers unzip what they download."""
    is_zipped = stream.peek(2).startswith(b"\x1f\x8b")
    return io.BufferedReader(cast(Any, gzip.GzipFile(fileobj=stream))) if is_zipped else stream


def _is_report(name: str) -> bool:
    # macOS puts a ._NAME beside each file.
    return name.lower().endswith(".json") and not name.startswith(".")


def _read(store: _Store, path: str, haul: Haul) -> None:
    try:
        with store.open(path) as stream:
            if path.lower().endswith(".json"):
                haul.add(posixpath.basename(path), stream)
            else:
                _search_archive(path, stream, store.size(path) or 0, haul)
    except LaunchError as error:
        haul.problems.append(str(error))
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        if reason := getattr(error, "strerror", None):
            haul.problems.append(f"Cannot read {path}: {reason}.")
        else:
            haul.problems.append(f"{path} is cut short, damaged or no tar archive ({error}).")


def _search_archive(path: str, stream: IO[bytes], size: int, haul: Haul) -> None:
    """Reads the reports in an archive, in one pass that ends at the last host's."""
    with contextlib.ExitStack() as stack:
        advance: Callable[[int], object] = int
        if size > _LARGE:
            log.info("Searching %s, which has %s", path, size_in_words(size))
            advance = stack.enter_context(progress(size))
        # tarfile's own gzip for streams is very slow on data that packs well.
        content = unzipped(io.BufferedReader(_Counted(stream, advance), _BLOCK))
        tar = stack.enter_context(
            tarfile.open(mode="r|", fileobj=content, bufsize=_BLOCK, tarinfo=StrictMember)
        )
        while member := tar.next():
            folder, name = posixpath.split(posixpath.normpath(member.name).lstrip("/"))
            if member.isfile() and f"{folder}/" in _FOLDERS and _is_report(name):
                haul.add(name, cast("IO[bytes]", tar.extractfile(member)))
                if haul.has_every_host:
                    return


class _Counted(io.RawIOBase):
    """A stream that reports how much of it has been read."""

    def __init__(self, stream: IO[bytes], advance: Callable[[int], object]) -> None:
        self._stream, self._advance = stream, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self._advance(len(data))
        return len(data)


class _DiskStore:
    """A store on this machine's disk."""

    def size(self, path: str) -> int | None:
        return os.path.getsize(path) if os.path.isfile(path) else None

    def names(self, folder: str, beginning: str) -> list[str]:
        names = os.listdir(folder) if os.path.isdir(folder) else []
        return [n for n in names if n.startswith(beginning) and os.path.isfile(folder + n)]

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")


class _S3Store:
    """A store in S3."""

    def __init__(self, region: str | None) -> None:
        with explained("S3"):
            self._reader = Reader(region)

    def size(self, path: str) -> int | None:
        with explained(path):
            found = self._reader.find(path)
        # Some tools mark a folder with an empty object.
        return found.size if found and found.size else None

    def names(self, folder: str, beginning: str) -> list[str]:
        with explained(folder):
            objects = self._reader.list(folder + beginning, only_here=True)
            return [stored.uri.rpartition("/")[2] for stored in objects]

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        with explained(path), self._reader.open(path) as body:
            yield body
