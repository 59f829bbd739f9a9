"""Writes the report: one host's account of a job, as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
import sys
import time
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, Sequence

from trainlaunch import __version__
from trainlaunch.model import events as ev
from trainlaunch.model.course import Course
from trainlaunch.model.environment import Environment
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.record import Record
from trainlaunch.model.report import (
    SIZE_LIMIT,
    Report,
    ReportedAttempt,
    ReportedCause,
    ReportedCheckpoint,
    ReportedFailure,
    ReportedOutcome,
    ReportedProcess,
    ReportedStacks,
    ReportedWarning,
    Span,
)
from trainlaunch.model.samples import Sample
from trainlaunch.system.hardware import memory_limit

_PACKAGES = (
    "accelerate|datasets|deepspeed|horovod|jax|keras|lightning|mpi4py|mxnet|numpy|peft|ray|sagemaker"
    "|pytorch_lightning|scikit_learn|tensorflow|torch|transformers|trl|xgboost|nvidia_nccl"
)


@dataclass(frozen=True)
class Knowledge(Record):
    """What a host knows of its job so far."""

    events: Sequence[ev.Event]
    #: None while it runs.
    outcome: Outcome | None
    samples: Sequence[Sample]
    distribution: str
    #: By the attempt's number.
    courses: Mapping[int, Course] = field(default_factory=dict)
    #: The time and the text of each.
    warnings: Sequence[tuple[float, str]] = ()
    #: The path of each that has been seen, and the time of its last change. The oldest is first.
    checkpoints: Sequence[tuple[str, float]] = ()


def write_report(path: str, env: Environment, known: Knowledge, mask: Callable[[str], str]) -> None:
    """Writes it whole or not at all."""
    try:
        built = build_report(env, known, memory_limit=memory_limit(), now=time.time())
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.part", "w") as file:
            file.write(encode(built.replace(packages=_versions()), mask))
        os.replace(f"{path}.part", path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(f"{path}.part")


def build_report(env: Environment, known: Knowledge, *, memory_limit: int, now: float) -> Report:
    events, outcome = known.events, known.outcome
    by_attempt = itertools.groupby(events, lambda event: event.attempt)
    cause = _cause(outcome.cause) if outcome and outcome.cause else None
    start = events[0].time if events else now
    return Report(
        job_name=env.job_name,
        host=env.current_host,
        hosts=env.hosts,
        distribution=known.distribution,
        instance_type=env.instance_type,
        cpus=env.devices.cpus,
        gpus=env.devices.gpus,
        memory_limit=memory_limit,
        start=start,
        end=now,
        outcome=ReportedOutcome(outcome.succeeded, outcome.stopped, cause, outcome.exit_code)
        if outcome
        else None,
        failures=_failures(known, now),
        attempts=tuple(
            _attempt(number, list(own), known.courses.get(number, Course()), now)
            for number, own in by_attempt
        ),
        samples=tuple(known.samples),
        shortened=False,
        tolerated_crashes=tuple(event for event in events if isinstance(event, ev.CrashTolerated)),
        trainlaunch_version=__version__,
        findings=tuple(event for event in events if isinstance(event, ev.Remarked)),
        warnings=tuple(itertools.starmap(ReportedWarning, known.warnings)),
        checkpoints=_checkpoints(known, start),
        command=_command(events),
        settings=env.settings.changed(),
    )


def encode(built: Report, mask: Callable[[str], str]) -> str:
    """The report as JSON, masked and within SIZE_LIMIT."""
    report = _tidy(dataclasses.asdict(built), mask)
    while len(text := _dumps(report)) > SIZE_LIMIT:
        # Of the longest list, the beginning and the end tell most.
        items = max(_lists(report), key=lambda items: len(_dumps(items[1:-1])))
        if len(items) < 3:
            raise ValueError("it cannot be made small enough")
        keep = max(1, len(items) // 4)
        items[keep:-keep] = []
        report["shortened"] = True
    return text


def _cause(failure: Failure) -> ReportedCause:
    return ReportedCause(
        failure.host,
        failure.rank,
        failure.summary,
        failure.details,
        failure.exit_code,
        failure.kind.value,
        failure.phase,
        failure.reason,
    )


def _versions() -> dict[str, str]:
    """The main packages of the launcher's Python. The script's requirements go there too."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            names = "\n".join(os.listdir(folder))
            pattern = rf"(?im)^((?:{_PACKAGES})(?:_cpu|_cu\d+)?)-(.+)\.dist-info$"
            found = {**dict(re.findall(pattern, names)), **found}
    return {"python": sys.version.split()[0], **dict(sorted(found.items()))}


def _command(events: Sequence[ev.Event]) -> tuple[str, ...]:
    """The last script that was started here. Under a training module, that is its launch's."""
    started = (event for event in reversed(events) if isinstance(event, ev.ProcessStarted))
    return next((event.argv for event in started if event.role in ("task", "rank")), ())


def _checkpoints(known: Knowledge, start: float) -> tuple[ReportedCheckpoint, ...]:
    # A download gives files any time, so a number in the name says more.
    before = [path for path, time in known.checkpoints if time < start]
    before.sort(key=lambda path: [int(n[-18:]) for n in re.findall("[0-9]+", path)])
    resumed = (event for event in known.events if isinstance(event, ev.CheckpointResumed))
    found = [
        *(ReportedCheckpoint(start, "found", path) for path in before[-1:]),
        *(ReportedCheckpoint(event.time, "resumed", event.path) for event in resumed),
        *(ReportedCheckpoint(t, "written", path) for path, t in known.checkpoints if t >= start),
    ]
    return tuple(sorted(found, key=lambda one: one.time))


def _failures(known: Knowledge, now: float) -> tuple[ReportedFailure, ...]:
    found = [(event.time, event.attempt, one) for event, one in ev.failures_in(known.events)]
    if known.outcome and known.outcome.cause and not found:
        found = [(now, 0, known.outcome.cause)]
    return tuple(
        ReportedFailure(**vars(_cause(failure)), time=time, attempt=attempt)
        for time, attempt, failure in found
    )


def _attempt(
    number: int, events: Sequence[ev.Event], course: Course, now: float
) -> ReportedAttempt:
    ended = next((e for e in reversed(events) if isinstance(e, ev.AttemptEnded)), None)
    began = [event for event in events if isinstance(event, ev.ActivityBegan)]
    ends = [*(event.time for event in began[1:]), ended.time if ended else now]
    return ReportedAttempt(
        number,
        _cause(ended.cause) if ended and ended.cause else None,
        tuple(Span(one.activity, one.time, max(end, one.time)) for one, end in zip(began, ends)),
        _processes(events),
        tuple(ReportedStacks(e.time, e.groups) for e in events if isinstance(e, ev.StacksTaken)),
        course.training_began,
        course.saving_seconds,
        tuple(course.steps),
    )


def _processes(events: Sequence[ev.Event]) -> tuple[ReportedProcess, ...]:
    found: list[ReportedProcess] = []
    # The place in that list of each process that is running, by its id.
    running: dict[int, int] = {}
    for event in events:
        if isinstance(event, ev.ProcessStarted):
            running[event.pid] = len(found)
            started = ReportedProcess(event.name, event.role, event.rank, None, False, event.pid)
            found.append(started.replace(start=event.time))
        elif isinstance(event, ev.ProcessEnded) and event.pid in running:
            index = running.pop(event.pid)
            found[index] = found[index].replace(
                end=event.time, status=event.status, killed=event.killed
            )
    return tuple(found)


def _tidy(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _tidy(inner, mask) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [_tidy(inner, mask) for inner in value]
    if isinstance(value, str):
        return mask(value)[:50_000]
    return round(value, 3) if isinstance(value, float) else value


def _lists(value: Any) -> Iterator[list[Any]]:
    if isinstance(value, list):
        yield value
    if isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _lists(inner)


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
