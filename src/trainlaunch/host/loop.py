"""One queue of events and one loop, in which every wait gives way to the verdict."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from typing import Callable, TypeVar

from trainlaunch.model.outcome import Outcome

log = logging.getLogger("trainlaunch")

T = TypeVar("T")

_REMINDER_SECONDS = 30


class Decided(Exception):
    """The verdict came while we were waiting for something else."""


class EventLoop:
    def __init__(self, events: queue.SimpleQueue[object]) -> None:
        self.verdict: Outcome | None = None
        self._events = events
        self._timers: dict[object, threading.Timer] = {}

    def post(self, event: object) -> None:
        """Safe in any thread, and in a signal handler."""
        self._events.put(event)

    def wait_until(self, condition: Callable[[], object], what: Callable[[], str] = str) -> None:
        """Handle events until the condition holds. Raises Decided if the verdict comes first."""
        began = reminded = time.monotonic()
        while not self.verdict:
            if condition():
                return
            now = time.monotonic()
            patience = self._tick(now)
            if now - reminded >= _REMINDER_SECONDS:
                reminded = now
                if awaited := what():
                    log.info("Waiting for %s (%d s so far)", awaited, now - began)
            try:
                # Python runs signal handlers only in the main thread, and only once it wakes.
                event = self._events.get(timeout=max(0, min(0.25, patience)))
            except queue.Empty:
                continue
            self._handle(event)
        raise Decided

    def await_verdict(self) -> None:
        """For when we have already failed: whatever else goes wrong is beside the point."""
        while not self.verdict:
            with contextlib.suppress(Exception):
                self.wait_until(bool)

    def call(self, function: Callable[[], T], what: Callable[[], str] = str) -> T:
        """Run something slow in a thread, and go on obeying stops and other hosts' failures."""
        results: list[T] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                results.append(function())
            except BaseException as error:
                errors.append(error)
            self.post(None)

        threading.Thread(target=run, daemon=True).start()
        self.wait_until(lambda: results or errors, what)
        if errors:
            raise errors[0]
        return results[0]

    def _after(self, seconds: float, key: object, call: Callable[[T], None], argument: T) -> None:
        timer = threading.Timer(seconds, call, [argument])
        self._timers[key], timer.daemon = timer, True
        timer.start()

    def _cancel(self, *keys: object) -> None:
        for key in keys:
            if timer := self._timers.pop(key, None):
                timer.cancel()

    def _tick(self, now: float) -> float:
        """Called before each wait. Returns the most seconds that it may take."""
        raise NotImplementedError

    def _handle(self, event: object) -> None:
        raise NotImplementedError
