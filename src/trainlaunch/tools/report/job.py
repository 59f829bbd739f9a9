"""The whole job, put together from the reports of its hosts. It does no I/O."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Iterable, Sequence

from trainlaunch.model.errors import counted, duration
from trainlaunch.model.record import Record
from trainlaunch.model.report import (
    Report,
    ReportedAttempt,
    ReportedCause,
    ReportedFailure,
    ReportedStacks,
)
from trainlaunch.tools.report.curves import Curves
from trainlaunch.tools.report.usage import Usage, usage_of
from trainlaunch.tools.report.words import by_number, listed, moment


@dataclass(frozen=True)
class AlikeProcesses(Record):
    """The processes, on any hosts, that had equal stacks or equal failures."""

    text: str
    #: Each is a host, and a name such as "rank 3", which is empty for the host itself.
    members: tuple[tuple[str, str], ...]

    @property
    def who(self) -> str:
        ranks = [(host, name) for host, name in self.members if name]
        places = [listed(host for host, name in self.members if not name)]
        if ranks:
            hosts, names = zip(*ranks)
            places.append(f"{listed(names)} on {listed(hosts)}")
        return "; ".join(filter(None, places))


@dataclass(frozen=True)
class Snapshot(Record):
    """The stacks that the hosts took together, the smallest group first."""

    attempt: int
    time: float
    groups: tuple[AlikeProcesses, ...]


@dataclass(frozen=True)
class FinishedJob(Record):
    """A job that has ended, as the reports of all its hosts tell it."""

    #: At least one.
    reports: Sequence[Report]
    #: What SageMaker says, if it was asked.
    status: str = ""
    failure_reason: str = ""
    metrics: Sequence[Curves] = ()
    #: What went wrong in reading all this.
    problems: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.reports[0].job_name or "A job"

    @functools.cached_property
    def hosts(self) -> list[str]:
        return sorted(self.reports[0].hosts, key=by_number)

    @functools.cached_property
    def missing(self) -> list[str]:
        present = {report.host for report in self.reports}
        return [host for host in self.hosts if host not in present]

    @functools.cached_property
    def start(self) -> float:
        return min(report.start for report in self.reports)

    @functools.cached_property
    def seconds(self) -> float:
        return max(report.end for report in self.reports) - self.start

    @functools.cached_property
    def failures(self) -> list[ReportedFailure]:
        """Every failure once, earliest first. A cause is in the report of every tied host."""
        found: dict[tuple[int, str, str], ReportedFailure] = {}
        for failure in sorted((f for r in self.reports for f in r.failures), key=lambda f: f.time):
            found.setdefault((failure.attempt, failure.place, failure.summary), failure)
        return list(found.values())

    @functools.cached_property
    def cause(self) -> ReportedCause | None:
        """The job's cause.

        Hosts that are not tied have one each. The first to fail has ended the job.
        """
        failed = [report for report in self.reports if report.outcome.cause]
        return min(failed, key=lambda report: report.end).outcome.cause if failed else None

    @property
    def culprit(self) -> str | None:
        return self.cause.culprit if self.cause else None

    @functools.cached_property
    def attempts(self) -> dict[int, dict[str, ReportedAttempt]]:
        """The attempts by number, in order, and then by host."""
        found: dict[int, dict[str, ReportedAttempt]] = {}
        for report in self.reports:
            for attempt in report.attempts:
                found.setdefault(attempt.number, {})[report.host] = attempt
        return dict(sorted(found.items()))

    def cause_of(self, number: int) -> ReportedCause | None:
        causes = [attempt.cause for attempt in self.attempts[number].values() if attempt.cause]
        return self.cause if self.cause in causes else next(iter(causes), None)

    @functools.cached_property
    def restarts(self) -> list[tuple[int, ReportedCause]]:
        """The attempts that were followed by another, each with its cause."""
        causes = ((number, self.cause_of(number)) for number in list(self.attempts)[:-1])
        return [(number, cause) for number, cause in causes if cause]

    @functools.cached_property
    def other_failures(self) -> list[AlikeProcesses]:
        """The failures that were the cause of no attempt, earliest first."""
        causes = {number: self.cause_of(number) for number in self.attempts}
        return _grouped(
            (f.summary, f.summary, (f.host, "" if f.rank is None else f"rank {f.rank}"))
            for f in self.failures
            if not any(c and f.is_same(c) for c in (causes.get(f.attempt), self.cause))
        )

    @functools.cached_property
    def tolerated_crashes(self) -> list[AlikeProcesses]:
        """The crashes that have failed no attempt."""
        return _grouped(
            (
                crash.line,
                crash.line,
                (report.host, "" if crash.rank is None else f"rank {crash.rank}"),
            )
            for report in self.reports
            for crash in report.tolerated_crashes
        )

    @property
    def result(self) -> str:
        """One of "failed", "unknown", "stopped" and "succeeded"."""
        if self.cause or self.status == "Failed":
            return "failed"
        if self.missing and self.status != "Completed":
            return "unknown"
        return "stopped" if any(report.outcome.stopped for report in self.reports) else "succeeded"

    @property
    def headline(self) -> str:
        text = {
            "failed": "The job failed",
            "unknown": "The result is unknown. The hosts that left a report succeeded",
            "stopped": "The job was stopped cleanly",
            "succeeded": "The job succeeded",
        }[self.result]
        restarts = max(self.attempts, default=0)
        return f"{text} after {counted(restarts, 'restart')}" if restarts else text

    @property
    def word_of_sagemaker(self) -> str:
        """SageMaker's status for the job.

        Its reason is left out where it only repeats the cause.
        """
        if not self.status:
            return ""
        is_repeat = self.cause and self.cause.summary[:200] in self.failure_reason
        reason = "" if is_repeat else self.failure_reason
        return f"SageMaker's status is {self.status}. {reason}".rstrip()

    @property
    def description(self) -> str:
        types = listed(report.instance_type for report in self.reports if report.instance_type)
        hosts = counted(len(self.hosts), "host") + (f" ({types})" if types else "")
        distribution = self.reports[0].distribution
        under = "" if distribution == "none" else f" under {distribution}"
        return (
            f"{self.name}: {hosts}{under}, for {duration(self.seconds)} from {moment(self.start)}"
        )

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.problems)
        if self.missing:
            note = "" if self.problems else " A host that is killed leaves none."
            warnings.insert(0, f"There is no report from {listed(self.missing)}.{note}")
        if shortened := [report.host for report in self.reports if report.shortened]:
            warnings.append(
                f"The middle of the job is left out in the report of {listed(shortened)}."
            )
        return warnings

    @functools.cached_property
    def usage(self) -> list[Usage]:
        return usage_of(self.reports, self.start)

    @functools.cached_property
    def snapshots(self) -> list[Snapshot]:
        """The stacks, earliest first. A new snapshot begins when a host takes its stacks again."""
        found = []
        for number, attempts in self.attempts.items():
            taken = [(stacks, host) for host, own in attempts.items() for stacks in own.stacks]
            rounds: list[dict[str, ReportedStacks]] = []
            for stacks, host in sorted(taken, key=lambda pair: pair[0].time):
                if not rounds or host in rounds[-1]:
                    rounds.append({})
                rounds[-1][host] = stacks
            found += [_snapshot(number, by_host) for by_host in rounds]
        return [snapshot for snapshot in found if snapshot.groups]


def _snapshot(attempt: int, by_host: dict[str, ReportedStacks]) -> Snapshot:
    groups = _grouped(
        # A local host may have its own folder, which is named after it.
        (group.stack.replace(f"/{host}/", "/"), group.stack, (host, member))
        for host, stacks in by_host.items()
        for group in stacks.groups
        for member in group.members
    )
    time = min(stacks.time for stacks in by_host.values())
    return Snapshot(attempt, time, tuple(sorted(groups, key=lambda group: len(group.members))))


def _grouped(entries: Iterable[tuple[str, str, tuple[str, str]]]) -> list[AlikeProcesses]:
    """Groups entries by their keys. Each entry has a key, a text and a member."""
    found: dict[str, tuple[str, dict[tuple[str, str], None]]] = {}
    for key, text, member in entries:
        found.setdefault(key, (text, {}))[1][member] = None
    return [AlikeProcesses(text, tuple(members)) for text, members in found.values()]
