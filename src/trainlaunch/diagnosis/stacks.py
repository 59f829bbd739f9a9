"""Turns the stacks of this host's Pythons into log entries, and into each rank's place."""

from __future__ import annotations

import linecache
import logging
import os
import re
import zlib
from dataclasses import dataclass
from typing import Callable, Sequence

from trainlaunch.diagnosis.places import Place
from trainlaunch.diagnosis.tracebacks import Frame, is_users

log = logging.getLogger("trainlaunch")


@dataclass(frozen=True)
class Stack:
    pid: int
    rank: int | None
    #: Its working directory, from which paths may be relative.
    directory: str
    #: The main thread is last.
    threads: Sequence[Sequence[Frame]]


def log_stacks(stacks: Sequence[Stack]) -> None:
    alike: dict[str, list[str]] = {}
    for stack in stacks:
        name = f"process {stack.pid}" if stack.rank is None else f"rank {stack.rank}"
        threads = (
            "\n".join(f"    {f.path}:{f.line} in {f.function}" for f in frames)
            for frames in reversed(stack.threads)
            if frames
        )
        alike.setdefault("\n  Another thread:\n".join(threads), []).append(name)
    for text, names in alike.items():
        log.warning("Stack of %s, innermost call last:\n%s", ", ".join(names), text)


def places_of(stacks: Sequence[Stack], mask: Callable[[str], str]) -> list[Place]:
    """Leaves out launchers and helpers. A rank's helpers have its number, but start after it."""
    own = [stack for stack in stacks if any(is_users(frame.path) for frame in stack.threads[-1])]
    places = [_locate(stack, mask) for stack in own or stacks]
    ranks = {place.rank: place for place in reversed(places) if place.rank is not None}
    return [ranks[rank] for rank in sorted(ranks)] or places


def _locate(stack: Stack, mask: Callable[[str], str]) -> Place:
    frames = stack.threads[-1]
    own = [frame for frame in frames if is_users(frame.path)]
    frame = (own or frames)[-1]
    source = linecache.getline(os.path.join(stack.directory, frame.path), frame.line).strip()
    called = re.findall(r"(\w+)\(", source)
    # A call into C has no frame, and a decorator's frame has the wrong name.
    inner = [f.function for f in frames[frames.index(frame) + 1 :]]
    callee = next((name for name in called if name in inner), [*inner, *called, ""][0])
    # A library that polls is on another line each time, and each local host has its own folder.
    outline = [(os.path.basename(f.path), f.line, f.function) for f in own or frames]
    return Place(
        stack.rank,
        zlib.crc32(ascii(outline).encode()),
        frame.function[:40],
        callee[:40],
        f"{os.path.basename(frame.path)[:40]}:{frame.line}",
        mask(source)[:80],
    )


def why_not_exited(stack: Stack | None) -> str:
    """For a Python whose program has finished. It gives no stack once its interpreter is gone."""
    if not stack:
        return (
            "a library is waiting in its own exit code, as MPI does until every rank has finished"
        )
    *others, main = stack.threads
    if not any(frame.path.endswith("/threading.py") for frame in main):
        waits = any("multiprocessing" in frame.path for frame in main)
        obstacle = "a child process" if waits else "an exit handler"
        return f"it is waiting for {obstacle}, in {_place(main)}"
    # A pool's own threads only wait for its workers.
    busy = [frames for frames in others if any(is_users(frame.path) for frame in frames)]
    places = dict.fromkeys(_place(frames) for frames in busy or others if frames)
    return (
        f"Python waits for every thread that is not a daemon. Threads are in "
        f"{', '.join(list(places)[:3])}. End them, or start them with daemon=True"
    )


def _place(frames: Sequence[Frame]) -> str:
    frame = ([frame for frame in frames if is_users(frame.path)] or frames)[-1]
    return f"{frame.function} ({os.path.basename(frame.path)}:{frame.line})"
