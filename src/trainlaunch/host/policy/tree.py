"""A task is a tree of processes. Whom a stop must reach follows from what is running in it.

A *saver* is a process that handles the signal in order to save. Only the outermost ones get it,
because their data loaders must outlive the checkpoint. Whatever merely *wraps* a saver, such as a
shell, a stub or torchrun, would cut the checkpoint short, and so is left alone until that is done.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Iterator, Sequence

from trainlaunch.diagnosis.tracebacks import is_users
from trainlaunch.standalone.tag import SHELLS

#: The handler of a process that is no Python, or that has set it in C.
NATIVE = "<native>"
_DAEMONS = ("hydra_pmi_proxy", "orted", "prted", "ssh", "sshd", "sshd-session")


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    #: The launcher's child in whose tree it is.
    child: int
    name: str
    is_python: bool = False
    #: Empty, NATIVE, or the file and line where a Python defines it.
    handler: str = ""
    #: What its launcher has told it about its rank. Its own descendants inherit this.
    rank_variables: str = ""
    rank: int | None = None
    #: A data loader's or a pool's.
    is_worker: bool = False
    #: A shell has started it with ``&``.
    in_background: bool = False
    over_ssh: bool = False
    #: The pipes that it reads, and those that are its stdout and stderr.
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()
    #: A Python whose main thread is waiting for a subprocess.
    waits_for_child: bool = False
    #: In faulthandler's format; empty if it gave none.
    stacks: str = ""

    @property
    def is_shell(self) -> bool:
        return self.name in SHELLS

    @property
    def has_users_handler(self) -> bool:
        return bool(self.handler) and is_users(self.handler)


@dataclass(frozen=True)
class Choice:
    signalled: frozenset[int] = frozenset()
    #: The task has not ended while one of these runs.
    awaited: frozenset[int] = frozenset()
    #: Wrappers and filters, which get a little time after that.
    lingering: frozenset[int] = frozenset()
    has_savers: bool = False
    #: Only a launcher or a pool handles the signal, and it will report the stop as an error.
    only_launcher_handles: bool = False
    #: Savers to which a signalled process above them may pass the signal on.
    forwarded: frozenset[int] = frozenset()


class Tree:
    def __init__(self, processes: Iterable[Process], root: int | None) -> None:
        self._processes = {process.pid: process for process in processes}
        self._root = root
        self._below: dict[int, list[Process]] = {}
        for process in self._processes.values():
            parent = process.parent if process.parent in self._processes else 0
            self._below.setdefault(parent, []).append(process)

    def choose(self, *, ranks_elsewhere: bool = False) -> Choice:
        """With ``ranks_elsewhere``, a launcher in this tree may have ranks on other hosts."""
        savers = self._savers(0, ranks_elsewhere)
        savers = [saver for saver in savers if not self._is_filter(saver, savers)]
        if not savers:
            return Choice() if ranks_elsewhere else self.choose_everyone(spare_workers=True)
        wrappers = {above for saver in savers for above in self._ancestors(saver)}
        shells = [] if ranks_elsewhere else [p for p in wrappers if self._may_hear(p, savers)]
        filters = [p for p in self._processes.values() if self._is_filter(p, savers)]
        signalled = {*savers, *shells}
        forwarded = [
            saver
            for saver in savers
            if any(_may_forward(p, saver) for p in signalled.intersection(self._ancestors(saver)))
        ]
        return Choice(
            _pids(signalled),
            _pids(savers),
            _pids([*wrappers, *filters]),
            has_savers=True,
            forwarded=_pids(() if ranks_elsewhere else forwarded),
        )

    def choose_everyone(self, *, spare_workers: bool) -> Choice:
        everyone = list(self._processes.values())
        chosen = [
            process
            for process in everyone
            if process.pid == self._root
            or not (self._is_filter(process, everyone) or (spare_workers and process.is_worker))
        ]
        if not spare_workers:
            return Choice(_pids(chosen), _pids(chosen))
        # What a Python has left behind is not worth waiting for.
        awaited = [p for p in chosen if not any(above.is_python for above in self._ancestors(p))]
        launchers = [p for p in chosen if p.handler and self._launches_ranks(p)]
        return Choice(_pids(chosen), _pids(awaited), only_launcher_handles=bool(launchers))

    def choose_hosted(self) -> Choice:
        """Below a service: the ranks, or where there are none, whatever runs over SSH."""
        inside = [
            process
            for process in self._processes.values()
            if process.pid != self._root and not (process.is_shell or process.name in _DAEMONS)
        ]
        ranks = [process for process in inside if process.rank is not None]
        candidates = ranks or [process for process in inside if process.over_ssh]
        choice = Tree(candidates, None).choose()
        if not choice.has_savers:
            # The death of one without a handler would make its launcher kill the others.
            return Choice()
        return Choice(choice.awaited, choice.awaited, has_savers=True)

    def choose_own_handlers(self) -> Choice:
        """Below a service whose own handlers only exit: the outermost that have the user's."""
        own = {process for process in self._processes.values() if process.has_users_handler}
        savers = _pids(process for process in own if own.isdisjoint(self._ancestors(process)))
        return Choice(savers, savers, has_savers=bool(savers))

    def waits_only_for(self, pid: int) -> bool:
        """Whether nothing in the tree is at work but that process, which therefore holds it up."""
        process = self._processes.get(pid)
        if not process:
            return False
        ancestors = list(self._ancestors(process))
        if any(above.is_python and not above.waits_for_child for above in ancestors):
            return False
        family = {process, *ancestors, *self._descendants(pid)}
        others = [
            other
            for other in self._processes.values()
            if other not in family and not self._is_filter(other, list(family))
        ]
        # A shell waits for its foreground, whatever it has started beside that.
        return not others or (not process.in_background and all(o.in_background for o in others))

    def _savers(self, parent: int, ranks_elsewhere: bool) -> list[Process]:
        found: list[Process] = []
        for process in self._below.get(parent, ()):
            below = self._savers(process.pid, ranks_elsewhere)
            if not self._saves(process, below, ranks_elsewhere):
                found += below
            elif ranks_elsewhere and process.rank is None:
                # The other hosts' ranks get the stop directly, so this host's must too.
                found += [process, *(saver for saver in below if saver.rank is not None)]
            else:
                found += [process, *(saver for saver in below if _is_saving_rank(process, saver))]
        return found

    def _saves(self, process: Process, below: Sequence[Process], ranks_elsewhere: bool) -> bool:
        if process.has_users_handler:
            return True
        # PyTorch gives a data loader's workers a handler of its own, in C.
        is_loader = process.is_worker and process.handler == NATIVE
        if not process.handler or is_loader:
            return False
        if process.is_shell:
            return not (below or ranks_elsewhere) and self._trap_runs_at_once(process)
        if self._launches_ranks(process):
            return False
        if ranks_elsewhere and (process.rank is None or process.name in _DAEMONS):
            return False
        # uv, timeout and conda handle the signal only to pass it on, or to kill.
        only_waits = not process.is_python or process.waits_for_child
        return not (only_waits and any(saver.is_python for saver in below))

    def _trap_runs_at_once(self, shell: Process) -> bool:
        """A trap waits for the command in the foreground. It may tell the trainer in any way."""
        inside = list(self._descendants(shell.pid))
        at_work = [p for p in inside if not (p.is_shell or p.name == "sleep")]
        at_work = [p for p in at_work if not self._is_filter(p, [shell, *inside])]
        return bool(at_work) and all(process.in_background for process in at_work)

    def _launches_ranks(self, process: Process) -> bool:
        own = ("", process.rank_variables)
        return any(below.rank_variables not in own for below in self._descendants(process.pid))

    def _may_hear(self, process: Process, savers: Sequence[Process]) -> bool:
        """An outer shell hears at once, so that it does not go on to its next command."""
        is_outer = all(above.is_shell for above in (process, *self._ancestors(process)))
        return is_outer and not self._is_filter(process, savers)

    def _is_filter(self, process: Process, writers: Sequence[Process]) -> bool:
        """As in ``python train.py | tee log``. If it died first, the next print would fail."""
        upstream: set[Process] = set()
        pipes = process.reads
        while more := {p for p in self._processes.values() if p.writes & pipes} - upstream:
            upstream |= more
            pipes = frozenset(pipe for other in more for pipe in other.reads)
        sources = upstream.intersection(writers) - {process}
        # In `cat data | python train.py`, the reader is the one that matters.
        return any(source.is_python or not process.is_python for source in sources)

    def _ancestors(self, process: Process) -> Iterator[Process]:
        while process.parent in self._processes:
            process = self._processes[process.parent]
            yield process

    def _descendants(self, pid: int) -> Iterator[Process]:
        for process in self._below.get(pid, ()):
            yield process
            yield from self._descendants(process.pid)


def _is_saving_rank(parent: Process, saver: Process) -> bool:
    """``mp.spawn``'s parent may have a handler, and tell its ranks nothing."""
    is_meant = saver.has_users_handler or saver.handler == parent.handler
    return parent.rank is None and saver.rank is not None and is_meant


def _may_forward(above: Process, saver: Process) -> bool:
    if above.is_shell:
        return bool(above.handler) and saver.in_background
    # A handler that a script sets on import is in the ranks and in their parent.
    return above.handler != saver.handler


def _pids(processes: Iterable[Process]) -> frozenset[int]:
    return frozenset(process.pid for process in processes)
