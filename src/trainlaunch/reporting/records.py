"""One host's report, read and checked. docs/report.rst describes the format.

The annotations are evaluated, on Python 3.8 too.
"""

import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Dict, Iterator, Optional, Tuple

from trainlaunch import __version__
from trainlaunch.diagnosis.report import FORMAT_VERSION, SIZE_LIMIT
from trainlaunch.model.events import CrashTolerated, StackGroup
from trainlaunch.model.outcome import Kind
from trainlaunch.model.record import Record
from trainlaunch.model.samples import Sample
from trainlaunch.model.serial import from_json

#: With room for a report that has been indented.
LARGEST_FILE = 6 * SIZE_LIMIT
STAGES = {"Waiting": ("wait",), "Set-up": ("fetch", "install"), "Running": ("run", "stop")}
_LATEST_TIME, _LARGEST_NUMBER = 1e11, 1e20
# For the keys that were added to version 1 after its first release.
_OPTIONAL = {"optional": True}


@dataclass(frozen=True)
class Cause(Record):
    host: str
    rank: Optional[int]
    summary: str
    details: str
    exit_code: int
    #: A value of ``outcome.Kind``. The first reports of version 1 have none.
    kind: str = field(default="", metadata=_OPTIONAL)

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
class Failure(Cause):
    time: float = 0
    attempt: int = 0

    def is_same(self, cause: Cause) -> bool:
        return (self.place, self.summary) == (cause.place, cause.summary)


@dataclass(frozen=True)
class Outcome(Record):
    succeeded: bool
    stopped: bool
    cause: Optional[Cause]


@dataclass(frozen=True)
class Span(Record):
    activity: str
    start: float
    end: float


@dataclass(frozen=True)
class Process(Record):
    name: str
    role: str
    rank: Optional[int]
    status: Optional[int]
    killed: bool


@dataclass(frozen=True)
class Stacks(Record):
    time: float
    groups: Tuple[StackGroup, ...]


@dataclass(frozen=True)
class Attempt(Record):
    number: int
    cause: Optional[Cause]
    timeline: Tuple[Span, ...]
    processes: Tuple[Process, ...]
    stacks: Tuple[Stacks, ...]


@dataclass(frozen=True)
class Report(Record):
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
    outcome: Outcome
    failures: Tuple[Failure, ...]
    attempts: Tuple[Attempt, ...]
    samples: Tuple[Sample, ...]
    shortened: bool
    tolerated_crashes: Tuple[CrashTolerated, ...] = field(default=(), metadata=_OPTIONAL)

    @property
    def result(self) -> str:
        if self.outcome.cause:
            return f"failed, status {self.outcome.cause.exit_code}"
        return "stopped" if self.outcome.stopped else "succeeded"

    @property
    def seconds(self) -> Dict[str, float]:
        """How long it spent in each of STAGES, over all attempts."""
        spans = [span for attempt in self.attempts for span in attempt.timeline]
        return {
            stage: sum(span.end - span.start for span in spans if span.activity in activities)
            for stage, activities in STAGES.items()
        }


def parse(data: bytes) -> Report:
    """Raises ValueError, with words that can follow the file's name."""
    if len(data) > LARGEST_FILE:
        raise ValueError("is far too large for a report")
    if not data.strip():
        raise ValueError("is empty")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is cut short or is not JSON ({error})") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("is no report, since it has no format_version of 1 or more")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"has format version {version}, and trainlaunch {__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade trainlaunch"
        )
    try:
        report: Report = from_json(Report, content, has_types=False)
        _check(report)
    except ValueError as error:
        raise ValueError(f"is damaged ({error})") from None
    return report


def _check(report: Report) -> None:
    if report.host not in report.hosts:
        raise ValueError(f"its host {report.host!r:.60} is not among its hosts")
    if report.outcome.succeeded == bool(report.outcome.cause):
        raise ValueError("its outcome must have either succeeded or a cause")
    for time in _times(report):
        if not 0 <= time < _LATEST_TIME:
            raise ValueError(f"{time!r:.30} is no time in seconds since 1970")
    for number in itertools.chain([report.memory_limit], *map(_numbers, report.samples)):
        if not -_LARGEST_NUMBER < number < _LARGEST_NUMBER:
            raise ValueError(f"{number!r:.30} is no measurement")


def _times(report: Report) -> Iterator[float]:
    yield from (report.start, report.end)
    yield from (failure.time for failure in report.failures)
    yield from (sample.time for sample in report.samples)
    for attempt in report.attempts:
        yield from (stacks.time for stacks in attempt.stacks)
        for span in attempt.timeline:
            yield from (span.start, span.end)


def _numbers(sample: Sample) -> Iterator[float]:
    tables = sample.cores, sample.memory, sample.gpu_percent, sample.gpu_memory, sample.free
    return itertools.chain([sample.seconds], *(table.values() for table in tables))
