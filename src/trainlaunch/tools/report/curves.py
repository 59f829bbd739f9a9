"""Collects the metrics' values from logs."""

from __future__ import annotations

import array
import codecs
import functools
import io
import math
import os
import re
import zlib
from datetime import datetime
from typing import Iterator, Sequence

from trainlaunch.inject.lines import LONGEST_LINE
from trainlaunch.model.errors import LaunchError
from trainlaunch.tools.local.logs import read_times
from trainlaunch.tools.local.metrics import Metric, MetricTally
from trainlaunch.tools.report.sources import unzipped

# Not at the line's start only, because a downloaded log has a time there.
_RANK_TAG = re.compile(r"\[(?:rank |1,mpirank:)(\d{1,9})[],]")
# As CloudWatch's console exports them, and as its command line and Python's logging print them.
_MILLISECONDS = re.compile(r'"?(1\d{12})"?[,\s]')
_DATE_AND_TIME = re.compile(
    r'["\[]?(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:[.,](\d+))?(Z|[+-]\d\d:?\d\d)?'
)


class Curves(MetricTally):
    """One metric's values, in the order of the log: for each rank, or else for each log."""

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.values: dict[str, array.array[float]] = {}
        #: The time of each of those values, or NaN.
        self.times: dict[str, array.array[float]] = {}

    def add_from(self, log_name: str, line: str, time: float | None) -> None:
        """Without a ``time``, it looks for one at the line's start."""
        before = self.count
        self.add(line)
        if self.count > before and self.last is not None:
            tag = _RANK_TAG.search(line)
            name = f"rank {tag[1]}" if tag else log_name
            self.values.setdefault(name, array.array("d")).append(self.last)
            self.times.setdefault(name, array.array("d")).append(time or _time_in(line))


def _time_in(line: str) -> float:
    """A time without a zone is taken for UTC."""
    if found := _MILLISECONDS.match(line):
        return int(found[1]) / 1000
    if not (found := _DATE_AND_TIME.match(line)):
        return math.nan
    date, clock, fraction, zone = found.groups("")
    try:
        when = datetime.strptime(f"{date} {clock}{zone or 'Z'}", "%Y-%m-%d %H:%M:%S%z")
    except ValueError:
        return math.nan
    return when.timestamp() + float(f"0.{fraction}")


def read_logs(metrics: Sequence[Curves], paths: Sequence[str]) -> None:
    """Adds the values in those logs to the metrics."""
    names = [re.sub(r"\.log$", "", os.path.basename(path)) for path in paths]
    for path, name in zip(paths, names if len(set(names)) == len(names) else paths):
        times, time = read_times(path), None
        try:
            for number, line in _lines(path) if metrics else ():
                time = times.get(number, time)
                for curves in metrics:
                    curves.add_from(name, line, time)
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise LaunchError(f"Cannot read the log {path}: {reason}.") from None


def _lines(path: str) -> Iterator[tuple[int, str]]:
    """Numbers a log's lines. As on SageMaker, a progress bar's carriage return ends no line."""
    with open(path, "rb") as file:
        content = unzipped(file)
        # That is what PowerShell's > writes.
        encoding = "utf-16" if content.peek(2).startswith(codecs.BOM_UTF16_LE) else "utf-8-sig"
        with io.TextIOWrapper(content, encoding, errors="replace", newline="\n") as text:
            number = 0
            for line in iter(functools.partial(text.readline, LONGEST_LINE), ""):
                yield number, line.rstrip("\r\n")
                number += line.endswith("\n")
