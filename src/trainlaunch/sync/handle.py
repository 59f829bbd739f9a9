"""The launcher's hold on a running sync, and the deadlines of its last sweep."""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
import time
from dataclasses import dataclass
from typing import Callable

from trainlaunch.model.record import Record
from trainlaunch.sync.account import Account
from trainlaunch.sync.helper import Helper
from trainlaunch.sync.reports import Target

log = logging.getLogger("trainlaunch")


@dataclass(frozen=True)
class _Limits(Record):
    stalled: float
    total: float


_AFTER_SUCCESS = _Limits(stalled=60, total=1800)
_OTHERWISE = _Limits(stalled=20, total=600)
# After a stop, the losses must be listed before the platform kills the host.
_SECONDS_TO_LIST, _SHORTEST_SWEEP = 4, 5
_TICK = 0.05


class Sync:
    def __init__(self, target: Target) -> None:
        output_dir = os.path.dirname(target.directory)
        self._results = [os.path.join(output_dir, name) for name in ("success", "failure")]
        self._account = Account(target.directory, target.prefix)
        self._helper = Helper(target, self._account)
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._sweep_began: float | None = None
        self._ended = False
        atexit.register(self._finish_at_exit)

    def join(self, timeout: float | None = None) -> None:
        """Returns once ``success`` or ``failure`` exists, and the last sweep is over."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self._sweep_began is None and not any(map(os.path.exists, self._results)):
            if time.monotonic() >= deadline:
                return
            time.sleep(_TICK)
        while not self._advance(_AFTER_SUCCESS, math.inf) and time.monotonic() < deadline:
            self._helper.wait(_TICK)

    def finish(
        self,
        *,
        succeeded: bool,
        stopped_at: Callable[[], float | None] = lambda: None,
        seconds_until_kill: float = 120,
    ) -> None:
        """Uploads what is left, within a deadline, and logs what could not be uploaded."""

        def killed_at() -> float:
            return math.inf if (stop := stopped_at()) is None else stop + seconds_until_kill

        while not self._advance(_AFTER_SUCCESS if succeeded else _OTHERWISE, killed_at()):
            self._helper.wait(_TICK)

    def _finish_at_exit(self) -> None:
        """The helper ends with us, even if a library's caller never joins it."""
        if os.getpid() == self._owner:
            self.finish(succeeded=False)

    def _advance(self, limits: _Limits, killed_at: float) -> bool:
        """Starts, checks or ends the sweep, and says whether it is over."""
        with self._lock:
            if self._ended:
                return True
            if self._sweep_began is None:
                self._sweep_began = time.monotonic()
                self._helper.sweep()
            if self._helper.wait(0):
                death = self._helper.death
                self._end(f"the uploader died: {death}" if death else "it was still being written")
            elif overdue := self._overdue(self._sweep_began, limits, killed_at):
                log.warning("Giving up on intermediate output: %s", overdue)
                self._end(overdue)
            return self._ended

    def _overdue(self, began: float, limits: _Limits, killed_at: float) -> str | None:
        now = time.monotonic()
        if now - max(began, self._account.last_progress) > limits.stalled:
            return f"no upload succeeded for {limits.stalled} s"
        if now - began > limits.total:
            return f"the {limits.total} s for the last uploads ran out"
        if now > max(killed_at - _SECONDS_TO_LIST, began + _SHORTEST_SWEEP):
            return "the stop's time ran out"
        return None

    def _end(self, default_reason: str) -> None:
        self._ended = True
        atexit.unregister(self._finish_at_exit)
        self._helper.close()
        self._account.close(default_reason)
