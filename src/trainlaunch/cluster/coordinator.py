"""The one rule: a job succeeds when every host is done, and fails as soon as one fails or is lost.

Pure: time comes in as an argument, and what every host must hear goes out as a result.
"""

from __future__ import annotations

import signal
from typing import Sequence

from trainlaunch.cluster.messages import (
    Cleared,
    Done,
    Failed,
    Inspect,
    Message,
    Note,
    Offer,
    Quiet,
    Ready,
    Restart,
    Saved,
    Stacks,
    Start,
    Stop,
    Suspect,
    Verdict,
)
from trainlaunch.cluster.watchdog import Watchdog
from trainlaunch.model.outcome import CERTAIN, VICTIM, Failure, Outcome
from trainlaunch.model.settings import Settings

# How long a report that looks like an echo waits for its cause to come in.
DOUBT_SECONDS = 1.5
# Hosts kill their own tasks when the grace ends. This is their time to say so.
REPORT_SECONDS = 3
# A script that outlives a rank's exception by this long has dealt with it.
SUSPECT_SECONDS = 30


class Coordinator:
    def __init__(self, hosts: Sequence[str], settings: Settings, *, started: bool = False) -> None:
        self.stopping = False
        self.verdict: Outcome | None = None
        self._hosts = hosts
        self._settings = settings
        self._lost: set[str] = set()
        self._stop_signal = self._ranks = self._world_size = 0
        self._saved: dict[str, int] = {}
        self._all_saved = False
        self._restart: Restart | None = None
        #: Hosts that are still ending the failed attempt. What they report of it is stale.
        self._clearing: set[str] = set()
        self._begin_attempt(started=started)

    def _begin_attempt(self, *, started: bool = False) -> None:
        self.ready: dict[str, Ready] = {}
        self.started = started
        self._busy = set(self._hosts)
        self._cause: Failure | None = None
        self._suspect: tuple[Failure, float] | None = None
        self._deadline = float("inf")
        self._watchdog = Watchdog(self._hosts, self._settings.hang_timeout)

    @property
    def doubting(self) -> bool:
        return self._cause is not None and not self.stopping

    def awaited(self) -> list[str]:
        if self.started:
            return [host for host in self._hosts if host in self._busy]
        return [host for host in self._hosts if host not in self.ready]

    def receive(self, host: str, message: Message, now: float) -> list[Message]:
        if self.verdict:
            return []
        news: list[Message] = []
        if host in self._clearing and not isinstance(message, Stop):
            if isinstance(message, Cleared):
                self._clearing.remove(host)
                news += [] if self._clearing else [message]
        elif isinstance(message, (Quiet, Inspect, Stacks)):
            news += self._watchdog.receive(host, message, now)
        elif isinstance(message, Offer) and host == self._hosts[0]:
            news.append(message)
        elif isinstance(message, Ready):
            self.ready[host] = message
            if len(self.ready) == len(self._hosts) and not (
                self.started or self.stopping or self._cause
            ):
                self.started = True
                news.append(Start())
        elif isinstance(message, Stop) and not self.stopping:
            self.stopping, self._stop_signal = True, message.signal
            # A host with no task of its own said so long ago, but its ranks may be running.
            self._busy = set(self._hosts) - self._lost
            self._deadline = now + self._settings.stop_grace + REPORT_SECONDS
            news.append(message)
        elif isinstance(message, Done) and self.started and message.stopping == self.stopping:
            if host in self._busy:
                self._ranks += message.ranks
                self._world_size = max(self._world_size, message.world_size)
            self._busy.discard(host)
        elif isinstance(message, Failed):
            self._record(self._behind(message.failure, now), now)
        elif isinstance(message, Suspect):
            if not message.failure:
                self._suspect = None
            elif message.failure.doubt < VICTIM and not self._recent_suspect(now):
                self._suspect = message.failure, now
        elif isinstance(message, Saved):
            self._saved[host] = message.ranks
        if self._saved and not self._all_saved and {*self._saved, *self._lost} >= {*self._hosts}:
            self._all_saved = True
            news.append(Saved(sum(self._saved.values())))
        return news + self.tick(now)

    def lose(self, failure: Failure, now: float) -> list[Message]:
        """The host that the failure names will say nothing more."""
        self._lost.add(failure.host)
        self._busy.discard(failure.host)
        self._clearing.discard(failure.host)
        return self.receive(failure.host, Failed(failure), now)

    def tick(self, now: float) -> list[Message]:
        if self.verdict:
            return []
        finding = self._watchdog.tick(now)
        if isinstance(finding, Note):
            return [finding, *self.tick(now)]
        if finding and self.started and self._busy and not (self.stopping or self._cause):
            self._cause = finding.failure
            stop = self.receive(self._hosts[0], Stop(int(signal.SIGTERM)), now)
            return [Note(f"The job hangs: {finding.failure.summary}"), *stop]
        if now >= self._deadline and self._busy and not self._cause:
            self._cause = Failure(self.awaited()[0], "did not finish within stop_grace")
        # During a stop one rank's failure must not cut another's checkpoint short.
        saving = self.stopping and self.started
        settled = self._cause is not None and self._cause.doubt == CERTAIN and not saving
        # The hosts that a victim waits on are not done, so this cannot cut the doubt short.
        if not (settled or not self._busy or now >= self._deadline):
            return []
        if not self._cause and self._ranks < self._world_size:
            summary = "stopped before every rank had started, or restarted after a failure"
            self._cause = Failure(self._hosts[0], summary, exit_code=128 + self._stop_signal)
        if self._cause and self._may_restart(self._cause):
            self._restart = Restart(self._restarts + 1, self._cause)
            self._clearing = set(self._hosts)
            self._begin_attempt()
            return [self._restart]
        if self._restart and self.stopping and not self.started:
            # The stop has only kept the failure from being mended.
            self._cause = self._restart.cause
        self.verdict = Outcome(self._cause, self.stopping)
        return [Verdict(self.verdict)]

    @property
    def _restarts(self) -> int:
        return self._restart.number if self._restart else 0

    def _may_restart(self, cause: Failure) -> bool:
        retriable = self.started and cause.phase == "run" and not (self.stopping or self._lost)
        return retriable and self._restarts < self._settings.max_restarts

    def _behind(self, failure: Failure, now: float) -> Failure:
        suspect = self._recent_suspect(now)
        if not suspect or failure.phase != "run" or failure == suspect:
            return failure
        return suspect.replace(details=f"{suspect.details}\nThen {failure.reason}".lstrip("\n"))

    def _recent_suspect(self, now: float) -> Failure | None:
        failure, since = self._suspect or (None, now)
        return failure if now - since < SUSPECT_SECONDS else None

    def _record(self, failure: Failure, now: float) -> None:
        if self._cause is None or failure.doubt < self._cause.doubt:
            self._cause = failure
        if not self.stopping:
            self._deadline = min(self._deadline, now + DOUBT_SECONDS)
