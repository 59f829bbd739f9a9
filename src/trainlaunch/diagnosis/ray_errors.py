"""Reads Ray's words. It raises a worker's exception again in the driver, as text in its own."""

from __future__ import annotations

import re
from typing import Iterable, Sequence, Tuple

from trainlaunch.diagnosis.culprit import is_echo
from trainlaunch.diagnosis.statuses import in_words
from trainlaunch.diagnosis.tracebacks import HEADER, Error, chain_of

_Frames = Sequence[Tuple[str, int, str]]

# In place of a traceback's first line. Text before it is the name of Ray's own error.
_TASK = r"(?m)^(.*?)ray::(\S+)\(\) \(pid=\d+, ip=([^,)]+).*\)$"
# Ray Train's, which may lack their middle, and the whole messages that the watcher has added.
_SECTION = r"\n\[Rank ([\d,]+) Error( Snippet)?\]:\n"
_WHOLE_FRAME = r'(?m)^  File "(.+)", line (\d+), in ([\w<>]+)$'
# `ray start` lists its dead processes, and then shows the logs of each, which may be long.
_DEAD = r"(\w+)(?: \[exit code=|\.(?:err|out) tail \(exit code\(s\)=)(-?\d+)"


def dead_process(output: str) -> str:
    """Which of a node's processes has ended it, and how. Empty if the output names none."""
    found = re.search(_DEAD, output)
    return f"its {found[1]} {in_words(int(found[2]))}" if found else ""


def unwrapped_chain(reported: Iterable[tuple[str, _Frames]]) -> tuple[Error, ...]:
    """As ``chain_of``, but an error from one of Ray's workers is that worker's own."""
    chain: list[Error] = []
    for text, frames in reported:
        text, worker_frames, ranks = _from_ray_train(text)
        text, task = _from_task(text)
        errors = chain_of([(text, [*frames, *worker_frames])])
        chain += [error.replace(origin=task or ranks) for error in errors]
    return tuple(chain)


def _from_task(text: str) -> tuple[str, str]:
    """The text in the form of a data loader's error, and the innermost task."""
    plain = re.sub(r"\x1b\[\d+m", "", text)
    tasks = re.findall(_TASK, plain)
    if not tasks:
        return text, ""
    # Ray hides its own frames, but leaves their underlining.
    plain = re.sub(r"(?m)^ +[~^]+\n", "", plain)
    printed = re.sub(_TASK, lambda m: f"{m[1]}\nOriginal {HEADER}" if m[1] else HEADER, plain)
    _, name, address = tasks[-1]
    return printed, f"the Ray task {name}, on {address}"


def _from_ray_train(text: str) -> tuple[str, _Frames, str]:
    """Of the ranks that have failed, the first whose error is no echo of another's."""
    _, *parts = re.split(_SECTION, text)
    sections = list(zip(parts[::3], parts[1::3], parts[2::3]))
    messages = {rank: body for rank, is_snippet, body in sections if not is_snippet}
    failures = [
        (messages[ranks.partition(",")[0]], body, ranks.split(","))
        for ranks, is_snippet, body in sections
        if is_snippet and ranks.partition(",")[0] in messages
    ]
    if not failures:
        return text, (), ""
    # A worker that was killed has no traceback, and Ray's words for that may sound like an echo.
    message, snippet, ranks = min(failures, key=lambda f: HEADER in f[1] and is_echo(f[0]))
    own = re.split(rf"(?m)^{re.escape(HEADER)}", snippet.partition(f"Original {HEADER}")[0])[-1]
    frames = [(path, int(line), name) for path, line, name in re.findall(_WHOLE_FRAME, own)]
    others = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
    return message, frames, f"Ray Train's rank {ranks[0]}{others}"
