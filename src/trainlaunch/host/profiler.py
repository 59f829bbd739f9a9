"""Collects the samples of this host's Pythons, and makes one profile of them for each window."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Mapping, Sequence

import psutil

from trainlaunch.diagnosis.spots import largest, spots_of
from trainlaunch.diagnosis.tallies import added, share
from trainlaunch.host.evidence import read_line
from trainlaunch.host.interface import Trainee, Watched
from trainlaunch.inject.control import StacksSampled
from trainlaunch.model.facts import Frame
from trainlaunch.model.profile import Doing, RankProfile, Spot
from trainlaunch.system.hardware import memory_limit

if TYPE_CHECKING:
    from trainlaunch.host.control import ControlSocket

_ANSWER_SECONDS = 1
# Workers are sampled only for a rank that waits for them this much of its time, and only so many.
_NOTABLE_LOADING, _MOST_WORKERS = 0.2, 2


class Profiler:
    """Asks one attempt's Pythons for their samples. Each question also keeps them sampling."""

    def __init__(self, control: ControlSocket) -> None:
        self._control = control
        #: The connections of the ranks that have waited for their loaders in the last window.
        self._waiting: set[int] = set()
        self._limit = memory_limit()

    def take(self, trainees: Sequence[Trainee]) -> list[RankProfile]:
        """One for each rank. Of several Pythons that work for one, it takes the one that trains."""
        workers = [w for t in trainees if t.python.connection in self._waiting for w in _some(t)]
        asked = [python.connection for python in (*(t.python for t in trainees), *workers)]
        answers = self._control.take_samples(asked, _ANSWER_SECONDS)
        profiles: dict[int | None, RankProfile] = {}
        self._waiting = set()
        for trainee in trainees:
            profile = self._profile(trainee, answers)
            if share(profile, Doing.LOADING) >= _NOTABLE_LOADING:
                self._waiting.add(trainee.python.connection)
            rival = profiles.get(profile.rank)
            if profile.seconds and not (rival and _claim(rival) >= _claim(profile)):
                profiles[profile.rank] = profile
        return list(profiles.values())

    def room(self, profiles: Sequence[RankProfile]) -> int:
        """The memory that is left for the job."""
        below_limit = self._limit - sum(profile.memory for profile in profiles)
        return max(0, min(below_limit, psutil.virtual_memory().available))

    def _profile(self, trainee: Trainee, answers: Mapping[int, StacksSampled]) -> RankProfile:
        answer = answers.get(trainee.python.connection)
        spots = self._spots(trainee.python, answers)
        work = added(spot for worker in _some(trainee) for spot in self._spots(worker, answers))
        return RankProfile(
            answer.rank if answer and answer.rank is not None else trainee.rank,
            sum(spot.seconds for spot in spots),
            largest(spots),
            # An idle worker waits at its queue.
            largest([spot for spot in work if spot.doing is not Doing.LOADING]),
            sum(map(_memory, (trainee.python, *trainee.workers))),
        )

    def _spots(self, python: Watched, answers: Mapping[int, StacksSampled]) -> list[Spot]:
        if python.connection not in answers:
            return []
        line_of = functools.partial(_line, python.process.directory)
        return spots_of(answers[python.connection], line_of)


def _some(trainee: Trainee) -> Sequence[Watched]:
    return trainee.workers[-_MOST_WORKERS:]


def _claim(profile: RankProfile) -> tuple[float, int]:
    return share(profile, Doing.MEETING), profile.memory


def _memory(python: Watched) -> int:
    """Without files: a data set that is mapped grows all through the first epoch."""
    with contextlib.suppress(psutil.Error):
        memory = psutil.Process(python.process.pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


@functools.lru_cache(maxsize=2000)
def _line(directory: str, path: str, number: int) -> str:
    return read_line(directory, Frame(path, number, ""))[:200]
