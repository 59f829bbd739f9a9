"""The rules that say why a job is slow, each in one sentence. Pure.

A false finding is worse than none, so each rule wants a loop that turns, and the same picture in
both halves of a stretch. A share of samples is not time lost, and no sentence says that it is.
"""

from __future__ import annotations

import collections
import math
import re
from dataclasses import dataclass
from statistics import median
from typing import Callable, Iterator, Mapping, Sequence

from trainlaunch.diagnosis.tallies import WAITS, Tally, added, share, share_where
from trainlaunch.inject.control import SAMPLES_A_SECOND
from trainlaunch.model.errors import duration, size_in_words
from trainlaunch.model.events import Topic
from trainlaunch.model.profile import Doing, RankProfile, Spot
from trainlaunch.model.record import Record

# A slow rank works this much more of its time than the others, and this many times as much.
_LEAST_GAP, _LEAST_RATIO = 0.2, 1.7
# And the gap is this many standard errors.
_LEAST_ERRORS = 5
_MOST_PASSING = 0.05
_LARGE_LOADING, _LARGE_CHORE = 0.4, 0.35
# Samples cannot count visits that are shorter than this many seconds.
_SHORTEST_EVALUATION = 1
# Growth is projected no further than so many times the stretch in which it was seen.
_FURTHEST_PROJECTION = 30
_CHORES = {Doing.SAVING: "saving", Doing.EVALUATING: "evaluating"}


@dataclass(frozen=True)
class Slowness(Record):
    """One finding."""

    topic: Topic
    #: Who or what it is about. The same is not said twice.
    subject: str
    sentence: str


def judge(tallies: Sequence[Tally], room: Mapping[str, int]) -> Iterator[Slowness]:
    """The findings in one stretch. ``room`` has each host's free memory."""
    for group in _groups(tallies):
        if 2 * sum(tally.is_in_a_loop for tally in group) >= len(group):
            found = _chore(group) or _slow_ranks(group) or _starved(group)
            yield from [found] if found else ()
            yield from _growth(group, room)


def _groups(tallies: Sequence[Tally]) -> list[list[Tally]]:
    """The ranks that train together. If two hosts both have a rank 0, each trains by itself."""
    ranks = [tally for tally in tallies if tally.rank is not None]
    are_one = len({tally.rank for tally in ranks}) == len(ranks)
    groups: dict[str, list[Tally]] = {}
    for tally in ranks:
        groups.setdefault("" if are_one else tally.host, []).append(tally)
    return [*groups.values(), *([tally] for tally in tallies if tally.rank is None)]


# A slow rank or host


def _slow_ranks(group: Sequence[Tally]) -> Slowness | None:
    # The stages of a pipeline are seldom even.
    if len(group) < 2 or any(share(tally.whole, Doing.PASSING) > _MOST_PASSING for tally in group):
        return None
    busiest = sorted(group, key=lambda tally: -_busy(tally.whole))
    count = max(
        range(1, len(group) // 2 + 1),
        key=lambda n: _busy(busiest[n - 1].whole) - _busy(busiest[n].whole),
    )
    slow, others = busiest[:count], busiest[count:]
    if not (_stands_out(slow[-1], others) and _runs_the_same(slow[0], others)):
        return None
    place = _place_of_excess(slow[0].whole, [other.whole for other in others])
    # Rank 0 has duties of its own, such as logging.
    routes = {spot.route for other in others for spot in other.whole.spots}
    is_duty = slow[0].rank == 0 and count == 1 and not (place.others and place.route in routes)
    if place.doing in _CHORES or (is_duty and place.doing is not Doing.LOADING):
        return None
    own, theirs = f"{place.share:.0%}", f"{place.others:.0%}"
    subject = _named(slow)
    is_one_host = len({tally.host for tally in slow}) == 1
    who = "it" if count == 1 else f"rank {slow[0].rank}"
    what = f"spends {own} of its time in {place.words}, where they spend {theirs}"
    if place.doing is Doing.LOADING and (workers := _workers(slow[:1])):
        what = f"waits for its data loader {own} of its time, where they wait {theirs}. {workers}"
    verb = "holds" if count == 1 or (is_one_host and _is_whole_host(slow, others)) else "hold"
    if count > 1 and verb == "holds":
        subject = slow[0].host
    return Slowness(Topic.SLOW_RANK, subject, f"{subject} {verb} the others up: {who} {what}")


def _busy(profile: RankProfile) -> float:
    """The share of its time in which it cannot have been waiting for another rank."""
    return 1 - share(profile, *WAITS)


def _stands_out(suspect: Tally, others: Sequence[Tally]) -> bool:
    own, usual = _busy(suspect.whole), median(_busy(other.whole) for other in others)
    samples = SAMPLES_A_SECOND * suspect.whole.seconds
    error = math.sqrt(max(0, own * (1 - own) + usual * (1 - usual)) / samples)
    gaps = (
        _busy(half) - median(_busy(other.halves[number]) for other in others)
        for number, half in enumerate(suspect.halves)
    )
    is_large = own - usual >= max(_LEAST_GAP, _LEAST_ERRORS * error) and own >= _LEAST_RATIO * usual
    return is_large and min(gaps) >= _LEAST_GAP * 3 / 4


def _runs_the_same(suspect: Tally, others: Sequence[Tally]) -> bool:
    """Whether it does the others' work too. Ranks with different work cannot be compared."""
    own = {(spot.function, spot.file) for spot in suspect.whole.spots}
    foreign = (
        share_where(other.whole, lambda spot: (spot.function, spot.file) not in own)
        for other in others
    )
    # It may have too little time left to be seen anywhere else.
    return median(foreign) < _LEAST_GAP or _busy(suspect.whole) > 0.9


def _is_whole_host(slow: Sequence[Tally], others: Sequence[Tally]) -> bool:
    return all(other.host != slow[0].host for other in others)


def _named(tallies: Sequence[Tally]) -> str:
    if len(tallies) == 1:
        return tallies[0].name
    ranks = sorted(tally.rank or 0 for tally in tallies)
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"ranks {', '.join(map(str, ranks[:8]))}{more}"


@dataclass(frozen=True)
class Excess(Record):
    """A function or a line in which one profile has more of its time than others have."""

    doing: Doing
    words: str
    share: float
    #: The median of the others' shares.
    others: float
    route: int = 0


def _place_of_excess(own: RankProfile, others: Sequence[RankProfile]) -> Excess:
    waits = [spot for one in (own, *others) for spot in one.spots if spot.doing in WAITS]
    # The function with the loop has all the time of every rank, so its lines count singly.
    loops = {(spot.function, spot.file) for spot in waits}

    def unit(spot: Spot) -> object:
        if spot.doing is Doing.LOADING:
            return spot.doing
        is_loop = (spot.function, spot.file) in loops
        return spot.doing, spot.function, spot.file, spot.line if is_loop else 0

    def excess(spot: Spot) -> Excess:
        def counts(other: Spot) -> bool:
            return unit(other) == unit(spot)

        # A line such as trainer.train() has the whole loop below it.
        has_loop = any((w.file, w.line) == (spot.file, spot.line) for w in waits)
        words = spot.inner if has_loop and spot.inner else _words(spot)
        usual = median(share_where(other, counts) for other in others)
        return Excess(spot.doing, words, share_where(own, counts), usual, spot.route)

    # The largest spot of each unit stands for it.
    spots = {unit(spot): spot for spot in reversed(own.spots) if spot.doing not in WAITS}
    nothing = Excess(Doing.WORKING, "", 0, 0)
    return max(map(excess, spots.values()), key=lambda one: one.share - one.others, default=nothing)


def what_has_grown(now: Sequence[Tally], before: Sequence[Tally]) -> str:
    """A sentence about the function that has gained the most time on any rank, or ""."""
    earlier = {tally.name: tally.halves[0] for tally in before}
    found = [
        (_place_of_excess(tally.whole, [earlier[tally.name]]), tally)
        for tally in now
        if tally.name in earlier
    ]
    place, tally = max(found, key=lambda one: one[0].share - one[0].others, default=(None, None))
    if not (place and tally) or place.share - place.others < _LEAST_GAP:
        return ""
    return (
        f"Now {tally.name} spends {place.share:.0%} of its time in {place.words}, where it spent "
        f"{place.others:.0%}"
    )


def _words(spot: Spot) -> str:
    return f"{spot.function} ({spot.file}:{spot.line})"


# Data loaders, checkpoints and evaluations


def _is_large(tally: Tally, doing: Doing, least: float) -> bool:
    """Whether it does that again and again, for a large share of both halves."""
    visits = [sum(s.visits for s in half.spots if s.doing is doing) for half in tally.halves]
    return min(visits) >= 2 and all(share(half, doing) >= least for half in tally.halves)


def _spots(tallies: Sequence[Tally], counts: Callable[[Spot], bool]) -> tuple[Spot, ...]:
    return added(spot for tally in tallies for spot in tally.whole.spots if counts(spot))


def _starved(group: Sequence[Tally]) -> Slowness | None:
    starved = [tally for tally in group if _is_large(tally, Doing.LOADING, _LARGE_LOADING)]
    if 2 * len(starved) <= len(group):
        return None
    usual = median(share(tally.whole, Doing.LOADING) for tally in group)
    who, s, their = ("the ranks", "", "their") if len(group) > 1 else (group[0].name, "s", "its")
    top = _spots(starved, lambda spot: spot.doing is Doing.LOADING)[0]
    if workers := _workers(starved):
        text = f"{who} wait{s} for data {usual:.0%} of {their} time. {workers}"
    elif re.match(r"(get|wait|select|poll) ", top.inner) and not _has_waited_long(starved):
        # The workers' samples are yet to come.
        return None
    else:
        text = f"{who} spend{s} {usual:.0%} of {their} time loading data, most in {_words(top)}"
    return Slowness(Topic.LOADER, "", text)


def _has_waited_long(tallies: Sequence[Tally]) -> bool:
    return tallies[0].whole.seconds > 40


def _workers(tallies: Sequence[Tally]) -> str:
    """A sentence about where those ranks' workers are busy, or "" if they were not sampled."""
    spots = added(spot for tally in tallies for spot in tally.whole.workers)
    by_function: collections.Counter[tuple[str, str]] = collections.Counter()
    for spot in spots:
        by_function[spot.function, spot.file] += round(1000 * spot.seconds)
    if not (total := sum(by_function.values())):
        return ""
    function, weight = by_function.most_common(1)[0]
    top = next(spot for spot in spots if (spot.function, spot.file) == function)
    return f"The loader's workers spend {weight / total:.0%} of their working time in {_words(top)}"


def _evaluates_in_each_step(profile: RankProfile) -> bool:
    """Then that is the training itself, as in an evolution or a search."""
    visits = sum(spot.visits for spot in profile.spots if spot.doing is Doing.EVALUATING)
    seconds = share(profile, Doing.EVALUATING) * profile.seconds
    return 0 < profile.advances < 1.5 * visits or seconds < _SHORTEST_EVALUATION * visits


def _chore(group: Sequence[Tally]) -> Slowness | None:
    for doing, verb in _CHORES.items():
        if not (busy := [tally for tally in group if _is_large(tally, doing, _LARGE_CHORE)]):
            continue
        # Those who only wait for the one that saves may be in the same function.
        first = min(busy, key=lambda tally: tally.rank or 0)
        if doing is Doing.EVALUATING and _evaluates_in_each_step(first.whole):
            continue
        top = next(spot for spot in first.whole.spots if spot.doing is doing)
        has_loop = any(
            (s.file, s.line) == (top.file, top.line) and s.doing in WAITS for s in first.whole.spots
        )
        text = (
            f"training stands still for {verb}: {first.name} spends "
            f"{share(first.whole, doing):.0%} of its time on it, most in "
            f"{top.inner if has_loop and top.inner else _words(top)}"
        )
        return Slowness(Topic(doing.value), "", text)
    return None


# Memory


def _growth(group: Sequence[Tally], room: Mapping[str, int]) -> Iterator[Slowness]:
    """Finds the hosts whose memory will run out, if it goes on growing as it has."""
    rates: dict[str, list[tuple[float, Tally]]] = {}
    for tally in group:
        memory = [block.memory for block in tally.blocks]
        gains = [after - before for before, after in zip(memory, memory[1:])]
        # A cache that fills up grows less and less, and one large allocation is no trend.
        if min(gains) > max(gains) / 2 and gains[-1] >= 0.8 * gains[0]:
            rate = sum(gains) / len(gains) / (tally.whole.seconds / len(memory))
            rates.setdefault(tally.host, []).append((rate, tally))
    for host, own in rates.items():
        rate, tally = max(own, key=lambda one: one[0])
        left = room[host] / sum(rate for rate, _ in own)
        if left <= _FURTHEST_PROJECTION * tally.whole.seconds:
            text = (
                f"the memory of {tally.name} grows steadily, by {size_in_words(60 * rate)} a "
                f"minute. If it goes on so, the host has none left in {duration(left)}"
            )
            yield Slowness(Topic.MEMORY, "", text)
