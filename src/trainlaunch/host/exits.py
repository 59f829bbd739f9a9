"""How the Pythons below one of the launcher's children have ended, and what that means. Pure."""

from __future__ import annotations

import itertools
import os
import re
from typing import TYPE_CHECKING, Iterable, Sequence

from trainlaunch.diagnosis.cause import AT_ONCE_SECONDS, LAUNCHER_SECONDS
from trainlaunch.diagnosis.main_work import with_verdicts
from trainlaunch.host.interface import Inquiry
from trainlaunch.host.table import ProcessTable
from trainlaunch.model.facts import ChildReport, Exit, Process, Role

if TYPE_CHECKING:
    from trainlaunch.diagnosis.handling import ReadProgram

# A sweep may run any number of Pythons, so only those that could matter are remembered.
_MOST_EXITS, _LATEST_EXITS = 64, 8


class ExitLog:
    """The exits below one child, earliest first, in bounded memory."""

    def __init__(self) -> None:
        self._exits: dict[int, Exit] = {}

    def listed(self) -> list[Exit]:
        return list(self._exits.values())

    def get(self, pid: int) -> Exit | None:
        return self._exits.get(pid)

    def put(self, ended: Exit) -> None:
        self._exits[ended.pid] = ended
        if len(self._exits) > _MOST_EXITS:
            self.forget(min(self.listed()[:-_LATEST_EXITS], key=_weight).pid)

    def forget(self, pid: int) -> None:
        self._exits.pop(pid, None)


def _weight(ended: Exit) -> tuple[int, float]:
    """The first ranks to fail matter most, and then the programs that have run longest."""
    if ended.role is Role.RANK and ended.has_crashed and not ended.is_overcome:
        return 2, -ended.time
    is_work = ended.role not in (Role.HELPER, Role.WORKER) and not ended.is_overcome
    return is_work, ended.time - ended.began


class Family:
    """All that the watchers have said of the processes below one child, living or not."""

    def __init__(
        self, lineages: Iterable[Sequence[Process]], root: int | None, rank: int | None
    ) -> None:
        self._root, self._rank = root, rank
        lineages = [lineage for lineage in lineages if lineage]
        #: A Python knows more of itself than its descendants have seen.
        self._watched = {lineage[0].pid: lineage[0] for lineage in lineages}
        self._numbered = {
            process.pid: process
            for lineage in lineages
            for process in lineage
            if process.numbers or process.spawn_index is not None
        }

    def table(self, lineage: Sequence[Process]) -> ProcessTable:
        """The table of one process and its ancestors, with the ranks that those have started."""
        own = [lineage[0], *map(self._updated, lineage[1:])]
        pids = {process.pid for process in own}
        started = (p for p in self._numbered.values() if p.parent in pids and p.pid not in pids)
        return ProcessTable([*started, *own], self._root, self._rank)

    def placed(self, ended: Exit) -> Exit:
        """The exit with its role and its rank."""
        table, process = self.table(ended.lineage), ended.lineage[0]
        return ended.replace(role=table.role(process), rank=table.rank_of(process))

    def _updated(self, seen: Process) -> Process:
        if not (own := self._watched.get(seen.pid)):
            return seen
        return own.replace(waits_for_child=seen.waits_for_child)


def appraised(
    inquiry: Inquiry,
    read: ReadProgram,
    *,
    entry: Process | None = None,
    saved_at: Sequence[float] = (),
    model_is_here: bool = False,
) -> list[Exit]:
    """The failures below a child, each with its role, its handlings and its weight in the task.

    ``entry`` is the entry point, if that runs on another host and has started them over SSH.
    """
    family = Family(
        [*(one.lineage for one in inquiry.exits), *inquiry.lineages], inquiry.pid, inquiry.rank
    )
    placed = map(family.placed, inquiry.exits)
    exits = [_with_handlings(one, family, read, entry) if one.has_failed else one for one in placed]
    # The child's own program may have succeeded in spite of what is below it.
    own = [inquiry.own] if inquiry.own else []
    judged = with_verdicts(
        [*exits, *own], inquiry.began, inquiry.now, saved_at, model_is_here=model_is_here
    )
    return [one for one in judged if one.pid != inquiry.pid]


def _with_handlings(ended: Exit, family: Family, read: ReadProgram, entry: Process | None) -> Exit:
    # It parses source code, which most jobs never need.
    from trainlaunch.diagnosis.handling import handlings_of

    table = family.table(ended.lineage)
    lineage = [ended.lineage[0], *table.ancestors(ended.lineage[0])]
    if entry:
        seat = table.seat(lineage[0]) or lineage[0]
        lineage = [*lineage[: lineage.index(seat) + 1], entry]
    roles = [table.role(process) if process is not entry else Role.WRAPPER for process in lineage]
    return ended.replace(handlings=handlings_of(ended, lineage, roles, read))


def with_children(parent: Exit, exits: Sequence[Exit], read: ReadProgram) -> Exit:
    """Finds the process that an exception or an exit is about, where it does not give the id.

    ``CalledProcessError`` gives the command. A ``raise`` or an ``exit`` may depend on a status.
    """
    from trainlaunch.diagnosis.handling.python import python_script

    if not (parent.errors and parent.lineage) or any(not c.command for c in parent.children):
        return parent
    recent = [
        one
        for one in reversed(exits)
        if one.has_failed and parent.pid in one.ancestors and _is_just_before(one, parent)
    ]
    # Of a wrapper and the process behind it, the wrapper is the child.
    pids = {one.pid for one in recent}
    recent.sort(key=lambda one: not pids.isdisjoint(one.ancestors))
    if parent.children:
        (report,) = parent.children
        ran = (one for one in recent if _is_command(_below(one, parent)[-1:], report.command))
        child = next(ran, None)
        return parent.replace(children=(report.replace(pid=child.pid),)) if child else parent
    process = parent.lineage[0]
    own = [f for f in parent.errors[0].frames if os.path.basename(f.path) == process.title]
    for child, frame in itertools.product(recent, own[-2:]):
        if python_script(read(process)).reacts_to(_below(child, parent), frame.line):
            return parent.replace(children=(ChildReport(pid=child.pid),))
    return parent


def _is_just_before(child: Exit, parent: Exit) -> bool:
    limit = LAUNCHER_SECONDS if child.role is Role.RANK else AT_ONCE_SECONDS
    return -1 < parent.time - child.time < limit


def _below(ended: Exit, parent: Exit) -> Sequence[Process]:
    """A process, and its ancestors below that parent."""
    return ended.lineage[: ended.ancestors.index(parent.pid) + 1]


def _is_command(processes: Sequence[Process], command: str) -> bool:
    """A shebang puts an interpreter before the words, and a shell may expand some of them."""
    words = set(map(os.path.basename, re.split(r"[\s'\"]+", command)))
    for process in processes:
        form, text = process.program
        if form == "code" and (process.is_python or process.is_shell):
            return bool(text) and text[:200] in command
        return process.title in words or "$" in command
    return False
