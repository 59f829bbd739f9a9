"""What the page's sections hold: timelines, charts, and a table for each host."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Mapping, Sequence

from trainlaunch.model import outcome
from trainlaunch.model.errors import counted
from trainlaunch.model.record import Record
from trainlaunch.model.report import Report, ReportedAttempt, ReportedCause, ReportedProcess
from trainlaunch.tools.report import plots
from trainlaunch.tools.report.curves import Curves
from trainlaunch.tools.report.job import ReportedJob
from trainlaunch.tools.report.usage import Measure, Trace
from trainlaunch.tools.report.words import by_number, listed

# Of a job with more attempts, the first and the last are shown.
_ATTEMPTS_SHOWN = 20
_MOST_REMARKED = 4
# The clocks of the hosts and of the log may differ by this much.
_SLACK_SECONDS = 60


@dataclass(frozen=True)
class Bar(Record):
    """One activity in a timeline."""

    activity: str
    seconds: float
    #: In percent of the attempt's time.
    left: float
    width: float


@dataclass(frozen=True)
class Lane(Record):
    """One host's row in a timeline."""

    bars: Sequence[Bar]
    #: Where the failure that ended the attempt was found, if it is this host's.
    mark: float | None


@dataclass(frozen=True)
class Timeline(Record):
    """One attempt, on all hosts."""

    number: int
    cause: ReportedCause | None
    #: Seconds since the job's start.
    start: float
    seconds: float
    lanes: Mapping[str, Lane]


@dataclass(frozen=True)
class Panel(Record):
    """A chart with its title."""

    title: str
    note: str
    chart: plots.Chart | None


@dataclass(frozen=True)
class Cell(Record):
    """A figure in a table, with its course."""

    figure: str
    sparkline: str


@dataclass(frozen=True)
class HostTables(Record):
    """One host's section of the page."""

    report: Report
    is_blamed: bool
    #: By subject, by the name of the task, GPU or folder, and by the column's title.
    tables: Mapping[str, Mapping[str, Mapping[str, Cell]]]
    #: The processes of the last attempt, and how each ended.
    endings: Sequence[tuple[str, str]]


def timelines(job: ReportedJob) -> list[Timeline]:
    numbers = [n for n, own in job.attempts.items() if any(a.timeline for a in own.values())]
    if len(numbers) > _ATTEMPTS_SHOWN:
        del numbers[_ATTEMPTS_SHOWN // 2 : -_ATTEMPTS_SHOWN // 2]
    return [_timeline(job, number) for number in numbers]


def _timeline(job: ReportedJob, number: int) -> Timeline:
    attempts, cause = job.attempts[number], job.cause_of(number)
    spans = [span for attempt in attempts.values() for span in attempt.timeline]
    start = min(span.start for span in spans)
    seconds = max(max(span.end for span in spans) - start, 1e-3)

    def percent(time: float) -> float:
        return round(100 * min(max((time - start) / seconds, 0), 1), 2)

    def lane(host: str, attempt: ReportedAttempt) -> Lane:
        bars = [
            Bar(s.activity, s.end - s.start, percent(s.start), percent(start + s.end - s.start))
            for s in attempt.timeline
        ]
        if not (attempt.cause and attempt.cause.culprit == host):
            return Lane(bars, None)
        found = (f for f in job.failures if f.attempt == number and f.is_same(attempt.cause))
        return Lane(bars, next((percent(failure.time) for failure in found), None))

    lanes = {host: lane(host, attempt) for host, attempt in attempts.items()}
    return Timeline(number, cause, start - job.start, seconds, lanes)


def metric_panels(job: ReportedJob) -> list[Panel]:
    return [
        Panel(curves.metric.name, _metric_note(curves), _metric_chart(job, curves))
        for curves in job.metrics
    ]


def _metric_note(curves: Curves) -> str:
    notes = (
        [f"{counted(curves.count, 'value')}, the last {curves.last:.8g}."] if curves.count else []
    )
    values = (value for own in curves.values.values() for value in own)
    if undrawn := sum(not math.isfinite(value) for value in values):
        notes.append(f"Not drawn: {undrawn:,} NaN or infinite.")
    if curves.misfit is not None:
        notes.append(f"It captured {curves.misfit[:40]!r}, which is no number.")
    return " ".join(notes) or "No line of the log matched."


def _metric_chart(job: ReportedJob, curves: Curves) -> plots.Chart | None:
    if not (values := curves.values):
        return None
    names = sorted(values, key=by_number)
    ends = [values[name][-1] for name in names if math.isfinite(values[name][-1])]
    extremes = {min(ends, default=0): "ends lowest", max(ends, default=0): "ends highest"}
    remarks = {end: remark for end, remark in extremes.items() if ends.count(end) == 1}
    lines = [
        plots.Line(n, range(1, len(values[n]) + 1), values[n], remarks.get(values[n][-1], ""))
        for n in names
    ]
    times = [time for own in curves.times.values() for time in own]
    if not all(map(math.isfinite, times)):
        return plots.in_order(lines)
    first, last = min(times), max(times)
    # A log's times may be of another zone.
    is_ours = job.birth - _SLACK_SECONDS < first and last < job.end + _SLACK_SECONDS
    start, end = (job.birth, max(job.end, last)) if is_ours else (first, last)
    timed = [line.replace(x=[time - start for time in curves.times[line.label]]) for line in lines]
    restarts = [stint.start - start for stint in job.stints[1:]] if is_ours else []
    return plots.over_time(
        timed, end - start, restarts, None, "start" if is_ours else "first value"
    )


def usage_panels(job: ReportedJob) -> list[Panel]:
    restarts = [timeline.start for timeline in timelines(job) if timeline.number]
    cause = job.cause or next((cause for _, cause in reversed(job.restarts)), None)
    panels = []
    for usage in job.usage:
        if usage.measure.subject == "folder":
            continue
        remarks = {trace.label: usage.direction for trace in usage.outliers[:_MOST_REMARKED]}
        lines = [
            _line(trace).replace(
                remark=remarks.get(trace.label, ""),
                is_blamed=bool(cause and trace.label == cause.place),
            )
            for trace in usage.traces
        ]
        chart = plots.over_time(lines, job.seconds, restarts, usage.measure.in_words)
        note = f"{usage.measure.figure.capitalize()} over time: {usage.spread}"
        panels.append(Panel(usage.measure.title, note, chart))
    return panels


def host_tables(job: ReportedJob) -> list[HostTables]:
    tables: dict[str, dict[str, dict[str, dict[str, Cell]]]] = {r.host: {} for r in job.reports}
    for usage in job.usage:
        # One scale for the whole job, so that any two can be compared.
        top = max(max(filter(math.isfinite, trace.values)) for trace in usage.traces)
        for trace in usage.traces:
            rows = tables[trace.host].setdefault(usage.measure.subject, {})
            rows.setdefault(trace.name, {})[usage.title] = _cell(job, usage.measure, trace, top)
    return [
        HostTables(
            report,
            job.culprit == report.host,
            tables[report.host],
            _endings(report),
        )
        for report in job.reports
    ]


def _line(trace: Trace) -> plots.Line:
    return plots.Line(trace.label, trace.times, trace.values)


def _cell(job: ReportedJob, measure: Measure, trace: Trace, top: float) -> Cell:
    path = plots.sparkline(_line(trace), job.seconds, top, keep_peaks=measure.figure == "peak")
    return Cell(measure.in_words(trace.figure), path)


def _endings(report: Report) -> list[tuple[str, str]]:
    if not report.attempts:
        return []
    last = report.attempts[-1]
    failed = {f.rank for f in report.failures if (f.host, f.attempt) == (report.host, last.number)}
    alike: dict[str, list[str]] = {}
    for process in last.processes:
        name = process.name if process.rank is None else f"rank {process.rank}"
        has_failed = process.rank is not None and process.rank in failed
        alike.setdefault(_ending(process, has_failed), []).append(name)
    return [(listed(names), ending) for ending, names in alike.items()]


def _ending(process: ReportedProcess, has_failed: bool) -> str:
    if process.killed:
        # A rank that has raised an exception is not waited for.
        return "failed" if has_failed else "ended by the launcher"
    if process.status is None:
        return "not seen to end"
    return outcome.in_words(process.status).replace("was ", "")
