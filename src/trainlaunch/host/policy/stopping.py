"""A stop on this host, from the signal until every task has ended or the grace has."""

from __future__ import annotations

import dataclasses
from functools import partial
from signal import SIGCONT, SIGKILL, SIGSTOP
from typing import Sequence

from trainlaunch.cluster.messages import Saved
from trainlaunch.host.policy.actions import AwaitExit, Fault, Kill, Signal, Survey
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.host.policy.attempt import SCRIPT_ROLES, Attempt, Child
from trainlaunch.host.policy.pythons import Pythons
from trainlaunch.host.policy.tree import Choice, Process, Tree

#: Once the savers have ended on every host, their wrappers get this long to notice.
WIND_DOWN_SECONDS = 10
_FORWARD_SECONDS = 0.5


class Stopping:
    def __init__(self, number: int, attempt: Attempt, pythons: Pythons, agenda: Agenda) -> None:
        self._signal = number
        self._attempt, self._pythons, self._agenda = attempt, pythons, agenda
        self._children = [*attempt.running(*SCRIPT_ROLES), *attempt.rank_hosts()]
        #: Children whose tree is being looked at, or still holds a process that was signalled.
        self._awaited = set(self._children)
        self._lingering: set[Child] = set()
        self._choices: dict[Child, Choice] = {}
        self._savers = 0
        self._has_said_saved = False
        host = attempt.host
        agenda.after(host.settings.stop_grace + host.extra_grace, "grace", self._end_grace)
        if number == SIGKILL:
            self.kill()
        elif self._children:
            self._survey(self._children, is_first=True)
        else:
            self._report_saved()

    @property
    def is_waiting(self) -> bool:
        return bool(self._awaited)

    def holds(self, child: Child) -> bool:
        """A shell dies of the signal at once, while the script behind it is still saving."""
        return child in self._awaited or child in self._lingering

    def blame(self, child: Child, status: int) -> None:
        if self._choices.get(child, Choice()).only_launcher_handles:
            child.raised, status = [], -self._signal
        self._attempt.blame(child, stop_signal=self._signal, status=status)

    def kill(self) -> None:
        for child in self._children:
            self._kill(child)
        self._report_saved()

    def start_over(self, pid: int) -> None:
        """That child has turned out to have no handler after all."""
        for child in self._children:
            if child.pid == pid and child in self._choices:
                del self._choices[child]
                self._survey([child], is_first=False)

    def release(self, child: Child) -> None:
        """Its work is over, though its process is not."""
        self._awaited.discard(child)
        self._lingering.discard(child)
        self._report_saved()

    def all_saved(self, savers: int) -> None:
        self._agenda.after(WIND_DOWN_SECONDS if savers else 0, "wind down", self._wind_down)

    def _survey(self, children: Sequence[Child], *, is_first: bool) -> None:
        self._awaited.update(children)
        then = partial(self._signal_trees, children, is_first)
        self._agenda.ask(Survey(self._pythons.watched(), self._signal), then)

    def _signal_trees(
        self, children: Sequence[Child], is_first: bool, processes: Sequence[Process]
    ) -> None:
        ranks_elsewhere = is_first and bool(self._attempt.rank_hosts())
        has_pool = any(child.command.runs_workers for child in self._attempt.rank_hosts())
        for child in filter(self._awaited.__contains__, children):
            tree = Tree((p for p in processes if p.child == child.id), child.pid)
            if child.command.runs_workers:
                choice = tree.choose_own_handlers()
            elif child.command.hosts_ranks:
                choice = tree.choose_hosted()
            elif child.command.signal_group:
                choice = tree.choose_everyone(spare_workers=False)
            else:
                choice = tree.choose(ranks_elsewhere=ranks_elsewhere)
                # A pool gives the script, too, a handler that only exits.
                if has_pool and choice.signalled and not tree.choose_own_handlers().has_savers:
                    choice = dataclasses.replace(choice, only_launcher_handles=True)
            earlier = self._choices.get(child, Choice())
            if earlier.has_savers and child.pid:
                # It has been spared once, and would go on starting one run after another.
                choice = dataclasses.replace(choice, signalled=choice.signalled | {child.pid})
            self._choices[child] = choice
            self._savers += len(choice.awaited) if choice.has_savers else 0
            self._send(choice.signalled - earlier.signalled, choice.forwarded)
            self._agenda.ask(
                AwaitExit(choice.awaited), partial(self._ended, child, choice, is_first)
            )
        self._report_saved()

    def _send(self, pids: frozenset[int], forwarded: frozenset[int]) -> None:
        """Signals do not queue. So a process that is paused gets ours and its parent's as one."""
        if paused := pids & forwarded:
            self._agenda.do(Signal(paused, SIGSTOP))
            self._agenda.after(_FORWARD_SECONDS, paused, partial(self._resume, paused))
        self._agenda.do(Signal(pids - paused, self._signal))

    def _resume(self, pids: frozenset[int]) -> None:
        for number in (self._signal, SIGCONT):
            self._agenda.do(Signal(pids, number))

    def _ended(self, child: Child, choice: Choice, is_first: bool, _: None) -> None:
        if child not in self._awaited or self._choices.get(child) is not choice:
            return
        self._awaited.remove(child)
        if pids := choice.lingering:
            self._lingering.add(child)
            self._agenda.ask(AwaitExit(pids), lambda _: self._lingering.discard(child))
        if not is_first:
            self.all_saved(savers=1)
        self._report_saved()

    def _report_saved(self) -> None:
        choices = [self._choices.get(child) for child in self._awaited]
        if not self._has_said_saved and all(choice and not choice.has_savers for choice in choices):
            self._has_said_saved = True
            self._agenda.send(Saved(self._savers))

    def _wind_down(self) -> None:
        """A task whose first process was spared gets the stop now."""
        self._lingering.clear()
        spared = [
            child
            for child in self._attempt.running(*SCRIPT_ROLES)
            if child.exit_status is None
            and child not in self._awaited
            and child.pid not in self._choices.get(child, Choice()).signalled
            and not self._pythons.has_finished(child)
        ]
        if spared:
            self._survey(spared, is_first=False)

    def _end_grace(self) -> None:
        for child in self._children:
            is_running = child.role in SCRIPT_ROLES and child.exit_status is None
            if child in self._awaited or (is_running and not child.is_settled):
                self._attempt.blame(child, Fault.OVERDUE, self._signal)
                child.is_settled = child.role in SCRIPT_ROLES
                self._kill(child)
        self._lingering.clear()
        self._report_saved()

    def _kill(self, child: Child) -> None:
        if child in self._awaited and child in self._choices:
            self._agenda.do(Signal(self._choices[child].awaited, SIGKILL))
        self.release(child)
        if child.role in SCRIPT_ROLES:
            self._agenda.do(Kill(child.id))
