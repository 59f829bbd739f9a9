"""Where the ranks are, in one sentence that sets the odd ones apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Optional, Sequence

from trainlaunch.model.record import Record

_GROUPS = 6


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


def summarise(places: Mapping[str, Sequence[Place]]) -> tuple[str, str]:
    """Takes each host's places. Gives the sentence, and each group's members and line of code."""
    groups: dict[int, list[tuple[str, Place]]] = {}
    for host, own in places.items():
        for place in own:
            groups.setdefault(place.digest, []).append((host, place))
    ordered = sorted(groups.values(), key=len, reverse=True)
    if len(ordered) > _GROUPS:
        # The crowd and the loners tell the most.
        ordered[1 : 1 - _GROUPS] = []
    clauses, details = [], []
    for group in ordered:
        place, names = group[0][1], [_name(*member) for member in group]
        who = f"{len(group)} {'processes' if place.rank is None else 'ranks'}"
        # A crowd is waiting in some call. A loner is best found by its own function.
        by_callee = place.callee and (len(group) > 1 or place.function == "<module>")
        where = place.callee if by_callee else place.function
        clauses.append(f"{who if len(group) > 1 else names[0]} in {where} ({place.location})")
        listed = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
        details.append(f"  {listed}: {place.source or place.location}")
    if len(groups) > _GROUPS:
        clauses.append(f"others in {len(groups) - _GROUPS} more places")
    return "; ".join(clauses) or "no Python process gave its stack", "\n".join(details)


def _name(host: str, place: Place) -> str:
    return host if place.rank is None else f"rank {place.rank} on {host}"
