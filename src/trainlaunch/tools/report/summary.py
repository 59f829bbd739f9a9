"""The summary for a terminal. It stays short however large the job is."""

from __future__ import annotations

import re
import textwrap
from typing import Sequence

from trainlaunch.model.errors import duration
from trainlaunch.model.report import STAGES, Report
from trainlaunch.tools.local import metrics
from trainlaunch.tools.report.job import AlikeProcesses, ReportedJob
from trainlaunch.tools.report.life import time_spent
from trainlaunch.tools.report.words import attempt_name, lines_of, moment, printable

_HOSTS_SHOWN, _ITEMS_SHOWN, _FRAMES_SHOWN = 8, 4, 8


def summary_lines(job: ReportedJob) -> list[str]:
    paragraphs = (
        _verdict(job),
        [f"Warning: {warning}" for warning in job.warnings],
        _findings(job),
        _life(job) if job.earlier else _restarts(job),
        _time_spent(job),
        _groups("Other failures:", job.other_failures),
        _groups("Crashes that did not fail the job:", job.tolerated_crashes),
        _groups("The launcher's warnings:", job.launcher_warnings),
        _stacks(job),
        [job.description, *_hosts(job)],
        _table([[f"{name}:", text] for name, text in {**job.facts, **_checkpoints(job)}.items()]),
        _table([[f"{usage.title}:", usage.spread] for usage in job.usage]),
        metrics.describe(job.metrics),
    )
    lines = [line for paragraph in paragraphs if paragraph for line in ("", *paragraph)]
    return [printable(line) for line in lines[1:]]


def _verdict(job: ReportedJob) -> list[str]:
    lines = [job.headline]
    if cause := job.cause:
        lines = [f"{job.headline}: {cause.place}: {cause.summary}", *_indented(cause.details)]
    first, *rest = lines_of(job.word_of_sagemaker) or [""]
    return [*lines, first, *(f"  {line}" for line in rest)] if first else lines


def _findings(job: ReportedJob) -> list[str]:
    return _first_and_last([f"At {duration(f.time - job.birth)}: {f.text}" for f in job.findings])


def _restarts(job: ReportedJob) -> list[str]:
    lines = [f"{attempt_name(n)} failed: {c.place}: {c.summary}" for n, c in job.restarts]
    return _first_and_last(lines)


def _life(job: ReportedJob) -> list[str]:
    return _first_and_last([f"From {moment(s.start)} it {s.words}" for s in job.stints])


def _first_and_last(lines: list[str]) -> list[str]:
    if len(lines) > _ITEMS_SHOWN + 1:
        lines[1 : 1 - _ITEMS_SHOWN] = [f"... and {len(lines) - _ITEMS_SHOWN} more ..."]
    return lines


def _time_spent(job: ReportedJob) -> list[str]:
    if len(job.stints) < 2:
        return []
    spent = time_spent(job.stints)
    rows = [[f"  {part}", duration(seconds)] for part, seconds in spent.items()]
    return [f"Where {duration(sum(spent.values()))} went, roughly:", *_table(rows)]


def _checkpoints(job: ReportedJob) -> dict[str, str]:
    last = {checkpoint.event: checkpoint for checkpoint in job.checkpoints}
    facts = {}
    if first := last.get("resumed") or last.get("found"):
        facts["Resumed from" if first.event == "resumed" else "Found at start"] = first.path
    if written := last.get("written"):
        facts["Last saved"] = f"{written.path}, at {duration(written.time - job.birth)}"
    return facts


def _groups(title: str, groups: Sequence[AlikeProcesses]) -> list[str]:
    lines = [f"  {group.who}: {_first_line(group.text)}" for group in groups[:_ITEMS_SHOWN]]
    return [title, *lines, *_more(len(groups) - _ITEMS_SHOWN)] if groups else []


def _first_line(text: str) -> str:
    return next(iter(lines_of(text)), "")


def _stacks(job: ReportedJob) -> list[str]:
    if not job.snapshots:
        return []
    last = job.snapshots[-1]
    lines = [f"Stacks at {duration(last.time - job.start)}, innermost call last:"]
    for group in last.groups[:_ITEMS_SHOWN]:
        # The main thread's frames come first, and are indented further than what follows them.
        frames = _indented(group.text.partition("\n  A")[0])
        _, *workers = re.split(r"\n  (?=A worker process)", group.text)
        if len(frames) > _FRAMES_SHOWN:
            frames[2 : 3 - _FRAMES_SHOWN] = ["  ..."]
        if workers:
            frames += ["A worker process of it:", *_indented(workers[0].partition("\n")[2])[-3:]]
        lines += [f"  {group.who}", *(f"  {frame}" for frame in frames)]
    return [*lines, *_more(len(last.groups) - _ITEMS_SHOWN)]


def _hosts(job: ReportedJob) -> list[str]:
    reports = {report.host: report for report in job.reports}
    blamed = [job.culprit] if job.culprit else []
    shown = list(dict.fromkeys([*blamed, *job.missing[:2], *job.hosts]))[:_HOSTS_SHOWN]
    rows = [[host, *_cells(reports.get(host))] for host in job.hosts if host in shown]
    table = _table([["Host", "Result", *STAGES], *rows])
    return [*(f"  {line}" for line in table), *_more(len(job.hosts) - len(rows))]


def _cells(report: Report | None) -> list[str]:
    if not report:
        return ["no report", *("" for _ in STAGES)]
    return [report.result, *map(duration, report.seconds.values())]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _indented(text: str) -> list[str]:
    """Indents a job's text, so that it cannot pass for a line of ours."""
    return [f"  {line}" for line in lines_of(textwrap.dedent(text))]


def _more(count: int) -> list[str]:
    return [f"  ... and {count} more, which --html shows"] if count > 0 else []
