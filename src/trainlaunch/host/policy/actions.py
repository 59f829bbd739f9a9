"""What the policy has the loop do. A query is an action whose result comes back as an event."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Generic, Sequence, TypeVar, Union

from trainlaunch.cluster.messages import Member, Ready, ToCoordinator
from trainlaunch.diagnosis.stacks import Inspection
from trainlaunch.diagnosis.tracebacks import Raised
from trainlaunch.host.policy.tree import Process
from trainlaunch.model.events import Event
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.plan import Command, Plan
from trainlaunch.standalone.control import Message, PythonStarted

T = TypeVar("T")


class Role(enum.Enum):
    STEP = "step"  # runs to its end before anything else starts
    TASK = "task"
    RANK = "rank"  # a task that an engine has asked for
    ENGINE = "engine"
    SERVICE = "service"


class Fault(enum.Enum):
    ENDED = enum.auto()  # it exited badly, or raised
    OVERDUE = enum.auto()  # it outlasted the stop's grace
    ABANDONED = enum.auto()  # the engine gave it up
    NO_RANKS = enum.auto()  # an engine claimed success without starting its ranks
    RANK_RAISED = enum.auto()  # a rank that it started by itself has raised


class Query(Generic[T]):
    """``T`` is the type of its result."""


@dataclass(frozen=True)
class Step:
    command: Command
    #: Becomes the ``phase`` of its failure.
    phase: str


@dataclass(frozen=True)
class Planned:
    plan: Plan
    ready: Ready


@dataclass(frozen=True)
class Prepare(Query[Union[Step, Planned]]):
    """Go on preparing this attempt, until a step must run or there is a plan."""

    attempt: int


@dataclass(frozen=True)
class Spawn(Query[Union[int, Failure]]):
    """Gives the process id, or why there is no process."""

    child: int
    command: Command
    role: Role
    #: Precedes each line. With None the output is passed on byte for byte.
    tag: str | None = None
    phase: str = "run"
    #: For a rank: its proxy's connection.
    proxy: int | None = None


@dataclass(frozen=True)
class Explain(Query[Failure]):
    child: int
    fault: Fault
    status: int
    raised: Sequence[Raised] = ()
    stop_signal: int | None = None
    has_peers: bool = False
    abandoned: bool = False


@dataclass(frozen=True)
class Watched:
    """A Python that has the watcher."""

    connection: int
    child: int
    started: PythonStarted
    is_exiting: bool


@dataclass(frozen=True)
class Survey(Query[Sequence[Process]]):
    """Find every process below the children, and who handles the signal."""

    pythons: Sequence[Watched]
    signal: int = 15


@dataclass(frozen=True)
class TakeStacks(Query[Inspection]):
    pythons: Sequence[Watched]
    #: They are about to be killed, so a Python that is slow to answer is not waited for.
    is_urgent: bool = False


@dataclass(frozen=True)
class CatchUp(Query[None]):
    """Wait until the rules have seen all that the script has printed."""


@dataclass(frozen=True)
class HasModel(Query[bool]):
    pass


@dataclass(frozen=True)
class AwaitExit(Query[None]):
    pids: frozenset[int]


@dataclass(frozen=True)
class CleanUp(Query[None]):
    """Kill whatever is left of the attempt, and pass on the last of its output."""

    #: The job has ended well, so nothing is urgent.
    patient: bool
    #: If ``log_ranks`` has kept these out of the log, their last lines go there now.
    failed_ranks: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Request:
    id: int
    query: Query[object]


@dataclass(frozen=True)
class Send:
    message: ToCoordinator


@dataclass(frozen=True)
class TellOuterJob:
    message: Message


@dataclass(frozen=True)
class Signal:
    """To processes that a survey has found."""

    pids: frozenset[int]
    signal: int


@dataclass(frozen=True)
class Terminate:
    child: int


@dataclass(frozen=True)
class Kill:
    """The child and its process group."""

    child: int


@dataclass(frozen=True)
class Answer:
    """Let a proxy or a training module exit with this status."""

    connection: int
    status: int


@dataclass(frozen=True)
class AuthorizeKey:
    key: str


@dataclass(frozen=True)
class ConfigureSsh:
    members: Sequence[Member]


@dataclass(frozen=True)
class Log:
    level: int
    text: str


@dataclass(frozen=True)
class LogWait:
    seconds: float
    #: If empty, the preparation or the link knows.
    awaited: str


@dataclass(frozen=True)
class LogSilence:
    seconds: float


@dataclass(frozen=True)
class LogSlowExit:
    """Say why a Python whose program has finished is still there."""

    name: str
    python: Watched
    seconds: float


@dataclass(frozen=True)
class LogSwallowed:
    """Warn of a crash in the tree of a child that has exited 0, if there was one."""

    child: int
    raised: Sequence[Raised]


@dataclass(frozen=True)
class AddEvent:
    """To the timeline."""

    event: Event


@dataclass(frozen=True)
class Finish:
    outcome: Outcome


Action = Union[
    Request,
    Send,
    TellOuterJob,
    Signal,
    Terminate,
    Kill,
    Answer,
    AuthorizeKey,
    ConfigureSsh,
    Log,
    LogWait,
    LogSilence,
    LogSlowExit,
    LogSwallowed,
    AddEvent,
    Finish,
]
