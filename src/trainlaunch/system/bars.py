"""Thins out the redraws of progress bars. Pure: the time comes in as an argument."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from trainlaunch.inject.lines import LONGEST_LINE, RANK_TAG

# A bar that is drawn below another moves the cursor back up.
_UP = b"\x1b[A"
_TQDM = re.compile(rb"\[\d[\d:]*[<,][^\]]{0,500}\]+ *")


@dataclass
class _ProgressBar:
    """One bar's latest state, the state last shown, and when the next may be."""

    latest: bytes = b""
    shown: bytes = b""
    due: float = -math.inf


class Bars:
    """Gives whole lines: each bar's state once in an interval, and all other lines as they are."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._bars: dict[tuple[bytes, int], _ProgressBar] = {}
        self._partial = b""
        self._follows_redraw = self._has_nested = False
        self._lines: list[bytes] = []
        self._now = 0.0

    @property
    def deadline(self) -> float:
        """When ``feed`` must be called again, even with no data."""
        waiting = (bar.due for bar in self._bars.values() if bar.latest != bar.shown)
        return min(waiting, default=math.inf)

    def feed(self, data: bytes, more: bool, now: float) -> bytes:
        self._now, data = now, self._partial + data
        if self._follows_redraw or b"\r" in data:
            self._split(data)
        else:
            end = data.rfind(b"\n") + 1
            self._lines.append(data[:end])
            self._partial = data[end:]
        if self._partial and (not more or len(self._partial) > LONGEST_LINE):
            self._take(self._partial.rstrip(b"\r"), ends_line=not self._partial.endswith(b"\r"))
            self._partial = b""
        elif self._partial.endswith((b"\r", _UP)) or (
            self._follows_redraw and _is_whole_bar(self._partial)
        ):
            # A bar that stalls must still show where it is.
            self._redraw(self._partial.rstrip(b"\r"))
        for bar in self._bars.values():
            if now >= bar.due or not more:
                self._show(bar)
        lines, self._lines = self._lines, []
        return b"".join(lines)

    def _split(self, data: bytes) -> None:
        *pieces, self._partial = re.split(rb"(\r?\n|\r(?!\Z))", re.sub(rb"\r+", b"\r", data))
        for text, end in zip(pieces[::2], pieces[1::2]):
            self._take(text, ends_line=end != b"\r")

    def _take(self, text: bytes, *, ends_line: bool) -> None:
        follows_redraw, is_nested = self._follows_redraw, _UP in text
        self._follows_redraw = is_nested or not ends_line
        if not ends_line:
            self._redraw(text)
        elif not follows_redraw:
            self._lines.append(text + b"\n")
        elif is_nested or (_TQDM.search(text) and not _is_whole_bar(text)):
            # Something has been printed behind the bar.
            found = _TQDM.search(text)
            end = text.rfind(_UP) + len(_UP) if is_nested or not found else found.end()
            self._redraw(text[:end])
            if text[end:].strip():
                self._lines.append(text[end:] + b"\n")
        elif _clean(text):
            bar = self._bar(text)
            if _TQDM.search(text) or _label(bar.latest) == _label(_clean(text)):
                self._redraw(text)
                # Before it draws a bar below this one, tqdm ends this one's line too.
                if not self._has_nested or _percent(bar.latest) == 100:
                    self._show(bar)
            else:
                self._lines.append(text + b"\n")

    def _bar(self, text: bytes) -> _ProgressBar:
        tag = RANK_TAG.match(text)
        return self._bars.setdefault(
            (tag[0] if tag else b"", min(text.count(_UP), 9)), _ProgressBar()
        )

    def _redraw(self, text: bytes) -> None:
        if state := _clean(text):
            bar = self._bar(text)
            self._has_nested = self._has_nested or _UP in text
            if _percent(state) < _percent(bar.latest) and _UP not in text:
                # A new bar has taken its place. Inner ones do that all the time.
                self._show(bar)
            bar.latest = state

    def _show(self, bar: _ProgressBar) -> None:
        if bar.latest != bar.shown:
            bar.shown, bar.due = bar.latest, self._now + self._interval
            self._lines.append(bar.latest + b"\n")


def _is_whole_bar(text: bytes) -> bool:
    """Whether a bar has been drawn to its end.

    Other bars than tqdm's have no end that could be told.
    """
    found = _TQDM.search(text)
    return not found or found.end() == len(text)


def _clean(text: bytes) -> bytes:
    state = text.replace(_UP, b"").replace(b"\b", b"").rstrip()
    return b"" if RANK_TAG.fullmatch(state + b" ") else state


def _label(state: bytes) -> bytes:
    return re.split(rb"\d", RANK_TAG.sub(b"", state), maxsplit=1)[0].strip()


def _percent(state: bytes) -> float:
    found = re.search(rb"(?<![\d.])(\d{1,3})%\|", state)
    return int(found[1]) if found else math.nan
