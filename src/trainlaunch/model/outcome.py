"""How a job ended."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Optional, Tuple

from trainlaunch.model.record import Record

if TYPE_CHECKING:
    from trainlaunch.model.events import Event

# SageMaker shows this many characters of the failure file.
REASON_LIMIT = 1024

# Values of Failure.doubt: how likely a report is to be the mere echo of another.
CERTAIN = 0
CIRCUMSTANCE = 1  # an exit that nothing explains, or a host that has just fallen silent
VICTIM = 2  # an error of the kind that a peer's death provokes
ENGINE = 3  # mpirun or torchrun gave up
DEBRIS = 4  # what follows when an engine gives up


@dataclass(frozen=True)
class Failure(Record):
    """One thing that went wrong, on one host."""

    host: str
    summary: str
    details: str = ""
    rank: Optional[int] = None
    exit_code: int = 1
    #: The part of the job that failed: "fetch", "requirements", "package", "set-up", "run",
    #: "rule", "end" or "link". Only a failure in "run" leads to a restart.
    phase: str = "run"
    doubt: int = CERTAIN

    def __post_init__(self) -> None:
        # The system keeps only the low byte of a status, which would turn 256 into success.
        object.__setattr__(self, "exit_code", self.exit_code % 256 or 1)
        # No reason has room for more, and a message on the link must stay small.
        object.__setattr__(self, "summary", self.summary[:REASON_LIMIT])
        object.__setattr__(self, "details", self.details[:REASON_LIMIT])

    @property
    def reason(self) -> str:
        """The text for the failure file, most important first."""
        place = self.host if self.rank is None else f"{self.host} rank {self.rank}"
        return f"{place}: {self.summary}\n{self.details}"[:REASON_LIMIT].rstrip()


@dataclass(frozen=True)
class Outcome(Record):
    """The verdict on the whole job, the same on every tied host."""

    cause: Optional[Failure] = None
    #: A stop was requested. The job still succeeds if every task then exits 0.
    stopped: bool = False
    #: All that this host has found or been told of, in every attempt, earliest first.
    failures: Tuple[Failure, ...] = field(default=(), compare=False, repr=False)
    #: What has happened on this host.
    events: Tuple["Event", ...] = field(default=(), compare=False, repr=False)

    @property
    def succeeded(self) -> bool:
        return self.cause is None

    @property
    def exit_code(self) -> int:
        return self.cause.exit_code if self.cause else 0
