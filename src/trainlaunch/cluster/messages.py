"""What hosts and the coordinator tell each other. ``cluster.wire`` puts these on the network."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Union

from trainlaunch.diagnosis.places import Place
from trainlaunch.model.outcome import Failure, Outcome


class Offer(NamedTuple):
    """The leader's public SSH key."""

    key: str


class Ready(NamedTuple):
    """This host has its code, and its services are up."""

    hostname: str = ""
    host_key: str = ""


class Member(NamedTuple):
    address: str
    ready: Ready


class Start(NamedTuple):
    """Every host is ready. Only the leader is given ``members``, to keep the traffic linear."""

    members: Mapping[str, Member] = {}


class Stop(NamedTuple):
    signal: int


class Done(NamedTuple):
    """This host runs no task any more. After a Stop, every host says so again."""

    stopping: bool
    #: After a stop the engine's word counts for nothing, so the hosts' ranks must add up.
    ranks: int = 0
    world_size: int = 0


class Failed(NamedTuple):
    failure: Failure


class Suspect(NamedTuple):
    """A rank of the script's own launcher has raised. If the script now fails, this is why."""

    #: None takes it back.
    failure: Failure | None


class Saved(NamedTuple):
    """The script's own ranks have dealt with a stop: here, or from the coordinator, everywhere."""

    ranks: int


class Verdict(NamedTuple):
    outcome: Outcome


class Restart(NamedTuple):
    """In place of a verdict: every host ends its processes, and starts them again."""

    number: int
    cause: Failure


class Cleared(NamedTuple):
    """The failed attempt has no process left: on this host, or from the coordinator, on any."""


class Quiet(NamedTuple):
    """This host's tasks have printed nothing for ``hang_timeout``, or have now printed again."""

    quiet: bool


class Inspect(NamedTuple):
    """Asks for every host's stacks."""


class Stacks(NamedTuple):
    places: tuple[Place, ...]


class Note(NamedTuple):
    """For every host's log."""

    text: str


Message = Union[
    Offer,
    Ready,
    Start,
    Stop,
    Done,
    Failed,
    Suspect,
    Saved,
    Verdict,
    Restart,
    Cleared,
    Quiet,
    Inspect,
    Stacks,
    Note,
]
