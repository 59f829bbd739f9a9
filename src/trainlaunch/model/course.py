"""How one attempt has come on: when its training began, its steps, and its time in saves."""

from __future__ import annotations

from typing import Sequence

from trainlaunch.model.profile import MOST_STEPS_OF_A_SET_UP, Doing, RankProfile, StepCount

_MOST_STEPS, _MOST_COUNTERS = 200, 8


class Course:
    """Its memory is bounded. One thread may read it while others add to it."""

    def __init__(self) -> None:
        self._looped_at: float | None = None
        #: An estimate from the samples of the rank that has saved most in each window.
        self.saving_seconds = 0.0
        self._counts: dict[str, _Counter] = {}
        self._untaken: dict[str, StepCount] = {}

    @property
    def steps(self) -> list[StepCount]:
        """Some values of the count that was printed most often, with its first and its last."""
        counts = list(self._counts.values())
        return max(counts, key=lambda count: count.seen).steps if counts else []

    @property
    def training_began(self) -> float | None:
        """When a loop was first seen, or that count was first printed, if either has happened."""
        steps = self.steps
        counted_at = steps[0].time if steps and steps[-1].number > MOST_STEPS_OF_A_SET_UP else None
        return min(filter(None, (self._looped_at, counted_at)), default=None)

    def note_step(self, step: StepCount) -> None:
        counts = self._counts
        if step.counter not in counts and len(counts) == _MOST_COUNTERS:
            rarest = min(counts, key=lambda name: counts[name].seen)
            del counts[rarest]
            self._untaken.pop(rarest, None)
        counts.setdefault(step.counter, _Counter()).add(step)
        self._untaken[step.counter] = step

    def take_steps(self) -> tuple[StepCount, ...]:
        """The latest value of each count that has been printed since the last call."""
        steps, self._untaken = self._untaken, {}
        return tuple(steps.values())

    def note_profiles(self, profiles: Sequence[RankProfile], now: float) -> None:
        def seconds(profile: RankProfile, doing: Doing) -> float:
            return sum(spot.seconds for spot in profile.spots if spot.doing is doing)

        self.saving_seconds += max((seconds(one, Doing.SAVING) for one in profiles), default=0)
        for profile in profiles:
            if any(spot.doing is Doing.MEETING and spot.visits > 1 for spot in profile.spots):
                began = now - profile.seconds + seconds(profile, Doing.STARTING)
                self._looped_at = self._looped_at or began


class _Counter:
    """The values of one counter. It keeps ever fewer of them as they go on."""

    def __init__(self) -> None:
        self.seen = 0
        self._kept: list[StepCount] = []
        self._last: list[StepCount] = []
        self._stride = 1

    @property
    def steps(self) -> list[StepCount]:
        return [*self._kept, *self._last]

    def add(self, step: StepCount) -> None:
        is_kept = not self.seen % self._stride
        self.seen += 1
        self._last = [] if is_kept else [step]
        self._kept += [step] if is_kept else []
        if len(self._kept) > _MOST_STEPS:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
