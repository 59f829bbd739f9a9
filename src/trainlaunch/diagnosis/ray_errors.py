"""Reads Ray's words. It raises a worker's exception again in the driver, as text in its own."""

from __future__ import annotations

import re
from typing import Mapping

from trainlaunch.diagnosis.signatures import doubt_of, signs_of
from trainlaunch.diagnosis.tracebacks import HEADER, unquoted
from trainlaunch.inject.lines import COLOUR
from trainlaunch.model.facts import Error, Frame
from trainlaunch.model.outcome import in_words

# In place of a traceback's first line. Text before it is the name of Ray's own error.
_TASK = r"(?m)^(.{0,300}?)ray::(\S{1,300})\(\) \(pid=\d+, ip=([^,)]+).*\)$"
# Ray Train's, which may lack their middle.
_SNIPPET = r"\n\[Rank ([\d,]+) Error Snippet\]:\n"
_WHOLE_FRAME = r'(?m)^  File "(.+)", line (\d+), in ([\w<>]+)$'
# `ray start` lists its dead processes, and then shows the logs of each, which may be long.
_DEAD = r"\b(\w+)(?: \[exit code=|\.(?:err|out) tail \(exit code\(s\)=)(-?\d+)"


def dead_process(output: str) -> str:
    """Says which of a node's processes has ended it, and how. Empty if the output names none."""
    found = re.search(_DEAD, output)
    return f"its {found[1]} {in_words(int(found[2]))}" if found else ""


def unwrapped(error: Error, worker_errors: Mapping[int, str]) -> list[Error]:
    """As ``tracebacks.unquoted``, but an error from one of Ray's workers is that worker's own."""
    error = _from_task(_from_ray_train(error, worker_errors))
    return [inner.replace(origin=error.origin) for inner in unquoted(error)]


def _from_task(error: Error) -> Error:
    """Gives a task's traceback back the first line that Python would have printed."""
    plain = COLOUR.sub("", error.text)
    tasks = re.findall(_TASK, plain)
    if not tasks:
        return error
    # Ray hides its own frames, but leaves their underlining.
    plain = re.sub(r"(?m)^ +[~^]+\n", "", plain)
    printed = re.sub(_TASK, lambda m: f"{m[1]}\nOriginal {HEADER}" if m[1] else HEADER, plain)
    _, name, address = tasks[-1]
    return Error(printed, error.frames, f"the Ray task {name}, on {address}")


def _from_ray_train(error: Error, messages: Mapping[int, str]) -> Error:
    """Of the ranks that have failed, takes the first whose error is no echo of another's."""
    _, *parts = re.split(_SNIPPET, error.text)
    failures = [
        (messages[int(ranks.partition(",")[0])], snippet, ranks.split(","))
        for ranks, snippet in zip(parts[::2], parts[1::2])
        if ranks.partition(",")[0] in map(str, messages)
    ]
    if not failures:
        return error
    # A worker that was killed has no traceback, and Ray's words for that may sound like an echo.
    message, snippet, ranks = min(
        failures, key=lambda f: HEADER in f[1] and doubt_of(signs_of(f[0]))
    )
    own = re.split(rf"(?m)^{re.escape(HEADER)}", snippet.partition(f"Original {HEADER}")[0])[-1]
    frames = [Frame(path, int(line), name) for path, line, name in re.findall(_WHOLE_FRAME, own)]
    others = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
    return Error(message, (*error.frames, *frames), f"Ray Train's rank {ranks[0]}{others}")
