"""Notices when this host's tasks stop printing, and looks into them."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
import time
from typing import Callable

from trainlaunch.cluster.messages import Quiet, Stacks
from trainlaunch.host.control_socket import Call
from trainlaunch.model.settings import Settings

log = logging.getLogger("trainlaunch")

# Each holds a descriptor and a thread of ours.
_MOST_PYTHONS = 256


class Silence:
    def __init__(self, settings: Settings, job: str, mask: Callable[[str], str]) -> None:
        self._settings = settings
        self._job = job
        self._mask = mask
        self._pythons: dict[object, Call] = {}
        self._last_output = self._noticed = float("inf")
        self._quiet = False

    def heard(self) -> None:
        """A task has started or printed. Safe in any thread."""
        self._last_output = self._noticed = time.monotonic()

    def check(self, *, running: bool) -> Quiet | None:
        """What the coordinator must hear, if anything."""
        now, notice, limit = (
            time.monotonic(),
            self._settings.quiet_notice,
            self._settings.hang_timeout,
        )
        if running and notice and now - self._noticed >= notice:
            self._noticed = now
            threading.Thread(
                target=self._notice, args=[now - self._last_output], daemon=True
            ).start()
        quiet = bool(limit) and now - self._last_output >= limit
        changed, self._quiet = quiet != self._quiet, quiet
        return Quiet(quiet) if changed else None

    def add_python(self, call: Call) -> None:
        if len(self._pythons) < _MOST_PYTHONS:
            self._pythons[call.connection] = call
        else:
            with contextlib.suppress(OSError):
                call.connection.shutdown(socket.SHUT_RDWR)

    def remove_python(self, call: Call) -> None:
        self._pythons.pop(call.connection, None)

    def forget(self, pid: int) -> None:
        """Its work is over, so its stack tells nothing about a hang."""
        self._pythons = {k: call for k, call in self._pythons.items() if call.request["pid"] != pid}

    def ranks(self) -> list[int]:
        """The process ids of the Pythons that have a rank."""
        return [call.request["pid"] for call in self._pythons.values() if call.request["rank"]]

    def inspect(self, then: Callable[[Stacks], None]) -> None:
        from trainlaunch.diagnosis import stacks

        pythons = list(self._pythons.values())
        threading.Thread(
            target=lambda: then(Stacks(tuple(stacks.inspect(pythons, self._mask)))), daemon=True
        ).start()

    def _notice(self, seconds: float) -> None:
        from trainlaunch.system import processes

        cores, memory = processes.usage(processes.marked(self._job))
        log.info(
            "No output for %d s. The job's processes here use %d%% of a core and %d MB of memory",
            seconds,
            100 * cores,
            memory / 1e6,
        )
