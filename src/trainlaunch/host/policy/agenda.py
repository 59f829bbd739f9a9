"""What the parts of the policy share: the time, timers, open requests and the actions so far."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Hashable, TypeVar, cast

from trainlaunch.cluster.messages import ToCoordinator
from trainlaunch.host.policy.actions import Action, Log, Query, Request, Send

T = TypeVar("T")


class Agenda:
    def __init__(self) -> None:
        self.now = 0.0
        self._actions: list[Action] = []
        self._timers: dict[Hashable, tuple[float, Callable[[], None]]] = {}
        self._requests: dict[int, Callable[[Any], None]] = {}
        self._ids = itertools.count()

    @property
    def next_deadline(self) -> float:
        return min((time for time, _ in self._timers.values()), default=math.inf)

    def do(self, action: Action) -> None:
        self._actions.append(action)

    def send(self, message: ToCoordinator) -> None:
        self.do(Send(message))

    def log(self, level: int, text: str) -> None:
        self.do(Log(level, text))

    def ask(self, query: Query[T], then: Callable[[T], None]) -> None:
        request = Request(next(self._ids), cast("Query[object]", query))
        self._requests[request.id] = then
        self.do(request)

    def reply(self, request: int, result: object) -> None:
        if then := self._requests.pop(request, None):
            then(result)

    def after(self, seconds: float, key: Hashable, then: Callable[[], None]) -> None:
        """Replaces any timer with that key."""
        self._timers[key] = self.now + seconds, then

    def cancel(self, key: Hashable) -> None:
        self._timers.pop(key, None)

    def forget_pending(self) -> None:
        """No timer that is set will fire, and no reply that is still out will count."""
        self._timers.clear()
        self._requests.clear()

    def run_due_timers(self) -> None:
        while self.next_deadline <= self.now:
            key = min(self._timers, key=lambda key: self._timers[key][0])
            self._timers.pop(key)[1]()

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions
