"""Reads the script's latest output: for the step that it has reached, and for mere complaints."""

from __future__ import annotations

import re
from typing import Sequence

from trainlaunch.diagnosis.steps import step_in
from trainlaunch.model.profile import StepCount
from trainlaunch.system.relay import Relay

_COMPLAINT = re.compile(rb"(?i:warn|error|stall|wait|time[d ]*out|retry|stuck)|\b[WE](\d{4})? ")
# The time of day, the date, and glog's form of the date.
_TIMES = re.compile(rb"\d+(:\d\d)+([.,]\d+)?|\d+[-/]\d\d[-/]\d+|(?<=\b[IWE])\d{4}\b")
# More than this at once is no complaint.
_LONGEST_COMPLAINT, _MOST_LINES = 1 << 14, 200
# Steps are looked for at the very end.
_LAST_BYTES, _LAST_LINES = 4000, 20


class OutputReader:
    """Looks at what some relays have read since it last looked."""

    def __init__(self) -> None:
        #: When the script last printed something new, on the monotonic clock.
        self.last_news = 0.0
        #: The complaint that it has only repeated since then, if any.
        self.repeated = ""
        self._counts: dict[Relay, int] = {}
        #: The lines since the last that was neither a complaint nor known, without their times.
        self._known: set[bytes] = set()

    def look(self, relays: Sequence[Relay], epoch: float) -> StepCount | None:
        """Gives the latest step, if there is a new line with one. Its time is the time of day."""
        step, counts = None, {}
        for relay in relays:
            counts[relay], new = relay.news(self._counts.get(relay, 0))
            if new:
                self._hear(new, relay.last_read)
                lines = new[-_LAST_BYTES:].decode(errors="replace").splitlines()[-_LAST_LINES:]
                found = (step_in(line, epoch + relay.last_read) for line in reversed(lines))
                step = step or next(filter(None, found), None)
        self._counts = counts
        return step

    def _hear(self, new: bytes, time: float) -> None:
        is_short = len(new) <= _LONGEST_COMPLAINT
        is_complaint = is_short and bool(_COMPLAINT.search(new))
        lines = set()
        if is_short and (is_complaint or self._known):
            lines = set(_TIMES.sub(b"", new).splitlines())
        if lines and lines - {b""} <= self._known:
            if is_complaint:
                self.repeated = new.decode(errors="replace")
            return
        # A complaint of several lines may come in pieces.
        is_more = self._known and time - self.last_news < 1
        if not (is_complaint or is_more) or len(self._known) > _MOST_LINES:
            self._known = set()
        else:
            self._known |= lines
        self.last_news, self.repeated = max(self.last_news, time), ""
