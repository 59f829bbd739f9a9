"""What has happened on this host, as timestamped records. Times are seconds since the epoch."""

import enum
from dataclasses import dataclass
from typing import Dict, List, Optional, Sequence, Tuple

from trainlaunch.model.outcome import Failure
from trainlaunch.model.record import Record

#: Begins a line of the log that says why the job is slow.
FINDING = "Finding: "


@dataclass(frozen=True)
class Event(Record):
    """Something that has happened on this host."""

    time: float
    #: The number of restarts before it.
    attempt: int


@dataclass(frozen=True)
class ActivityBegan(Event):
    """The host has turned to another activity."""

    #: "wait", "fetch", "install", "run", "stop" or "end". Each lasts until the next begins.
    activity: str


@dataclass(frozen=True)
class ProcessStarted(Event):
    """The launcher has started a child."""

    name: str
    #: "step", "task", "rank", "engine" or "service".
    role: str
    rank: Optional[int]
    pid: int
    argv: Tuple[str, ...] = ()


class TasksStarted(Event):
    """All that this host starts by itself are running. An engine's ranks may follow."""


@dataclass(frozen=True)
class ProcessEnded(Event):
    """One of the launcher's children has exited."""

    pid: int
    #: Negative for a signal.
    status: int
    #: The launcher ended it, because the attempt was over.
    killed: bool


@dataclass(frozen=True)
class FailureFound(Event):
    """Something has gone wrong here. It need not be the cause."""

    failure: Failure


class RanksSeen(Event):
    """The script has started ranks of its own, or has joined a collective."""


@dataclass(frozen=True)
class CrashTolerated(Event):
    """A Python below the script has crashed, and has not failed the attempt. Like ones are one."""

    name: str
    rank: Optional[int]
    summary: str
    count: int

    @property
    def line(self) -> str:
        return f"{self.name}: {self.summary}" + (f", {self.count} times" if self.count > 1 else "")


@dataclass(frozen=True)
class StackGroup(Record):
    """A stack, and the processes that share it."""

    #: Such as "rank 1".
    members: Tuple[str, ...]
    #: Innermost call last, with the other threads and the busy workers after the main thread.
    stack: str

    def __str__(self) -> str:
        return f"Stack of {', '.join(self.members)}, innermost call last:\n{self.stack}"


@dataclass(frozen=True)
class StacksTaken(Event):
    """The stacks of this host's Pythons have been taken."""

    #: The smallest first.
    groups: Tuple[StackGroup, ...]


class Topic(str, enum.Enum):
    """What a remark is about."""

    SLOW_RANK = "slow_rank"
    LOADER = "loader"
    SAVING = "saving"
    EVALUATING = "evaluating"
    MEMORY = "memory"
    SLOWER = "slower"
    SILENCE = "silence"


@dataclass(frozen=True)
class Remarked(Event):
    """The coordinator has found why the job is slow, or where it stands while it is silent."""

    #: A value of ``Topic``.
    topic: str
    text: str
    #: The host in whose log it is.
    speaker: str

    @property
    def line(self) -> str:
        return self.text if self.topic == Topic.SILENCE else f"{FINDING}{self.text}"


@dataclass(frozen=True)
class CheckpointResumed(Event):
    """Autosave has chosen the checkpoint from which a training goes on."""

    path: str


@dataclass(frozen=True)
class AttemptEnded(Event):
    """No process of the attempt is left."""

    #: The verdict of all tied hosts; None after a success.
    cause: Optional[Failure]


def seconds_by_activity(events: Sequence[Event], now: float) -> Dict[str, float]:
    began = [event for event in events if isinstance(event, ActivityBegan)]
    seconds: Dict[str, float] = {}
    for event, end in zip(began, [*(event.time for event in began[1:]), now]):
        seconds[event.activity] = seconds.get(event.activity, 0) + max(0, end - event.time)
    return seconds


def failures_in(events: Sequence[Event]) -> List[Tuple[Event, Failure]]:
    """This host's own failures, and each attempt's cause where that is another's."""
    found: Dict[Tuple[int, str, Optional[int], str], Tuple[Event, Failure]] = {}
    for event in events:
        failure = event.failure if isinstance(event, FailureFound) else None
        if isinstance(event, AttemptEnded):
            failure = event.cause
        if failure:
            key = event.attempt, failure.host, failure.rank, failure.summary
            # The verdict may have added to it.
            found[key] = found.get(key, (event, failure))[0], failure
    return list(found.values())
