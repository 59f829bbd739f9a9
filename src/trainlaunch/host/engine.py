"""The ranks that mpirun or torchrun asks this host for. See ``plan.Ranks``."""

from __future__ import annotations

import logging

from trainlaunch.cluster.messages import EndedWell, Retried
from trainlaunch.host.attempt import Attempt, Child, Finding
from trainlaunch.host.interface import Purpose
from trainlaunch.inject.control import RankRequest
from trainlaunch.model.facts import Fault
from trainlaunch.model.outcome import Failure, exit_code
from trainlaunch.model.plan import Ranks

#: How long an engine may outlast the last of its ranks.
LINGER_SECONDS = 30


class Engine:
    """Starts the ranks that the engine asks for, and tells it how they have ended."""

    def __init__(self, planned: Ranks, attempt: Attempt) -> None:
        self._planned = planned
        self._attempt = attempt
        self._machine, self._schedule = attempt.machine, attempt.schedule
        #: This host should get ranks, and has not had its first.
        self.ranks_missing = planned.required
        self.world_size = 1
        #: The ranks that are running or have succeeded.
        self.ranks: set[int | None] = set()
        self._ever_started: set[int] = set()
        #: The likeliest cause among the failures that the engine may yet mend by a restart.
        self._finding: Finding | None = None
        self._child: Child | None = None

    def start(self) -> None:
        if self._planned.engine:
            self._child = self._attempt.spawn(self._planned.engine, Purpose.ENGINE, tag="")
        self._schedule.after(self._attempt.host.settings.join_timeout, "ranks", self._give_up)

    def start_rank(self, connection: int, request: RankRequest) -> None:
        planned, host = self._planned, self._attempt.host.name
        rank = int(request.variables[planned.rank_variable])
        if rank in self._ever_started:
            self._ever_started.clear()
            self._schedule.cancel("engine")
            self._machine.send(Retried(self._finding.failure if self._finding else None))
            self._finding = None
        self._ever_started.add(rank)
        self.ranks.add(rank)
        self.world_size = int(request.variables[planned.world_size_variable])
        self.ranks_missing = False
        tag = planned.tag.format(host=host, rank=rank, stream="{stream}")
        self._attempt.spawn(planned.command.replace(rank=rank), Purpose.RANK, tag, proxy=connection)

    def rank_ended(self, child: Child, status: int) -> None:
        assert child.connection is not None
        has_failed = bool(status or child.culprit)
        if has_failed and not self._planned.restarts:
            self._attempt.blame(child, status=status)
            return
        if has_failed:
            self.ranks.discard(child.command.rank)
            self._attempt.investigate(child, self._note, status=status)
            # It may have raised and be stuck, and must not meet its successor.
            self._machine.kill(child.id)
        else:
            self._machine.send(EndedWell(child.command.name, child.command.rank, self.world_size))
        self._machine.answer(child.connection, exit_code(status) or has_failed)

    def rank_abandoned(self, child: Child) -> None:
        if self._planned.restarts:
            child.is_settled = child.was_killed = True
            self.ranks.discard(child.command.rank)
            self._machine.kill(child.id)
        else:
            # MPICH can give ranks up and then go on waiting, or even exit 0.
            self._attempt.blame(child, Fault.ABANDONED)

    def ended(self, child: Child) -> None:
        if child.status and self._finding:
            self._attempt.fail(*self._finding.facts)
        elif child.status:
            self._attempt.blame(child)
        elif self.ranks_missing:
            self._attempt.blame(child, Fault.NO_RANKS)

    def all_ranks_left(self) -> None:
        if not self._planned.engine_works_on:
            self._schedule.after(LINGER_SECONDS, "engine", self._end_lingering)

    def _end_lingering(self) -> None:
        child = self._child
        if child and not child.is_settled and not self._attempt.running(Purpose.RANK):
            self._machine.log(
                logging.WARNING,
                f"Every rank has exited 0, but {child.command.name} is still running "
                f"{LINGER_SECONDS} s later. Ending it",
            )
            # Not yet killed: the other hosts would take the loss of its daemons for a failure.
            child.is_settled = True

    def _note(self, finding: Finding) -> None:
        self._attempt.note(finding.failure)
        text = f"The engine may restart after this failure: {finding.failure.reason}"
        self._machine.log(logging.WARNING, text)
        if not self._finding or finding.failure.doubt < self._finding.failure.doubt:
            self._finding = finding

    def _give_up(self) -> None:
        host = self._attempt.host
        if self.ranks_missing:
            summary = (
                f"its ranks were not started within {host.settings.join_timeout:g} s "
                f"(join_timeout). Check that {host.conventions.open_firewall} on all ports."
            )
            self._attempt.fail(Failure(host.name, summary))
