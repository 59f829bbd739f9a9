"""The whole job, put together from the reports of its hosts. It does no I/O."""

from __future__ import annotations

import functools
import re
import shlex
from dataclasses import dataclass
from typing import Iterable, Sequence

from trainlaunch.model.errors import counted, duration
from trainlaunch.model.events import Remarked
from trainlaunch.model.record import Record
from trainlaunch.model.report import (
    Report,
    ReportedAttempt,
    ReportedCause,
    ReportedCheckpoint,
    ReportedFailure,
    ReportedStacks,
)
from trainlaunch.tools.report.curves import Curves
from trainlaunch.tools.report.life import Stint, stints_of
from trainlaunch.tools.report.runs import Run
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
class ReportedJob(Record):
    """A job as the reports of all its hosts tell it."""

    #: Of its latest run. At least one.
    reports: Run
    #: The runs that were interrupted before it, the earliest first.
    earlier: Sequence[Run] = ()
    #: What SageMaker says, if it was asked.
    status: str = ""
    failure_reason: str = ""
    metrics: Sequence[Curves] = ()
    #: What went wrong in reading all this.
    problems: Sequence[str] = ()
    is_running: bool = False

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
    def unfinished(self) -> list[Report]:
        return [report for report in self.reports if not report.outcome]

    @functools.cached_property
    def start(self) -> float:
        return min(report.start for report in self.reports)

    @functools.cached_property
    def end(self) -> float:
        return max(report.end for report in self.reports)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @functools.cached_property
    def stints(self) -> list[Stint]:
        return stints_of([*self.earlier, self.reports])

    @functools.cached_property
    def birth(self) -> float:
        """The start of its first run."""
        return min(report.start for report in self._all_reports)

    @property
    def _all_reports(self) -> list[Report]:
        return [report for run in (*self.earlier, self.reports) for report in run]

    @functools.cached_property
    def findings(self) -> list[Remarked]:
        """Those of its whole life, earliest first. Each host and attempt may have the same."""
        found: dict[str, Remarked] = {}
        for one in sorted((f for r in self._all_reports for f in r.findings), key=lambda f: f.time):
            found.setdefault(re.sub(r"\d+%", "", one.text), one)
        return list(found.values())

    @functools.cached_property
    def launcher_warnings(self) -> list[AlikeProcesses]:
        """A restart has its own place."""
        warnings = [(w.time, w.text, r.host) for r in self.reports for w in r.warnings]
        return _grouped(
            (text, text, (host, ""))
            for _, text, host in sorted(warnings)
            if not text.startswith("Restart ")
        )

    @functools.cached_property
    def checkpoints(self) -> list[ReportedCheckpoint]:
        """Those of its whole life, earliest first. One that several hosts have is listed once."""
        found: dict[tuple[int, str, str], ReportedCheckpoint] = {}
        for number, run in enumerate((*self.earlier, self.reports)):
            for report in run:
                for one in report.checkpoints:
                    path = one.path.replace(f"/{report.host}/", "/")
                    found[number, one.event, path] = one
        return sorted(found.values(), key=lambda one: one.time)

    @property
    def facts(self) -> dict[str, str]:
        """What ran, with what settings and packages, as far as the reports say."""
        report = max(self.reports, key=lambda report: bool(report.command))
        facts = {
            "Command": shlex.join(report.command),
            "Settings": ", ".join(f"{name}={value}" for name, value in report.settings.items()),
            "Packages": ", ".join(f"{name} {value}" for name, value in report.packages.items()),
        }
        return {name: text for name, text in facts.items() if text}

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
        failed = [report for report in self.reports if report.cause]
        return min(failed, key=lambda report: report.end).cause if failed else None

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
        """One of "failed", "running", "killed", "unknown", "stopped" and "succeeded"."""
        if self.cause or self.status == "Failed":
            return "failed"
        if self.is_running:
            return "running"
        if (self.unfinished or self.missing) and self.status != "Completed":
            return "killed" if self.unfinished else "unknown"
        outcomes = filter(None, (report.outcome for report in self.reports))
        return "stopped" if any(outcome.stopped for outcome in outcomes) else "succeeded"

    @property
    def headline(self) -> str:
        text = {
            "failed": "The job failed",
            "running": f"The job was running at its last sign of life, {moment(self.end)}",
            "killed": "The job has left no result, as when its hosts are killed",
            "unknown": "The result is unknown. The hosts that left a report succeeded",
            "stopped": "The job was stopped cleanly",
            "succeeded": "The job succeeded",
        }[self.result]
        counts = {"interruption": len(self.earlier), "restart": max(self.attempts, default=0)}
        setbacks = " and ".join(counted(count, name) for name, count in counts.items() if count)
        comma = "," if "," in text else ""
        return f"{text}{comma} after {setbacks}" if setbacks else text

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
        span = f"for {duration(self.seconds)} from {moment(self.start)}"
        return f"{self.name}: {hosts}{under}, {'the last time ' * bool(self.earlier)}{span}"

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.problems)
        if self.missing:
            warnings.insert(0, f"There is no report from {listed(self.missing)}.")
        if self.result == "failed" and self.unfinished:
            hosts = listed(report.host for report in self.unfinished)
            end = duration(max(report.end for report in self.unfinished) - self.start)
            warnings.append(f"There is no result from {hosts}, whose last report is from {end} in.")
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
