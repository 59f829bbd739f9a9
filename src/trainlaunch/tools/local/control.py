"""Plays SageMaker's part while the hosts run: stops, lost hosts, and the kill after a stop."""

from __future__ import annotations

import logging
import signal
import time
from typing import Sequence

from trainlaunch.platforms.sagemaker.toolkit import SECONDS_UNTIL_KILL
from trainlaunch.system import signals
from trainlaunch.tools.local.hosts import RunningHost
from trainlaunch.tools.local.logs import Trigger

log = logging.getLogger("trainlaunch")

# A wrapper such as timeout passes on the Ctrl-C that the terminal has sent us too.
_ECHO_SECONDS = 0.5


class Controller:
    """Plays SageMaker's part while the hosts run: stops them, and kills those that are late."""

    def __init__(
        self,
        stop_after: float | None,
        kills: Sequence[tuple[str, float]],
        stop_on: str | None,
        kills_on: Sequence[tuple[str, str]],
    ) -> None:
        #: How long each host ran, in the order in which they ended.
        self.seconds: dict[str, float] = {}
        #: What killed each, such as an option.
        self.killed: dict[str, str] = {}
        #: Why the job fails through no fault of a host's.
        self.fault = ""
        self.interrupted = False
        self._stop_after = stop_after
        self._kills = dict(kills)
        self._stop_on = None if stop_on is None else Trigger(stop_on)
        self._kills_on = [(name, Trigger(pattern)) for name, pattern in kills_on]
        #: They wait for a line of any host's log.
        self.triggers = [*filter(None, [self._stop_on]), *(t for _, t in self._kills_on)]
        self._requests: list[int] = []
        self._stopped_at: float | None = None
        self._asked_at: float | None = None
        for number in (*signals.USUAL_STOPS, signals.INSPECT):
            signal.signal(number, lambda number, _: self._requests.append(number))

    def fail(self, fault: str) -> None:
        """Fails the run. Any thread may call it."""
        self.fault = self.fault or fault

    def watch(self, hosts: Sequence[RunningHost]) -> None:
        """Returns when every host has ended."""
        while True:
            now = time.monotonic()
            for host in hosts:
                if host.process.poll() is not None:
                    self.seconds.setdefault(host.name, now - host.began)
            running = [host for host in hosts if host.name not in self.seconds]
            if not running:
                return
            self._obey(running, now)
            self._rehearse(running, now)
            # On SageMaker, one host's failure stops the others. Tied ones end by themselves first.
            failed = [
                h.began + self.seconds[h.name]
                for h in hosts
                if h.name in self.seconds and h.process.returncode
            ]
            has_failed = self.fault or (failed and now - min(failed) > 1)
            if has_failed and self._stopped_at is None:
                self._stopped_at = now
            if self._stopped_at is not None:
                overdue = now - self._stopped_at >= SECONDS_UNTIL_KILL
                for host in running if overdue and not failed else ():
                    self._kill(host.name, f"{SECONDS_UNTIL_KILL} s after the stop")
                # Repeated, because a PID 1 that is still starting drops signals.
                for host in running:
                    host.signal(signal.SIGKILL if overdue else signal.SIGTERM)
            time.sleep(0.05)

    def _obey(self, running: Sequence[RunningHost], now: float) -> None:
        while self._requests:
            if self._requests.pop(0) == signals.INSPECT:
                for host in running:
                    host.signal(signals.INSPECT)
            elif self._asked_at is None:
                log.info("Stopping the job. Ctrl-C again kills it")
                self.interrupted = True
                self._asked_at, self._stopped_at = now, self._stopped_at or now
            elif now - self._asked_at > _ECHO_SECONDS:
                for host in running:
                    self._kill(host.name, "a second Ctrl-C")

    def _rehearse(self, running: Sequence[RunningHost], now: float) -> None:
        for host in running:
            if now - host.began >= self._kills.get(host.name, float("inf")):
                self._kill(host.name, "--kill-host")
            if any(name == host.name and trigger.has_matched for name, trigger in self._kills_on):
                self._kill(host.name, "--kill-host-on")
            if host.name in self.killed:
                host.signal(signal.SIGKILL)
        if self._stop_after is not None and now - running[0].began >= self._stop_after:
            self._stop("--stop-after", now)
        if self._stop_on and self._stop_on.has_matched:
            self._stop("--stop-on", now)

    def _kill(self, name: str, option: str) -> None:
        if name not in self.killed:
            log.info("Killing %s (%s)", name, option)
            self.killed[name] = option

    def _stop(self, option: str, now: float) -> None:
        log.info("Stopping the job (%s)", option)
        self.interrupted = True
        self._stop_after = self._stop_on = None
        self._stopped_at = self._stopped_at or now
