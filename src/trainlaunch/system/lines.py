"""Cuts a stream into whole lines, and tags them."""

from __future__ import annotations

import math
import re
import time
from typing import Callable, Protocol

LONGEST_LINE = 1 << 20
#: What ``inject/tags.py`` puts before the lines of a rank that we did not start.
RANK_TAG = re.compile(rb"^\[rank (\d{1,9})\] ")


class Cutter(Protocol):
    @property
    def deadline(self) -> float: ...

    def feed(self, data: bytes, more: bool, now: float) -> bytes: ...


class Bytes:
    """A relay's outlet that passes everything on as it comes."""

    deadline = math.inf

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write

    def write(self, data: bytes, more: bool) -> None:
        if data:
            self._write(data)


class WholeLines:
    """A relay's outlet that passes on only whole lines."""

    def __init__(self, cutter: Cutter, write: Callable[[bytes], None]) -> None:
        self._cutter, self._write = cutter, write

    @property
    def deadline(self) -> float:
        return self._cutter.deadline

    def write(self, data: bytes, more: bool) -> None:
        if lines := self._cutter.feed(data, more, time.monotonic()):
            self._write(lines)


class Lines:
    deadline = math.inf

    def __init__(self, *, end_at_returns: bool = True) -> None:
        """By default, each redraw of a progress bar counts as a line."""
        self._ends = (b"\n", b"\r") if end_at_returns else (b"\n",)
        self._partial = b""

    def feed(self, data: bytes, more: bool, now: float) -> bytes:
        data = self._partial + data
        end = max(map(data.rfind, self._ends)) + 1
        if len(data) > end and (not more or len(data) - end > LONGEST_LINE):
            data += b"\n"
            end = len(data)
        self._partial = data[end:]
        return data[:end]


def tagged(lines: bytes, tag: bytes) -> bytes:
    if not (tag and lines):
        return lines
    if b"\r" not in lines:
        return tag + lines[:-1].replace(b"\n", b"\n" + tag) + b"\n"
    # Each redraw of a progress bar gets a line, or another rank's text would overwrite it.
    kept = (line for line in lines.splitlines(keepends=True) if line != b"\r")
    return b"".join(tag + line.rstrip(b"\r\n") + b"\n" for line in kept)


def outlet_to(write: Callable[[bytes], None], tag: str | None) -> Bytes | WholeLines:
    """Byte for byte without a tag, and else in whole lines behind it."""
    if tag is None:
        return Bytes(write)
    prefix = tag.encode()
    return WholeLines(Lines(), lambda lines: write(tagged(lines, prefix)))
