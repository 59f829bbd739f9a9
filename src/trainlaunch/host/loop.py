"""The loop around the policy. It decides nothing, and is given its clock and its executor."""

from __future__ import annotations

import collections
import contextlib
import queue
import time
from typing import Callable, Protocol

from trainlaunch.host.policy.actions import Action, Finish
from trainlaunch.host.policy.events import Begin, Tick
from trainlaunch.host.policy.host import HostPolicy
from trainlaunch.model.outcome import Outcome

# Python runs signal handlers only in the main thread, and only once that wakes.
_TICK_SECONDS = 0.5


class Performer(Protocol):
    def perform(self, action: Action, now: float) -> list[object]: ...

    def tick(self, epoch: float) -> Tick: ...


class Events(Protocol):
    def get(self, *, timeout: float) -> object: ...


def run_host(
    policy: HostPolicy,
    events: Events,
    executor: Performer,
    clock: Callable[[], float] = time.monotonic,
) -> Outcome:
    # The policy's time reads as the time of day, but never jumps.
    epoch = time.time() - clock()
    due: collections.deque[object] = collections.deque([Begin()])
    while True:
        while due:
            now = epoch + clock()
            for action in policy.handle(due.popleft(), now):
                if isinstance(action, Finish):
                    return action.outcome
                due += executor.perform(action, now)
        patience = min(_TICK_SECONDS, policy.next_deadline - epoch - clock())
        with contextlib.suppress(queue.Empty):
            due.append(events.get(timeout=max(0, patience)))
        # First, so that no event is judged on stale news of the output.
        due.appendleft(executor.tick(epoch))
