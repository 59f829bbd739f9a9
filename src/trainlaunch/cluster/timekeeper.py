"""The coordinator's part in finding why a job is slow: it compares all hosts' profiles. Pure."""

from __future__ import annotations

from typing import Iterator

from trainlaunch.cluster.messages import Profile
from trainlaunch.diagnosis.slowness import Slowness, judge, what_has_grown
from trainlaunch.diagnosis.steps import Pace, is_of_training
from trainlaunch.diagnosis.tallies import History, Tally, Who
from trainlaunch.model.events import Topic
from trainlaunch.model.profile import RankProfile, StepCount

_MOST_FINDINGS = 10


class Timekeeper:
    """Hears the profiles of one attempt, and gives each finding once."""

    def __init__(self) -> None:
        self._history = History()
        self._block: dict[Who, RankProfile] = {}
        #: The hosts that are in that block, and those that were in the one before.
        self._heard: set[str] = set()
        self._expected: set[str] = set()
        #: The last step that each host has printed, and how far each has come in this block.
        self._steps: dict[str, int] = {}
        self._advanced: dict[str, int] = {}
        self._room: dict[str, int] = {}
        self._paces: dict[str, Pace] = {}
        #: The latest short stretch, and the one in which a host's first pace was taken.
        self._latest: list[Tally] = []
        self._at_first: dict[str, list[Tally]] = {}
        self._said: set[tuple[Topic, str]] = set()

    def hear(self, host: str, profile: Profile) -> list[Slowness]:
        news = []
        for found in self._findings(host, profile):
            if (found.topic, found.subject) not in self._said and len(self._said) < _MOST_FINDINGS:
                self._said.add((found.topic, found.subject))
                news.append(found)
        return news

    def _findings(self, host: str, profile: Profile) -> Iterator[Slowness]:
        # A host that is late or has finished must not keep the others from being judged.
        if host in self._heard:
            yield from self._close_block()
        self._heard.add(host)
        self._room[host] = profile.room
        self._block.update({(host, one.rank): one for one in profile.ranks})
        for step in filter(is_of_training, profile.steps):
            if gain := step.number - self._steps.get(host, step.number - 1):
                self._advanced[host] = gain if gain > 0 else step.number
            self._steps[host] = step.number
        if self._heard == self._expected:
            yield from self._close_block()
        for step in profile.steps:
            yield from self._slower(host, step)

    def _close_block(self) -> Iterator[Slowness]:
        for (host, rank), profile in self._block.items():
            # Often one rank prints for all.
            of_all = 0 if rank is None else max(self._advanced.values(), default=0)
            self._block[host, rank] = profile.replace(advances=self._advanced.get(host, of_all))
        stretches = list(self._history.add(self._block))
        self._block, self._expected, self._heard, self._advanced = {}, self._heard, set(), {}
        self._latest = stretches[0] if stretches else []
        self._at_first = {host: first or self._latest for host, first in self._at_first.items()}
        for tallies in stretches:
            yield from judge(tallies, self._room)

    def _slower(self, host: str, step: StepCount) -> Iterator[Slowness]:
        pace = self._paces.setdefault(host, Pace())
        seconds = pace.add(step)
        if pace.is_new:
            self._at_first[host] = self._latest
        # Anything may be counted, such as the files of a download.
        if not (seconds and any(tally.is_in_a_loop for tally in self._latest)):
            return
        text = "the job has become slower: a step takes {:.3g} s, and took {:.3g} s at first"
        sentences = text.format(*seconds), what_has_grown(self._latest, self._at_first[host])
        yield Slowness(Topic.SLOWER, "", ". ".join(filter(None, sentences)))
