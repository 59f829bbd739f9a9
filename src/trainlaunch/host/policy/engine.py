"""The ranks that mpirun or torchrun asks this host for. See ``plan.Ranks``."""

from __future__ import annotations

import logging

from trainlaunch.cluster.messages import Left, Retried
from trainlaunch.diagnosis.statuses import exit_code
from trainlaunch.host.policy.actions import Answer, Fault, Kill, Role
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.host.policy.attempt import Attempt, Child
from trainlaunch.model.outcome import Failure
from trainlaunch.model.plan import Ranks
from trainlaunch.standalone.control import RankRequest

#: How long an engine may outlast the last of its ranks.
LINGER_SECONDS = 30


class Engine:
    def __init__(self, planned: Ranks, attempt: Attempt, agenda: Agenda) -> None:
        self._planned = planned
        self._attempt, self._agenda = attempt, agenda
        #: This host should get ranks, and has not had its first.
        self.ranks_missing = planned.required
        self.world_size = 1
        #: The ranks that are running or have succeeded.
        self.ranks: set[int | None] = set()
        self._ever_started: set[int] = set()
        #: The likeliest cause among the failures that the engine may yet mend by a restart.
        self._failure: Failure | None = None
        self._child: Child | None = None

    def start(self) -> None:
        if self._planned.engine:
            self._child = self._attempt.spawn(self._planned.engine, Role.ENGINE, tag="")
        self._agenda.after(self._attempt.host.settings.join_timeout, "ranks", self._give_up)

    def start_rank(self, connection: int, request: RankRequest) -> None:
        planned, host = self._planned, self._attempt.host.name
        rank = int(request.variables[planned.rank_variable])
        if rank in self._ever_started:
            self._ever_started.clear()
            self._failure = None
            self._agenda.cancel("engine")
            self._agenda.send(Retried())
        self._ever_started.add(rank)
        self.ranks.add(rank)
        self.world_size = int(request.variables[planned.world_size_variable])
        self.ranks_missing = False
        tag = planned.tag.format(host=host, rank=rank, stream="{stream}")
        self._attempt.spawn(planned.command.replace(rank=rank), Role.RANK, tag, proxy=connection)

    def rank_ended(self, child: Child, status: int) -> None:
        assert child.connection is not None
        if status and not self._planned.restarts:
            self._attempt.blame(child, status=status)
            return
        if status:
            self.ranks.discard(child.command.rank)
            self._agenda.ask(self._attempt.evidence(child, Fault.ENDED, status=status), self._note)
            # It may have raised and be stuck, and must not meet its successor.
            self._agenda.do(Kill(child.id))
        else:
            self._agenda.send(Left(child.command.name, child.command.rank, self.world_size))
        self._agenda.do(Answer(child.connection, exit_code(status)))

    def rank_abandoned(self, child: Child) -> None:
        if self._planned.restarts:
            child.is_settled = child.was_killed = True
            self.ranks.discard(child.command.rank)
            self._agenda.do(Kill(child.id))
        else:
            # MPICH can give ranks up and then go on waiting, or even exit 0.
            self._attempt.blame(child, Fault.ABANDONED)

    def ended(self, child: Child) -> None:
        if child.status and self._failure:
            self._attempt.fail(self._failure)
        elif child.status:
            self._attempt.blame(child)
        elif self.ranks_missing:
            self._attempt.blame(child, Fault.NO_RANKS)

    def all_ranks_left(self) -> None:
        if not self._planned.engine_works_on:
            self._agenda.after(LINGER_SECONDS, "engine", self._end_lingering)

    def _end_lingering(self) -> None:
        child = self._child
        if child and not child.is_settled and not self._attempt.running(Role.RANK):
            self._agenda.log(
                logging.WARNING,
                f"Every rank has exited 0, but {child.command.name} is still running "
                f"{LINGER_SECONDS} s later. Ending it",
            )
            # Not yet killed: the other hosts would take the loss of its daemons for a failure.
            child.is_settled = True

    def _note(self, failure: Failure) -> None:
        self._attempt.note(failure)
        text = f"The engine may restart after this failure: {failure.reason}"
        self._agenda.log(logging.WARNING, text)
        if not self._failure or failure.doubt < self._failure.doubt:
            self._failure = failure

    def _give_up(self) -> None:
        host = self._attempt.host
        if self.ranks_missing:
            summary = (
                f"its ranks were not started within {host.settings.join_timeout:g} s "
                "(join_timeout). Check that the security group admits its own members on all ports."
            )
            self._attempt.fail(Failure(host.name, summary))
