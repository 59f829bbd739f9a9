"""The report: one host's account of a job, as JSON. docs/report.rst describes the format."""

from __future__ import annotations

import dataclasses
import itertools
import json
from typing import Any, Callable, Iterator, Sequence

from trainlaunch import __version__
from trainlaunch.model import events as ev
from trainlaunch.model.environment import Environment
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.samples import Sample

FORMAT_VERSION = 1
SIZE_LIMIT = 4_900_000
#: Where the reports are, in the job's output data.
FOLDER = "trainlaunch"


def build_report(
    env: Environment,
    outcome: Outcome,
    samples: Sequence[Sample],
    *,
    distribution: str,
    memory_limit: int,
    now: float,
) -> dict[str, Any]:
    events = outcome.events
    by_attempt = itertools.groupby(events, lambda event: event.attempt)
    return {
        "format_version": FORMAT_VERSION,
        "trainlaunch_version": __version__,
        "job_name": env.job_name,
        "host": env.current_host,
        "hosts": list(env.hosts),
        "distribution": distribution,
        "instance_type": env.instance_type,
        "cpus": env.devices.cpus,
        "gpus": env.devices.gpus,
        "memory_limit": memory_limit,
        "start": events[0].time if events else now,
        "end": now,
        "outcome": {
            "succeeded": outcome.succeeded,
            "stopped": outcome.stopped,
            "exit_code": outcome.exit_code,
            "cause": outcome.cause and _failure(outcome.cause),
        },
        "failures": _failures(outcome, now),
        "tolerated_crashes": [
            dataclasses.asdict(event) for event in events if isinstance(event, ev.CrashTolerated)
        ],
        "attempts": [_attempt(number, list(own), now) for number, own in by_attempt],
        "samples": [dataclasses.asdict(sample) for sample in samples],
        "shortened": False,
    }


def encode(report: dict[str, Any], mask: Callable[[str], str]) -> str:
    """Masked, and within SIZE_LIMIT."""
    report = _tidy(report, mask)
    while len(text := _dumps(report)) > SIZE_LIMIT:
        # Of the longest list, the beginning and the end tell most.
        items = max(_lists(report), key=lambda items: len(_dumps(items[1:-1])))
        if len(items) < 3:
            raise ValueError("it cannot be made small enough")
        keep = max(1, len(items) // 4)
        items[keep:-keep] = []
        report["shortened"] = True
    return text


def _failure(failure: Failure) -> dict[str, Any]:
    names = "host", "rank", "summary", "details", "exit_code", "phase", "reason"
    return {**{name: getattr(failure, name) for name in names}, "kind": failure.kind.value}


def _failures(outcome: Outcome, now: float) -> list[dict[str, Any]]:
    found = [
        {"time": event.time, "attempt": event.attempt, **_failure(failure)}
        for event, failure in ev.failures_in(outcome.events)
    ]
    if outcome.cause and not found:
        return [{"time": now, "attempt": 0, **_failure(outcome.cause)}]
    return found


def _attempt(number: int, events: Sequence[ev.Event], now: float) -> dict[str, Any]:
    ended = next((e for e in reversed(events) if isinstance(e, ev.AttemptEnded)), None)
    began = [event for event in events if isinstance(event, ev.ActivityBegan)]
    ends = [*(event.time for event in began[1:]), ended.time if ended else now]
    return {
        "number": number,
        "cause": ended and ended.cause and _failure(ended.cause),
        "timeline": [
            {"activity": event.activity, "start": event.time, "end": max(end, event.time)}
            for event, end in zip(began, ends)
        ],
        "processes": _processes(events),
        "stacks": [
            {"time": event.time, "groups": list(map(dataclasses.asdict, event.groups))}
            for event in events
            if isinstance(event, ev.StacksTaken)
        ],
    }


def _processes(events: Sequence[ev.Event]) -> list[dict[str, Any]]:
    found, running = [], {}
    for event in events:
        if isinstance(event, ev.ProcessStarted):
            start = {"name": event.name, "role": event.role, "rank": event.rank, "pid": event.pid}
            running[event.pid] = {
                **start,
                "start": event.time,
                "end": None,
                "status": None,
                "killed": False,
            }
            found.append(running[event.pid])
        elif isinstance(event, ev.ProcessEnded) and event.pid in running:
            running.pop(event.pid).update(end=event.time, status=event.status, killed=event.killed)
    return found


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
