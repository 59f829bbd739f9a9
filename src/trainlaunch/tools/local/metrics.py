"""Finds a job's metrics in the lines of its log. It does no I/O."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Mapping, Sequence

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.record import Record


@dataclass(frozen=True)
class Metric(Record):
    """A regular expression whose first group is the value."""

    name: str
    pattern: re.Pattern[str]

    @classmethod
    def from_api(cls, definition: Mapping[str, str]) -> Metric:
        """Takes ``{"Name": ..., "Regex": ...}``."""
        name, regex = definition["Name"], definition["Regex"]
        try:
            pattern = re.compile(regex)
        except re.error as error:
            raise LaunchError(f"The metric {name} has the bad pattern {regex}: {error}.") from None
        if not pattern.groups:
            raise LaunchError(
                f"The metric {name} has no group in its pattern {regex}. "
                r"Put the value in brackets, as in loss=(\S+)"
            )
        return cls(name, pattern)

    def to_api(self) -> dict[str, str]:
        return {"Name": self.name, "Regex": self.pattern.pattern}

    def text_in(self, line: str) -> str | None:
        """What the line's first match captures."""
        match = self.pattern.search(line)
        if not match and re.search(r"#0[0-3][0-7]", self.pattern.pattern):
            # SageMaker's log spells a control character in octal, such as a tab as #011.
            match = self.pattern.search(re.sub("[\0-\37]", lambda c: f"#{ord(c[0]):03o}", line))
        return match[1] if match else None


class MetricTally:
    """Counts one metric's values, and keeps the last."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.count = 0
        self.last: float | None = None
        #: The last capture that was no number.
        self.misfit: str | None = None

    def add(self, line: str) -> None:
        if (text := self.metric.text_in(line)) is None:
            return
        try:
            self.last = float(text)
            self.count += 1
        except ValueError:
            self.misfit = text


def describe(tallies: Sequence[MetricTally]) -> list[str]:
    """A line for each metric that has values, and a warning about the others."""
    width = max((len(tally.metric.name) for tally in tallies), default=0)
    lines = [
        f"{tally.metric.name:{width}}  {tally.last:<12.8g}  "
        + (f"the last of {tally.count} values" if tally.count > 1 else "the only value")
        for tally in tallies
        if tally.count
    ]
    lines += [
        f"Warning: the metric {tally.metric.name} captured {tally.misfit[:40]!r}, "
        "which is no number."
        for tally in tallies
        if tally.misfit is not None
    ]
    if unseen := [t.metric.name for t in tallies if not t.count and t.misfit is None]:
        lines.append(f"Warning: these metrics never matched: {', '.join(unseen)}")
    return lines
