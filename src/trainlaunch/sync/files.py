"""What the launcher and the uploader share: the folder's files, their receipts, and the notices."""

from __future__ import annotations

import enum
import os
import stat
import threading
import zlib
from dataclasses import dataclass
from typing import BinaryIO, Callable, Iterator

from trainlaunch.model.record import Record

#: Unequal versions mean a change. Equal ones can hide a rewrite within one tick of the clock.
Version = str

_LEDGER_SLACK = 1000

_CHUNK = 8 << 20


def version_of(status: os.stat_result) -> Version:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def walk(
    directory: str,
    top: str = "",
    *,
    before_listing: Callable[[str], None] = lambda folder: None,
    on_error: Callable[[str, str], None] = lambda name, reason: None,
) -> Iterator[tuple[str, Version]]:
    """Lists regular files, and links to them. A link to a folder could lead anywhere."""
    names = [top]
    while names:
        name = names.pop()
        path = os.path.join(directory, name)
        try:
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                yield name, version_of(status)
            elif stat.S_ISDIR(status.st_mode) and not os.path.islink(path):
                before_listing(name)
                names += [os.path.join(name, entry) for entry in os.listdir(path)]
            elif stat.S_ISDIR(status.st_mode) and _leads_out(path, directory):
                on_error(name, "it is a link to a folder elsewhere")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            on_error(name, str(error.strerror))


def _leads_out(link: str, directory: str) -> bool:
    return not f"{os.path.realpath(link)}/".startswith(f"{os.path.realpath(directory)}/")


@dataclass(frozen=True)
class Receipt(Record):
    """Stands for the content of a file that has been uploaded."""

    version: Version
    checksum: int


class Ledger:
    """What S3 is known to hold. It forgets deleted files, so it does not grow with a job's age."""

    def __init__(self, directory: str, receipts: dict[str, Receipt]) -> None:
        self._directory = directory
        self.receipts = receipts
        self._prune_above = _LEDGER_SLACK
        self._lock = threading.Lock()

    def record(self, name: str, receipt: Receipt) -> None:
        with self._lock:
            self.receipts[name] = receipt
            if len(self.receipts) > self._prune_above:
                for known in list(self.receipts):
                    if not os.path.lexists(os.path.join(self._directory, known)):
                        self.forget(known)
                self._prune_above = 2 * len(self.receipts) + _LEDGER_SLACK

    def forget(self, name: str) -> None:
        self.receipts.pop(name, None)

    def holds(self, name: str, version: Version) -> bool:
        receipt = self.receipts.get(name)
        return receipt is not None and receipt.version == version


class Rewritten(Exception):
    """The bytes that were read are not all of one version."""


class Source:
    """A stream of the file, up to the size that it has now."""

    def __init__(self, file: BinaryIO, on_progress: Callable[[], None]) -> None:
        self._descriptor, self._on_progress = file.fileno(), on_progress
        status = os.fstat(self._descriptor)
        self.size, self._version = status.st_size, version_of(status)
        self._position = self._checksum = 0

    def read(self, size: int) -> bytes:
        size = min(size, self.size - self._position)
        data = os.pread(self._descriptor, size, self._position)
        if len(data) < size:
            raise Rewritten
        self._position += size
        self._checksum = zlib.crc32(data, self._checksum)
        return data

    def receipt(self) -> Receipt:
        """Stands for what has been read."""
        return Receipt(self._version, self._checksum)

    def matches(self, receipt: Receipt | None) -> bool:
        """Reads the file afresh, to see whether the receipt stands for its content."""
        if not receipt or receipt.version != self._version:
            return False
        checksum = 0
        for offset in range(0, self.size, _CHUNK):
            data = os.pread(self._descriptor, min(_CHUNK, self.size - offset), offset)
            checksum = zlib.crc32(data, checksum)
            self._on_progress()
        return checksum == receipt.checksum

    def check_whole(self) -> None:
        """Raises if the file was rewritten while it was read.

        Call after reading all of it. A file that only grew or moved meanwhile is fine.
        """
        changed = version_of(os.fstat(self._descriptor)) != self._version
        if changed and not self.matches(self.receipt()):
            raise Rewritten


@dataclass(frozen=True)
class Target(Record):
    """Which folder goes where."""

    directory: str
    prefix: str
    region: str | None
    endpoint: str | None


class Notice(enum.Enum):
    """The kinds of message from the uploader, and the details that follow each."""

    UPLOADED = "name, receipt"
    FAILED = "name, reason"
    VANISHED = "name"
    PROGRESS = "nothing: a step that completes no upload, such as one part of a large file"
    NOTICE = "text for the log"
    ENDED = "the reason for a crash, or nothing after the last sweep"


#: Takes a Notice and its details.
Send = Callable[..., None]
