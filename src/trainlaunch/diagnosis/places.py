"""Where the ranks are, in one sentence that begins with the odd ones."""

from __future__ import annotations

import collections
import os
from dataclasses import dataclass
from typing import Container, Mapping, Optional, Sequence

from trainlaunch.model.facts import Frame
from trainlaunch.model.record import Record

_GROUPS = 6
_LONGEST_ADDITION = 350


@dataclass(frozen=True)
class Place(Record):
    """The innermost frame of a rank's own code."""

    rank: Optional[int]
    #: The same for equal stacks.
    digest: int
    function: str
    #: What that frame is calling, if that can be told.
    callee: str
    location: str
    source: str
    #: The innermost frame of a library below it, as "function (file:line)".
    inner: str = ""
    #: The same for a busy worker of the data loader that it is waiting for.
    worker: str = ""
    #: It is waiting for the other ranks, and so is not what holds them up.
    in_collective: bool = False


_Group = Sequence["tuple[str, Place]"]


def summarise(places: Mapping[str, Sequence[Place]]) -> tuple[str, str]:
    """Takes each host's places. Gives the sentence, and each group's members and line of code."""
    groups, details = _groups(places), []
    for group in _most_telling(groups):
        place, names = group[0][1], [_name(*member) for member in group]
        listed = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
        details.append(f"  {listed}: {place.source or place.location}")
    return _sentence(groups) or "no Python process gave its stack", "\n".join(details)


def where_others_were(places: Mapping[str, Sequence[Place]], victim: Sequence[Frame]) -> str:
    """The sentence for a failure's reason, or "". ``victim`` has the frames of that failure."""
    groups = _groups(places, {f"{os.path.basename(f.path)}:{f.line}" for f in victim})
    sentence = f"At that moment, {_sentence(groups, in_the_past=True)}"
    return sentence[:_LONGEST_ADDITION] if groups else ""


def _groups(
    places: Mapping[str, Sequence[Place]], victims_locations: Container[str] = ()
) -> list[_Group]:
    groups: dict[int, list[tuple[str, Place]]] = {}
    for host, own in places.items():
        for place in own:
            groups.setdefault(place.digest, []).append((host, place))

    def innocence(group: _Group) -> tuple[bool, bool, int]:
        place = group[0][1]
        return place.in_collective, place.location in victims_locations, len(group)

    return sorted(groups.values(), key=innocence)


def _most_telling(groups: Sequence[_Group]) -> Sequence[_Group]:
    """Keeps the smallest groups, which are the suspects, and the largest."""
    return groups if len(groups) <= _GROUPS else [*groups[: _GROUPS - 1], groups[-1]]


def _sentence(groups: Sequence[_Group], *, in_the_past: bool = False) -> str:
    groups_at = collections.Counter(group[0][1].location for group in groups)
    clauses = []
    for group in _most_telling(groups):
        host, place = group[0]
        is_crowd = len(group) > 1
        kind = "processes" if place.rank is None else "ranks"
        who = f"{len(group)} {kind}" if is_crowd else _name(host, place)
        if in_the_past:
            who += " were" if is_crowd else " was"
        # A crowd is waiting in some call. A loner is best found by its own function.
        by_callee = is_crowd or place.in_collective or place.function == "<module>"
        where = f"{(by_callee and place.callee) or place.function} ({place.location})"
        if place.inner and groups_at[place.location] > 1:
            where = f"{place.inner}, below {where}"
        worker = f", and its data loader's worker in {place.worker}" if place.worker else ""
        clauses.append(f"{who} in {where}{worker}")
    if len(groups) > _GROUPS:
        clauses.append(f"others in {len(groups) - _GROUPS} more places")
    return "; ".join(clauses)


def _name(host: str, place: Place) -> str:
    return host if place.rank is None else f"rank {place.rank} on {host}"
