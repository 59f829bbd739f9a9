"""The launcher's hold on a running sync, and the deadlines of its last sweep."""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
import time
from typing import Callable, NamedTuple

from trainlaunch.sync.account import Account
from trainlaunch.sync.helper import Helper

log = logging.getLogger("trainlaunch")


class _Limits(NamedTuple):
    stalled: float
    total: float


_AFTER_SUCCESS = _Limits(stalled=60, total=1800)
_OTHERWISE = _Limits(stalled=20, total=600)
# SageMaker kills the container 120 s after a stop, and the losses must be listed before that.
_SECONDS_AFTER_STOP, _FEWEST_SECONDS = 116, 5
_TICK = 0.05


class Sync:
    def __init__(
        self, directory: str, prefix: str, region: str | None, endpoint: str | None
    ) -> None:
        self._results = [
            os.path.join(os.path.dirname(directory), name) for name in ("success", "failure")
        ]
        self._account = Account(directory, prefix)
        self._helper = Helper(
            {"directory": directory, "prefix": prefix, "region": region, "endpoint": endpoint},
            self._account,
        )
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
        while not self._advance(_AFTER_SUCCESS, None) and time.monotonic() < deadline:
            self._helper.wait(_TICK)

    def finish(
        self, *, succeeded: bool, stopped_at: Callable[[], float | None] = lambda: None
    ) -> None:
        """Upload what is left, within a deadline, and log what could not be uploaded."""
        while not self._advance(_AFTER_SUCCESS if succeeded else _OTHERWISE, stopped_at()):
            self._helper.wait(_TICK)

    def _finish_at_exit(self) -> None:
        """The helper ends with us, even if a library's caller never joins it."""
        if os.getpid() == self._owner:
            self.finish(succeeded=False)

    def _advance(self, limits: _Limits, stopped_at: float | None) -> bool:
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
            elif overdue := self._overdue(self._sweep_began, limits, stopped_at):
                log.warning("Giving up on intermediate output: %s", overdue)
                self._end(overdue)
            return self._ended

    def _overdue(self, began: float, limits: _Limits, stopped_at: float | None) -> str | None:
        now = time.monotonic()
        if now - max(began, self._account.last_progress) > limits.stalled:
            return f"no upload succeeded for {limits.stalled} s"
        if now - began > limits.total:
            return f"the {limits.total} s for the last uploads ran out"
        killed_soon = stopped_at is not None and now - stopped_at > _SECONDS_AFTER_STOP
        return "the stop's time ran out" if killed_soon and now - began > _FEWEST_SECONDS else None

    def _end(self, usual_reason: str) -> None:
        self._ended = True
        atexit.unregister(self._finish_at_exit)
        self._helper.close()
        self._account.close(usual_reason)
