"""The files of the synced folder, named relative to it, and the record of those uploaded."""

from __future__ import annotations

import os
import stat
import threading
from dataclasses import dataclass
from typing import Callable, Iterator

from trainlaunch.model.record import Record

#: Unequal versions mean a change. Equal ones can hide a rewrite within one tick of the clock.
Version = str

_LEDGER_SLACK = 1000


def version_of(status: os.stat_result) -> Version:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def walk(
    directory: str,
    top: str = "",
    *,
    before_listing: Callable[[str], None] = lambda folder: None,
    on_error: Callable[[str, str], None] = lambda name, reason: None,
) -> Iterator[tuple[str, Version]]:
    """Regular files, and links to them. A link to a folder could lead anywhere, or in a circle."""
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
