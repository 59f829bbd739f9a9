"""Plays SageMaker's part while the hosts run: stops, lost hosts, and the kill after a stop."""

from __future__ import annotations

import logging
import signal
import time
from typing import Sequence

from trainlaunch.local.hosts import Host
from trainlaunch.system import signals

log = logging.getLogger("trainlaunch")

_KILL_SECONDS = 120


class Platform:
    def __init__(self, stop_after: float | None, kills: Sequence[tuple[str, float]]) -> None:
        #: How long each host ran, in the order in which they ended.
        self.seconds: dict[str, float] = {}
        self.killed: list[str] = []
        self.interrupted = False
        self._stop_after = stop_after
        self._kills = dict(kills)
        self._requests: list[int] = []
        self._stopped_at: float | None = None
        for number in (*signals.SIGNALS, signals.INSPECT):
            signal.signal(number, lambda number, _: self._requests.append(number))

    def watch(self, hosts: Sequence[Host]) -> None:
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
            if failed and now - min(failed) > 1 and self._stopped_at is None:
                self._stopped_at = now
            if self._stopped_at is not None:
                overdue = now - self._stopped_at >= _KILL_SECONDS
                # Repeated, because a PID 1 that is still starting drops signals.
                for host in running:
                    host.signal(signal.SIGKILL if overdue else signal.SIGTERM)
            time.sleep(0.05)

    def _obey(self, running: Sequence[Host], now: float) -> None:
        while self._requests:
            if self._requests.pop(0) == signals.INSPECT:
                for host in running:
                    host.signal(signals.INSPECT)
            elif self._stopped_at is None:
                log.info("Stopping the job. Ctrl-C again kills it")
                self.interrupted = True
                self._stopped_at = now
            else:
                self._stopped_at = now - _KILL_SECONDS

    def _rehearse(self, running: Sequence[Host], now: float) -> None:
        for host in running:
            if now - host.began >= self._kills.get(host.name, float("inf")):
                log.info("Killing %s (--kill-host)", host.name)
                self.killed.append(host.name)
                del self._kills[host.name]
            if host.name in self.killed:
                host.signal(signal.SIGKILL)
        if self._stop_after is not None and now - running[0].began >= self._stop_after:
            log.info("Stopping the job (--stop-after)")
            self.interrupted = True
            self._stop_after, self._stopped_at = None, self._stopped_at or now
