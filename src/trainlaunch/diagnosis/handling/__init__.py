"""Finds what a parent does with a child's exit status, from the statement that starts the child.

From outside, ``python probe.py || true`` and ``python train.py | tee log`` look alike: a Python
crashes, and its shell goes on. Only the parent's source says whether that was meant. This reads
the source's syntax, never its messages, and answers UNKNOWN where it cannot tell. Pure.
"""

from __future__ import annotations

from typing import Callable, Sequence

from trainlaunch.diagnosis.handling.python import python_script
from trainlaunch.diagnosis.handling.shell import ShellScript
from trainlaunch.model.facts import Exit, Handling, Process, Role

#: Gives the source that a shell or a Python runs, or "".
ReadProgram = Callable[[Process], str]


def handlings_of(
    ended: Exit, lineage: Sequence[Process], roles: Sequence[Role], read: ReadProgram
) -> tuple[Handling, ...]:
    """One for each ancestor. ``lineage`` is the process that has ended, and then its ancestors."""
    found = []
    for depth, parent in enumerate(lineage[1:], 1):
        # A subshell is a fork of its shell, and has no statement of its own.
        below = [one for one in lineage[:depth] if one.argv != parent.argv] or [lineage[0]]
        if parent.is_shell:
            shell = ShellScript(read(parent), parent.argv[1:])
            found.append(shell.handling(below[-1], has_crashed=ended.has_crashed))
        elif parent.is_python:
            script = python_script(read(parent))
            is_rank = ended.role in (Role.RANK, Role.LAUNCHER)
            handling = script.handling(below, is_rank=is_rank, trains=ended.trains)
            is_launcher = roles[depth] is Role.LAUNCHER
            passes_on = is_launcher and handling is Handling.EXAMINED
            found.append(Handling.PASSED_ON if passes_on else handling)
        else:
            # mpirun, timeout and their kin exit as their child does.
            found.append(Handling.PASSED_ON)
    # No status gets past a parent that ignores it, so what those above might do does not matter.
    hidden_at = found.index(Handling.IGNORED) if Handling.IGNORED in found else len(found)
    return tuple(
        Handling.IGNORED
        if depth > hidden_at and how in (Handling.PASSED_ON, Handling.UNKNOWN)
        else how
        for depth, how in enumerate(found)
    )
