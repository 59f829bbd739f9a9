"""The samples of all hosts, as one trace for each task, GPU or disk. It does no I/O."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import Callable, Iterator, Mapping, Sequence

from trainlaunch.model.errors import size_in_words
from trainlaunch.model.record import Record
from trainlaunch.model.report import Report
from trainlaunch.tools.report.words import by_number, listed

_LEAST_SHARE = 0.15


@dataclass(frozen=True)
class Measure(Record):
    """One kind of measurement, such as memory."""

    #: The field of a sample.
    key: str
    title: str
    #: What it is measured for: "task", "GPU" or "folder".
    subject: str
    #: What sums a trace up: "mean", "peak" or "least".
    figure: str
    in_words: Callable[[float], str]
    #: Whether a low value is the one to worry about.
    low_is_bad: bool
    #: A smaller difference between two figures is noise.
    least_gap: float


MEASURES = (
    Measure("cores", "Busy cores", "task", "mean", "{:.2f}".format, True, least_gap=0.1),
    Measure("memory", "Memory", "task", "peak", size_in_words, False, least_gap=5e7),
    Measure("gpu_percent", "GPU use", "GPU", "mean", "{:.0f}%".format, True, least_gap=10),
    Measure("gpu_memory", "GPU memory", "GPU", "peak", size_in_words, False, least_gap=5e7),
    Measure("free", "Free space", "folder", "least", size_in_words, True, least_gap=0),
)


@dataclass(frozen=True)
class Trace(Record):
    """One task's, GPU's or disk's values over time."""

    host: str
    #: Such as "rank 3" or "GPU 0".
    name: str
    #: Seconds since the job's start. The value is NaN where the task did not run.
    times: Sequence[float]
    values: Sequence[float]
    figure: float

    @property
    def label(self) -> str:
        return f"{self.host} {self.name}"


@dataclass(frozen=True)
class Usage(Record):
    """All traces of one measure."""

    measure: Measure
    #: At least one, in the order of hosts and names.
    traces: Sequence[Trace]

    @property
    def title(self) -> str:
        return f"{self.measure.title}, {self.measure.figure}"

    @property
    def direction(self) -> str:
        return "lowest" if self.measure.low_is_bad else "highest"

    @property
    def worst(self) -> Trace:
        return (min if self.measure.low_is_bad else max)(self.traces, key=lambda t: t.figure)

    @property
    def outliers(self) -> list[Trace]:
        """The worst and its equals, if they are few and stand clear of the rest.

        Ranks that wait for a slow one use few cores, so those must be fewer than half.
        """
        worst, usual = self.worst.figure, statistics.median(t.figure for t in self.traces)
        gap = abs(worst - usual)
        found = [trace for trace in self.traces if abs(trace.figure - worst) <= gap / 4]
        is_clear = gap > max(self.measure.least_gap, _LEAST_SHARE * usual)
        are_few = 2 * len(found) + (self.measure.key == "cores") <= len(self.traces)
        return found if is_clear and are_few else []

    @property
    def spread(self) -> str:
        """The figure to worry about, beside the usual one."""
        say, subject = self.measure.in_words, self.measure.subject
        worst, figures = self.worst, sorted(trace.figure for trace in self.traces)
        # Different disks have nothing in common.
        if len(self.traces) == 1 or subject == "folder":
            alike = (t for t in self.traces if say(t.figure) == say(worst.figure))
            hosts = listed(trace.host for trace in alike if trace.name == worst.name)
            return f"{say(worst.figure)} ({hosts} {worst.name})"
        if outliers := self.outliers:
            names = listed(trace.label for trace in outliers)
            median = say(statistics.median(figures))
            return f"median {median}, {self.direction} {say(worst.figure)} ({names})"
        return (
            " to ".join(dict.fromkeys((say(figures[0]), say(figures[-1])))) + f" for each {subject}"
        )


def usage_of(reports: Sequence[Report], start: float) -> list[Usage]:
    """The usage of each measure of which there are samples."""
    found = (
        Usage(measure, [trace for report in reports for trace in _traces(report, measure, start)])
        for measure in MEASURES
    )
    return [usage for usage in found if usage.traces]


def _traces(report: Report, measure: Measure, start: float) -> Iterator[Trace]:
    samples = report.samples
    if measure.subject == "GPU":
        samples = tuple(sample for sample in samples if getattr(sample, measure.key))
    tables: list[Mapping[str, float]] = [getattr(sample, measure.key) for sample in samples]
    times = [sample.time - start for sample in samples]
    weights = [sample.seconds for sample in samples]
    if measure.subject == "GPU":
        # GPUs are read less often, so a reading stands for the time since the one before.
        weights[1:] = [later - earlier for earlier, later in zip(times, times[1:])]
    for key in sorted({key for table in tables for key in table}, key=by_number):
        values = [table.get(key, math.nan) for table in tables]
        name = f"GPU {key}" if measure.subject == "GPU" else key
        yield Trace(report.host, name, times, values, _figure(measure, values, weights))


def _figure(measure: Measure, values: Sequence[float], weights: Sequence[float]) -> float:
    known = [(v, max(weight, 1e-3)) for v, weight in zip(values, weights) if not math.isnan(v)]
    if measure.figure == "mean":
        return sum(v * weight for v, weight in known) / sum(weight for _, weight in known)
    return (max if measure.figure == "peak" else min)(value for value, _ in known)
