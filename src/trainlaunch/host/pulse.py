"""Tells whether the script has moved or written between two moments, or only a library has."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Hashable, Iterator, Sequence

import psutil

from trainlaunch.diagnosis.tracebacks import frames_of
from trainlaunch.host.interface import Pulse, Watched
from trainlaunch.inject.control import PythonState
from trainlaunch.model.facts import Frame

if TYPE_CHECKING:
    from trainlaunch.host.control import ControlSocket

_ANSWER_SECONDS = 1
# These pass on what the script has logged, or what Ray's workers have printed.
_COURIERS = r"/(queues?|logging/handlers|ray/_private/worker)\.py\b"


def take_pulse(groups: Sequence[tuple[ControlSocket, Sequence[Watched]]]) -> Pulse | None:
    """None if a Python does not answer. Raises if a process or the kernel's count is missing."""
    states: dict[int, PythonState] = {}
    for control, pythons in groups:
        answers = control.describe([python.connection for python in pythons], _ANSWER_SECONDS)
        if len(answers) < len(pythons):
            return None
        states.update({python.process.pid: answers[python.connection] for python in pythons})
    script: list[Hashable] = []
    libraries = 0
    for pid, state in states.items():
        own = dict(_threads_of_the_script(state))
        script += [(thread, _writes(f"{pid}/task/{thread}"), own[thread]) for thread in own]
        others = set(map(int, os.listdir(f"/proc/{pid}/task"))) - own.keys()
        libraries += sum(_writes(f"{pid}/task/{thread}") for thread in others)
        programs = (child.pid for child in psutil.Process(pid).children(recursive=True))
        script += [(child, _writes(str(child))) for child in programs if child not in states]
    return Pulse(frozenset(script), libraries)


def _threads_of_the_script(state: PythonState) -> Iterator[tuple[int, tuple[Frame, ...]]]:
    """Each with its place in the user's code. In doubt, as in a pool, a thread is the script's."""
    threads = list(map(frames_of, state.threads))
    for frames, thread in zip(threads, state.thread_ids):
        own = tuple(frame for frame in frames if frame.is_users)
        paths = "\n".join(frame.path for frame in frames)
        is_library = "-packages/" in paths and not re.search(_COURIERS, paths)
        if own or frames is threads[-1] or not is_library:
            yield thread, own


def _writes(task: str) -> int:
    """How many calls to write a process or a thread has made, by the kernel's count."""
    with open(f"/proc/{task}/io") as file:
        return int(dict(line.split(": ") for line in file)["syscw"])
