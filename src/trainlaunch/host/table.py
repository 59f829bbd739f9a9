"""The process table: gives each process of a task one role. Pure.

Stops, blame, stacks and samples all read their roles here. When in doubt, a process is a helper:
naming a cause too cautiously costs a user minutes, and killing a healthy job costs days.
"""

from __future__ import annotations

from typing import Iterable, Iterator

from trainlaunch.model.facts import Process, Role

#: These carry a launcher's ranks to other hosts.
DAEMONS = ("hydra_pmi_proxy", "orted", "prted", "ssh", "sshd", "sshd-session")
_PASSES_ON = (Role.WRAPPER, Role.LAUNCHER)


class ProcessTable:
    """The processes below one of the launcher's children, or one of them and its ancestors."""

    def __init__(
        self, processes: Iterable[Process], root: int | None, rank: int | None = None
    ) -> None:
        """``root`` is the launcher's child, and ``rank`` the rank that it was started as."""
        self.root, self._rank = root, rank
        self._processes = {process.pid: process for process in processes}
        self._children: dict[int, list[Process]] = {}
        for process in self._processes.values():
            parent = process.parent if process.parent in self._processes else 0
            self._children.setdefault(parent, []).append(process)
        self._roles: dict[int, Role] = {}

    def __iter__(self) -> Iterator[Process]:
        return iter(self._processes.values())

    def get(self, pid: int) -> Process | None:
        return self._processes.get(pid)

    def children(self, process: Process | None) -> list[Process]:
        """With None, gives the processes that have no parent in the table."""
        return self._children.get(process.pid if process else 0, [])

    def ancestors(self, process: Process) -> list[Process]:
        """The processes above it, its parent first."""
        found: list[Process] = []
        while (parent := self.get(process.parent)) and len(found) < len(self._processes):
            found.append(process := parent)
        return found

    def descendants(self, process: Process) -> list[Process]:
        found = list(self.children(process))
        for below in found:
            found += self.children(below)
        return found

    def role(self, process: Process) -> Role:
        if process.pid not in self._roles:
            self._roles[process.pid] = self._find_role(process)
        return self._roles[process.pid]

    def rank_of(self, process: Process) -> int | None:
        """The rank that a process is, or that it is below."""
        for one in (process, *self.ancestors(process)):
            if one.collective or self._is_numbered(one):
                if one.rank is not None:
                    return one.rank
                if one.spawn_index is not None:
                    break
        return self._rank

    def seat(self, process: Process) -> Process | None:
        """The process, itself or above, that a launcher of the script's has started as a rank."""
        return next(filter(self._is_numbered, (process, *self.ancestors(process))), None)

    def starts_ranks(self, process: Process) -> bool:
        return any(map(self._is_numbered, self.descendants(process)))

    def feeds(self, writers: Iterable[Process], reader: Process) -> bool:
        """Whether the output of one of the writers reaches the reader, through any filters."""
        upstream: dict[int, Process] = {}
        pipes = reader.reads
        while pipes and (
            more := {p.pid: p for p in self if p.writes & pipes and p.pid not in upstream}
        ):
            upstream.update(more)
            pipes = frozenset(pipe for other in more.values() for pipe in other.reads)
        sources = [p for p in writers if p.pid in upstream and p.pid != reader.pid]
        # In `cat data | python train.py`, the reader is the one that matters.
        return any(source.is_python or not reader.is_python for source in sources)

    def _find_role(self, process: Process) -> Role:
        if process.collective or process.spawn_index is not None:
            return Role.RANK
        if process.is_daemon or process.name == "pt_data_worker":
            return Role.WORKER
        children = self.children(process)
        if not process.is_shell and any(map(self._is_numbered, children)):
            return Role.LAUNCHER
        if self._only_waits(process):
            return Role.WRAPPER
        if process.pid == self.root:
            return Role.PROGRAM if self._rank is None else Role.RANK
        parent = self.get(process.parent)
        # A shell's variables go to all its commands, probes included.
        if self._is_numbered(process) and not (parent and parent.is_shell):
            return Role.RANK
        above = {ancestor.pid for ancestor in self.ancestors(process)}
        if self.feeds((p for p in self if p.pid not in above), process):
            return Role.FILTER
        return Role.PROGRAM if self._is_program(process) else Role.HELPER

    def _is_numbered(self, process: Process) -> bool:
        """Whether its parent has given it a rank. An inherited one proves nothing."""
        if process.spawn_index is not None:
            return True
        if process.pid == self.root or process.is_daemon or not process.numbers:
            return False
        if parent := self.get(process.parent):
            return process.numbers not in (parent.numbers, parent.numbers_now)
        # An orphan may have inherited its number from anyone but its own descendants.
        own = {one.pid for one in (process, *self.descendants(process))}
        return not any(other.numbers == process.numbers for other in self if other.pid not in own)

    def _only_waits(self, process: Process) -> bool:
        children = self.children(process)
        if process.is_shell or process.name in DAEMONS:
            return True
        if process.is_python and not process.waits_for_child:
            return False
        below = [one for child in children for one in (child, *self.descendants(child))]
        return any(one.is_python and not one.is_daemon for one in below)

    def _is_program(self, process: Process) -> bool:
        # What runs code from its command line is most often a probe.
        if not process.is_python or (process.program[0] == "code" and not process.trains):
            return False
        # Behind a rank's wrapper, it does not matter who has started that rank's launcher.
        above, seat = self.ancestors(process), self.seat(process)
        above = above[: above.index(seat) + 1] if seat and seat in above else above
        if any(self.role(one) not in _PASSES_ON for one in above):
            return False
        parent = self.get(process.parent)
        if parent and self.role(parent) is Role.LAUNCHER and not self._is_numbered(process):
            return False
        # A shell waits for its foreground, whatever it has started beside that.
        return not (process.in_background and self._has_foreground_work())

    def _has_foreground_work(self) -> bool:
        return any(
            not (p.in_background or p.is_shell or p.reads or p.name == "sleep")
            and not self._only_waits(p)
            for p in self
        )
