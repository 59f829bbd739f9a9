"""Reads one host's report, and checks it."""

import itertools
import json
from typing import Iterator

from trainlaunch import __version__
from trainlaunch.model.record import from_json
from trainlaunch.model.report import FORMAT_VERSION, SIZE_LIMIT, Report
from trainlaunch.model.samples import Sample

#: With room for a report that has been indented.
LARGEST_FILE = 6 * SIZE_LIMIT
_LATEST_TIME, _LARGEST_NUMBER = 1e11, 1e20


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
    if report.outcome and report.outcome.succeeded == bool(report.outcome.cause):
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
    yield from (finding.time for finding in report.findings)
    yield from (warning.time for warning in report.warnings)
    yield from (checkpoint.time for checkpoint in report.checkpoints)
    for attempt in report.attempts:
        yield from (attempt.training_began or 0, attempt.saving_seconds)
        yield from (step.time for step in attempt.steps)
        yield from (stacks.time for stacks in attempt.stacks)
        for span in attempt.timeline:
            yield from (span.start, span.end)


def _numbers(sample: Sample) -> Iterator[float]:
    tables = sample.cores, sample.memory, sample.gpu_percent, sample.gpu_memory, sample.free
    return itertools.chain([sample.seconds], *(table.values() for table in tables))
