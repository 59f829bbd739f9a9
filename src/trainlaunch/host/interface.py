"""What the pure life cycle asks of the machine, and the schedule on which it waits for answers.

``RealMachine``, in ``machine.py``, has each of these methods. Tests give simulated machines.
"""

from __future__ import annotations

import enum
import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable, Hashable, Mapping, Protocol, Sequence, TypeVar

from trainlaunch.model.record import Record

if TYPE_CHECKING:
    from trainlaunch.cluster.messages import (
        Inspect,
        Invitation,
        Member,
        Profile,
        Ready,
        ToCoordinator,
    )
    from trainlaunch.diagnosis.stacks import Inspection
    from trainlaunch.host.attempt import Child
    from trainlaunch.host.lifecycle import Lifecycle
    from trainlaunch.host.pythons import Python
    from trainlaunch.inject.control import LaunchRequested, PythonStarted
    from trainlaunch.model.events import Event
    from trainlaunch.model.facts import Exit, Process
    from trainlaunch.model.outcome import Failure
    from trainlaunch.model.plan import Plan, Step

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


@dataclass
class Planned:
    """The end of an attempt's preparation: its plan, and what to tell the coordinator."""

    plan: Plan
    ready: Ready


@dataclass
class OutputTimes:
    """What the machine knows of the script's output, at each tick."""

    #: When the script last printed, or was kept from it by a log that nobody reads.
    last_output: float = 0
    #: When it last printed a line that matches ``progress_pattern``.
    last_progress: float = 0
    #: Nobody is reading the log.
    is_blocked: bool = False
    #: A complaint that is all it has printed since ``last_news``, again and again.
    repeated: str = ""
    last_news: float = 0


@dataclass(frozen=True)
class Inquiry(Record):
    """All that the life cycle knows of how the processes below one child have ended."""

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


@dataclass
class Watched:
    """A snapshot of a Python whose watcher is connected, which another thread may read."""

    connection: int
    process: Process
    started: PythonStarted
    is_exiting: bool


@dataclass
class Trainee:
    """A watched Python that is a rank or the user's program, with its data loaders' workers."""

    python: Watched
    rank: int | None
    workers: list[Watched]


@dataclass
class Pulse:
    """Who has been active in the job's Pythons, as of one moment."""

    #: The same for as long as the script's threads and programs stand still and write nothing.
    script: Hashable
    #: How often all other threads have written.
    library_writes: int


class Machine(Protocol):
    """Does to one host what its life cycle decides.

    No method blocks or raises. One that takes ``then`` works beside the loop, and has the loop
    call that with the result.
    """

    def send(self, message: ToCoordinator) -> None: ...

    def record(self, event: Event) -> None:
        """Adds to the timeline."""

    def log(self, level: int, text: str) -> None: ...

    def log_wait(self, seconds: float, awaited: str) -> None:
        """Says what the host waits for. If ``awaited`` is empty, the machine knows."""

    def log_silence(self, notice: str) -> None:
        """Gives the notice of silence, with what the processes here use."""

    def log_slow_exit(self, python: Python, seconds: float) -> None:
        """Says why a Python whose program has ended is still there."""

    def invite(self) -> Invitation | Failure | None:
        """On the leader of several hosts: gets ready for them to share their checkpoints."""

    def share(self, invitation: Invitation, then: Callable[[Failure | bool], None]) -> None:
        """Gives True once every invited host has the same checkpoints."""

    def prepare(self, attempt: int, then: Callable[[Step | Planned | Failure], None]) -> None:
        """Goes on preparing the attempt, until a step must run or there is a plan."""

    def authorize_key(self, leader_key: str) -> Failure | None: ...

    def configure_ssh(self, members: Sequence[Member]) -> Failure | None: ...

    def spawn(self, child: Child) -> int | Failure:
        """Gives the process id, or why there is no process."""

    def open_launch(self, connection: int, request: LaunchRequested) -> Lifecycle | None:
        """Gives the life cycle of what a training module asks to be run."""

    def answer(self, connection: int, status: int) -> None:
        """Lets a rank's proxy or a training module exit with this status, or a Python go on."""

    def survey(
        self, pythons: Sequence[Watched], signal: int, then: Callable[[Sequence[Process]], None]
    ) -> None:
        """Finds every process below the children, and who handles the signal."""

    def hold_counters(self, connections: Sequence[int]) -> Mapping[int, int]:
        """Has each Python wait at its next call of ``should_stop``, and gives its calls so far."""

    def set_last_call(self, connection: int, number: int) -> None:
        """Lets a Python that is held go on, until that call."""

    def signal(self, pids: frozenset[int], number: int) -> None:
        """Signals processes that a survey has found."""

    def await_exit(self, pids: frozenset[int], then: Callable[[Mapping[int, int]], None]) -> None:
        """Waits for processes that a survey has found. Gives those statuses that could be seen."""

    def find_write(self, then: Callable[[str], None]) -> None:
        """Gives the path of a checkpoint that is being written, or an empty one."""

    def await_write(self, path: str, then: Callable[[bool], None]) -> None:
        """Gives True once the save to which that path belongs has ended or stalled."""

    def terminate(self, child: int) -> None: ...

    def kill(self, child: int) -> None:
        """Kills the child and its process group."""

    def examine(self, inquiry: Inquiry, then: Callable[[Sequence[Exit] | None], None]) -> None:
        """Looks into the sources, output and machine behind some exits.

        Gives the failures among them, masked, or None if that could not be done.
        """

    def take_stacks(self, request: Inspect, then: Callable[[Inspection], None]) -> None: ...

    def take_pulse(self, then: Callable[[Pulse | None], None]) -> None:
        """Gives None if it cannot be taken."""

    def profile(self, trainees: Sequence[Trainee], then: Callable[[Profile], None]) -> None:
        """Gives where they have spent their time since they were last asked."""

    def catch_up(self, then: Callable[[None], None]) -> None:
        """Waits until ``fail_pattern`` has been tried on all that the script has printed."""

    def has_model(self) -> bool: ...

    def clean_up(
        self,
        then: Callable[[None], None],
        *,
        is_patient: bool,
        failed_ranks: frozenset[int],
        warnings: Sequence[str],
    ) -> None:
        """Kills whatever is left of the attempt, and passes on the last of its output.

        If ``log_ranks`` has kept the failed ranks out of the log, their last lines go there now.
        The warnings follow. After a success nothing is urgent, so it is patient with a slow log.
        """


class Schedule:
    """The life cycle's time, its timers, and the answers that it is still waiting for."""

    def __init__(self) -> None:
        self.now = 0.0
        self._timers: dict[Hashable, tuple[float, Callable[[], None]]] = {}
        self._awaited: set[int] = set()
        self._ids = itertools.count()

    @property
    def next_deadline(self) -> float:
        return min((time for time, _ in self._timers.values()), default=math.inf)

    def after(self, seconds: float, key: Hashable, then: Callable[[], None]) -> None:
        """Sets a timer, in place of any other with that key."""
        self._timers[key] = self.now + seconds, then

    def cancel(self, key: Hashable) -> None:
        self._timers.pop(key, None)

    def awaiting(self, then: Callable[[T], None]) -> Callable[[T], None]:
        """Wraps a callback for the machine, so that an answer after ``clear`` is dropped."""
        key = next(self._ids)
        self._awaited.add(key)

        def answered(result: T) -> None:
            if key in self._awaited:
                self._awaited.remove(key)
                then(result)

        return answered

    def awaiting_within(
        self, seconds: float, then: Callable[[T | None], None]
    ) -> Callable[[T | None], None]:
        """Does the same, but the answer is None if the machine takes longer than that."""
        key = object()

        def in_time(result: T | None) -> None:
            self.cancel(key)
            then(result)

        answered = self.awaiting(in_time)
        self.after(seconds, key, lambda: answered(None))
        return answered

    def clear(self) -> None:
        """Forgets every timer, and every answer that is still out."""
        self._timers.clear()
        self._awaited.clear()

    def run_due_timers(self) -> None:
        while self.next_deadline <= self.now:
            key = min(self._timers, key=lambda key: self._timers[key][0])
            self._timers.pop(key)[1]()
