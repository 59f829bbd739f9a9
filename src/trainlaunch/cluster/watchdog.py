"""The coordinator's part in finding a hang, and in collecting every host's stacks. Pure."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

from trainlaunch.cluster.messages import (
    Inspect,
    Note,
    Quiet,
    Remark,
    Stacks,
    StacksRequested,
    ToHosts,
)
from trainlaunch.diagnosis.places import Place, summarise
from trainlaunch.model.errors import setting_key
from trainlaunch.model.events import Topic
from trainlaunch.model.outcome import Doubt, Failure, Kind, Sign
from trainlaunch.model.settings import Settings

ANSWER_SECONDS = 5
# What a failure may wait for stacks, unless it is a collective that has timed out.
_BRIEF_SECONDS = 0.45
# For how long stacks say something about a failure. torchrun reports one after 30 s.
_FRESH_SECONDS = 40
_NO_NEWS = Quiet(False, has_progressed=False)


class Watchdog:
    """Finds a hang, says where a silent job stands, and shows the stacks on request."""

    def __init__(self, hosts: Sequence[str], settings: Settings) -> None:
        self._hosts, self._settings = hosts, settings
        self._states: dict[str, Quiet] = {}
        self._answers: dict[str, Stacks] = {}
        self._deadline: float | None = None
        #: The stacks that are being taken are only for the notice of silence.
        self._is_for_notice = False
        #: Once that has been given, and for as long as the silence lasts: where the ranks are.
        self._silent_at: dict[str, Sequence[Place]] | None = None

    def receive(
        self, host: str, message: Quiet | StacksRequested | Stacks, now: float
    ) -> list[ToHosts]:
        if isinstance(message, Stacks):
            self._answers[host] = message
            return []
        if isinstance(message, Quiet):
            self._states[host] = message
            self._silent_at = self._silent_at if message.is_silent else None
        is_wanted = isinstance(message, StacksRequested) or bool(self._broken_limit)
        if self._deadline is not None and not (is_wanted and self._is_for_notice):
            return []
        if not (is_wanted or (self._is_silent and self._silent_at is None)):
            return []
        self._answers, self._deadline = {}, now + ANSWER_SECONDS
        self._is_for_notice = not is_wanted
        return [Inspect(may_interrupt=is_wanted)]

    def tick(self, now: float) -> Failure | Note | Remark | None:
        """Gives the hang or the stacks' summary, once every host has answered or time is up.

        Hosts say whether they are still quiet before they answer, so no late line is missed.
        """
        if self._deadline is None or (
            now < self._deadline and len(self._answers) < len(self._hosts)
        ):
            return None
        self._deadline = None
        answered = [host for host in self._hosts if host in self._answers]
        places: dict[str, Sequence[Place]] = {host: self._answers[host].places for host in answered}
        sentence, details = summarise(places)
        if silent := [host for host in self._hosts if host not in self._answers]:
            sentence += f"; no answer from {', '.join(silent[:5])}"
        if self._is_for_notice:
            self._silent_at = places if self._is_silent else None
            return self._notice(sentence) if self._is_silent else None
        if not (limit := self._broken_limit):
            return Note(f"Stacks: {sentence}")
        what = "progress" if self._settings.progress_pattern else "output"
        summary = f"no {what} for {getattr(self._settings, limit):g} s ({limit}): {sentence}"
        details = "\n".join(filter(None, (self._complaint, details)))
        return Failure(self._hosts[0], summary, details, kind=Kind.HANG)

    @property
    def silent_at(self) -> Mapping[str, Sequence[Place]]:
        """Where the ranks were at the notice, if the job has been silent ever since."""
        return self._silent_at or {}

    def _notice(self, sentence: str) -> Remark:
        settings = self._settings
        sentences = [f"No output for {settings.quiet_notice:g} s: {sentence}", self._complaint]
        if not settings.hang_timeout:
            sentences.append(f"To have such a job ended, set {setting_key('hang_timeout')}")
        return Remark(Topic.SILENCE, ". ".join(filter(None, sentences)), self._hosts[0])

    @property
    def _complaint(self) -> str:
        states = ((host, self._states.get(host, _NO_NEWS)) for host in self._hosts)
        found = (f'{host} only repeats "{s.complaint}"' for host, s in states if s.complaint)
        return next((f"A library on {text}" for text in found), "")

    @property
    def _is_silent(self) -> bool:
        return all(self._states.get(host, _NO_NEWS).is_silent for host in self._hosts)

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
