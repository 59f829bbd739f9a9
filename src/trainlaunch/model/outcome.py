"""How a job has ended, and how a process has. An exit status is negative for a signal."""

import enum
import signal
import traceback
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Callable, Optional, Tuple

from trainlaunch.model.errors import LaunchError, described
from trainlaunch.model.record import Record

if TYPE_CHECKING:
    from trainlaunch.model.events import Event

#: No reason is longer, so that it fits in a message on the link. A platform may show less.
LONGEST_REASON = 2000
# By name, because `attach` loads this on Windows too.
_CRASHES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL", "SIGSEGV")


class Kind(str, enum.Enum):
    """What sort of thing has gone wrong. Reports hold these values, so they never change."""

    EXCEPTION = "exception"
    EXIT = "exit"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out_of_memory"
    OWN_REASON = "own_reason"
    EARLY_EXIT = "early_exit"
    STOP = "stop"
    STOP_OVERDUE = "stop_overdue"
    HANG = "hang"
    RULE = "rule"
    NO_MODEL = "no_model"
    LOST_HOST = "lost_host"
    STEP = "step"
    SERVICE = "service"
    LAUNCH = "launch"


class Doubt(enum.IntEnum):
    """How likely a failure is to be only the consequence of another. The lowest is the cause."""

    NONE = 0
    #: An exit that nothing explains, or a host that has just fallen silent.
    UNEXPLAINED = 1
    #: A lost connection or a timeout, which a peer may or may not have caused.
    POSSIBLE_ECHO = 2
    #: A rank has gone without a word. It may have been killed, or have ended well.
    VANISHED = 3
    #: A collective says that it has lost a peer.
    ECHO = 4
    #: mpirun or torchrun has given up.
    ENGINE = 5
    #: What follows when an engine gives up.
    ABANDONED = 6


class Sign(str, enum.Enum):
    """What a library's words mean. ``diagnosis/signatures.py`` has the words."""

    LOST_PEER = "lost_peer"
    LOST_CONNECTION = "lost_connection"
    COLLECTIVE_TIMEOUT = "collective_timeout"
    TIMEOUT = "timeout"
    MPI_ABORT = "mpi_abort"
    KILLED_WORKER = "killed_worker"
    NO_ROOM = "no_room"
    HARDWARE = "hardware"


@dataclass(frozen=True)
class Failure(Record):
    """One thing that went wrong, on one host, in words."""

    host: str
    summary: str
    details: str = ""
    rank: Optional[int] = None
    exit_code: int = 1
    #: The part of the job that failed: "fetch", "requirements", "package", "set-up", "share",
    #: "run", "rule", "end" or "link". Only a failure in "run" leads to a restart.
    phase: str = "run"
    kind: Kind = Kind.LAUNCH
    doubt: Doubt = Doubt.NONE
    signs: Tuple[Sign, ...] = ()
    #: The details say where the ranks were.
    has_places: bool = False

    def __post_init__(self) -> None:
        # The system keeps only the low byte of a status, which would turn 256 into success.
        object.__setattr__(self, "exit_code", self.exit_code % 256 or 1)
        object.__setattr__(self, "summary", self.summary[:LONGEST_REASON])
        object.__setattr__(self, "details", self.details[:LONGEST_REASON])

    @classmethod
    def from_error(cls, host: str, error: BaseException, mask: Callable[[str], str]) -> "Failure":
        """Words an exception in the launcher. Only one that is our own fault shows its frames."""
        if isinstance(error, LaunchError):
            return cls(host, mask(str(error)))
        if isinstance(error, OSError):
            return cls(host, mask(described(error)))
        frames = "".join(traceback.format_tb(error.__traceback__)[-3:])
        return cls(host, mask(f"{type(error).__name__}: {error}"), mask(frames))

    @property
    def headline(self) -> str:
        place = self.host if self.rank is None else f"{self.host} rank {self.rank}"
        return f"{place}: {self.summary}"

    @property
    def reason(self) -> str:
        """The text for the failure file, most important first."""
        return f"{self.headline}\n{self.details}"[:LONGEST_REASON].rstrip()


@dataclass(frozen=True)
class Outcome(Record):
    """The verdict on the whole job, the same on every tied host."""

    cause: Optional[Failure] = None
    #: The tasks were stopped, on request or by a rule of ours. After a request, the job
    #: still succeeds if every task exits 0.
    stopped: bool = False
    #: All that this host has found or been told of, in every attempt, earliest first.
    failures: Tuple[Failure, ...] = field(default=(), compare=False, repr=False)
    #: What has happened on this host.
    events: Tuple["Event", ...] = field(default=(), compare=False, repr=False)
    #: The platform's own signal that has begun the stop on some host, or else 0.
    stop_origin: int = field(default=0, compare=False, repr=False)

    @property
    def succeeded(self) -> bool:
        return self.cause is None

    @property
    def was_interrupted(self) -> bool:
        """Whether a stop came from outside, and not because of a hang or ``fail_pattern``."""
        return self.stopped and not (self.cause and self.cause.kind in (Kind.HANG, Kind.RULE))

    @property
    def exit_code(self) -> int:
        return self.cause.exit_code if self.cause else 0


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def exit_code(status: int) -> int:
    """The status as a shell reports it."""
    return 128 - status if status < 0 else status


def in_words(status: int) -> str:
    if status < 0:
        return f"was killed by {signal_name(-status)}"
    suffix = f" ({signal_name(status - 128)})" if 128 < status < 128 + 32 else ""
    return f"exited with status {status}{suffix}"


def crash_signal(status: Optional[int]) -> Optional[int]:
    """The signal by which a process crashed or was killed, if the status tells of one.

    A shell passes signal n on as 128 + n, and a Python that calls ``sys.exit(-n)`` as 256 - n.
    """
    code = exit_code(status or 0)
    numbers = (n for n in (code - 128, 256 - code) if 0 < n < 32)
    return next((number for number in numbers if signal_name(number) in _CRASHES), None)
