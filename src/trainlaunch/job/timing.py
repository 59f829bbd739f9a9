"""Where this process's time went."""

from __future__ import annotations

import sys
import time

WAITING, FETCHING, INSTALLING, RUNNING = "waiting for hosts", "fetching", "installing", "running"


class Clock:
    def __init__(self) -> None:
        self.spent = dict.fromkeys((WAITING, FETCHING, INSTALLING, RUNNING), 0.0)
        self._activity: str | None = None
        self._since = 0.0

    def begin(self, activity: str | None) -> None:
        now = time.monotonic()
        if self._activity:
            self.spent[self._activity] += now - self._since
        self._activity, self._since = activity, now

    def reassign(self, activity: str, seconds: float) -> None:
        """A training module stages the code while, to us, it is running."""
        self.spent[RUNNING] -= seconds
        self.spent[activity] += seconds

    def __str__(self) -> str:
        import resource

        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        megabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e6
        times = ", ".join(f"{max(0, seconds):.1f} s {name}" for name, seconds in self.spent.items())
        return f"Time: {times}. Peak memory: {megabytes:.0f} MB in the largest process"


clock = Clock()
