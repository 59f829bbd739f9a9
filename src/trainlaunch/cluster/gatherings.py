"""Two questions that the coordinator asks every host, and its wait for the answers. Pure."""

from __future__ import annotations

import math
from typing import Collection

from trainlaunch.cluster import messages as m

#: A host that has not answered by now is frozen or cut off.
ANSWER_SECONDS = 1.25
#: A rank may be waiting meanwhile, but ranks that stop at different calls would lose their work.
COUNT_SECONDS = 10


class Writers:
    """Holds a failure's verdict back while any host is still writing a checkpoint.

    One host's kill would end the others' saves too, through MPI or through the platform.
    """

    def __init__(self, grace: float) -> None:
        self._grace = grace
        #: When the verdict was due.
        self.asked_at = math.inf
        self._is_writing: dict[str, bool] = {}

    def ask(self, now: float) -> list[m.ToHosts]:
        if self.asked_at < math.inf or not self._grace:
            return []
        self.asked_at = now
        return [m.FinishWrites()]

    def hear(self, host: str, message: m.Writing) -> None:
        self._is_writing[host] = message.is_writing

    def are_done(self, hosts: Collection[str], now: float) -> bool:
        waited = now - self.asked_at
        is_late = waited >= ANSWER_SECONDS
        is_busy = any(self._is_writing.get(host, not is_late) for host in hosts)
        return not (self._grace and is_busy) or waited >= self._grace + 2 * ANSWER_SECONDS


class LastCall:
    """Chooses, for each group of ranks, the call of ``should_stop`` that none has passed yet."""

    def __init__(self) -> None:
        self._counts: dict[str, m.CallsCounted] = {}
        self._deadline = math.inf
        self._has_chosen = False

    def hear(self, host: str, message: m.CallsCounted, now: float) -> None:
        self._counts[host] = message
        self._deadline = min(self._deadline, now + COUNT_SECONDS)

    def choose(self, awaited: Collection[str], now: float) -> list[m.ToHosts]:
        """``awaited`` are the hosts that may still have something to count."""
        if self._has_chosen or not self._counts:
            return []
        groups: dict[str, m.Calls] = {}
        for own in (own for counted in self._counts.values() for own in counted.groups):
            others = groups.get(own.group, own.replace(calls=0, members=0))
            calls, members = max(own.calls + 1, others.calls), own.members + others.members
            groups[own.group] = own.replace(calls=calls, members=members)
        has_all = all(group.members >= group.size > 0 for group in groups.values())
        self._has_chosen = self._counts.keys() >= set(awaited) or has_all or now >= self._deadline
        return [m.StopAt(tuple(groups.values()))] if self._has_chosen else []
