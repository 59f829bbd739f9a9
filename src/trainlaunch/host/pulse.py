"""Tells whether the script's own threads have moved or written anything between two moments."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Hashable, Sequence

from trainlaunch.diagnosis.tracebacks import frames_of
from trainlaunch.host.interface import Watched
from trainlaunch.model.facts import Frame

if TYPE_CHECKING:
    from trainlaunch.host.control import ControlSocket

_ANSWER_SECONDS = 1


def take_pulse(control: ControlSocket, pythons: Sequence[Watched]) -> Hashable:
    """A value that stays the same while they all stand still. None if that cannot be told."""
    states = control.describe([python.connection for python in pythons], _ANSWER_SECONDS)
    if not pythons or len(states) < len(pythons):
        return None
    pulse = []
    for python in pythons:
        state, pid = states[python.connection], python.process.pid
        threads = list(map(frames_of, state.threads))
        has_python_below = any(other.process.parent == pid for other in pythons)
        if _runs_a_program(threads[-1]) and not has_python_below:
            return None
        for frames, thread in zip(threads, state.thread_ids):
            if frames is threads[-1] or _speaks_for_the_script(frames):
                if (writes := _writes(pid, thread)) is None:
                    return None
                pulse.append((pid, thread, writes, tuple(f for f in frames if f.is_users)))
    return frozenset(pulse)


def _runs_a_program(frames: Sequence[Frame]) -> bool:
    """Whether it waits for another program, whose work we cannot see."""
    return any(frame.path.endswith("/subprocess.py") for frame in frames)


def _speaks_for_the_script(frames: Sequence[Frame]) -> bool:
    """Whether a thread runs the user's code, or serves a queue as a logger's thread does."""
    return any(
        frame.is_users or re.search(r"/(queues?|logging/handlers)\.py$", frame.path)
        for frame in frames
    )


def _writes(pid: int, thread: int) -> int | None:
    """How many calls to write a thread has made, by the kernel's count."""
    try:
        with open(f"/proc/{pid}/task/{thread}/io") as file:
            return int(dict(line.split(": ") for line in file)["syscw"])
    except (OSError, LookupError, ValueError):
        return None
