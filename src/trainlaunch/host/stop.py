"""A stop on this host: signals those whom ``savers.py`` chooses, and awaits their saves. Pure."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from functools import partial
from signal import SIGCONT, SIGKILL, SIGSTOP
from typing import Callable, Mapping, Sequence

from trainlaunch.cluster.messages import AllSaved, Saved
from trainlaunch.host.agreement import Agreement
from trainlaunch.host.attempt import Attempt, Child
from trainlaunch.host.interface import SCRIPTS
from trainlaunch.host.pythons import Pythons
from trainlaunch.host.savers import NOBODY, Choice, choose, choose_waiting_module
from trainlaunch.host.table import ProcessTable
from trainlaunch.inject.control import Autosaved
from trainlaunch.model.errors import setting_key
from trainlaunch.model.facts import ChildReport, Fault, Process
from trainlaunch.model.outcome import exit_code

#: Once the savers have ended on every host, their wrappers get this long to notice.
WIND_DOWN_SECONDS = 10
_FORWARD_SECONDS = 0.5
_NO_SAVER = (
    "The script does not handle the stop, so it ends without saving. With Hugging Face's or "
    f"Lightning's Trainer, set {setting_key('autosave')} to true. In a loop of your own, save "
    "when trainlaunch.should_stop() is true"
)
_OWN_HANDLER = "the handler for the platform's signal"
_NO_SAVER_YET = "The script is not training yet, so autosave has nothing to save"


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
    suspended: frozenset[int] = NOBODY
    statuses: dict[int, int] = field(default_factory=dict)
    #: Its savers that count their calls, and those of them that autosave has finished with.
    callers: frozenset[int] = NOBODY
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
        origin: int = 0,
    ) -> None:
        """``waiting`` is a training module that must live to report how its launch has ended.

        ``origin`` is the platform's signal. A script that handles that gets it, as it would alone.
        """
        self._origin = 0 if origin == number else origin
        self._signal, self._waiting = number, waiting
        self._attempt, self._pythons, self._agreement = attempt, pythons, agreement
        self._machine, self._schedule = attempt.machine, attempt.schedule
        children = [*attempt.running(*SCRIPTS), *attempt.rank_hosts()]
        self._progress = {child: _ChildStop() for child in children}
        self._savers = 0
        self._has_said_saved = self._has_autosaved = False
        self._schedule.after(attempt.grace, "grace", self._end_grace)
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
        warned = frozenset(p.pid for p in processes if is_first and self._origin in p.own_signals)
        # These would die of the stop's own signal.
        only_warned = frozenset(p.pid for p in processes if p.pid in warned and not p.handler)
        processes = [
            p.replace(handler=_OWN_HANDLER) if p.pid in only_warned else p for p in processes
        ]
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
                choice = choose_waiting_module(table)
            earlier = progress.choice
            if earlier.has_savers and child.pid:
                # It has been spared once, and would go on starting one run after another.
                choice = choice.replace(
                    signalled=choice.signalled | ({child.pid} - choice.suspended)
                )
            if not is_first:
                choice = choice.replace(decisive=NOBODY)
            progress.choice, progress.suspended = choice, choice.suspended
            progress.callers = choice.awaited & self._agreement.callers
            progress.is_surveyed, progress.is_wound_down = True, not is_first
            if choice.has_savers and not (self._savers or self._waiting):
                grace = self._attempt.grace
                self._machine.log(logging.INFO, f"The script has {grace:g} s to save")
            self._savers += len(choice.awaited) if choice.has_savers else 0
            self._send(choice.suspended, SIGSTOP)
            fresh = choice.signalled - earlier.signalled - spared
            self._send(fresh & warned, self._origin)
            self._send_once(fresh - only_warned, choice.forwarded)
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
        progress.suspended = NOBODY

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
