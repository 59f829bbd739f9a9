"""Reads a file in place, because a copy for each upload could fill the job's disk."""

from __future__ import annotations

import os
import zlib
from typing import BinaryIO, Callable

from trainlaunch.sync.files import Receipt, version_of

_CHUNK = 8 << 20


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
        """Call after reading all of it. A file that only grew or moved meanwhile is fine."""
        changed = version_of(os.fstat(self._descriptor)) != self._version
        if changed and not self.matches(self.receipt()):
            raise Rewritten
