"""The coordinator's part in finding a hang, and in collecting every host's stacks. Pure."""

from __future__ import annotations

import math
from typing import Sequence

from trainlaunch.cluster.messages import Inspect, Note, Quiet, Stacks, StacksRequested, ToHosts
from trainlaunch.diagnosis.places import Place, summarise
from trainlaunch.model.outcome import Doubt, Failure, Kind, Sign
from trainlaunch.model.settings import Settings

ANSWER_SECONDS = 5
# What a failure may wait for stacks, unless it is a collective that has timed out.
_BRIEF_SECONDS = 0.45
# For how long stacks say something about a failure. torchrun reports one after 30 s.
_FRESH_SECONDS = 40
_NO_NEWS = Quiet(False, has_progressed=False)


class Watchdog:
    """Finds a hang, and shows the stacks on request."""

    def __init__(self, hosts: Sequence[str], settings: Settings) -> None:
        self._hosts, self._settings = hosts, settings
        self._states: dict[str, Quiet] = {}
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
        """Gives the hang or the stacks' summary, once every host has answered or time is up.

        Hosts say whether they are still quiet before they answer, so no late line is missed.
        """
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
        return Failure(self._hosts[0], summary, details, kind=Kind.HANG)

    @property
    def _broken_limit(self) -> str:
        """Names the timeout that has run out, if one has.

        Often only one rank prints, so any host's first progress ends the start-up for all.
        """
        states = [self._states.get(host, _NO_NEWS) for host in self._hosts]
        if self._settings.startup_timeout and not any(state.has_progressed for state in states):
            return "startup_timeout" if all(state.is_late for state in states) else ""
        return "hang_timeout" if states and all(state.quiet for state in states) else ""


class Survivors:
    """Finds where the other ranks are when one has failed, before they are killed."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._places: dict[str, list[Place]] = {}
        self._awaited: set[str] = set()
        self._asked_at = self._heard_at = self._deadline = -math.inf

    def rank_is_dying(self, now: float) -> list[ToHosts]:
        """Asks for the other ranks' stacks.

        Its launcher may kill the others before we hear of any failure.
        """
        if now - self._asked_at < _FRESH_SECONDS:
            return []
        self._asked_at = now
        return [Inspect(after_failure=True, may_interrupt=False)]

    def failed(self, failure: Failure, now: float) -> list[ToHosts]:
        if self._deadline > -math.inf or not (Sign.TIMEOUT in failure.signs or failure.doubt):
            return []
        is_urgent = Sign.COLLECTIVE_TIMEOUT not in failure.signs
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
        """Whether the verdict should wait for stacks.

        After a timeout, the rank that has failed may only have been waiting for another.
        """
        is_awaited = bool(self._awaited.intersection(self._hosts)) and now < self._deadline
        return is_awaited and bool(cause and Sign.TIMEOUT in cause.signs)

    def places(self, cause: Failure, now: float, *, after_stop: bool) -> dict[str, list[Place]]:
        """Where the other ranks were, if that says something about this failure."""
        is_echo = cause.doubt in (Doubt.POSSIBLE_ECHO, Doubt.ECHO)
        is_telling = (
            after_stop
            or Sign.TIMEOUT in cause.signs
            or (is_echo and cause.kind is not Kind.EARLY_EXIT)
        )
        if not is_telling or cause.kind is Kind.HANG or now - self._heard_at > _FRESH_SECONDS:
            return {}
        return {
            host: [
                place
                for place in self._places.get(host, ())
                if after_stop or (host, place.rank) != (cause.host, cause.rank)
            ]
            for host in self._hosts
        }
