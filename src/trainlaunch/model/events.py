"""What has happened on this host, as timestamped records. Times are seconds since the epoch."""

from dataclasses import dataclass
from typing import Dict, Optional, Sequence, Union

from trainlaunch.model.outcome import Failure
from trainlaunch.model.record import Record


@dataclass(frozen=True)
class Event(Record):
    time: float
    #: The number of restarts before it.
    attempt: int


@dataclass(frozen=True)
class ActivityBegan(Event):
    #: "wait", "fetch", "install", "run", "stop" or "end". Each lasts until the next begins.
    activity: str


@dataclass(frozen=True)
class ProcessStarted(Event):
    name: str
    #: "step", "task", "rank", "engine" or "service".
    role: str
    rank: Optional[int]
    pid: int


@dataclass(frozen=True)
class TasksStarted(Event):
    """All that this host starts by itself are running. An engine's ranks may follow."""


@dataclass(frozen=True)
class ProcessEnded(Event):
    pid: int
    #: Negative for a signal.
    status: int
    #: The launcher ended it, because the attempt was over.
    killed: bool


@dataclass(frozen=True)
class FailureFound(Event):
    failure: Failure


@dataclass(frozen=True)
class AttemptEnded(Event):
    #: The verdict of all tied hosts; None after a success.
    cause: Optional[Failure]


AnyEvent = Union[
    ActivityBegan, ProcessStarted, TasksStarted, ProcessEnded, FailureFound, AttemptEnded
]


def seconds_by_activity(events: Sequence[Event], now: float) -> Dict[str, float]:
    began = [event for event in events if isinstance(event, ActivityBegan)]
    seconds: Dict[str, float] = {}
    for event, end in zip(began, [*(event.time for event in began[1:]), now]):
        seconds[event.activity] = seconds.get(event.activity, 0) + max(0, end - event.time)
    return seconds
