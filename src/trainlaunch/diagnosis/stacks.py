"""Turns the stacks of this host's Pythons into groups of equal ones, and into each rank's place."""

from __future__ import annotations

import keyword
import os
import re
import zlib
from dataclasses import dataclass
from typing import Callable, Sequence

from trainlaunch.diagnosis.places import Place
from trainlaunch.model.events import StackGroup
from trainlaunch.model.facts import Frame, Role, innermost_own
from trainlaunch.model.record import Record

#: The names of the calls in which a rank waits for others.
COLLECTIVE = (
    r"(?i)all_?(reduce|gather|to_?all)|reduce_scatter|barrier|broadcast|bcast|synchronize"
    r"|run_backward|^backward$|init_process_group|^i?recv$|_sync_(params|buffers|module)"
)


#: Gives the text of a frame's line, in a process with that working directory.
ReadLine = Callable[[str, Frame], str]


@dataclass(frozen=True)
class Stack(Record):
    """One Python's stacks, and its entry in the process table."""

    pid: int
    role: Role
    rank: int | None
    #: Its working directory, from which paths may be relative.
    directory: str
    #: The main thread is last.
    threads: Sequence[Sequence[Frame]]
    #: The nearest process above it that has given its stacks too.
    parent: int | None = None

    @property
    def working_thread(self) -> Sequence[Frame]:
        """The main thread, unless only another is in the user's code, as in Ray Train's workers."""
        return next(filter(_has_users_frame, reversed(self.threads)), self.threads[-1])

    @property
    def is_in_users_code(self) -> bool:
        return _has_users_frame(self.working_thread)


@dataclass(frozen=True)
class Inspection:
    """This host's stacks: whole for the log and the report, and in brief for the coordinator."""

    groups: tuple[StackGroup, ...] = ()
    places: tuple[Place, ...] = ()


def inspection_of(
    stacks: Sequence[Stack], read_line: ReadLine, mask: Callable[[str], str]
) -> Inspection:
    mains = [stack for stack in stacks if not (stack.role is Role.WORKER and stack.parent)]
    parents = {stack.parent for stack in mains}
    waiting = (Role.WRAPPER, Role.LAUNCHER)
    mains = [stack for stack in mains if not (stack.pid in parents and stack.role in waiting)]
    workers: dict[int | None, list[Sequence[Frame]]] = {main.pid: [] for main in mains}
    for stack in stacks:
        if stack.role is Role.WORKER and stack.parent in workers and _work(stack):
            workers[stack.parent].append(_work(stack))
    alike: dict[str, list[str]] = {}
    for stack in mains:
        threads = (_listing(frames) for frames in reversed(stack.threads) if frames)
        text = "\n  Another thread:\n".join(threads)
        for work in dict.fromkeys(map(_listing, workers[stack.pid])):
            text += f"\n  A worker process of it:\n{work}"
        is_rank = stack.rank is not None and stack.role is not Role.HELPER
        name = f"rank {stack.rank}" if is_rank else f"process {stack.pid}"
        alike.setdefault(mask(text) or "    No stack, since it holds the GIL", []).append(name)
    groups = [StackGroup(tuple(names), text) for text, names in alike.items()]
    # Libraries' helpers get no place, and a rank's own helpers do not stand for it.
    own = [stack for stack in mains if stack.is_in_users_code or not stack.threads[-1]] or mains
    own.sort(key=lambda stack: stack.role is Role.HELPER)
    places = [_locate(stack, workers[stack.pid], read_line, mask) for stack in own]
    ranks = {place.rank: place for place in reversed(places) if place.rank is not None}
    return Inspection(
        tuple(sorted(groups, key=lambda group: len(group.members))),
        tuple([ranks[rank] for rank in sorted(ranks)] or places),
    )


def _has_users_frame(frames: Sequence[Frame]) -> bool:
    return any(frame.is_users for frame in frames)


def _listing(frames: Sequence[Frame]) -> str:
    return "\n".join(f"    {frame.path}:{frame.line} in {frame.function}" for frame in frames)


def _work(worker: Stack) -> Sequence[Frame]:
    """Its frames without those that it has from its parent. None if it is waiting for work."""
    frames = worker.threads[-1]
    starts = [index for index, frame in enumerate(frames) if frame.function == "_bootstrap"]
    frames = frames[starts[-1] + 2 :] if starts else frames
    is_idle = len(frames) > 1 and frames[1].path.endswith("/multiprocessing/queues.py")
    return [] if is_idle else frames


def _locate(
    stack: Stack, work: Sequence[Sequence[Frame]], read_line: ReadLine, mask: Callable[[str], str]
) -> Place:
    if not (frames := stack.working_thread):
        return Place(stack.rank, 0, "a call that holds the GIL", "", "no stack", "")
    # A library's generated code has no file either, as with TensorFlow's operations.
    frame = innermost_own([f for f in frames if f.path != "<string>" or f.path == frames[0].path])
    source = read_line(stack.directory, frame)
    called = [name for name in re.findall(r"\b(\w+)\(", source) if not keyword.iskeyword(name)]
    below = frames[frames.index(frame) + 1 :]
    # A call into C has no frame, and a decorator's frame has the wrong name.
    inner = [f.function for f in below if not f.function.endswith("comp>")]
    collectives = [name for name in called if re.search(COLLECTIVE, name)]
    guesses = [*inner, *collectives, *called, ""]
    callee = next((name for name in called if name in inner), guesses[0])
    in_library = [f for f in below if "-packages/" in f.path]
    # A library that polls is on another line each time, and each local host has its own folder.
    outline = [
        (os.path.basename(f.path), f.function, f.line if f.is_users else 0)
        for f in frames
        if f.is_users or "-packages/" in f.path
    ]
    is_loading = any(f.function in ("_get_data", "get", "wait") for f in below)
    return Place(
        stack.rank,
        zlib.crc32(ascii(outline).encode()),
        frame.function[:40],
        callee[:40],
        f"{os.path.basename(frame.path)[:40]}:{frame.line}",
        mask(source)[:80],
        inner=_place(in_library)[:80] if in_library else "",
        worker=_place(work[0])[:80] if work and is_loading else "",
        in_collective=any(re.search(COLLECTIVE, name) for name in inner or called),
    )


def why_not_exited(stack: Stack | None, *, has_threads: bool) -> str:
    """Says what a Python whose program has ended waits for. It gives no stack at the very end."""
    if not stack and has_threads:
        return "Python waits for every thread that is not a daemon"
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
    busy = [frames for frames in others if _has_users_frame(frames)]
    places = dict.fromkeys(_place(frames) for frames in busy or others if frames)
    return (
        f"Python waits for every thread that is not a daemon. Threads are in "
        f"{', '.join(list(places)[:3])}. End them, or start them with daemon=True"
    )


def _place(frames: Sequence[Frame]) -> str:
    frame = innermost_own(frames)
    return f"{frame.function} ({os.path.basename(frame.path)}:{frame.line})"
