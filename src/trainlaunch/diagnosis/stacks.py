"""Turns the stacks of this host's Pythons into groups of equal ones, and into each rank's place."""

from __future__ import annotations

import linecache
import os
import re
import zlib
from dataclasses import dataclass
from typing import Callable, Sequence

from trainlaunch.diagnosis.places import Place
from trainlaunch.diagnosis.tracebacks import Frame, is_users
from trainlaunch.model.events import StackGroup
from trainlaunch.model.record import Record

_COLLECTIVE = (
    r"(?i)all_?(reduce|gather|to_?all)|reduce_scatter|barrier|broadcast|bcast|synchronize"
    r"|run_backward|^backward$|init_process_group|^i?recv$|_sync_(params|buffers|module)"
)


@dataclass(frozen=True)
class Stack(Record):
    pid: int
    rank: int | None
    #: Its working directory, from which paths may be relative.
    directory: str
    #: The main thread is last.
    threads: Sequence[Sequence[Frame]]
    #: The nearest Python above it.
    parent: int | None = None
    #: A data loader's or a pool's.
    is_worker: bool = False
    waits_for_child: bool = False

    @property
    def working_thread(self) -> Sequence[Frame]:
        """The main thread, unless only another is in the user's code, as in Ray Train's workers."""
        return next(filter(_has_users_frame, reversed(self.threads)), self.threads[-1])

    @property
    def is_in_users_code(self) -> bool:
        return _has_users_frame(self.working_thread)


@dataclass(frozen=True)
class Inspection:
    groups: tuple[StackGroup, ...] = ()
    places: tuple[Place, ...] = ()


def inspection_of(stacks: Sequence[Stack], mask: Callable[[str], str]) -> Inspection:
    pids = {stack.pid for stack in stacks}
    mains = [stack for stack in stacks if not (stack.is_worker and stack.parent in pids)]
    parents = {stack.parent for stack in mains}
    mains = [stack for stack in mains if not (stack.pid in parents and _only_waits(stack))]
    workers = {
        main.pid: [_work(s) for s in stacks if s.is_worker and s.parent == main.pid and _work(s)]
        for main in mains
    }
    alike: dict[str, list[str]] = {}
    for stack in mains:
        threads = (_listing(frames) for frames in reversed(stack.threads) if frames)
        text = "\n  Another thread:\n".join(threads)
        for work in dict.fromkeys(map(_listing, workers[stack.pid])):
            text += f"\n  A worker process of it:\n{work}"
        name = f"process {stack.pid}" if stack.rank is None else f"rank {stack.rank}"
        alike.setdefault(mask(text), []).append(name)
    groups = [StackGroup(tuple(names), text) for text, names in alike.items()]
    # Libraries' helpers get no place. A rank's helpers have its number, but start after it.
    own = [stack for stack in mains if stack.is_in_users_code]
    places = [_locate(stack, workers[stack.pid], mask) for stack in own or mains]
    ranks = {place.rank: place for place in reversed(places) if place.rank is not None}
    return Inspection(
        tuple(sorted(groups, key=lambda group: len(group.members))),
        tuple([ranks[rank] for rank in sorted(ranks)] or places),
    )


def _has_users_frame(frames: Sequence[Frame]) -> bool:
    return any(is_users(frame.path) for frame in frames)


def _only_waits(stack: Stack) -> bool:
    """As a wrapper or a launcher does."""
    launcher = r"/distributed/elastic/|/torch/multiprocessing/spawn|/deepspeed/launcher/"
    return stack.waits_for_child or bool(re.search(launcher, _listing(stack.threads[-1][-5:])))


def _listing(frames: Sequence[Frame]) -> str:
    return "\n".join(f"    {frame.path}:{frame.line} in {frame.function}" for frame in frames)


def _work(worker: Stack) -> Sequence[Frame]:
    """Its frames without those that it has from its parent. None if it is waiting for work."""
    frames = worker.threads[-1]
    starts = [index for index, frame in enumerate(frames) if frame.function == "_bootstrap"]
    frames = frames[starts[-1] + 2 :] if starts else frames
    is_idle = len(frames) > 1 and frames[1].path.endswith("/multiprocessing/queues.py")
    return [] if is_idle else frames


def _locate(stack: Stack, work: Sequence[Sequence[Frame]], mask: Callable[[str], str]) -> Place:
    frames = stack.working_thread
    frame = _innermost_own(frames)
    source = linecache.getline(os.path.join(stack.directory, frame.path), frame.line).strip()
    called = re.findall(r"(\w+)\(", source)
    below = frames[frames.index(frame) + 1 :]
    # A call into C has no frame, and a decorator's frame has the wrong name.
    inner = [f.function for f in below if not f.function.endswith("comp>")]
    callee = next((name for name in called if name in inner), [*inner, *called, ""][0])
    in_library = [f for f in below if "-packages/" in f.path]
    # A library that polls is on another line each time, and each local host has its own folder.
    outline = [
        (os.path.basename(f.path), f.function, f.line if is_users(f.path) else 0)
        for f in frames
        if is_users(f.path) or "-packages/" in f.path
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
        in_collective=any(re.search(_COLLECTIVE, name) for name in inner or called),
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
    busy = [frames for frames in others if _has_users_frame(frames)]
    places = dict.fromkeys(_place(frames) for frames in busy or others if frames)
    return (
        f"Python waits for every thread that is not a daemon. Threads are in "
        f"{', '.join(list(places)[:3])}. End them, or start them with daemon=True"
    )


def _innermost_own(frames: Sequence[Frame]) -> Frame:
    # A comprehension has no name to find it by, and the frame around it has.
    own = [f for f in frames if is_users(f.path) and not f.function.endswith("comp>")]
    return (own or frames)[-1]


def _place(frames: Sequence[Frame]) -> str:
    frame = _innermost_own(frames)
    return f"{frame.function} ({os.path.basename(frame.path)}:{frame.line})"
