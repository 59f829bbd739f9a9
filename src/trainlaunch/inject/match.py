"""Tries the rules' patterns on the script's lines.

Usage: run.py match PROGRESS_PATTERN FAIL_PATTERN

It is a process of its own because ``re`` holds the GIL, however long a pattern takes. Each request
is a line "SOURCE SIZE" and that many bytes; size 0 ends the source's last line. Each answer is a
line of JSON: whether there was progress, the first line that fails, and whether time ran out.
"""

from __future__ import annotations

import collections
import io
import json
import re
import signal
import sys

from .lines import COLOUR, RANK_TAG, Lines

# The lines of so many bytes fit the processor's cache.
_BLOCK = 1 << 15
_SECONDS_FOR_A_CHUNK = 1
_TAG = re.compile(RANK_TAG.pattern.decode())
# A script that prints its variables prints the patterns too.
_SETTING = re.compile(r"(?i)(fail|progress)_pattern")


def _first_match(pattern: re.Pattern[str] | None, lines: list[str], texts: list[str]) -> str | None:
    if not (pattern and any(map(pattern.search, texts))):
        return None
    found = (line for line, text in zip(lines, texts) if pattern.search(text))
    return next((line for line in found if not _SETTING.search(line)), None)


def _examine(data: bytes, patterns: list[re.Pattern[str] | None]) -> list[str | None]:
    found: list[str | None] = [None] * len(patterns)
    stream = io.BytesIO(data)
    while text := (stream.read(_BLOCK) + stream.readline()).decode(errors="replace"):
        lines = texts = (COLOUR.sub("", text) if "\x1b" in text else text).splitlines()
        if "[rank " in text:
            texts = [line[tag.end() :] if (tag := _TAG.match(line)) else line for line in lines]
        for index, pattern in enumerate(patterns):
            if found[index] is None:
                found[index] = _first_match(pattern, lines, texts)
    return found


def _time_is_up(*_: object) -> None:
    raise TimeoutError


def main(*texts: str) -> None:
    patterns = [re.compile(text) if text else None for text in texts]
    signal.signal(signal.SIGVTALRM, _time_is_up)
    cutters: dict[bytes, Lines] = collections.defaultdict(Lines)
    for header in sys.stdin.buffer:
        source, size = header.split()
        data = cutters[source].feed(sys.stdin.buffer.read(int(size)), more=bool(int(size)))
        try:
            # On this process's own CPU time, which a busy host does not use up.
            signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_FOR_A_CHUNK)
            progress, failing = _examine(data, patterns)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            answer = [progress is not None, failing and failing[:20000], False]
        except TimeoutError:
            answer = [False, None, True]
        print(json.dumps(answer), flush=True)
