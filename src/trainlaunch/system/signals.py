"""Hands stops, and requests for the stacks, to the running jobs.

Only processes that are ours call ``install``. A library call leaves the caller's handlers alone.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Callable, Iterator

SIGNALS = (signal.SIGTERM, signal.SIGINT)
#: Asks for the ranks' stacks.
INSPECT = signal.SIGQUIT

_listeners: list[Callable[[int], None]] = []
#: Each signal, and when it came.
_received: list[tuple[int, float]] = []
_process_with_jobs: int | None = None


def install(when_idle: Callable[[int], None] | None = None) -> None:
    """``when_idle`` gets a stop that comes while no job is running."""
    owner = os.getpid()

    def handle(number: int, frame: object) -> None:
        _received.append((number, time.monotonic()))
        if when_idle and not _listeners and os.getpid() == owner:
            when_idle(number)
        elif _process_with_jobs != os.getpid():
            # No job has started, or this is a fork: there is nothing to give time to.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        for listener in list(_listeners):
            listener(number)

    for number in SIGNALS:
        signal.signal(number, handle)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def install_inspection() -> None:
    def handle(number: int, frame: object) -> None:
        for listener in list(_listeners):
            listener(number)

    signal.signal(INSPECT, handle)


def stopped_at() -> float | None:
    return _received[0][1] if _received else None


@contextlib.contextmanager
def forwarded_to(listener: Callable[[int], None]) -> Iterator[None]:
    global _process_with_jobs
    _process_with_jobs = os.getpid()
    _listeners.append(listener)
    try:
        if _received:
            listener(_received[0][0])
        yield
    finally:
        _listeners.remove(listener)
