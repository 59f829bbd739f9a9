"""The files that wait for a worker.

A name waits once however often it changes, and is with one worker at a time, so an older version
never overtakes a newer one.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from typing import BinaryIO, Callable

# Long enough for a temporary file to get its real name.
_SETTLE_SECONDS = 0.05
# A deleted file takes disk space for as long as it is held open.
_MOST_HELD, _LARGEST_HELD = 200, 1 << 20


class Backlog:
    """A queue of names, which the scanners fill and the workers empty."""

    def __init__(self) -> None:
        self._turns: queue.Queue[tuple[str, float]] = queue.Queue()
        self._waiting: set[str] = set()
        self._uploading: set[str] = set()
        # Python closes a file that is dropped from here.
        self._held: dict[str, BinaryIO] = {}
        self._lock = threading.Lock()

    def add(self, name: str) -> None:
        with self._lock:
            if name not in self._waiting:
                self._waiting.add(name)
                self._turns.put((name, time.monotonic() + _SETTLE_SECONDS))

    def hold(self, name: str, path: str) -> None:
        """Keeps a small file open until its turn, in case it is deleted meanwhile."""
        with self._lock, contextlib.suppress(OSError):
            self._held.pop(name, None)
            is_small = os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_HELD
            if is_small and len(self._held) < _MOST_HELD:
                self._held[name] = open(path, "rb")  # noqa: SIM115

    def discard(self, name: str, is_folder: bool) -> None:
        with self._lock:
            names = [n for n in self._waiting if n.startswith(f"{name}/")] if is_folder else [name]
            for discarded in names:
                self._waiting.discard(discarded)
                self._held.pop(discarded, None)

    def serve(self, upload: Callable[[str, BinaryIO | None], None]) -> None:
        """Calls ``upload`` with the next name, and with its file if that is held."""
        name, due = self._turns.get()
        time.sleep(max(0, due - time.monotonic()))
        with self._lock:
            if name not in self._waiting or name in self._uploading:
                self._turns.task_done()
                return
            self._waiting.remove(name)
            self._uploading.add(name)
            held = self._held.pop(name, None)
        upload(name, held)
        with self._lock:
            self._uploading.remove(name)
            if name in self._waiting:
                # It has changed meanwhile, and may have missed its turn.
                self._turns.put((name, time.monotonic() + _SETTLE_SECONDS))
            self._turns.task_done()

    def wait_until_empty(self) -> None:
        self._turns.join()
