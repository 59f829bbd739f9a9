"""The coordinator's part in finding a hang, and in collecting every host's stacks. Pure."""

from __future__ import annotations

import math
from typing import Sequence

from trainlaunch.cluster.messages import Inspect, Note, Quiet, Stacks, StacksRequested, ToHosts
from trainlaunch.diagnosis import culprit
from trainlaunch.diagnosis.places import Place, summarise, with_places
from trainlaunch.model.outcome import CERTAIN, VICTIM, Failure
from trainlaunch.model.settings import Settings

ANSWER_SECONDS = 5
# What a failure may wait for stacks, unless it is a collective that has timed out.
_BRIEF_SECONDS = 0.45
# For how long stacks say something about a failure. torchrun reports one after 30 s.
_FRESH_SECONDS = 40


class Watchdog:
    """Finds a hang, and shows the stacks on request."""

    def __init__(self, hosts: Sequence[str], settings: Settings) -> None:
        self._hosts, self._settings = hosts, settings
        self._states = dict.fromkeys(hosts, Quiet(False, has_progressed=False))
        self._answers: dict[str, Stacks] = {}
        self._deadline: float | None = None

    def receive(
        self, host: str, message: Quiet | StacksRequested | Stacks, now: float
    ) -> list[ToHosts]:
        if isinstance(message, Stacks):
            self._answers[host] = message
            return []
        if isinstance(message, Quiet):
            self._states[host] = message
        if self._deadline is None and (isinstance(message, StacksRequested) or self._broken_limit):
            self._answers, self._deadline = {}, now + ANSWER_SECONDS
            return [Inspect()]
        return []

    def tick(self, now: float) -> Failure | Note | None:
        """Hosts say whether they are still quiet before they answer, so no late line is missed."""
        if self._deadline is None or (
            now < self._deadline and len(self._answers) < len(self._hosts)
        ):
            return None
        self._deadline = None
        answered = [host for host in self._hosts if host in self._answers]
        sentence, details = summarise({host: self._answers[host].places for host in answered})
        if silent := [host for host in self._hosts if host not in self._answers]:
            sentence += f"; no answer from {', '.join(silent[:5])}"
        if not (limit := self._broken_limit):
            return Note(f"Stacks: {sentence}")
        what = "progress" if self._settings.progress_pattern else "output"
        summary = f"no {what} for {getattr(self._settings, limit):g} s ({limit}): {sentence}"
        return Failure(self._hosts[0], summary, details)

    @property
    def _broken_limit(self) -> str:
        """Often only one rank prints, so any host's first progress ends the start-up for all."""
        states = self._states.values()
        if self._settings.startup_timeout and not any(state.has_progressed for state in states):
            return "startup_timeout" if all(state.is_late for state in states) else ""
        return "hang_timeout" if all(state.quiet for state in states) else ""


class Survivors:
    """Finds where the other ranks are when one has failed, before they are killed."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._places: dict[str, list[Place]] = {}
        self._awaited: set[str] = set()
        self._asked_at = self._heard_at = self._deadline = -math.inf

    def rank_is_dying(self, now: float) -> list[ToHosts]:
        """Its launcher may kill the others before we hear of any failure."""
        if now - self._asked_at < _FRESH_SECONDS:
            return []
        self._asked_at = now
        return [Inspect(after_failure=True)]

    def failed(self, failure: Failure, now: float) -> list[ToHosts]:
        is_timeout = culprit.may_be_timeout(failure)
        if self._deadline > -math.inf or not (is_timeout or failure.doubt != CERTAIN):
            return []
        is_urgent = not culprit.is_collective_timeout(failure)
        self._asked_at, self._awaited = now, set(self._hosts)
        self._deadline = now + (_BRIEF_SECONDS if is_urgent else ANSWER_SECONDS)
        return [Inspect(after_failure=True, is_urgent=is_urgent)]

    def receive(self, host: str, stacks: Stacks, now: float) -> None:
        if now - self._heard_at > _FRESH_SECONDS:
            self._places, self._heard_at = {}, now
        self._awaited.discard(host)
        # The earlier ones are nearer to the failure.
        known = self._places.setdefault(host, [])
        ranks = {place.rank for place in known}
        known += [place for place in stacks.places if place.rank not in ranks]

    def holds_up(self, cause: Failure | None, now: float) -> bool:
        is_awaited = bool(self._awaited) and now < self._deadline
        return is_awaited and bool(cause and culprit.may_be_timeout(cause))

    def add_to(self, cause: Failure, now: float, *, after_stop: bool) -> Failure:
        is_telling = after_stop or cause.doubt == VICTIM or culprit.may_be_timeout(cause)
        if not is_telling or now - self._heard_at > _FRESH_SECONDS:
            return cause
        others = {
            host: [
                place
                for place in self._places.get(host, ())
                if after_stop or (host, place.rank) != (cause.host, cause.rank)
            ]
            for host in self._hosts
        }
        return with_places(cause, others)
