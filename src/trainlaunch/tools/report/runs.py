"""Sorts the reports that lie in one place into the runs that have written them. It does no I/O."""

from __future__ import annotations

from typing import Iterable, Sequence, Tuple

from trainlaunch.model.report import Report
from trainlaunch.tools.report.words import by_number

#: The reports of one start of a job, one for each host at most.
Run = Tuple[Report, ...]


def runs_of(reports: Iterable[Report]) -> list[Run]:
    """The latest run comes first. A host's final report replaces its running one."""
    newest = {
        (report.job_name, report.host, report.start): report
        for report in sorted(reports, key=lambda report: (bool(report.outcome), report.end))
    }
    left, runs = sorted(newest.values(), key=lambda report: -report.end), []
    while left:
        runs.append(run := _latest_run(left))
        left = [report for report in left if not any(report is taken for taken in run)]
    return runs


def _latest_run(latest_first: Sequence[Report]) -> Run:
    latest = latest_first[0]
    job = latest.job_name, set(latest.hosts)
    alike = [report for report in latest_first if (report.job_name, set(report.hosts)) == job]
    own = {report.host: report for report in reversed(alike)}
    older = [report for report in alike if own[report.host] is not report]
    # A host that wrote nothing in this run still has its report of the one before.
    kept = [r for r in own.values() if r is latest or not any(overlap(r, old) for old in older)]
    return tuple(sorted(kept, key=lambda report: by_number(report.host)))


def overlap(one: Report, other: Report) -> bool:
    return one.start <= other.end and other.start <= one.end


def life_of(runs: Sequence[Run]) -> list[Run]:
    """The latest run and those that it has continued, the earliest first."""
    life = [runs[0]]
    for run in runs[1:]:
        if run[0].job_name == life[0][0].job_name:
            if not _is_continued(run, by=life[0]):
                break
            life.insert(0, run)
    return life


def _is_continued(run: Run, *, by: Run) -> bool:
    """After a failure of its own, the next run may be of other code, and start afresh."""
    causes = [report.cause for report in run if report.cause]
    if any(not report.outcome or report.outcome.stopped for report in run):
        return True
    has_resumed = any(one.event != "written" for report in by for one in report.checkpoints)
    return bool(causes) and (has_resumed or any(cause.phase == "link" for cause in causes))
