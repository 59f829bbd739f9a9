"""The main thread's loop, in which everything happens to a host's life cycles."""

from __future__ import annotations

import contextlib
import queue
import time
from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from trainlaunch.host.machine import RealMachine
    from trainlaunch.model.outcome import Outcome


class Loop:
    """Makes the calls that other threads post, one at a time, and keeps the life cycles' time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._clock = clock
        #: Added to the clock, it gives a time of day that never jumps.
        self.epoch = time.time() - clock()

    def now(self) -> float:
        return self.epoch + self._clock()

    def run(self, machine: RealMachine) -> Outcome:
        machine.lifecycle.step(self.now(), machine.lifecycle.on_begin)
        while not machine.lifecycle.outcome:
            machines, call = [*machine.launches, machine], None
            due = min(one.lifecycle.next_deadline for one in machines)
            patience = min(due - self.now(), *(one.tick_seconds for one in machines))
            with contextlib.suppress(queue.Empty):
                call = self.calls.get(timeout=max(0, patience))
            # First, so that nothing is judged on stale news of the output.
            for one in machines:
                one.lifecycle.step(self.now(), one.lifecycle.on_tick, one.tick())
            if call:
                call()
        return machine.lifecycle.outcome
