"""What hosts and the coordinator tell each other. ``wire`` puts these on the network."""

import re
from dataclasses import dataclass, field
from typing import Optional, Tuple, Union

from trainlaunch.diagnosis.places import Place
from trainlaunch.model.events import Topic
from trainlaunch.model.facts import Exit, Fact
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.platform import Roster
from trainlaunch.model.profile import RankProfile, StepCount
from trainlaunch.model.record import Record


def _check_key(key: str) -> None:
    """One line with no options: this text goes into authorized_keys and known_hosts."""
    if not re.fullmatch(r"ecdsa-sha2-nistp256 [A-Za-z0-9+/]{1,1000}={0,2}", key):
        raise ValueError("a malformed SSH key")


def _check_signal(number: int) -> None:
    if number not in (2, 9, 15):
        raise ValueError(f"signal {number} is no stop")


# From a host to the coordinator.


@dataclass(frozen=True)
class KeyOffered(Record):
    """The leader's public SSH key."""

    key: str

    def __post_init__(self) -> None:
        _check_key(self.key)


@dataclass(frozen=True)
class Ready(Record):
    """This host has its code, and its services are up."""

    hostname: str = ""
    host_key: str = ""
    #: How many processes its plan takes every host to have, if that matters, and its GPUs.
    slots: Optional[int] = None
    gpus: int = 0
    #: From the leader: the followers' services have been waiting for this.
    is_awaited: bool = False
    #: With that, for ``LeaderReady``.
    token: str = field(default="", repr=False)
    #: Where its sshd listens.
    ssh_port: int = 0

    def __post_init__(self) -> None:
        if self.host_key:
            _check_key(self.host_key)


@dataclass(frozen=True)
class StopTerms(Record):
    """What the platform says about one stop."""

    #: Its own signal, which need not be the one that the script gets.
    origin: int = 0
    #: The seconds to save in, if they are not ``stop_grace``.
    grace: Optional[float] = None

    def grace_or(self, usual: float) -> float:
        return usual if self.grace is None else self.grace


@dataclass(frozen=True)
class StopRequested(Record):
    """This host has got a stop."""

    signal: int
    terms: StopTerms = field(default_factory=StopTerms)

    def __post_init__(self) -> None:
        _check_signal(self.signal)


@dataclass(frozen=True)
class Saved(Record):
    """The processes that handle the stop on this host, if any, have ended."""

    processes: int
    #: Autosave has saved, which leaves nothing for the script to do on any host.
    has_autosaved: bool = False


@dataclass(frozen=True)
class Calls(Record):
    """How often some ranks have called ``should_stop``, or at which call it must turn true."""

    #: Names the ranks that call it together.
    group: str
    calls: int
    #: How many of them have been counted, and how many there are, or 0 if that is unknown.
    members: int
    size: int


@dataclass(frozen=True)
class CallsCounted(Record):
    """After a stop: the highest counts here. Those ranks now wait for ``StopAt``."""

    groups: Tuple[Calls, ...]


@dataclass(frozen=True)
class Writing(Record):
    """The answer to ``FinishWrites``. After True, False follows."""

    is_writing: bool


@dataclass(frozen=True)
class Done(Record):
    """This host runs no task any more. After a stop, every host says so again."""

    stopping: bool
    #: After a stop the engine's word counts for nothing, so the hosts' ranks must add up.
    ranks: int = 0
    world_size: int = 0
    #: False only if it has looked for a model, and found none.
    may_have_model: bool = True


@dataclass(frozen=True)
class Failed(Record):
    """Something has happened that fails the attempt. Times are in seconds from now."""

    facts: Tuple[Fact, ...]

    def __post_init__(self) -> None:
        if not any(isinstance(fact, Failure) or fact.task for fact in self.facts):
            raise ValueError("a failure with no fact that ends the job")


@dataclass(frozen=True)
class Suspected(Record):
    """A rank below a task has failed, or gone without a word. If the job now fails, this is why."""

    ended: Exit
    #: The script runs on another host, and has started the rank over SSH.
    is_hosted: bool = False


@dataclass(frozen=True)
class EndedWell(Record):
    """A task or a rank has ended well."""

    name: str
    rank: Optional[int]
    #: For an engine's rank that has exited; else 0.
    world_size: int = 0


@dataclass(frozen=True)
class Retried(Record):
    """A launcher has started a rank again, so what became of the earlier ranks is settled."""

    #: The first of those to have failed.
    first: Optional[Failure] = None


@dataclass(frozen=True)
class Invitation(Record):
    """Where and with whom the hosts share their checkpoints before a restart."""

    #: The leader's.
    port: int
    token: str = field(repr=False)
    #: The coordinator fills these in, the leader first.
    hosts: Tuple[str, ...] = ()


@dataclass(frozen=True)
class Cleared(Record):
    """The failed attempt has no process left on this host."""

    #: From the leader.
    invitation: Optional[Invitation] = None


@dataclass(frozen=True)
class Quiet(Record):
    """This host's state of progress, whenever that changes."""

    #: Its tasks have shown none for ``hang_timeout``.
    quiet: bool
    has_progressed: bool = True
    #: They have shown none at all, and ``startup_timeout`` has passed.
    is_late: bool = False
    #: They have printed nothing for ``quiet_notice``.
    is_silent: bool = False
    #: A library's complaint that is all they have printed meanwhile.
    complaint: str = ""


@dataclass(frozen=True)
class Profile(Record):
    """Where this host's ranks have spent the last few seconds. It may be lost on its way."""

    ranks: Tuple[RankProfile, ...] = ()
    #: The bytes of memory that are left.
    room: int = 0
    #: The latest value of each count in the output.
    steps: Tuple[StepCount, ...] = ()


@dataclass(frozen=True)
class RuleBroken(Record):
    """The job must be stopped, and must then fail."""

    failure: Failure


class StacksRequested(Record):
    """The user wants to see every host's stacks."""


class RankDying(Record):
    """A rank of the script's own launcher is exiting with an error."""


@dataclass(frozen=True)
class Stacks(Record):
    """Where this host's ranks are."""

    places: Tuple[Place, ...]
    #: Or as the grace of a stop runs out.
    after_failure: bool = False


ToCoordinator = Union[
    KeyOffered,
    Ready,
    StopRequested,
    Saved,
    CallsCounted,
    Writing,
    Done,
    Failed,
    Suspected,
    EndedWell,
    Retried,
    Cleared,
    Quiet,
    Profile,
    RuleBroken,
    StacksRequested,
    RankDying,
    Stacks,
]

# From the coordinator to every host.


@dataclass(frozen=True)
class LeaderKey(Record):
    """The key with which the leader will log in, for every host's sshd."""

    key: str

    def __post_init__(self) -> None:
        _check_key(self.key)


@dataclass(frozen=True)
class LeaderReady(Record):
    """The leader's services are up, so those that need them may start."""

    #: What they must show to be admitted, if anything.
    token: str = field(default="", repr=False)


@dataclass(frozen=True)
class Member(Record):
    """One host, as the leader needs to know it for SSH."""

    host: str
    #: Where it called from; empty for the leader.
    address: str
    ready: Ready


@dataclass(frozen=True)
class Start(Record):
    """Every host is ready. Only the leader is given ``members``, to keep the traffic linear."""

    members: Tuple[Member, ...] = ()


@dataclass(frozen=True)
class Stop(Record):
    """Every host must stop its tasks."""

    signal: int
    #: False after ``fail_pattern``: a loss that has become NaN must not be the newest checkpoint.
    may_save: bool = True
    terms: StopTerms = field(default_factory=StopTerms)

    def __post_init__(self) -> None:
        _check_signal(self.signal)


@dataclass(frozen=True)
class AllSaved(Record):
    """Every host's savers have ended, so their wrappers may be stopped."""

    processes: int
    has_autosaved: bool = False


@dataclass(frozen=True)
class StopAt(Record):
    """The call at which ``should_stop`` turns true, for each group of ranks."""

    groups: Tuple[Calls, ...]


class FinishWrites(Record):
    """The attempt has failed, and will be killed once no host is writing a checkpoint."""


class AllRanksEndedWell(Record):
    """Every rank has ended well, so the engines have nothing more to do."""


class LeaderDone(Record):
    """The leader is done, so its engine will start no more ranks anywhere."""


@dataclass(frozen=True)
class Inspect(Record):
    """Asks for every host's stacks."""

    #: Then they are logged only if the reason comes to speak of them.
    after_failure: bool = False
    is_urgent: bool = False
    #: False while the job may yet be healthy, and nobody has asked.
    may_interrupt: bool = True


@dataclass(frozen=True)
class Note(Record):
    """A line for every host's log."""

    text: str


@dataclass(frozen=True)
class Remark(Record):
    """Why the job is slow, or where it stands in silence. It is for every host's report."""

    topic: Topic
    text: str
    #: The one host that logs it.
    speaker: str


@dataclass(frozen=True)
class Restart(Record):
    """In place of a verdict: every host ends its processes, and starts them again."""

    number: int
    cause: Failure


@dataclass(frozen=True)
class AllCleared(Record):
    """No host has a process of the failed attempt left, so the next may begin."""

    #: If there are several hosts, they first share their checkpoints.
    invitation: Optional[Invitation] = None


@dataclass(frozen=True)
class Verdict(Record):
    """How the job has ended."""

    #: Success must be stated: a missing cause is not enough.
    succeeded: bool
    cause: Optional[Failure]
    stopped: bool

    def __post_init__(self) -> None:
        if self.succeeded != (self.cause is None):
            raise ValueError("a verdict that contradicts itself")

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.cause, self.stopped)


ToHosts = Union[
    LeaderKey,
    LeaderReady,
    Start,
    Stop,
    AllSaved,
    StopAt,
    FinishWrites,
    AllRanksEndedWell,
    LeaderDone,
    Inspect,
    Note,
    Remark,
    Restart,
    AllCleared,
    Verdict,
]


# The same messages, for a training module's launch. See ``launch_coordinators.py``.


@dataclass(frozen=True)
class ForLaunch(Record):
    """A message to a launch's coordinator. With none, the host joins the launch of those hosts."""

    key: str
    message: Optional[ToCoordinator]
    hosts: Tuple[str, ...] = ()


@dataclass(frozen=True)
class FromLaunch(Record):
    """A message from a launch's coordinator."""

    key: str
    message: ToHosts
    #: Names the host that has joined too late to hear it.
    only_to: str = ""


ToLeader = Union[ToCoordinator, ForLaunch]
#: The leader's end of the link sends the roster itself.
FromLeader = Union[ToHosts, FromLaunch, Roster]


def is_passing(message: ToLeader) -> bool:
    """Whether another like it will follow soon, so that the link need not keep it."""
    return isinstance(message.message if isinstance(message, ForLaunch) else message, Profile)


@dataclass(frozen=True)
class LinkLost(Record):
    """From this host's own end of the link: no verdict will come."""

    failure: Failure
