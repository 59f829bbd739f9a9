"""Names, times and a job's own text, as the summary and the page show them."""

from __future__ import annotations

import re
import time
import unicodedata
from typing import Iterable

_PIECES_SHOWN = 8


def printable(text: str) -> str:
    """Spells out what a terminal or a browser would obey, or hide: ESC becomes ``\\x1b``."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1]
        for c in text.expandtabs(4)
    )


def lines_of(text: str) -> list[str]:
    return re.split(r"\r?\n", text.rstrip()) if text.strip() else []


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def attempt_name(number: int) -> str:
    return f"Restart {number}" if number else "First attempt"


def by_number(name: str) -> tuple[str, int]:
    """A key that sorts algo-2 before algo-10."""
    stem = name.rstrip("0123456789")
    return stem, int(name[len(stem) :][-18:] or -1)


def listed(names: Iterable[str]) -> str:
    """Lists names briefly, as "algo-1, algo-3 to algo-64" or "ranks 0, 2-511"."""
    runs: list[list[str]] = []
    for name in (ordered := sorted(set(names), key=by_number)):
        stem, number = by_number(name)
        if runs and by_number(runs[-1][-1]) == (stem, number - 1):
            runs[-1].append(name)
        else:
            runs.append([name])
    shown = [f"{r[0]} to {r[-1]}" if len(r) > 2 else ", ".join(r) for r in runs[:_PIECES_SHOWN]]
    text = ", ".join(shown)
    if len(ordered) > 1 and all(re.fullmatch(r"rank \d+", name) for name in ordered):
        text = "ranks " + text.replace("rank ", "").replace(" to ", "-")
    more = sum(map(len, runs[_PIECES_SHOWN:]))
    return f"{text} and {more} more" if more else text
