"""Hands stops, and requests for the stacks, to the running jobs.

Only processes that are ours call ``install``. A library call leaves the caller's handlers alone.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Callable, Iterator, Sequence

#: The signals that stop a job, until its platform has said which do.
USUAL_STOPS = (signal.SIGTERM, signal.SIGINT)
#: A platform may stop a job by these too. Otherwise they are logged, and do nothing.
OTHERS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
#: It may also stop a job by this, which otherwise tells only of a terminal's new size.
RESIZE = signal.SIGWINCH
#: Asks for the ranks' stacks.
INSPECT = signal.SIGQUIT
_ECHO_SECONDS = 1

_stops: Sequence[int] = USUAL_STOPS
_listeners: list[Callable[[int], None]] = []
#: Each stop, and when it came.
_received: list[tuple[int, float]] = []
_process_with_jobs: int | None = None


def install() -> None:
    """Handles the usual stops."""
    for number in USUAL_STOPS:
        signal.signal(number, _handle)
    signal.pthread_sigmask(
        signal.SIG_UNBLOCK, set(signal.valid_signals()) - {*OTHERS, RESIZE, INSPECT}
    )


def install_all(stops: Sequence[int]) -> None:
    """Handles the other signals too, once the platform has said which of all are stops."""
    global _stops
    _stops = stops
    for number in {*OTHERS, INSPECT, *stops}:
        # A script must still inherit what nohup has set.
        if signal.getsignal(number) != signal.SIG_IGN or number in (*stops, INSPECT):
            signal.signal(number, _handle)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def is_stop(number: int) -> bool:
    return number in _stops


def _handle(number: int, frame: object) -> None:
    if is_stop(number):
        _received.append((number, time.monotonic()))
        if _process_with_jobs != os.getpid():
            # No job has started, or this is a fork: there is nothing to give time to.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
    for listener in list(_listeners):
        listener(number)


def first_stop() -> int:
    """The first stop's signal, or 0 if none has come."""
    return _received[0][0] if _received else 0


def stopped_at() -> float | None:
    return _received[0][1] if _received else None


def await_second_stop(seconds: float) -> None:
    """Returns on this process's second stop, or after that long."""
    began = time.monotonic()
    while time.monotonic() < began + seconds:
        # A wrapper may pass on a signal that its whole group has had.
        if any(at > min(began, _received[0][1] + _ECHO_SECONDS) for _, at in _received[1:]):
            return
        time.sleep(0.05)


def was_interrupted_by_hand() -> bool:
    return any(number == signal.SIGINT for number, _ in _received)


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
