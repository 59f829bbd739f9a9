"""Collects the metrics' values from logs."""

from __future__ import annotations

import array
import codecs
import functools
import io
import os
import re
import zlib
from typing import Iterator, Sequence

from trainlaunch.inject.lines import LONGEST_LINE
from trainlaunch.model.errors import LaunchError
from trainlaunch.tools.local.metrics import Metric, Tally
from trainlaunch.tools.report.sources import unzipped

# Not at the line's start only, because a downloaded log has a time there.
_RANK_TAG = re.compile(r"\[(?:rank |1,mpirank:)(\d{1,9})[],]")


class Curves(Tally):
    """One metric's values, in the order of the log: for each rank, or else for each log."""

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.values: dict[str, array.array[float]] = {}

    def add_from(self, log_name: str, line: str) -> None:
        before = self.count
        self.add(line)
        if self.count > before and self.last is not None:
            tag = _RANK_TAG.search(line)
            name = f"rank {tag[1]}" if tag else log_name
            self.values.setdefault(name, array.array("d")).append(self.last)


def read_curves(metrics: Sequence[Metric], paths: Sequence[str]) -> list[Curves]:
    found = [Curves(metric) for metric in metrics]
    names = [re.sub(r"\.log$", "", os.path.basename(path)) for path in paths]
    for path, name in zip(paths, names if len(set(names)) == len(names) else paths):
        try:
            for line in _lines(path) if found else ():
                for curves in found:
                    curves.add_from(name, line)
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise LaunchError(f"Cannot read the log {path}: {reason}.") from None
    return found


def _lines(path: str) -> Iterator[str]:
    """Reads a log's lines. As on SageMaker, a progress bar's carriage return ends no line."""
    with open(path, "rb") as file:
        content = unzipped(file)
        # That is what PowerShell's > writes.
        encoding = "utf-16" if content.peek(2).startswith(codecs.BOM_UTF16_LE) else "utf-8-sig"
        with io.TextIOWrapper(content, encoding, errors="replace", newline="\n") as text:
            for line in iter(functools.partial(text.readline, LONGEST_LINE), ""):
                yield line.rstrip("\r\n")
