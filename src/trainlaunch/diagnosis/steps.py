"""Reads how far a script has come from what it prints, and notices when its steps get slower."""

from __future__ import annotations

import collections
import re
from statistics import median

from trainlaunch.model.profile import MOST_STEPS_OF_A_SET_UP, StepCount

_NAMED = re.compile(r"(?i)\b(?:global_)?(step|iter|iteration|batch)\b['\"]?[ :=#\[]*(\d{1,12})\b")
_BAR = re.compile(r"(?<![\d.])(\d{1,12})/(\d{1,12}) \[")
# Bars that count something else than steps.
_OF_A_START = re.compile(r"(?i:load|fetch|filter|generat|tokeni|writ|sav)|\bMap\b")
_UNITS_OF_A_START = ("examples/s]", "B/s]")
# A pace is that of so many intervals between counts, and of at least so long.
_INTERVALS, _SECONDS = 4, 15
_MUCH_SLOWER = 1.5
_MOST_COUNTERS = 8


def step_in(line: str, time: float) -> StepCount | None:
    """The count in one line of output, or in one redraw of a progress bar."""
    if found := _BAR.search(line):
        if _OF_A_START.search(line, 0, found.start()) or line.rstrip().endswith(_UNITS_OF_A_START):
            return None
        return StepCount(f"of {found[2]}", int(found[1]), time)
    found = _NAMED.search(line)
    return StepCount(found[1].lower(), int(found[2]), time) if found else None


def is_of_training(step: StepCount) -> bool:
    """A bar or a batch may count anything, and a few steps may be those of a set-up."""
    return step.counter in ("step", "iter", "iteration") and step.number > MOST_STEPS_OF_A_SET_UP


class _Intervals:
    """The intervals between the values of one counter, since it last began anew."""

    def __init__(self, first: StepCount) -> None:
        self.last = first
        #: The seconds that a step has taken at first, once that is known.
        self.at_first = 0.0
        #: Each has its length, and the seconds for each of its steps.
        self.intervals: collections.deque[tuple[float, float]] = collections.deque()

    def add(self, step: StepCount) -> list[float]:
        """Gives the seconds for a step in each of the latest intervals, once there are enough."""
        seconds = step.time - self.last.time
        self.intervals.append((seconds, seconds / (step.number - self.last.number)))
        self.last = step
        while len(self.intervals) > _INTERVALS and self._span(skip=1) >= _SECONDS:
            self.intervals.popleft()
        is_enough = len(self.intervals) >= _INTERVALS and self._span() >= _SECONDS
        return [pace for _, pace in self.intervals] if is_enough else []

    def _span(self, skip: int = 0) -> float:
        return sum(seconds for seconds, _ in list(self.intervals)[skip:])


class Pace:
    """Compares the pace of each of one host's counters with what it was at first."""

    def __init__(self) -> None:
        self._counts: dict[str, _Intervals] = {}
        #: The last step has settled a counter's first pace.
        self.is_new = False

    def add(self, step: StepCount) -> tuple[float, float] | None:
        """Gives the seconds for a step now and at first, if every latest interval is far slower."""
        count, self.is_new = self._counts.get(step.counter), False
        if count and step.number == count.last.number:
            return None
        # A count that begins anew may be that of another model.
        if not count or step.number < count.last.number or step.time <= count.last.time:
            self._counts.pop(step.counter, None)
            self._counts = dict(list(self._counts.items())[1 - _MOST_COUNTERS :])
            self._counts[step.counter] = _Intervals(step)
            return None
        if not (paces := count.add(step)):
            return None
        if not count.at_first:
            count.at_first, self.is_new = median(paces), True
        is_slower = min(paces) >= _MUCH_SLOWER * count.at_first
        return (median(paces), count.at_first) if is_slower else None
