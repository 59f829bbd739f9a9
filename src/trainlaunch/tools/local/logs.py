"""Shows each host's output, keeps it in a file, and hands its lines to those who watch them."""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
import time
from typing import Callable, Sequence

from trainlaunch.inject.lines import Lines
from trainlaunch.system.relay import STDERR, STDOUT, Outlet, Relay, Sink, WholeLines, outlet_to

_COLOURS = (36, 33, 32, 35, 34, 31)
_FINEST_TIME = 0.05

LineObserver = Callable[[str], None]


class Trigger:
    """Notices the first output that matches, even in a progress bar whose line has not ended."""

    def __init__(self, pattern: str) -> None:
        self.pattern = re.compile(pattern)
        self.has_matched = False

    def see(self, line: str) -> None:
        if not self.has_matched and self.pattern.search(line):
            self.has_matched = True


class Logs:
    """Passes the hosts' output to the terminal and to their log files."""

    def __init__(
        self,
        folder: str,
        hosts: Sequence[str],
        observers: Sequence[LineObserver],
        triggers: Sequence[Trigger],
    ) -> None:
        """The observers are called one at a time, with each line as SageMaker would see it."""
        os.mkdir(folder)
        self._folder, self._hosts = folder, hosts
        self._observers, self._triggers = observers, triggers
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def open(self, host: str) -> tuple[int, int]:
        """The host's stdout and stderr, which the caller must close."""
        path = os.path.join(self._folder, f"{host}.log")
        file = _TimedFile(self._create(path), self._create(_times_path(path)))
        return self._stream(file, STDOUT, host, 1), self._stream(file, STDERR, host, 2)

    def close(self) -> None:
        """Returns when all is written. Call it once the hosts have ended."""
        self._cleanup.close()

    def _create(self, path: str) -> Sink:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._cleanup.callback(os.close, descriptor)
        return Sink(descriptor)

    def _stream(self, file: _TimedFile, shown: Sink, host: str, number: int) -> int:
        from_host, host_end = os.pipe()
        tee = _Tee(
            WholeLines(Lines(end_at_returns=False), lambda lines: self._record(file, lines)),
            WholeLines(Lines(), self._see),
            outlet_to(shown.write, self._prefix(host, number)),
        )
        self._cleanup.callback(_finish, Relay(from_host, tee))
        return host_end

    def _record(self, file: _TimedFile, lines: bytes) -> None:
        file.write(lines)
        with self._lock:
            for line in lines[:-1].decode(errors="replace").split("\n") if self._observers else ():
                for observer in self._observers:
                    observer(line)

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


class _TimedFile:
    """A log, with a second file that says when its lines were written, for the metrics' curves."""

    def __init__(self, log: Sink, times: Sink) -> None:
        self._log, self._times = log, times
        self._count, self._noted = 0, 0.0
        self._lock = threading.Lock()

    def write(self, lines: bytes) -> None:
        with self._lock:
            if (now := time.time()) - self._noted > _FINEST_TIME:
                self._noted = now
                self._times.write(b"%d %.2f\n" % (self._count, now))
            self._count += lines.count(b"\n")
            self._log.write(lines)


def read_times(log_path: str) -> dict[int, float]:
    """The times of some of a log's lines, by their numbers from 0. Only our own logs have any."""
    try:
        with open(_times_path(log_path)) as file:
            return {int(n): float(when) for n, when in re.findall(r"(\d+) (\S+)\n", file.read())}
    except (OSError, ValueError):
        return {}


def _times_path(log_path: str) -> str:
    folder, name = os.path.split(log_path)
    return os.path.join(folder, f".{name}.times")


class _Tee:
    """An outlet that writes to several others."""

    deadline = math.inf

    def __init__(self, *outlets: Outlet) -> None:
        self._outlets = outlets

    def write(self, data: bytes, more: bool) -> None:
        for outlet in self._outlets:
            outlet.write(data, more)


def _finish(relay: Relay) -> None:
    relay.finish()
    relay.ended.wait()
