"""Chooses whom a stop must reach among the processes of one child. Pure.

A *saver* is a process that handles the signal in order to save. The outermost savers get it, and
so does every rank or program among the others. Their data loaders must outlive the checkpoint. A
wrapper or a launcher above them would cut it short, and so is left alone until they are done.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Sequence

from trainlaunch.host.table import DAEMONS, ProcessTable
from trainlaunch.model.facts import COUNTING, COUNTING_UNSHIELDED, NATIVE, UNSEEN, Process, Role
from trainlaunch.model.plan import Command
from trainlaunch.model.record import Record

_MONITORS = ("nvidia-smi", "sleep", "tail", "tensorboard", "watch")
NOBODY: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Choice(Record):
    """What a stop does to the processes of one child."""

    signalled: frozenset[int] = NOBODY
    #: The task has not ended while one of these runs.
    awaited: frozenset[int] = NOBODY
    has_savers: bool = False
    #: Savers to which a signalled process above them may pass the signal on.
    forwarded: frozenset[int] = NOBODY
    #: Outer shells, which get the signal when the save is over. Until then they are suspended, so
    #: that they start no further command, and leave their children's statuses for us to read.
    suspended: frozenset[int] = NOBODY
    #: The other wrappers, and then the filters, get a little time after the savers.
    wrappers: frozenset[int] = NOBODY
    filters: frozenset[int] = NOBODY
    #: The wrappers with no handler. Unlike a launcher, one may go on to write a final model.
    plain_wrappers: frozenset[int] = NOBODY
    #: If the task's first process is a shell: those whose statuses say whether all was saved.
    decisive: frozenset[int] = NOBODY
    #: No work is left out of those, so their success is the task's.
    is_whole: bool = False
    #: Only a launcher or a pool handles the signal, and it will report the stop as an error.
    only_launcher_handles: bool = False


def choose(
    table: ProcessTable, command: Command, *, ranks_elsewhere: bool = False, has_pool: bool = False
) -> Choice:
    """Chooses whom to signal and to await among the processes of one child.

    With ``ranks_elsewhere``, a launcher in this child may have ranks on other hosts.
    """
    if command.runs_workers:
        return _choose_own_handlers(table)
    if command.hosts_ranks:
        return _choose_hosted(table)
    if command.signal_group:
        everyone = _pids(_all_but_filters(table))
        return Choice(everyone, everyone)
    choice = _choose_savers(table, ranks_elsewhere)
    # A pool gives the script, too, a handler that only exits.
    if has_pool and choice.signalled and not _choose_own_handlers(table).has_savers:
        return choice.replace(only_launcher_handles=True)
    return choice


def _choose_savers(table: ProcessTable, ranks_elsewhere: bool) -> Choice:
    savers = _savers(table, None, ranks_elsewhere)
    savers = [saver for saver in savers if not table.feeds(savers, saver)]
    if not savers:
        return Choice() if ranks_elsewhere else _choose_everyone(table)
    above = {p.pid: p for saver in savers for p in table.ancestors(saver) if p not in savers}
    shells = [
        process
        for process in above.values()
        if all(one.is_shell for one in (process, *table.ancestors(process)))
        and not (ranks_elsewhere or table.feeds(savers, process))
    ]
    # A trap can run at once, and pass the signal on, only if its shell has no foreground to await.
    # And it must not, if that would kill a saver.
    has_trap = any(shell.handler for shell in shells) and all(
        saver.in_background and saver.handler != COUNTING_UNSHIELDED for saver in savers
    )
    signalled = [*savers, *shells] if has_trap else savers
    forwarded = [
        saver
        for saver in savers
        if any(p in signalled and _may_forward(p, saver) for p in table.ancestors(saver))
    ]
    work = [saver for saver in savers if not saver.in_background] or savers
    heads = [
        process
        for saver in work
        for process in (saver, *table.ancestors(saver))
        if process.parent in _pids(shells) and process not in shells
    ]
    kin = {*above, *_pids(savers), *_pids(p for saver in savers for p in table.descendants(saver))}
    left_out = [p for p in table if p.pid not in kin and _is_work(table, p, work)]
    return Choice(
        _pids(signalled),
        _pids(savers),
        has_savers=True,
        forwarded=NOBODY if ranks_elsewhere else _pids(forwarded),
        suspended=NOBODY if has_trap else _pids(shells),
        wrappers=frozenset(above) - _pids(shells),
        filters=_pids(process for process in table if table.feeds(savers, process)),
        plain_wrappers=_pids(p for p in above.values() if not p.handler) - _pids(shells),
        decisive=_pids([*heads, *work]),
        is_whole=table.root in _pids(shells) and not left_out,
    )


def _is_work(table: ProcessTable, process: Process, savers: Sequence[Process]) -> bool:
    """Whether it may be a trainer with no handler, beside a saver that is only its sidecar."""
    role = table.role(process)
    if role in (Role.FILTER, Role.WORKER, Role.WRAPPER) or process.name in _MONITORS:
        return False
    if role is not Role.RANK and not process.trains and any(saver.trains for saver in savers):
        return False
    return role is Role.RANK or not process.in_background or savers[0].in_background


def _choose_everyone(table: ProcessTable) -> Choice:
    """Chooses for a task in which nobody saves."""
    chosen = [p for p in _all_but_filters(table) if table.role(p) is not Role.WORKER]
    # What a Python has left behind is not worth waiting for.
    awaited = [p for p in chosen if not any(above.is_python for above in table.ancestors(p))]
    launchers = [p for p in chosen if p.handler and table.starts_ranks(p)]
    return Choice(_pids(chosen), _pids(awaited), only_launcher_handles=bool(launchers))


def _all_but_filters(table: ProcessTable) -> list[Process]:
    """Leaves the filters out: if one died first, the next print would fail."""
    return [p for p in table if p.pid == table.root or not table.feeds(table, p)]


def _choose_hosted(table: ProcessTable) -> Choice:
    """Chooses below sshd: the ranks, or else whatever the script runs over SSH."""
    inside = [p for p in table if p.pid != table.root and not (p.is_shell or p.name in DAEMONS)]
    ranks = [process for process in inside if table.rank_of(process) is not None]
    candidates = ranks or [process for process in inside if process.over_ssh]
    choice = _choose_savers(ProcessTable(candidates, None), ranks_elsewhere=False)
    # The death of one without a handler would make its launcher kill the others.
    return (
        Choice(choice.awaited, choice.awaited, has_savers=True) if choice.has_savers else Choice()
    )


def choose_waiting_module(table: ProcessTable) -> Choice:
    """Awaits a training module, and signals it only if it has a handler and so survives."""
    root = [process for process in table if process.pid == table.root]
    return Choice(_pids(p for p in root if p.handler), _pids(root), has_savers=True)


def _choose_own_handlers(table: ProcessTable) -> Choice:
    """Chooses the outermost processes that have a handler in the user's code."""
    own = _pids(process for process in table if process.has_users_handler)
    savers = _pids(p for p in table if p.pid in own and own.isdisjoint(_pids(table.ancestors(p))))
    return Choice(savers, savers, has_savers=bool(savers))


def _savers(table: ProcessTable, parent: Process | None, ranks_elsewhere: bool) -> list[Process]:
    found: list[Process] = []
    for process in table.children(parent):
        below = _savers(table, process, ranks_elsewhere)
        if _saves(table, process, below, ranks_elsewhere):
            below = [
                process,
                *(s for s in below if _needs_own_signal(table, process, s, ranks_elsewhere)),
            ]
        found += below
    return found


def _saves(
    table: ProcessTable, process: Process, below: Sequence[Process], ranks_elsewhere: bool
) -> bool:
    if process.has_users_handler:
        return True
    role = table.role(process)
    # What has started such a saver has no training of its own, and its handler may kill.
    has_caller = any(saver.handler in (COUNTING, COUNTING_UNSHIELDED) for saver in below)
    if process.is_python and process.handler != UNSEEN and has_caller:
        return False
    # PyTorch gives a data loader's workers a handler of its own, in C.
    if not process.handler or (role is Role.WORKER and process.handler in (NATIVE, UNSEEN)):
        return False
    if process.is_shell:
        return not (below or ranks_elsewhere) and _trap_runs_at_once(table, process)
    if role is not Role.RANK and table.starts_ranks(process):
        return False
    if process.name in DAEMONS or (ranks_elsewhere and table.rank_of(process) is None):
        return False
    # uv, timeout and conda handle the signal only to pass it on, or to kill.
    return not (role is Role.WRAPPER and any(saver.is_python for saver in below))


def _trap_runs_at_once(table: ProcessTable, shell: Process) -> bool:
    """Whether the shell has no foreground command for which its trap would wait."""
    inside = table.descendants(shell)
    at_work = [p for p in inside if not (p.is_shell or p.name == "sleep")]
    at_work = [p for p in at_work if not table.feeds([shell, *inside], p)]
    return bool(at_work) and all(process.in_background for process in at_work)


def _needs_own_signal(
    table: ProcessTable, parent: Process, saver: Process, ranks_elsewhere: bool
) -> bool:
    """Whether a saver below another is a rank or the program, which it may well tell nothing."""
    if table.role(saver) is Role.PROGRAM and (saver.has_users_handler or saver.handler == UNSEEN):
        return True
    is_own_rank = table.role(saver) is Role.RANK and table.rank_of(saver) != table.rank_of(parent)
    if not (is_own_rank or table.seat(saver) not in (None, table.seat(parent))):
        return False
    # A library's own handler may only exit. But the other hosts' ranks get the stop whatever it is.
    return ranks_elsewhere or saver.has_users_handler or saver.handler in (parent.handler, UNSEEN)


def _may_forward(above: Process, saver: Process) -> bool:
    if above.is_shell:
        return bool(above.handler) and saver.in_background
    # A handler that a script sets on import is in the ranks and in their parent.
    return above.handler != saver.handler


def _pids(processes: Iterable[Process]) -> frozenset[int]:
    return frozenset(process.pid for process in processes)
