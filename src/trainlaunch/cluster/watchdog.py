"""The coordinator's part in finding a hang, and in showing the stacks on request. Pure."""

from __future__ import annotations

from typing import Sequence

from trainlaunch.cluster.messages import Inspect, Note, Quiet, Stacks, StacksRequested, ToHosts
from trainlaunch.diagnosis.places import summarise
from trainlaunch.model.outcome import Failure

ANSWER_SECONDS = 5


class Watchdog:
    def __init__(self, hosts: Sequence[str], hang_timeout: float) -> None:
        self._hosts = hosts
        self._hang_timeout = hang_timeout
        self._quiet: set[str] = set()
        self._answers: dict[str, Stacks] = {}
        self._deadline: float | None = None

    def receive(
        self, host: str, message: Quiet | StacksRequested | Stacks, now: float
    ) -> list[ToHosts]:
        if isinstance(message, Stacks):
            self._answers[host] = message
            return []
        if isinstance(message, Quiet):
            (self._quiet.add if message.quiet else self._quiet.discard)(host)
        if self._deadline is None and (isinstance(message, StacksRequested) or self._all_quiet):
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
        if not self._all_quiet:
            return Note(f"Stacks: {sentence}")
        summary = f"no output for {self._hang_timeout:g} s (hang_timeout): {sentence}"
        return Failure(self._hosts[0], summary, details)

    @property
    def _all_quiet(self) -> bool:
        return len(self._quiet) == len(self._hosts)
