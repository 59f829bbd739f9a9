"""One run of the plan on this host: its children, and what has gone wrong with them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Iterator

from trainlaunch.cluster.messages import Failed
from trainlaunch.diagnosis.tracebacks import Raised
from trainlaunch.host.policy.actions import AddEvent, Explain, Fault, Role, Spawn
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.model import events
from trainlaunch.model.outcome import Failure
from trainlaunch.model.plan import Command, Plan
from trainlaunch.model.settings import Settings

SCRIPT_ROLES = (Role.TASK, Role.RANK)


@dataclass(frozen=True)
class Host:
    """What stays the same through all attempts."""

    name: str
    settings: Settings
    is_leader: bool = True
    is_tied: bool = False
    #: This job runs inside a training module, and so inside another job.
    is_nested: bool = False
    expects_model: bool = False
    #: Added to ``stop_grace``.
    extra_grace: float = 0


@dataclass(eq=False)
class Child:
    id: int
    command: Command
    role: Role
    pid: int | None = None
    exit_status: int | None = None
    #: The exceptions of the Pythons in its tree, its own included.
    raised: list[Raised] = field(default_factory=list)
    #: Its end has been dealt with, whether or not its process has exited.
    is_settled: bool = False
    was_killed: bool = False
    #: The connection of a rank's proxy, or of a training module whose function has returned.
    connection: int | None = None
    #: The engine has killed its proxy.
    is_abandoned: bool = False

    @property
    def has_returned(self) -> bool:
        """A training module whose function is over, and which now only serves."""
        return self.role is Role.SERVICE and self.connection is not None

    @property
    def status(self) -> int:
        """An exit handler can turn an uncaught exception into status 0. It still counts."""
        return self.exit_status or self.raised_status

    @property
    def raised_status(self) -> int:
        return next((raised.status for raised in reversed(self.raised) if raised.is_root), 0)


class Attempt:
    def __init__(self, number: int, host: Host, agenda: Agenda, ids: Iterator[int]) -> None:
        self.number = number
        self.host = host
        self.plan = Plan()
        self.children: dict[int, Child] = {}
        self.failures: list[Failure] = []
        self._failed_ranks: set[int | None] = set()
        #: How many failures are still being put into words.
        self.explaining = 0
        self._agenda = agenda
        self._ids = ids
        self._is_launched = False

    @property
    def has_peers(self) -> bool:
        plan = self.plan
        return self.host.is_tied or bool(plan.ranks or plan.services) or len(plan.tasks) > 1

    @property
    def has_failed(self) -> bool:
        return bool(self.failures or self.explaining)

    def running(self, *roles: Role) -> list[Child]:
        return [c for c in self.children.values() if c.role in roles and not c.is_settled]

    def rank_hosts(self) -> list[Child]:
        """The services below which the script's own launcher starts ranks."""
        return [child for child in self.children.values() if child.command.hosts_ranks]

    def spawn(
        self,
        command: Command,
        role: Role,
        tag: str | None = None,
        *,
        phase: str = "run",
        proxy: int | None = None,
    ) -> Child:
        child = Child(next(self._ids), command, role, connection=proxy)
        self.children[child.id] = child

        def spawned(pid: int | Failure) -> None:
            if isinstance(pid, Failure):
                child.exit_status, child.is_settled = pid.exit_code, True
                self.fail(pid)
                return
            child.pid = pid
            self.record(events.ProcessStarted, command.name, role.value, command.rank, pid)

        self._agenda.ask(Spawn(child.id, command, role, tag, phase, proxy), spawned)
        return child

    def exited(self, child: Child, status: int) -> None:
        child.exit_status = status
        if child.pid:
            # One that has raised may have been killed only because it did not exit.
            meant = (child.was_killed and child.raised_status) or child.status
            self.record(events.ProcessEnded, child.pid, meant, child.was_killed)

    def note_if_launched(self) -> None:
        if not self._is_launched and all(child.pid for child in self.children.values()):
            self._is_launched = True
            self.record(events.TasksStarted)

    def explain(self, query: Explain, then: Callable[[Failure], None]) -> None:
        def explained(failure: Failure) -> None:
            self.explaining -= 1
            then(failure)

        self.explaining += 1
        self._agenda.ask(query, explained)

    def blame(
        self,
        child: Child,
        fault: Fault = Fault.ENDED,
        stop_signal: int | None = None,
        status: int | None = None,
    ) -> None:
        self.explain(self.evidence(child, fault, stop_signal, status), self.fail)

    def evidence(
        self, child: Child, fault: Fault, stop_signal: int | None = None, status: int | None = None
    ) -> Explain:
        return Explain(
            child.id,
            fault,
            child.status if status is None else status,
            tuple(child.raised),
            stop_signal if child.role in SCRIPT_ROLES else None,
            has_peers=self.has_peers and child.role is not Role.STEP,
            abandoned=child.is_abandoned,
        )

    def fail(self, failure: Failure) -> None:
        if failure not in self.failures:
            self.failures.append(failure)
            self.note(failure)
            self._agenda.send(Failed(failure))

    def note(self, failure: Failure) -> None:
        """For the report. It need not end the job."""
        self.record(events.FailureFound, failure)
        self._failed_ranks.add(failure.rank)

    def note_late_failures(self) -> None:
        """Of tasks that went wrong by themselves, too late to count for the verdict."""
        for child in self.running(*SCRIPT_ROLES):
            if status := child.raised_status or (0 if child.was_killed else child.status):
                self._failed_ranks.add(child.command.rank)
                self._agenda.ask(self.evidence(child, Fault.ENDED, status=status), self.note)

    def ranks_to_show(self, cause: Failure | None) -> frozenset[int]:
        ranks = {*self._failed_ranks, cause.rank if cause else None}
        return frozenset(rank for rank in ranks if rank is not None)

    def record(self, kind: Callable[..., events.Event], *fields: object) -> None:
        self._agenda.do(AddEvent(kind(self._agenda.now, self.number, *fields)))
