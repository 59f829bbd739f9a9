"""One run of the plan on this host: its children, and what has gone wrong with them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Iterator, Sequence

from trainlaunch.cluster.messages import Failed
from trainlaunch.diagnosis.wording import Mask, explain, outline
from trainlaunch.host.exits import ExitLog, Family
from trainlaunch.host.interface import SCRIPTS, Inquiry, Machine, Purpose, Schedule
from trainlaunch.model import events
from trainlaunch.model.facts import ChildReport, Exit, Fact, Fault, Process, Role, Task
from trainlaunch.model.outcome import Failure
from trainlaunch.model.plan import Command, Plan
from trainlaunch.model.platform import Conventions, TrainingModule
from trainlaunch.model.settings import Settings

#: After this long, a failure is worded from what the watchers have said, and nothing else.
EXAMINE_SECONDS = 3
# The report lists no more of one attempt's failures.
_MOST_NOTES = 200


@dataclass(frozen=True)
class Host:
    """What the life cycle knows of its host, and stays the same through all attempts."""

    name: str
    settings: Settings
    conventions: Conventions = field(default_factory=Conventions)
    is_leader: bool = True
    #: It starts and ends together with other hosts.
    is_tied: bool = False
    #: It shares failures and stops with other hosts, but starts and succeeds by itself.
    is_loosely_tied: bool = False
    #: The job has no other host, tied or not.
    is_only_host: bool = True
    expects_model: bool = False
    #: The hosts share their checkpoints before the first attempt too.
    shares_at_start: bool = False
    #: The function that the job's one task calls, if it is such a job.
    training_module: TrainingModule | None = None
    #: This is the life cycle of one of that function's launches.
    is_launch: bool = False
    mask: Mask = str

    @property
    def grace(self) -> float:
        """The seconds that its tasks have to save. A launch ends first: it knows the reason."""
        return self.settings.stop_grace + (2 if self.training_module else 0)


@dataclass(eq=False)
class Child:
    """A process that the launcher has started."""

    id: int
    command: Command
    purpose: Purpose
    began: float
    #: Becomes the ``phase`` of its failure.
    phase: str = "run"
    #: Precedes each line. With None the output is passed on byte for byte.
    tag: str | None = None
    pid: int | None = None
    exit_status: int | None = None
    #: What its own watcher has said of its end, and those of the Pythons below it.
    ended: Exit | None = None
    exits: ExitLog = field(default_factory=ExitLog)
    #: Each Python in it that is running, with its ancestors.
    lineages: dict[int, Sequence[Process]] = field(default_factory=dict)
    #: The process below it whose failure is its own, whatever its status says.
    culprit: ChildReport | None = None
    has_printed_traceback: bool = False
    #: It has exited 0, and is being searched for a crash of its main work, or has been.
    is_being_checked: bool = False
    is_checked: bool = False
    #: Its end has been dealt with, whether or not its process has exited.
    is_settled: bool = False
    was_killed: bool = False
    #: The connection of a rank's proxy, or of a training module whose function has returned.
    connection: int | None = None
    #: The engine has killed its proxy.
    is_abandoned: bool = False

    @property
    def has_returned(self) -> bool:
        """Whether it is a training module whose function is over, and now only serves."""
        return self.purpose is Purpose.SERVICE and self.connection is not None

    @property
    def status(self) -> int:
        """Its exit status, or that of its exception.

        An exit handler can turn an uncaught exception into status 0. It still counts.
        """
        return self.exit_status or self.raised_status

    @property
    def raised_status(self) -> int:
        return (self.ended and self.ended.errors and self.ended.status) or 0

    @property
    def family(self) -> Family:
        ended = (one.lineage for one in (*self.exits.listed(), self.ended) if one)
        return Family([*ended, *self.lineages.values()], self.pid, self.command.rank)


@dataclass(frozen=True)
class Finding:
    """A failure as this host would word it, and the facts that the coordinator needs for that."""

    failure: Failure
    facts: tuple[Fact, ...]


class Attempt:
    """Starts children, and turns the end of one into facts for the coordinator."""

    def __init__(
        self, number: int, host: Host, machine: Machine, schedule: Schedule, ids: Iterator[int]
    ) -> None:
        self.number = number
        self.host, self.machine, self.schedule = host, machine, schedule
        self.plan = Plan()
        #: The seconds that its tasks have to save. A stop may bring a grace of its own.
        self.grace = host.grace
        self.children: dict[int, Child] = {}
        self.failures: list[Failure] = []
        #: The processes that those failures are about.
        self.blamed: set[int] = set()
        #: How many failures are still being looked into.
        self.explaining = 0
        self._failed_ranks: set[int | None] = set()
        self._notes = 0
        self._ids = ids

    @property
    def now(self) -> float:
        return self.schedule.now

    @property
    def has_peers(self) -> bool:
        plan = self.plan
        return self.host.is_tied or bool(plan.ranks or plan.services) or len(plan.tasks) > 1

    @property
    def has_failed(self) -> bool:
        return bool(self.failures or self.explaining)

    def running(self, *purposes: Purpose) -> list[Child]:
        return [c for c in self.children.values() if c.purpose in purposes and not c.is_settled]

    def rank_hosts(self) -> list[Child]:
        """The services below which the script's own launcher starts ranks."""
        return [child for child in self.children.values() if child.command.hosts_ranks]

    def spawn(
        self,
        command: Command,
        purpose: Purpose,
        tag: str | None = None,
        *,
        phase: str = "run",
        proxy: int | None = None,
    ) -> Child:
        child = Child(next(self._ids), command, purpose, self.now, phase, tag, connection=proxy)
        self.children[child.id] = child
        pid = self.machine.spawn(child)
        if isinstance(pid, Failure):
            child.exit_status, child.is_settled = pid.exit_code, True
            self.fail(pid)
        else:
            child.pid = pid
            fields = command.name, purpose.value, command.rank, pid, tuple(command.argv)
            self.record(events.ProcessStarted, *fields)
        return child

    def exited(self, child: Child, status: int) -> None:
        child.exit_status = status
        if child.pid:
            # One that has raised may have been killed only because it did not exit.
            meant = (child.was_killed and child.raised_status) or child.status
            self.record(events.ProcessEnded, child.pid, meant, child.was_killed)

    def examine(
        self,
        child: Child,
        then: Callable[[Sequence[Exit] | None], None],
        top: Exit | None = None,
        seconds: float = EXAMINE_SECONDS,
    ) -> None:
        """Has the exits below a child looked into, beside the loop and under a deadline."""
        lineages = [*child.lineages.values(), *([child.ended.lineage] if child.ended else [])]
        inquiry = Inquiry(
            child.id,
            child.pid,
            child.command.rank,
            child.exits.listed(),
            lineages,
            child.began,
            self.now,
            child.ended,
            top,
        )
        self.machine.examine(inquiry, self.schedule.awaiting_within(seconds, then))

    def investigate(
        self,
        child: Child,
        then: Callable[[Finding], None],
        fault: Fault = Fault.ENDED,
        stop_signal: int | None = None,
        status: int | None = None,
    ) -> None:
        """Gathers the facts of a child's failure, and words them."""
        top = self._exit_of(child, fault, stop_signal, child.status if status is None else status)
        known = [top, *(one for one in child.exits.listed() if one.has_failed)]

        def examined(exits: Sequence[Exit] | None) -> None:
            self.explaining -= 1
            then(self._finding(exits or [outline(one, self.host.mask) for one in known]))

        self.explaining += 1
        self.examine(child, examined, top)

    def blame(
        self,
        child: Child,
        fault: Fault = Fault.ENDED,
        stop_signal: int | None = None,
        status: int | None = None,
    ) -> None:
        """Fails the attempt because of a child, once that has been looked into."""
        self.investigate(
            child, lambda finding: self.fail(*finding.facts), fault, stop_signal, status
        )

    def fail(self, *facts: Fact) -> None:
        """Tells the coordinator, which gives the verdict."""
        failure, now = self._finding(facts).failure, self.now
        self.blamed.update(
            fact.pid for fact in facts if isinstance(fact, Exit) and not fact.is_overcome
        )
        if failure not in self.failures:
            self.failures.append(failure)
            self.note(failure)
            sent = (fact.shifted(-now) if isinstance(fact, Exit) else fact for fact in facts)
            self.machine.send(Failed(tuple(sent)))

    def note(self, failure: Failure) -> None:
        """Puts a failure in the report. It need not end the job."""
        self._notes += 1
        self._failed_ranks.add(failure.rank)
        if self._notes <= _MOST_NOTES:
            self.record(events.FailureFound, failure)

    def note_late_failures(self) -> None:
        """Notes the tasks that went wrong by themselves, too late to count for the verdict."""
        for child in self.running(*SCRIPTS):
            if status := child.raised_status or (0 if child.was_killed else child.status):
                self.investigate(child, lambda finding: self.note(finding.failure), status=status)

    def ranks_to_show(self, cause: Failure | None) -> frozenset[int]:
        ranks = {*self._failed_ranks, cause.rank if cause else None}
        return frozenset(rank for rank in ranks if rank is not None)

    def record(self, kind: Callable[..., events.Event], *fields: object) -> None:
        self.machine.record(kind(self.now, self.number, *fields))

    def _finding(self, facts: Sequence[Fact]) -> Finding:
        return Finding(*explain(facts, limit=self.host.conventions.longest_reason))

    def _exit_of(self, child: Child, fault: Fault, stop_signal: int | None, status: int) -> Exit:
        is_script, command = child.purpose in SCRIPTS, child.command
        if fault is Fault.OVERDUE and child.raised_status:
            # That it then never exited is a consequence.
            fault = Fault.ENDED
        elif fault is Fault.OVERDUE:
            status = -9
        has_peers = self.has_peers or self.host.is_loosely_tied
        task = Task(
            fault,
            child.phase,
            is_script,
            is_engine=child.purpose is Purpose.ENGINE,
            is_abandoned=child.is_abandoned,
            has_peers=has_peers and child.purpose is not Purpose.STEP,
            has_remote_ranks=is_script
            and any(not c.command.runs_workers for c in self.rank_hosts()),
            stop_signal=stop_signal if is_script else None,
            stop_grace=self.grace,
        )
        role = Role.PROGRAM if command.rank is None else Role.RANK
        own = child.ended or Exit(self.host.name, "", child.pid or 0, 0, role, command.rank)
        is_hosted = command.hosts_ranks and fault is Fault.OVERDUE
        return own.replace(
            name="a rank" if is_hosted else command.name,
            status=status,
            began=child.began,
            time=own.time if own.errors else self.now,
            children=(child.culprit,) if child.culprit else own.children,
            task=task,
        )
