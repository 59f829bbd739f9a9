"""What the policy has the loop do. A query is an action whose result comes back as an event."""

from __future__ import annotations

import enum
import itertools
import math
from dataclasses import dataclass
from typing import (
    Any,
    Callable,
    Generic,
    Hashable,
    Mapping,
    Optional,
    Sequence,
    TypeVar,
    Union,
    cast,
)

from trainlaunch.cluster.messages import Member, Ready, ToCoordinator
from trainlaunch.diagnosis.stacks import Inspection
from trainlaunch.inject.control import Message, PythonStarted
from trainlaunch.model.events import Event
from trainlaunch.model.facts import Exit, Process
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.plan import Command, Plan
from trainlaunch.model.record import Record

T = TypeVar("T")


class Purpose(enum.Enum):
    """Why the launcher has started a child."""

    STEP = "step"  # runs to its end before anything else starts
    TASK = "task"
    RANK = "rank"  # a task that an engine has asked for
    ENGINE = "engine"
    SERVICE = "service"


#: The children that run the user's script.
SCRIPTS = (Purpose.TASK, Purpose.RANK)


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
    purpose: Purpose
    #: Precedes each line. With None the output is passed on byte for byte.
    tag: str | None = None
    #: For a rank: its proxy's connection.
    proxy: int | None = None


@dataclass(frozen=True)
class Examine(Query[Optional[Sequence[Exit]]], Record):
    """Look into how the processes below a child have ended: their sources, output and machine.

    Gives the failures among them, masked, or None if that could not be done.
    """

    child: int
    #: Its process, and the rank that it was started as.
    pid: int | None
    rank: int | None
    exits: Sequence[Exit]
    #: Each Python that is still running, with its ancestors.
    lineages: Sequence[Sequence[Process]]
    #: When the child started, and the time now.
    began: float
    now: float
    #: What the child's own watcher has said of its end.
    own: Exit | None = None
    #: The child's end, if it has failed. This comes first in the result.
    top: Exit | None = None


@dataclass(frozen=True)
class Watched:
    """A Python whose watcher is connected."""

    connection: int
    process: Process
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
    #: A Python that does not answer may be interrupted by a signal.
    may_interrupt: bool = True


@dataclass(frozen=True)
class CatchUp(Query[None]):
    """Wait until the rules have seen all that the script has printed."""


@dataclass(frozen=True)
class HasModel(Query[bool]):
    pass


@dataclass(frozen=True)
class AwaitExit(Query[Mapping[int, int]]):
    """Wait for processes that a survey has found. Gives those statuses that could be seen."""

    pids: frozenset[int]


@dataclass(frozen=True)
class CleanUp(Query[None]):
    """Kill whatever is left of the attempt, and pass on the last of its output."""

    #: The job has ended well, so nothing is urgent.
    patient: bool
    #: If ``log_ranks`` has kept these out of the log, their last lines go there now.
    failed_ranks: frozenset[int] = frozenset()
    #: For the log, after all of the script's output.
    warnings: Sequence[str] = ()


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
    """Say why a Python whose program has ended is still there."""

    name: str
    python: Watched
    seconds: float
    has_failed: bool
    has_threads: bool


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
    AddEvent,
    Finish,
]


class Reactor:
    """What the parts of the policy share: the time, timers, open requests and the new actions."""

    def __init__(self) -> None:
        self.now = 0.0
        self._actions: list[Action] = []
        self._timers: dict[Hashable, tuple[float, Callable[[], None]]] = {}
        self._requests: dict[int, Callable[[Any], None]] = {}
        self._ids = itertools.count()

    @property
    def next_deadline(self) -> float:
        return min((time for time, _ in self._timers.values()), default=math.inf)

    def do(self, action: Action) -> None:
        self._actions.append(action)

    def send(self, message: ToCoordinator) -> None:
        self.do(Send(message))

    def log(self, level: int, text: str) -> None:
        self.do(Log(level, text))

    def ask(self, query: Query[T], then: Callable[[T], None]) -> None:
        request = Request(next(self._ids), cast("Query[object]", query))
        self._requests[request.id] = then
        self.do(request)

    def ask_within(
        self, seconds: float, query: Query[T | None], then: Callable[[T | None], None]
    ) -> None:
        """As ``ask``, but the answer is None if it takes longer than that."""
        request = Request(next(self._ids), cast("Query[object]", query))

        def answered(result: T | None) -> None:
            self.cancel(request.id)
            then(result)

        self._requests[request.id] = answered
        self.after(seconds, request.id, lambda: self.reply(request.id, None))
        self.do(request)

    def reply(self, request: int, result: object) -> None:
        if then := self._requests.pop(request, None):
            then(result)

    def after(self, seconds: float, key: Hashable, then: Callable[[], None]) -> None:
        """Replaces any timer with that key."""
        self._timers[key] = self.now + seconds, then

    def cancel(self, key: Hashable) -> None:
        self._timers.pop(key, None)

    def forget_pending(self) -> None:
        """No timer that is set will fire, and no reply that is still out will count."""
        self._timers.clear()
        self._requests.clear()

    def run_due_timers(self) -> None:
        while self.next_deadline <= self.now:
            key = min(self._timers, key=lambda key: self._timers[key][0])
            self._timers.pop(key)[1]()

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions
