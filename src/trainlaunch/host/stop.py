"""A stop on this host: whom the signal must reach, and the wait until they have saved. Pure.

A *saver* is a process that handles the signal in order to save. The outermost savers get it, and
so does every rank or program among the others. Their data loaders must outlive the checkpoint. A
wrapper or a launcher above them would cut it short, and so is left alone until they are done.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from functools import partial
from signal import SIGCONT, SIGKILL, SIGSTOP
from typing import Callable, Iterable, Mapping, Sequence

from trainlaunch.cluster.messages import AllSaved, Saved
from trainlaunch.host.agreement import Agreement
from trainlaunch.host.attempt import Attempt, Child
from trainlaunch.host.interface import SCRIPTS
from trainlaunch.host.pythons import Pythons
from trainlaunch.host.table import DAEMONS, ProcessTable
from trainlaunch.inject.control import Autosaved
from trainlaunch.model.errors import setting_key
from trainlaunch.model.facts import COUNTING, NATIVE, UNSEEN, ChildReport, Fault, Process, Role
from trainlaunch.model.outcome import exit_code
from trainlaunch.model.plan import Command
from trainlaunch.model.record import Record

#: Once the savers have ended on every host, their wrappers get this long to notice.
WIND_DOWN_SECONDS = 10
_FORWARD_SECONDS = 0.5
_MONITORS = ("nvidia-smi", "sleep", "tail", "tensorboard", "watch")
_NO_SAVER = (
    "The script does not handle the stop, so it ends without saving. With Hugging Face's or "
    f"Lightning's Trainer, set {setting_key('autosave')} to true. In a loop of your own, save "
    "when trainlaunch.should_stop() is true"
)
_NO_SAVER_YET = "The script is not training yet, so autosave has nothing to save"
_NONE: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Choice(Record):
    """What a stop does to the processes of one child."""

    signalled: frozenset[int] = _NONE
    #: The task has not ended while one of these runs.
    awaited: frozenset[int] = _NONE
    has_savers: bool = False
    #: Savers to which a signalled process above them may pass the signal on.
    forwarded: frozenset[int] = _NONE
    #: Outer shells, which get the signal when the save is over. Until then they are suspended, so
    #: that they start no further command, and leave their children's statuses for us to read.
    suspended: frozenset[int] = _NONE
    #: The other wrappers, and then the filters, get a little time after the savers.
    wrappers: frozenset[int] = _NONE
    filters: frozenset[int] = _NONE
    #: The wrappers with no handler. Unlike a launcher, one may go on to write a final model.
    plain_wrappers: frozenset[int] = _NONE
    #: If the task's first process is a shell: those whose statuses say whether all was saved.
    decisive: frozenset[int] = _NONE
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
    has_trap = any(shell.handler for shell in shells) and all(s.in_background for s in savers)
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
        forwarded=_NONE if ranks_elsewhere else _pids(forwarded),
        suspended=_NONE if has_trap else _pids(shells),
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


def _choose_waiting_module(table: ProcessTable) -> Choice:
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
    if process.is_python and process.handler != UNSEEN and COUNTING in (s.handler for s in below):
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


def _has_crashed(child: Child, pid: int, status: int) -> bool:
    ended = child.exits.get(pid)
    return status < 0 or bool(ended and ended.has_crashed)


@dataclass
class _ChildStop:
    """How far the stop of one child has come."""

    choice: Choice = field(default_factory=Choice)
    is_surveyed: bool = False
    #: Its processes are being looked at, or one that was signalled is still there.
    is_awaited: bool = True
    #: Its savers have ended, but not their wrappers and filters.
    is_lingering: bool = False
    suspended: frozenset[int] = _NONE
    statuses: dict[int, int] = field(default_factory=dict)
    #: Its savers that count their calls, and those of them that autosave has finished with.
    callers: frozenset[int] = _NONE
    autosaved: set[int] = field(default_factory=set)
    #: It was spared at first, and has now had the signal.
    is_wound_down: bool = False


class Stopping:
    """Plays a stop out, from the signal until every task has ended or the grace has."""

    def __init__(
        self,
        number: int,
        attempt: Attempt,
        pythons: Pythons,
        agreement: Agreement,
        waiting: Child | None = None,
    ) -> None:
        """``waiting`` is a training module that must live to report how its launch has ended."""
        self._signal, self._waiting = number, waiting
        self._attempt, self._pythons, self._agreement = attempt, pythons, agreement
        self._machine, self._schedule = attempt.machine, attempt.schedule
        children = [*attempt.running(*SCRIPTS), *attempt.rank_hosts()]
        self._progress = {child: _ChildStop() for child in children}
        self._savers = 0
        self._has_said_saved = self._has_autosaved = False
        self._schedule.after(attempt.host.grace, "grace", self._end_grace)
        if number == SIGKILL:
            self.kill()
        elif children:
            self._survey(children, is_first=True)
        else:
            self._report_saved()

    @property
    def is_waiting(self) -> bool:
        return any(progress.is_awaited for progress in self._progress.values())

    def holds(self, child: Child) -> bool:
        """Whether a process below the child is still saving, even if the child has exited."""
        progress = self._progress.get(child)
        return bool(progress and (progress.is_awaited or progress.is_lingering))

    def status_of(self, child: Child, status: int) -> int:
        """Corrects the status of a wrapper that the stop has killed, or that hides a failure."""
        progress, stopped = self._progress.get(child), 128 + self._signal
        if progress and self._is_only_wrapper(child, progress):
            return 0
        if not progress or exit_code(status) not in (0, stopped):
            return status
        known = {pid: self._status(child, pid) for pid in progress.choice.decisive - {child.pid}}
        failed = {pid: own for pid, own in known.items() if own and exit_code(own) != stopped}
        if not status:
            # A wrapper may know better than a saver that has chosen its status, but not a crash.
            trusts = self._attempt.host.settings.trust_exit_status
            failed = {
                p: own for p, own in failed.items() if not trusts and _has_crashed(child, p, own)
            }
        if failed:
            pid = max(failed, key=lambda pid: bool(child.exits.get(pid)))
            child.culprit = ChildReport(failed[pid], pid)
            return status and exit_code(failed[pid])
        # A wrapper's 0 vouches for a saver behind it that has gone without a word.
        heads = known.keys() & progress.choice.wrappers or known.keys()
        is_clean = not any(known.values()) and all(known[pid] == 0 for pid in heads)
        return 0 if progress.choice.is_whole and known and is_clean else status

    def blame(self, child: Child, status: int) -> None:
        progress = self._progress.get(child)
        if progress and progress.choice.only_launcher_handles:
            child.ended, status = None, -self._signal
        self._attempt.blame(child, stop_signal=self._signal, status=status)

    def kill(self) -> None:
        for child in self._progress:
            self._kill(child)
        self._report_saved()

    def release(self, child: Child) -> None:
        """Waits no longer for a child whose work is over, though its process is not."""
        if progress := self._progress.get(child):
            progress.is_awaited = progress.is_lingering = False
        self._report_saved()

    def autosaved(self, message: Autosaved) -> None:
        """Keeps whatever has started that saver from going on as if the training had finished."""
        self._has_autosaved = True
        for child, progress in self._progress.items():
            if message.pid not in progress.callers:
                continue
            if not progress.autosaved:
                wrappers = progress.choice.plain_wrappers
                self._send(wrappers, SIGSTOP)
                self._await_exit(progress.callers, partial(self._end_wrappers, wrappers))
            progress.autosaved.add(message.pid)
            if not message.can_exit and progress.autosaved == progress.callers:
                self._end_wrappers(progress.choice.plain_wrappers, {})
                self.release(child)

    def all_saved(self, saved: AllSaved) -> None:
        self._has_autosaved |= saved.has_autosaved
        # A script whose ranks are elsewhere would now go on.
        is_due = not saved.processes or (saved.has_autosaved and self._attempt.rank_hosts())
        self._schedule.after(0 if is_due else WIND_DOWN_SECONDS, "wind down", self._wind_down)
        if not saved.processes and self._progress and self._agreement.may_save:
            is_on = self._attempt.host.settings.autosave
            self._machine.log(logging.WARNING, _NO_SAVER_YET if is_on else _NO_SAVER)

    def _is_only_wrapper(self, child: Child, progress: _ChildStop) -> bool:
        """Whether autosave has done the child's work, so that only our signal ends what is left."""
        if child.pid in progress.autosaved:
            return False
        if progress.autosaved:
            return progress.autosaved >= progress.callers
        return self._has_autosaved and progress.is_wound_down and bool(self._attempt.rank_hosts())

    def _status(self, child: Child, pid: int) -> int | None:
        ended = child.exits.get(pid)
        # The signal itself raises this.
        is_interrupt = ended and ended.status == 128 + self._signal
        reported = ended.status if ended and not is_interrupt else None
        return reported or self._progress[child].statuses.get(pid, reported)

    def _survey(self, children: Sequence[Child], *, is_first: bool) -> None:
        for child in children:
            self._progress[child].is_awaited = True
        then = partial(self._signal_children, children, is_first)
        self._machine.survey(self._pythons.watched(), self._signal, self._schedule.awaiting(then))

    def _signal_children(
        self, children: Sequence[Child], is_first: bool, processes: Sequence[Process]
    ) -> None:
        services = self._attempt.rank_hosts()
        processes, spared = self._agreement.as_savers(processes)
        # Only now, or a saver could be gone before its wrappers are known.
        self._agreement.hold()
        for child in children:
            progress = self._progress[child]
            if not progress.is_awaited:
                continue
            own = (process for process in processes if process.child == child.id)
            table = ProcessTable(own, child.pid, child.command.rank)
            choice = choose(
                table,
                child.command,
                ranks_elsewhere=is_first and bool(services),
                has_pool=any(service.command.runs_workers for service in services),
            )
            if child is self._waiting:
                choice = _choose_waiting_module(table)
            earlier = progress.choice
            if earlier.has_savers and child.pid:
                # It has been spared once, and would go on starting one run after another.
                choice = choice.replace(
                    signalled=choice.signalled | ({child.pid} - choice.suspended)
                )
            if not is_first:
                choice = choice.replace(decisive=_NONE)
            progress.choice, progress.suspended = choice, choice.suspended
            progress.callers = choice.awaited & self._agreement.callers
            progress.is_surveyed, progress.is_wound_down = True, not is_first
            if choice.has_savers and not (self._savers or self._waiting):
                grace = self._attempt.host.grace
                self._machine.log(logging.INFO, f"The script has {grace:g} s to save")
            self._savers += len(choice.awaited) if choice.has_savers else 0
            self._send(choice.suspended, SIGSTOP)
            self._send_once(choice.signalled - earlier.signalled - spared, choice.forwarded)
            self._await_exit(choice.awaited, partial(self._saved, child, choice, is_first))
        self._report_saved()

    def _await_exit(self, pids: frozenset[int], then: Callable[[Mapping[int, int]], None]) -> None:
        self._machine.await_exit(pids, self._schedule.awaiting(then))

    def _send(self, pids: frozenset[int], *numbers: int) -> None:
        if pids:
            for number in numbers:
                self._machine.signal(pids, number)

    def _send_once(self, pids: frozenset[int], forwarded: frozenset[int]) -> None:
        """Sends the stop. One that its parent may signal too is paused, so the two merge."""
        if paused := pids & forwarded:
            self._send(paused, SIGSTOP)
            resume = partial(self._send, paused, self._signal, SIGCONT)
            self._schedule.after(_FORWARD_SECONDS, paused, resume)
        self._send(pids - paused, self._signal)

    def _saved(self, child: Child, choice: Choice, is_first: bool, seen: Mapping[int, int]) -> None:
        progress = self._progress[child]
        if not progress.is_awaited or progress.choice is not choice:
            return
        progress.statuses.update(seen)
        progress.is_awaited, progress.is_lingering = False, choice.has_savers

        def wrappers_ended(seen: Mapping[int, int]) -> None:
            progress.statuses.update(seen)
            self._resume_shells(progress)
            self._await_exit(choice.filters, filters_ended)

        def filters_ended(_: Mapping[int, int]) -> None:
            progress.is_lingering = False

        if choice.has_savers:
            self._await_exit(choice.wrappers, wrappers_ended)
        if not is_first:
            self.all_saved(AllSaved(1))
        self._report_saved()

    def _end_wrappers(self, wrappers: frozenset[int], _: Mapping[int, int]) -> None:
        self._send(wrappers, self._signal, SIGCONT)

    def _resume_shells(self, progress: _ChildStop) -> None:
        self._send(progress.suspended, self._signal, SIGCONT)
        progress.suspended = _NONE

    def _report_saved(self) -> None:
        # With no savers there is nothing to wait for, once the processes have been looked at.
        is_saving = any(
            progress.is_awaited and (progress.choice.has_savers or not progress.is_surveyed)
            for progress in self._progress.values()
        )
        if not (is_saving or self._has_said_saved):
            self._has_said_saved = True
            self._machine.send(Saved(self._savers, self._has_autosaved))

    def _wind_down(self) -> None:
        """Gives the stop to each task whose first process has so far been spared."""
        spared = []
        for child, progress in self._progress.items():
            if progress.is_awaited:
                continue
            progress.is_lingering = False
            self._resume_shells(progress)
            has_had_it = child.pid in progress.choice.signalled | progress.choice.suspended
            is_running = child.exit_status is None and not (child.is_settled or child.ended)
            if child.purpose in SCRIPTS and is_running and not has_had_it:
                spared.append(child)
        if spared:
            self._survey(spared, is_first=False)

    def _end_grace(self) -> None:
        for child, progress in self._progress.items():
            is_running = child.purpose in SCRIPTS and child.exit_status is None
            if progress.is_awaited or (is_running and not child.is_settled):
                self._blame_overdue(child)
                child.is_settled = child.purpose in SCRIPTS
                self._kill(child)
            progress.is_lingering = False
        self._report_saved()

    def _blame_overdue(self, child: Child) -> None:
        """Blames the overdue child, or the exception of a saver that then has not exited."""
        status = self.status_of(child, -self._signal)
        if child.culprit:
            self._attempt.blame(child, stop_signal=self._signal, status=status)
        else:
            self._attempt.blame(child, Fault.OVERDUE, self._signal)

    def _kill(self, child: Child) -> None:
        if self._progress[child].is_awaited:
            self._send(self._progress[child].choice.awaited, SIGKILL)
        self.release(child)
        if child.purpose in SCRIPTS:
            self._machine.kill(child.id)
