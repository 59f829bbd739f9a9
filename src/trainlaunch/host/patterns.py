"""Feeds the script's output to the process that tries ``progress_pattern`` and ``fail_pattern``."""

from __future__ import annotations

import collections
import json
import logging
import threading
import time
from dataclasses import dataclass
from typing import Callable, Mapping

from trainlaunch.inject import MATCHER
from trainlaunch.inject.lines import RANK_TAG
from trainlaunch.model.settings import Settings
from trainlaunch.system.helpers import HelperProcess, Supervisor
from trainlaunch.system.relay import enlarge_for_flood

log = logging.getLogger("trainlaunch")

_LARGEST_BACKLOG = 16 << 20
# The longest that a flood of output is held back for the patterns.
_ROOM_SECONDS = 0.1


@dataclass(frozen=True)
class _Chunk:
    """One read from one of the script's streams."""

    source: int
    rank: int | None
    data: bytes
    time: float


class Patterns:
    """Keeps a bounded backlog of output, and hears what the matcher finds in it."""

    def __init__(
        self,
        settings: Settings,
        variables: Mapping[str, str],
        on_match: Callable[[str, int | None], None],
    ) -> None:
        """``on_match`` is given the first line that matches ``fail_pattern``, and its rank."""
        self._on_match: Callable[[str, int | None], None] | None = on_match
        argv = [*MATCHER, settings.progress_pattern, settings.fail_pattern]
        self._supervisor = Supervisor(
            "patterns", lambda: HelperProcess(argv, variables), self._talk, self._give_up
        )
        self._waiting: collections.deque[_Chunk] = collections.deque()
        self._backlog = 0
        self._examining: _Chunk | None = None
        self._changed = threading.Condition()
        self._is_open, self._has_warned = True, False
        self._progress = 0.0
        self._supervisor.start()

    @property
    def last_progress(self) -> float:
        """When a line last showed progress. One that has not been examined yet may have."""
        chunk = self._examining
        is_behind = not self._is_open or (chunk and time.monotonic() - chunk.time > 0.5)
        return time.monotonic() if is_behind else self._progress

    def feed(self, source: int, rank: int | None, data: bytes) -> None:
        """Queues output to be examined. Empty data ends the source's last line."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._backlog < _LARGEST_BACKLOG, _ROOM_SECONDS):
                while self._backlog > _LARGEST_BACKLOG // 2:
                    self._backlog -= len(self._waiting.popleft().data)
                self._skipped()
            if self._is_open:
                self._waiting.append(_Chunk(source, rank, data, time.monotonic()))
                self._backlog += len(data)
                self._changed.notify_all()

    def catch_up(self, seconds: float) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not (self._waiting or self._examining), seconds):
                self._skipped()

    def close(self) -> None:
        self._stop_taking()
        self._supervisor.close()

    def _stop_taking(self) -> None:
        with self._changed:
            self._is_open, self._backlog, self._examining = False, 0, None
            self._waiting.clear()
            self._changed.notify_all()

    def _talk(self, process: HelperProcess) -> None:
        while chunk := self._next():
            self._examine(chunk, process)

    def _give_up(self) -> bool:
        """Refuses a restart: a pattern that has killed one process would kill the next."""
        log.warning("The process that tries the patterns has ended, so they count no more")
        self._stop_taking()
        return False

    def _next(self) -> _Chunk | None:
        with self._changed:
            self._examining = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or not self._is_open)
            if self._waiting:
                self._examining = self._waiting.popleft()
                self._backlog -= len(self._examining.data)
            return self._examining

    def _examine(self, chunk: _Chunk, process: HelperProcess) -> None:
        requests, answers = process.requests, process.answers
        enlarge_for_flood(requests.fileno(), len(chunk.data))
        requests.writelines([b"%d %d\n" % (chunk.source, len(chunk.data)), chunk.data])
        requests.flush()
        is_progress, line, was_too_slow = json.loads(answers.readline())
        if was_too_slow:
            self._skipped()
        elif is_progress:
            self._progress = max(self._progress, chunk.time)
        if line is not None and (on_match := self._on_match):
            self._on_match = None
            tag = RANK_TAG.match(line.encode()) if chunk.rank is None else None
            on_match(line[tag.end() :] if tag else line, int(tag[1]) if tag else chunk.rank)

    def _skipped(self) -> None:
        self._progress = time.monotonic()
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "progress_pattern or fail_pattern is too slow for this output, so some lines are "
                "not examined. Avoid a repeat inside a repeat, such as (a+)+, and a leading .*"
            )
