"""Where the logger "trainlaunch" writes in our own processes. A library call sets up nothing."""

from __future__ import annotations

import logging
import queue
import threading
from typing import Callable

from trainlaunch.system.relay import STDERR, join_while_output_flows

log = logging.getLogger("trainlaunch")

_BACKLOG = 1000


class _Handler(logging.Handler):
    """Writes each record as a masked line behind a prefix."""

    def __init__(self, prefix: str, write: Callable[[bytes], None]) -> None:
        super().__init__()
        self.mask: Callable[[str], str] = str
        self._prefix, self._write = prefix, write
        log.addHandler(self)
        log.setLevel(logging.INFO)
        log.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        line = f"{self._prefix}: {level}{self.mask(self.format(record))}\n"
        self._write(line.encode(errors="backslashreplace"))


def log_to_stderr(prefix: str = "trainlaunch") -> None:
    """Sets up the log of a command, or of a helper process, whose stderr the launcher relays."""
    _Handler(prefix, STDERR.write)


class BackgroundLog(_Handler):
    """The log of ``train``. A thread writes it, so that a blocked stream never delays a stop."""

    def __init__(self) -> None:
        super().__init__("trainlaunch", self._enqueue)
        self._lines: queue.Queue[bytes] = queue.Queue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._drain, name="log", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        log.removeHandler(self)
        log.propagate = True
        if self._dropped:
            lost = b"trainlaunch: warning: %d of these lines were lost to a blocked log\n"
            self._lines.put(lost % self._dropped)
        self._lines.put(b"")
        join_while_output_flows(self._thread)

    def _enqueue(self, line: bytes) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(line)
        else:
            self._dropped += 1

    def _drain(self) -> None:
        while line := self._lines.get():
            STDERR.write_line(line)
