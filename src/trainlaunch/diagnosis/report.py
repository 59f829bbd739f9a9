"""Writes the report: one host's account of a job, as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import time
from typing import Any, Callable, Iterator, Sequence

from trainlaunch import __version__
from trainlaunch.model import events as ev
from trainlaunch.model.environment import Environment
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.report import (
    SIZE_LIMIT,
    Report,
    ReportedAttempt,
    ReportedCause,
    ReportedFailure,
    ReportedOutcome,
    ReportedProcess,
    ReportedStacks,
    Span,
)
from trainlaunch.model.samples import Sample
from trainlaunch.system.hardware import memory_limit


def write_report(
    env: Environment,
    outcome: Outcome,
    samples: Sequence[Sample],
    distribution: str,
    mask: Callable[[str], str],
) -> None:
    """Writes it whole or not at all."""
    path = os.path.join(env.report_dir, f"{env.current_host}.json")
    try:
        built = build_report(
            env,
            outcome,
            samples,
            distribution=distribution,
            memory_limit=memory_limit(),
            now=time.time(),
        )
        os.makedirs(env.report_dir, exist_ok=True)
        with open(f"{path}.part", "w") as file:
            file.write(encode(built, mask))
        os.replace(f"{path}.part", path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(f"{path}.part")


def build_report(
    env: Environment,
    outcome: Outcome,
    samples: Sequence[Sample],
    *,
    distribution: str,
    memory_limit: int,
    now: float,
) -> Report:
    events = outcome.events
    by_attempt = itertools.groupby(events, lambda event: event.attempt)
    cause = _cause(outcome.cause) if outcome.cause else None
    return Report(
        job_name=env.job_name,
        host=env.current_host,
        hosts=env.hosts,
        distribution=distribution,
        instance_type=env.instance_type,
        cpus=env.devices.cpus,
        gpus=env.devices.gpus,
        memory_limit=memory_limit,
        start=events[0].time if events else now,
        end=now,
        outcome=ReportedOutcome(outcome.succeeded, outcome.stopped, cause, outcome.exit_code),
        failures=_failures(outcome, now),
        attempts=tuple(_attempt(number, list(own), now) for number, own in by_attempt),
        samples=tuple(samples),
        shortened=False,
        tolerated_crashes=tuple(event for event in events if isinstance(event, ev.CrashTolerated)),
        trainlaunch_version=__version__,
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


def _failures(outcome: Outcome, now: float) -> tuple[ReportedFailure, ...]:
    found = [(event.time, event.attempt, one) for event, one in ev.failures_in(outcome.events)]
    if outcome.cause and not found:
        found = [(now, 0, outcome.cause)]
    return tuple(
        ReportedFailure(**vars(_cause(failure)), time=time, attempt=attempt)
        for time, attempt, failure in found
    )


def _attempt(number: int, events: Sequence[ev.Event], now: float) -> ReportedAttempt:
    ended = next((e for e in reversed(events) if isinstance(e, ev.AttemptEnded)), None)
    began = [event for event in events if isinstance(event, ev.ActivityBegan)]
    ends = [*(event.time for event in began[1:]), ended.time if ended else now]
    return ReportedAttempt(
        number,
        _cause(ended.cause) if ended and ended.cause else None,
        tuple(Span(one.activity, one.time, max(end, one.time)) for one, end in zip(began, ends)),
        _processes(events),
        tuple(ReportedStacks(e.time, e.groups) for e in events if isinstance(e, ev.StacksTaken)),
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
