"""Passes a child's output on at once, as bytes or in tagged lines, and remembers how it ended."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import select
import sys
import termios
import threading
import time
from typing import Callable, Protocol, Sequence

from trainlaunch.inject.lines import Lines
from trainlaunch.system.signals import stopped_at

# These begin a traceback, and the dump of a Python that has crashed. Both are followed by "(".
_TRACEBACK, _CRASH = b"Traceback (most recent call last):", b"Fatal Python error: "

#: At the end, how long a log may go unread: after a success, and after a failure or a stop.
PATIENT_SECONDS, STALL_SECONDS = 60, 15

_LINE_END_SECONDS = 0.1
_CHUNK = 1 << 16
_LARGEST_BACKLOG = 16 << 20
_MEMORY = 1 << 15
# Enough for a phrase that is split between two reads.
_OVERLAP = 1024
_F_SETPIPE_SZ, _F_GETPIPE_SZ = 1031, 1032
# A user's pipes may hold only 64 MB in all, and there can be many children.
_CHILD_PIPE, _OWN_PIPE = 1 << 18, 1 << 20


def enlarge_for_flood(pipe: int, size: int, capacity: int = _OWN_PIPE) -> None:
    """Makes for fewer and larger reads, once ``size`` bytes come at a time."""
    if size > _CHUNK // 2 and sys.platform == "linux":
        with contextlib.suppress(OSError):
            if fcntl.fcntl(pipe, _F_GETPIPE_SZ) < capacity:
                fcntl.fcntl(pipe, _F_SETPIPE_SZ, capacity)


class Cursor:
    """The end of a file or pipe, at which one sink writes at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.line_ended = threading.Condition(self.lock)
        #: When the last write was, if that has left a line unfinished.
        self.mid_line_since = 0.0


class Sink:
    """One of our own output streams."""

    def __init__(self, descriptor: int, cursor: Cursor | None = None) -> None:
        self._descriptor = descriptor
        self._cursor = cursor or Cursor()
        self.written = 0

    def write_line(self, line: bytes) -> None:
        """Writes a line of our own, and never into the middle of a script's.

        ``print`` writes a text and its newline separately. A progress bar's line never ends.
        """
        cursor = self._cursor
        with cursor.lock:
            seconds = cursor.mid_line_since + _LINE_END_SECONDS - time.monotonic()
            has_ended = cursor.line_ended.wait_for(lambda: not cursor.mid_line_since, seconds)
            self.write(line if has_ended else b"\n" + line)

    def write(self, data: bytes) -> None:
        """Blocks while the reader is slow. A stream that is gone is no reason to end a job."""
        # The log's pipe is not ours, so one burst is no reason to change it.
        if self.written > _LARGEST_BACKLOG:
            enlarge_for_flood(self._descriptor, len(data))
        rest, cursor = memoryview(data), self._cursor
        with cursor.lock:
            if not data.endswith(b"\n"):
                cursor.mid_line_since = time.monotonic() if data else cursor.mid_line_since
            elif cursor.mid_line_since:
                cursor.mid_line_since = 0
                cursor.line_ended.notify_all()
            while rest:
                try:
                    count = os.write(self._descriptor, rest[:_CHUNK])
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
                    continue
                except OSError:
                    return
                self.written += count
                rest = rest[count:]


def _open_sinks() -> tuple[Sink, Sink]:
    try:
        shared = os.path.sameopenfile(1, 2)
    except OSError:
        shared = False
    # Large writes to one pipe would interleave; a blocked stdout must not hold up another stream.
    cursor = Cursor()
    return Sink(1, cursor), Sink(2, cursor if shared else None)


STDOUT, STDERR = _open_sinks()


class _Drain:
    """Waits for the threads that write the log, for as long as it is being read."""

    def __init__(self) -> None:
        self._given_up_at: tuple[int, int] | None = None

    def join(self, thread: threading.Thread, *, patient: bool = False) -> bool:
        stalled = 0
        while thread.is_alive():
            before = STDOUT.written, STDERR.written
            limit = PATIENT_SECONDS if patient and not stopped_at() else STALL_SECONDS
            # One stall is not waited out twice.
            if stalled >= (1 if before == self._given_up_at else limit):
                self._given_up_at = before
                return False
            thread.join(1)
            stalled = stalled + 1 if before == (STDOUT.written, STDERR.written) else 0
        return True


join_while_output_flows = _Drain().join


def finish_relays(relays: Sequence[Relay], *, patient: bool) -> int:
    """Returns how many bytes are left, because nobody reads the log."""
    for relay in relays:
        relay.finish()
    if all(join_while_output_flows(relay.thread, patient=patient) for relay in relays):
        return 0
    return sum(relay.backlog for relay in relays)


class Outlet(Protocol):
    """Where a relay writes."""

    @property
    def deadline(self) -> float:
        """When it has something to write without new data, on the monotonic clock."""

    def write(self, data: bytes, more: bool) -> None: ...


def _milliseconds_until(deadline: float) -> float | None:
    return None if deadline == math.inf else 1000 * min(max(0, deadline - time.monotonic()), 60)


class Relay:
    """Copies a pipe to an outlet."""

    def __init__(
        self,
        pipe: int,
        outlet: Outlet,
        awaited: tuple[bytes, Callable[[], None]] | None = None,
        observe: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        """``awaited`` is a text, and what to call when it first appears."""
        self._pipe = pipe
        self._outlet = outlet
        self._observe = observe
        self._awaited = awaited
        self.last_read = self._last_written = 0.0
        self._writing = self._read = 0
        self._write_began = 0.0
        self._lock = threading.Lock()
        self._open = True
        self._unwritten, self._tail = b"", bytearray()
        self._kept = {_TRACEBACK: b"", _CRASH: b""}
        #: When the last traceback began.
        self.traceback_at = 0.0
        self._woken, self._wake = os.pipe()
        self.ended = threading.Event()
        self.thread = threading.Thread(target=self._copy, name="relay", daemon=True)
        self.thread.start()

    @property
    def last_output(self) -> float:
        """A child that a blocked log holds back is not silent."""
        return time.monotonic() if self._writing else max(self.last_read, self._last_written)

    @property
    def is_blocked(self) -> bool:
        return bool(self._writing) and time.monotonic() - self._write_began > 0.2

    @property
    def backlog(self) -> int:
        return self._writing + len(self._unwritten)

    def make_room(self) -> None:
        """Empties the pipe into memory, within a limit, while the log is blocked."""
        if self._writing and len(self._unwritten) < _LARGEST_BACKLOG:
            self.catch_up()

    def catch_up(self) -> None:
        """Reads what the pipe holds, even if the log is blocked."""
        with self._lock:
            if self._open:
                self._read_what_is_there()
                os.write(self._wake, b".")

    def news(self, known: int) -> tuple[int, bytes]:
        """How many bytes it has read, and the last of those that follow the first ``known``."""
        if self._read == known or not self._lock.acquire(blocking=False):
            return known, b""
        try:
            return self._read, bytes(self._tail[known - self._read :])
        finally:
            self._lock.release()

    def evidence(self) -> list[str]:
        """The last output, traceback and crash dump."""
        self.catch_up()
        with self._lock:
            tail = bytes(self._tail)
            if len(tail) == _MEMORY:
                # Half of a secret would escape masking.
                tail = tail.partition(b"\n")[2] or tail[_MEMORY // 2 :]
            return [text.decode(errors="replace") for text in (tail, *self._kept.values())]

    def finish(self) -> None:
        """Take what is in the pipe now, and end. A daemon may hold the pipe open for ever."""
        with self._lock:
            if self._open:
                self._read_what_is_there()
                self._open = False
                os.write(self._wake, b".")

    def _copy(self) -> None:
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        poller.register(self._woken, select.POLLIN)
        more = True
        while more:
            ready = dict(poller.poll(_milliseconds_until(self._outlet.deadline)))
            with self._lock:
                if self._woken in ready:
                    os.read(self._woken, _CHUNK)
                hung_up = ready.get(self._pipe, 0) & select.POLLHUP
                if self._open and not self._read_what_is_there() and hung_up:
                    self._open = False
                data, self._unwritten, more = self._unwritten, b"", self._open
            self._write_began, self._writing = time.monotonic(), len(data)
            self._outlet.write(data, more)
            self._writing = 0
            self._last_written = time.monotonic() if data else self._last_written
            # With two large buffers in turn, malloc keeps giving its pages back to the system.
            del data
        for descriptor in (self._pipe, self._woken, self._wake):
            os.close(descriptor)
        self.ended.set()

    def _read_what_is_there(self) -> bool:
        size = int.from_bytes(fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
        if not size:
            return False
        data = os.read(self._pipe, size)
        self._unwritten += data
        self._read += len(data)
        self._observe(data)
        self.last_read = time.monotonic()
        if size > _MEMORY:
            enlarge_for_flood(self._pipe, size, _CHILD_PIPE)
            # Copying all of a flood would double the cost of relaying it.
            self._search(self._tail[-_OVERLAP:] + data[:_OVERLAP], _OVERLAP)
            self._search(data, size - _OVERLAP)
            self._tail[:] = data[-_MEMORY:]
        else:
            # In place, because a progress bar comes in many small pieces.
            self._tail += data
            self._search(self._tail, size)
            del self._tail[:-_MEMORY]
        return True

    def _search(self, recent: bytes | bytearray, added: int) -> None:
        """Looks for the awaited text and for tracebacks. The last ``added`` bytes are new.

        A launcher prints a traceback of its own after a rank's crash, so both are kept.
        """
        if self._awaited and self._awaited[0] in recent:
            announce, self._awaited = self._awaited[1], None
            announce()
        new = len(recent) - added
        fresh = max(0, new - _OVERLAP // 8)
        # Looking for one byte is many times faster than for a phrase.
        may_have_one = recent.find(b"(", fresh) >= 0
        for phrase, kept in self._kept.items():
            start = recent.rfind(phrase, fresh) if may_have_one else -1
            if start >= 0:
                self._kept[phrase] = bytes(recent[start : start + _MEMORY])
                self.traceback_at = self.last_read if phrase == _TRACEBACK else self.traceback_at
            elif kept:
                self._kept[phrase] += recent[new : new + _MEMORY - len(kept)]


class Cutter(Protocol):
    """Turns a stream into whole lines, as ``Lines`` and ``Bars`` do."""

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


def tagged(lines: bytes, tag: bytes) -> bytes:
    if not (tag and lines):
        return lines
    if b"\r" not in lines:
        return tag + lines[:-1].replace(b"\n", b"\n" + tag) + b"\n"
    # Each redraw of a progress bar gets a line, or another rank's text would overwrite it.
    kept = (line for line in lines.splitlines(keepends=True) if line != b"\r")
    return b"".join(tag + line.rstrip(b"\r\n") + b"\n" for line in kept)


def outlet_to(write: Callable[[bytes], None], tag: str | None) -> Bytes | WholeLines:
    """An outlet that writes byte for byte without a tag, and else in whole lines behind it."""
    if tag is None:
        return Bytes(write)
    prefix = tag.encode()
    return WholeLines(Lines(), lambda lines: write(tagged(lines, prefix)))
