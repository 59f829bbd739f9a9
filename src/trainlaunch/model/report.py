"""The records of a host's report, for its writer and its reader. See docs/report.rst.

Their annotations are evaluated, on Python 3.8 too.
"""

import re
from dataclasses import dataclass, field
from typing import Dict, Mapping, Optional, Tuple

from trainlaunch.model.events import CrashTolerated, Remarked, StackGroup
from trainlaunch.model.outcome import Kind
from trainlaunch.model.profile import StepCount
from trainlaunch.model.record import Record
from trainlaunch.model.samples import Sample

FORMAT_VERSION = 1
SIZE_LIMIT = 4_900_000
STAGES = {"Waiting": ("wait",), "Set-up": ("fetch", "install"), "Running": ("run", "stop")}
# For the keys that a report of version 1 may lack.
_OPTIONAL = {"optional": True}


@dataclass(frozen=True)
class ReportedCause(Record):
    """Why an attempt or the job has failed."""

    host: str
    rank: Optional[int]
    summary: str
    details: str
    exit_code: int
    #: A value of ``outcome.Kind``. The first reports of version 1 have none.
    kind: str = field(default="", metadata=_OPTIONAL)
    phase: str = field(default="", metadata=_OPTIONAL)
    reason: str = field(default="", metadata=_OPTIONAL)

    @property
    def place(self) -> str:
        return self.host if self.rank is None else f"{self.host} rank {self.rank}"

    @property
    def culprit(self) -> Optional[str]:
        """The host to blame. A hang bears the name of the leader, which has only noticed it."""
        is_hang = self.kind == Kind.HANG
        if not self.kind:
            is_hang = bool(re.match(r"no \w+ .{0,40}\((hang|startup)_timeout\)", self.summary))
        return None if is_hang else self.host


@dataclass(frozen=True)
class ReportedFailure(ReportedCause):
    """A failure that this host has found or been told of, and when."""

    time: float = 0
    attempt: int = 0

    def is_same(self, cause: ReportedCause) -> bool:
        return (self.place, self.summary) == (cause.place, cause.summary)


@dataclass(frozen=True)
class ReportedOutcome(Record):
    """The verdict on the job."""

    succeeded: bool
    stopped: bool
    cause: Optional[ReportedCause]
    exit_code: int = field(default=0, metadata=_OPTIONAL)


@dataclass(frozen=True)
class Span(Record):
    """A stretch of time that was spent on one activity."""

    activity: str
    start: float
    end: float


@dataclass(frozen=True)
class ReportedProcess(Record):
    """One of the launcher's children. Its end is None if it could not be killed."""

    name: str
    role: str
    rank: Optional[int]
    status: Optional[int]
    killed: bool
    pid: int = field(default=0, metadata=_OPTIONAL)
    start: float = field(default=0, metadata=_OPTIONAL)
    end: Optional[float] = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True)
class ReportedStacks(Record):
    """The stacks that were taken at one moment."""

    time: float
    groups: Tuple[StackGroup, ...]


@dataclass(frozen=True)
class ReportedAttempt(Record):
    """One run of the plan."""

    number: int
    cause: Optional[ReportedCause]
    timeline: Tuple[Span, ...]
    processes: Tuple[ReportedProcess, ...]
    stacks: Tuple[ReportedStacks, ...]
    #: As in ``Course``.
    training_began: Optional[float] = field(default=None, metadata=_OPTIONAL)
    saving_seconds: float = field(default=0, metadata=_OPTIONAL)
    steps: Tuple[StepCount, ...] = field(default=(), metadata=_OPTIONAL)


@dataclass(frozen=True)
class ReportedWarning(Record):
    """A warning of the launcher's."""

    time: float
    text: str


@dataclass(frozen=True)
class ReportedCheckpoint(Record):
    """A checkpoint that was "found" at the start, "resumed" from by autosave, or "written"."""

    time: float
    event: str
    path: str


@dataclass(frozen=True)
class Report(Record):
    """One host's account of a job."""

    job_name: Optional[str]
    host: str
    hosts: Tuple[str, ...]
    distribution: str
    instance_type: str
    cpus: int
    gpus: int
    memory_limit: int
    start: float
    end: float
    #: None while the job runs. Its ``end`` is then when the report was written.
    outcome: Optional[ReportedOutcome]
    failures: Tuple[ReportedFailure, ...]
    attempts: Tuple[ReportedAttempt, ...]
    samples: Tuple[Sample, ...]
    shortened: bool
    tolerated_crashes: Tuple[CrashTolerated, ...] = field(default=(), metadata=_OPTIONAL)
    format_version: int = FORMAT_VERSION
    trainlaunch_version: str = field(default="", metadata=_OPTIONAL)
    findings: Tuple[Remarked, ...] = field(default=(), metadata=_OPTIONAL)
    warnings: Tuple[ReportedWarning, ...] = field(default=(), metadata=_OPTIONAL)
    checkpoints: Tuple[ReportedCheckpoint, ...] = field(default=(), metadata=_OPTIONAL)
    command: Tuple[str, ...] = field(default=(), metadata=_OPTIONAL)
    #: Those that are not at their defaults.
    settings: Mapping[str, str] = field(default_factory=dict, metadata=_OPTIONAL)
    packages: Mapping[str, str] = field(default_factory=dict, metadata=_OPTIONAL)

    @property
    def cause(self) -> Optional[ReportedCause]:
        return self.outcome.cause if self.outcome else None

    @property
    def result(self) -> str:
        if not self.outcome:
            return "no result"
        if self.outcome.cause:
            status = self.outcome.cause.exit_code
            return f"failed, status {status}" if status else "failed"
        return "stopped" if self.outcome.stopped else "succeeded"

    @property
    def seconds(self) -> Dict[str, float]:
        """How long it spent in each of STAGES, over all attempts."""
        spans = [span for attempt in self.attempts for span in attempt.timeline]
        return {
            stage: sum(span.end - span.start for span in spans if span.activity in activities)
            for stage, activities in STAGES.items()
        }
