"""Tells from a platform's signs which hosts a job has, and refuses half the signs. Pure."""

import re
from dataclasses import dataclass
from typing import Mapping, Optional, Tuple

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.platform import Option
from trainlaunch.model.record import Record

#: The roster of more would not fit into one message.
MOST_HOSTS = 2000
ALONE = "If this host is meant to train alone, give --hosts 1."
_COUNT, _INDEX, _LEADER = Option("--hosts"), Option("--host-index"), Option("--leader")


@dataclass(frozen=True)
class Membership(Record):
    """The job's hosts, the leader first, and this one's place among them."""

    hosts: Tuple[str, ...]
    index: int
    #: The leader's name or address. The leader itself need not know it.
    leader: str = ""
    #: The platform's name for the job, which lasts through its attempts.
    job: str = ""
    #: Whether ``hosts`` are the machines' own names.
    has_real_names: bool = False


@dataclass(frozen=True)
class Signs(Record):
    """What a platform or the user says of the cluster. Each value has its source's name."""

    count: Option = _COUNT
    index: Option = _INDEX
    leader: Option = _LEADER
    job: str = ""
    #: Host n is known as this, followed by n.
    prefix: str = "host-"

    @classmethod
    def of(cls, variables: Mapping[str, str], count: str, index: str, leader: str) -> "Signs":
        """Reads the variables of those names."""
        options = [Option(name, variables.get(name) or None) for name in (count, index, leader)]
        return cls(options[0], options[1], options[2])

    @property
    def are_present(self) -> bool:
        return self.count.value is not None or self.index.value is not None

    def overridden(self, by: "Signs") -> "Signs":
        options = {name: getattr(by, name) for name in ("count", "index", "leader")}
        return self.replace(
            **{n: option for n, option in options.items() if option.value is not None}
        )


def lone_host(name: str, job: str = "") -> Membership:
    return Membership((name,), 0, job=job, has_real_names=True)


def from_signs(signs: Signs, own_name: str) -> Membership:
    """Raises LaunchError unless the signs are whole, or there are none."""
    count, index, leader = signs.count, signs.index, signs.leader.text().strip()
    if count.value is None and (given := _first_given(index, signs.leader)):
        raise LaunchError(
            f"{given.key} is {given.value}, but nothing says how many hosts there are. "
            f"Give their number with --hosts. {ALONE}"
        )
    if ":" in count.text():
        raise LaunchError(
            f"{count.key} is {count.value}, but the number of hosts cannot change. Give one number."
        )
    total = count.integer(1, 1, MOST_HOSTS)
    if total == 1:
        if count.key != _COUNT.key or index.key == _INDEX.key:
            index.integer(0, 0, 0)
        # Each of a platform's hosts may run a job of its own, in a folder of its own.
        own = "" if index.text() in ("", "0") else index.text()
        return lone_host(own_name, "-".join(filter(None, (signs.job, own))))
    if index.value is None:
        raise LaunchError(
            f"{count.key} is {total}, but nothing says which host this is. "
            f"Give each a --host-index of its own, from 0 to {total - 1}."
        )
    if (number := index.integer(0, 0)) >= total:
        raise LaunchError(
            f"{index.key} is {number}, but {count.key} is only {total}. Give the true number of "
            "hosts, and count them from 0."
        )
    if number and not leader:
        raise LaunchError(
            f"{count.key} is {total}, but nothing says where host 0 is. "
            "Give its name or address with --leader."
        )
    if leader and not re.fullmatch(r"\w[\w.-]*", leader, re.ASCII):
        raise LaunchError(
            f"{signs.leader.key} is {leader!r}. Give a name or an IPv4 address, with no port."
        )
    return Membership(tuple(f"{signs.prefix}{n}" for n in range(total)), number, leader, signs.job)


def _first_given(*options: Option) -> Optional[Option]:
    return next((option for option in options if option.value is not None), None)
