"""A follower's side of a loose tie: who answers its host, the leader or the host itself. Pure.

Hosts with no distribution are tied loosely. They share a failure's cause, a stop and restarts for
as long as they can reach the leader. A host that cannot goes on alone, with a coordinator of its
own, and is none the worse for it.
"""

from __future__ import annotations

from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import Coordinator
from trainlaunch.model.outcome import Failure
from trainlaunch.model.platform import Conventions
from trainlaunch.model.settings import Settings

_NOT_REPEATED = (m.EndedWell, m.Profile, m.Quiet, m.RankDying, m.StacksRequested)


class Fallback:
    """Follows what the leader has been told and has said, so that it can take its place."""

    def __init__(
        self, host: str, settings: Settings, conventions: Conventions | None = None
    ) -> None:
        self._host, self._settings, self._conventions = host, settings, conventions
        self._own: Coordinator | None = None
        self._restart: m.Restart | None = None
        self._is_cleared = True
        self._has_leader_left = False
        #: What the host has said in this attempt.
        self._said: list[m.ToCoordinator] = []

    @property
    def is_alone(self) -> bool:
        return self._own is not None

    @property
    def awaits_answer(self) -> bool:
        """Whether the host cannot go on until a coordinator has spoken."""
        is_ending = any(isinstance(message, (m.Failed, m.StopRequested)) for message in self._said)
        return is_ending or not self._is_cleared

    def said(self, message: m.ToCoordinator, now: float) -> list[m.ToHosts]:
        if self._own:
            return self._own.receive(self._host, message, now)
        if not isinstance(message, _NOT_REPEATED):
            self._said.append(message)
        if isinstance(message, m.Retried):
            self._said = [
                old for old in self._said if not isinstance(old, (m.Suspected, m.Retried))
            ]
        return []

    def heard(self, message: m.ToHosts) -> list[m.ToHosts]:
        """Gives the message back, if it is for this host."""
        if isinstance(message, m.Restart):
            self._restart, self._is_cleared = message, False
            self._said = [old for old in self._said if isinstance(old, m.StopRequested)]
        elif isinstance(message, m.AllCleared):
            if self._is_cleared:
                # It has joined in the middle of the others' restart.
                return []
            self._is_cleared = True
            self._said = [old for old in self._said if not isinstance(old, m.Cleared)]
        self._has_leader_left |= isinstance(message, m.LeaderDone)
        return [message]

    def go_alone(self, lost: Failure | None, now: float) -> list[m.ToHosts]:
        """``lost`` says how the leader was lost, if it had ever been reached."""
        own = self._own = Coordinator(
            [self._host], self._settings, self._conventions, is_loose=True
        )
        if lost:
            own.admit(lost.host)
        own.take_over(self._restart, is_cleared=self._is_cleared)
        news = []
        if lost:
            if self._has_leader_left:
                own.receive(lost.host, m.Done(False), now)
            news = own.lose(lost, now)
        return news + [new for said in self._said for new in own.receive(self._host, said, now)]

    def tick(self, now: float) -> list[m.ToHosts]:
        return self._own.tick(now) if self._own else []
