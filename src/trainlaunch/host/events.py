"""What the policy hears, besides the coordinator's messages."""

from __future__ import annotations

from dataclasses import dataclass

from trainlaunch.inject.control import Message
from trainlaunch.model.outcome import Failure


@dataclass(frozen=True)
class Begin:
    """The first event."""


@dataclass(frozen=True)
class Tick:
    """Time has passed."""

    #: When the script last printed, or was kept from it by a log that nobody reads.
    last_output: float = 0
    #: When it last printed a line that matches ``progress_pattern``.
    last_progress: float = 0
    #: Nobody is reading the log.
    is_blocked: bool = False


@dataclass(frozen=True)
class LineMatched:
    """With ``fail_pattern``."""

    failure: Failure


@dataclass(frozen=True)
class StopSignalled:
    signal: int


@dataclass(frozen=True)
class StacksSignalled:
    pass


@dataclass(frozen=True)
class Exited:
    child: int
    #: Negative for a signal.
    status: int
    #: A Python that no watcher has reported may have crashed in it.
    has_printed_traceback: bool = False


@dataclass(frozen=True)
class ServiceReady:
    child: int


@dataclass(frozen=True)
class Received:
    """On the control socket."""

    connection: int
    message: Message


@dataclass(frozen=True)
class Disconnected:
    connection: int
    #: What faulthandler has written there, if the Python has crashed.
    crash: str = ""


@dataclass(frozen=True)
class Reply:
    """To a ``Request``."""

    request: int
    result: object


@dataclass(frozen=True)
class Errored:
    """An action could not be carried out."""

    failure: Failure
