"""Measurements of a host while the script runs. Sizes are in bytes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Iterable, Mapping, Sequence

from trainlaunch.model.record import Record

_RECENT = 30
# The samples that are kept hold about this many numbers in all.
_MOST_NUMBERS = 60_000


@dataclass(frozen=True)
class Sample(Record):
    """The mean use, the most memory and the least room, in a span that ends at ``time``."""

    time: float
    seconds: float
    #: By task, such as "rank 3". Each is the sum over the task's processes.
    cores: Mapping[str, float] = field(default_factory=dict)
    memory: Mapping[str, float] = field(default_factory=dict)
    #: By the GPU's index. Read less often than the rest.
    gpu_percent: Mapping[str, float] = field(default_factory=dict)
    gpu_memory: Mapping[str, float] = field(default_factory=dict)
    #: By folder.
    free: Mapping[str, float] = field(default_factory=dict)


class Series:
    """Keeps the latest samples as they are, and merges older ones more as the job goes on."""

    def __init__(self) -> None:
        self._old: list[Sample] = []
        self._recent: list[Sample] = []
        #: How many samples each old one stands for, and the last of them so far.
        self._stride = self._merged = 1

    @property
    def samples(self) -> list[Sample]:
        return [*self._old, *self._recent]

    def add(self, sample: Sample) -> None:
        self._recent.append(sample)
        if len(self._recent) <= _RECENT:
            return
        oldest = self._recent.pop(0)
        if self._old and self._merged < self._stride:
            self._old[-1], self._merged = _merge(self._old[-1], oldest), self._merged + 1
            return
        numbers = (
            10 + 2 * len(oldest.cores) + 2 * len(self._old[-1].gpu_percent if self._old else ())
        )
        if (
            len(self._old) >= max(20, min(1000, _MOST_NUMBERS // numbers))
            and not len(self._old) % 2
        ):
            self._old = list(map(_merge, self._old[::2], self._old[1::2]))
            self._stride *= 2
        self._old.append(oldest)
        self._merged = 1


def _merge(first: Sample, second: Sample) -> Sample:
    seconds = first.seconds + second.seconds

    def mean(a: float, b: float) -> float:
        return (a * first.seconds + b * second.seconds) / seconds

    return Sample(
        second.time,
        seconds,
        _combine(first.cores, second.cores, mean),
        _combine(first.memory, second.memory, max),
        _combine(first.gpu_percent, second.gpu_percent, mean),
        _combine(first.gpu_memory, second.gpu_memory, max),
        _combine(first.free, second.free, min),
    )


def _combine(
    first: Mapping[str, float], second: Mapping[str, float], how: Callable[[float, float], float]
) -> dict[str, float]:
    both = {key: how(first[key], second[key]) for key in first.keys() & second.keys()}
    return {**first, **second, **both}


def idle_gpus(samples: Iterable[Sample]) -> Sequence[str]:
    """The GPUs that were never seen at work."""
    busiest: dict[str, float] = {}
    for sample in samples:
        busiest = _combine(busiest, sample.gpu_percent, max)
    return [index for index, percent in busiest.items() if percent < 1]
