"""Tries the rules' patterns on the script's lines.

Usage: match.py PROGRESS_PATTERN FAIL_PATTERN

It is a process of its own because ``re`` holds the GIL, however long a pattern takes. Each request
is a line "SOURCE SIZE" and that many bytes; size 0 ends the source's last line. Each answer is a
line of JSON: whether there was progress, the first line that fails, and whether time ran out.
"""

from __future__ import annotations

import io
import json
import re
import signal
import sys

_LONGEST_LINE = 1 << 20
# The lines of so many bytes fit the processor's cache.
_BLOCK = 1 << 15
_SECONDS_FOR_A_CHUNK = 1
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TAG = re.compile(r"\[rank \d+\] ")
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
        lines = texts = (_COLOUR.sub("", text) if "\x1b" in text else text).splitlines()
        if "[rank " in text:
            texts = [line[tag.end() :] if (tag := _TAG.match(line)) else line for line in lines]
        for index, pattern in enumerate(patterns):
            if found[index] is None:
                found[index] = _first_match(pattern, lines, texts)
    return found


def _time_is_up(*_: object) -> None:
    raise TimeoutError


def _serve(patterns: list[re.Pattern[str] | None]) -> None:
    signal.signal(signal.SIGVTALRM, _time_is_up)
    partial: dict[bytes, bytes] = {}
    for header in sys.stdin.buffer:
        source, size = header.split()
        data = partial.pop(source, b"") + sys.stdin.buffer.read(int(size))
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if int(size) and len(data) - end < _LONGEST_LINE:
            data, partial[source] = data[:end], data[end:]
        try:
            # On this process's own CPU time, which a busy host does not use up.
            signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_FOR_A_CHUNK)
            progress, failing = _examine(data, patterns)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            answer = [progress is not None, failing and failing[:20000], False]
        except TimeoutError:
            answer = [False, None, True]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve([re.compile(pattern) if pattern else None for pattern in sys.argv[1:]])
