"""A time limit for a block of code."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from typing import Iterator


class TimeoutError(Exception):
    """The block took too long."""


@contextlib.contextmanager
def timeout(seconds: float = 0, minutes: float = 0, hours: float = 0) -> Iterator[None]:
    """Raises an error if the block takes too long.

    Only the main thread can be interrupted. In any other, the error comes at the block's end.
    """
    limit, began = seconds + 60 * minutes + 3600 * hours, time.monotonic()

    def expire(*_: object) -> None:
        raise TimeoutError(f"timed out after {limit:g} seconds")

    if not limit or threading.current_thread() is not threading.main_thread():
        yield
        if 0 < limit < time.monotonic() - began:
            expire()
        return
    handler = signal.signal(signal.SIGALRM, expire)
    outer, interval = signal.setitimer(signal.ITIMER_REAL, limit)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if outer:
            left = max(outer - (time.monotonic() - began), 1e-3)
            signal.setitimer(signal.ITIMER_REAL, left, interval)
