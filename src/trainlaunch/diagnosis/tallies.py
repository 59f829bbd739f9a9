"""Adds the ranks' profiles up over stretches of time, from 20 s to over an hour. Pure.

A strong fault shows in the shortest stretch. A weak one, or one in a job with long steps, needs a
longer one. The memory that this takes does not grow with the job's length.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, Mapping, Optional, Sequence, Tuple

from trainlaunch.model.profile import Doing, RankProfile, Spot
from trainlaunch.model.record import Record

#: A host, and a rank on it.
Who = Tuple[str, Optional[int]]
Block = Mapping[Who, RankProfile]

# A stretch has this many blocks. The blocks of each level are so many times as long as those below.
_BLOCKS, _FACTOR, _LEVELS = 4, 3, 6
_MOST_SPOTS = 24
# So many visits to one backward pass or collective make a loop. A start passes each only once.
_LEAST_TURNS = 2
_MOST_STARTING = 0.1
#: Those in which a rank may be waiting for another.
WAITS = (Doing.MEETING, Doing.SYNCING)


@dataclass(frozen=True)
class Tally(Record):
    """One rank in one stretch."""

    host: str
    rank: int | None
    blocks: Sequence[RankProfile]
    whole: RankProfile
    #: A fault counts only if it shows in both.
    halves: tuple[RankProfile, RankProfile]

    @property
    def name(self) -> str:
        return self.host if self.rank is None else f"rank {self.rank} on {self.host}"

    @property
    def is_in_a_loop(self) -> bool:
        """Whether it was seen to train in both halves."""
        return all(
            turns(half) >= _LEAST_TURNS and share(half, Doing.STARTING) < _MOST_STARTING
            for half in self.halves
        )


def share(profile: RankProfile, *doings: Doing) -> float:
    return share_where(profile, lambda spot: spot.doing in doings)


def share_where(profile: RankProfile, counts: Callable[[Spot], bool]) -> float:
    return sum(spot.seconds for spot in profile.spots if counts(spot)) / (profile.seconds or 1)


def turns(profile: RankProfile) -> int:
    """How often it was seen to come back to one backward pass or collective, or to do a step."""
    visits = [spot.visits for spot in profile.spots if spot.doing is Doing.MEETING]
    return max([*visits, profile.advances])


def added(spots: Iterable[Spot]) -> tuple[Spot, ...]:
    """Makes one of those that are the same. The largest come first."""
    same: dict[object, list[Spot]] = {}
    for spot in spots:
        same.setdefault((spot.doing, spot.function, spot.file, spot.line), []).append(spot)
    sums = [
        max(own, key=lambda spot: spot.seconds).replace(
            seconds=sum(spot.seconds for spot in own), visits=sum(spot.visits for spot in own)
        )
        for own in same.values()
    ]
    return tuple(sorted(sums, key=lambda spot: -spot.seconds))


def _sum(profiles: Sequence[RankProfile]) -> RankProfile:
    return RankProfile(
        profiles[-1].rank,
        sum(profile.seconds for profile in profiles),
        added(spot for profile in profiles for spot in profile.spots)[:_MOST_SPOTS],
        added(spot for profile in profiles for spot in profile.workers)[:_MOST_SPOTS],
        # What a step or a save needs for a moment is no growth.
        min(profile.memory for profile in profiles),
        sum(profile.advances for profile in profiles),
    )


def _by_rank(blocks: Iterable[Block]) -> dict[Who, list[RankProfile]]:
    found: dict[Who, list[RankProfile]] = {}
    for block in blocks:
        for who, profile in block.items():
            found.setdefault(who, []).append(profile)
    return found


class History:
    """The last few blocks of each level."""

    def __init__(self) -> None:
        self._levels: list[collections.deque[Block]] = [
            collections.deque(maxlen=_BLOCKS) for _ in range(_LEVELS)
        ]
        self._count = 0

    def add(self, block: Block) -> Iterator[list[Tally]]:
        """Takes one window of every host. Gives the stretches that it ends, the shortest first."""
        self._count += 1
        for number, level in enumerate(self._levels):
            level.append(block)
            if len(level) == _BLOCKS:
                yield [
                    Tally(*who, own, _sum(own), (_sum(own[:2]), _sum(own[2:])))
                    for who, own in _by_rank(level).items()
                    if len(own) == _BLOCKS
                ]
            if self._count % _FACTOR ** (number + 1):
                return
            block = {who: _sum(own) for who, own in _by_rank(list(level)[-_FACTOR:]).items()}
