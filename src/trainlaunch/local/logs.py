"""Shows each host's output, keeps it in a file, and hands its lines to those who watch them."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from typing import Callable, Sequence

from trainlaunch.system.relay import STDERR, STDOUT, Relay, Sink

_COLOURS = (36, 33, 32, 35, 34, 31)
_LONGEST_LINE = 1 << 20

Watcher = Callable[[str], None]


class Trigger:
    """Notices the first output that matches, even in a progress bar whose line has not ended."""

    def __init__(self, pattern: str) -> None:
        self.pattern = re.compile(pattern)
        self.has_matched = False

    def see(self, line: str) -> None:
        if not self.has_matched and self.pattern.search(line):
            self.has_matched = True


class Logs:
    def __init__(
        self,
        folder: str,
        hosts: Sequence[str],
        watchers: Sequence[Watcher],
        triggers: Sequence[Trigger],
    ) -> None:
        """The watchers are called one at a time, with each line as SageMaker would see it."""
        os.mkdir(folder)
        self._folder, self._hosts = folder, hosts
        self._watchers, self._triggers = watchers, triggers
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def open(self, host: str) -> tuple[int, int]:
        """The host's stdout and stderr, which the caller must close."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        descriptor = os.open(os.path.join(self._folder, f"{host}.log"), flags, 0o666)
        self._cleanup.callback(os.close, descriptor)
        file = Sink(descriptor, threading.Lock())
        return self._stream(file, STDOUT, host, 1), self._stream(file, STDERR, host, 2)

    def close(self) -> None:
        """Returns when all is written. Call it once the hosts have ended."""
        self._cleanup.close()

    def _stream(self, file: Sink, shown: Sink, host: str, number: int) -> int:
        """One relay copies the bytes as they are, and a second puts the host's name before them."""
        (from_host, host_end), (from_tee, tee_end) = os.pipe(), os.pipe()
        tee = _Tee(tee_end, lambda lines: self._record(file, lines), self._see)
        self._cleanup.callback(_finish, Relay(from_tee, shown, self._prefix(host, number)))
        self._cleanup.callback(tee.close)
        self._cleanup.callback(_finish, Relay(from_host, tee, None))
        return host_end

    def _record(self, file: Sink, lines: bytes) -> None:
        file.write(lines)
        with self._lock:
            for line in lines[:-1].decode(errors="replace").split("\n") if self._watchers else ():
                for watcher in self._watchers:
                    watcher(line)

    def _see(self, pieces: bytes) -> None:
        for trigger in (trigger for trigger in self._triggers if not trigger.has_matched):
            for piece in pieces.decode(errors="replace").splitlines():
                trigger.see(piece)

    def _prefix(self, host: str, descriptor: int) -> str | None:
        if len(self._hosts) == 1:
            return None
        plain = f"{host:{len(self._hosts[-1])}} |"
        is_dumb = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        if is_dumb or not os.isatty(descriptor):
            return f"{plain} "
        return f"\x1b[{_COLOURS[self._hosts.index(host) % len(_COLOURS)]}m{plain}\x1b[0m "


class _Tee(Sink):
    """Passes bytes on at once. It also hands over whole lines, and redraws of a progress bar."""

    def __init__(
        self, descriptor: int, lines: Callable[[bytes], None], redraws: Callable[[bytes], None]
    ) -> None:
        super().__init__(descriptor, threading.Lock())
        self._end = descriptor
        self._cutters = _Cutter((b"\n",), lines), _Cutter((b"\n", b"\r"), redraws)

    def write(self, data: bytes) -> None:
        for cutter in self._cutters:
            cutter.add(data)
        super().write(data)

    def close(self) -> None:
        for cutter in self._cutters:
            cutter.flush()
        os.close(self._end)


class _Cutter:
    """Holds bytes back until one of the ``ends`` follows them."""

    def __init__(self, ends: Sequence[bytes], take: Callable[[bytes], None]) -> None:
        self._ends, self._take = ends, take
        self._rest = bytearray()

    def add(self, data: bytes) -> None:
        if end := max(map(data.rfind, self._ends)) + 1:
            self._take(bytes(self._rest) + data[:end])
            self._rest.clear()
        self._rest += data[end:]
        if len(self._rest) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        if self._rest:
            self.add(b"\n")


def _finish(relay: Relay) -> None:
    relay.finish()
    relay.ended.wait()
