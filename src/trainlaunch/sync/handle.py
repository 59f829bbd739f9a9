"""The launcher's side of a sync: its hold on the uploader, its account, and the last sweep."""

from __future__ import annotations

import atexit
import logging
import math
import os
import pickle
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, Callable

from trainlaunch.model.record import Record
from trainlaunch.sync.files import Ledger, Notice, Target, walk
from trainlaunch.system.helpers import HelperProcess, Supervisor

log = logging.getLogger("trainlaunch")

_DEATHS_IN_SWEEP = 3

UPLOADER = (sys.executable, "-m", "trainlaunch.sync.uploader")

_MOST_LISTED = 1000
_MOST_VANISHED_LISTED = 20
_SECONDS_BETWEEN_WARNINGS = 60


@dataclass(frozen=True)
class _Limits(Record):
    """The seconds that the last sweep may take: without progress, and in all."""

    stalled: float
    total: float


_AFTER_SUCCESS = _Limits(stalled=60, total=1800)
_OTHERWISE = _Limits(stalled=20, total=600)
# After a stop, the losses must be listed before the platform kills the host.
_SECONDS_TO_LIST, _SHORTEST_SWEEP = 4, 5
_TICK = 0.05


def start_sync(
    output_dir: str,
    destination: str,
    job: str | None,
    region: str | None,
    endpoint: str | None = None,
) -> Sync | None:
    """Starts the sync. Gives None if the folder exists already: then the platform syncs it."""
    directory = os.path.join(output_dir, "intermediate")
    if os.path.exists(directory):
        return None
    prefix = "/".join(filter(None, (destination.rstrip("/"), job, "output/intermediate")))
    os.makedirs(directory)
    if not destination.startswith("s3://"):
        log.warning("Intermediate output is not uploaded: %s is not an S3 address", destination)
        return None
    return Sync(Target(os.path.abspath(directory), prefix, region, endpoint))


class Sync:
    """A running sync."""

    def __init__(self, target: Target) -> None:
        output_dir = os.path.dirname(target.directory)
        self._results = [os.path.join(output_dir, name) for name in ("success", "failure")]
        self._account = Account(target.directory, target.prefix)
        self._helper = Uploader(target, self._account)
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._sweep_began: float | None = None
        self._ended = False
        atexit.register(self._finish_at_exit)

    def join(self, timeout: float | None = None) -> None:
        """Returns once ``success`` or ``failure`` exists, and the last sweep is over."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self._sweep_began is None and not any(map(os.path.exists, self._results)):
            if time.monotonic() >= deadline:
                return
            time.sleep(_TICK)
        while not self._advance(_AFTER_SUCCESS, math.inf) and time.monotonic() < deadline:
            self._helper.wait(_TICK)

    def finish(
        self,
        *,
        succeeded: bool,
        stopped_at: Callable[[], float | None] = lambda: None,
        seconds_until_kill: float = math.inf,
    ) -> None:
        """Uploads what is left, within a deadline, and logs what could not be uploaded."""

        def killed_at() -> float:
            return math.inf if (stop := stopped_at()) is None else stop + seconds_until_kill

        while not self._advance(_AFTER_SUCCESS if succeeded else _OTHERWISE, killed_at()):
            self._helper.wait(_TICK)

    def _finish_at_exit(self) -> None:
        """The helper ends with us, even if a library's caller never joins it."""
        if os.getpid() == self._owner:
            self.finish(succeeded=False)

    def _advance(self, limits: _Limits, killed_at: float) -> bool:
        """Starts, checks or ends the sweep, and says whether it is over."""
        with self._lock:
            if self._ended:
                return True
            if self._sweep_began is None:
                self._sweep_began = time.monotonic()
                self._helper.sweep()
            if self._helper.wait(0):
                death = self._helper.death
                self._end(f"the uploader died: {death}" if death else "it was still being written")
            elif overdue := self._overdue(self._sweep_began, limits, killed_at):
                log.warning("Giving up on intermediate output: %s", overdue)
                self._end(overdue)
            return self._ended

    def _overdue(self, began: float, limits: _Limits, killed_at: float) -> str | None:
        now = time.monotonic()
        if now - max(began, self._account.last_progress) > limits.stalled:
            return f"no upload succeeded for {limits.stalled} s"
        if now - began > limits.total:
            return f"the {limits.total} s for the last uploads ran out"
        if now > max(killed_at - _SECONDS_TO_LIST, began + _SHORTEST_SWEEP):
            return "the stop's time ran out"
        return None

    def _end(self, default_reason: str) -> None:
        self._ended = True
        atexit.unregister(self._finish_at_exit)
        self._helper.close()
        self._account.close(default_reason)


class Uploader:
    """The launcher's side of the uploader process, which passes its reports to the account."""

    def __init__(self, target: Target, account: Account) -> None:
        self._target, self._account = target, account
        # Nobody reads the byte that asks for the sweep, so a restarted process sees it too.
        self._sweep_reader, self._sweep_writer = os.pipe()
        self._deaths_in_sweep = 0
        argv = [*UPLOADER, str(os.getpid()), str(self._sweep_reader)]
        self._supervisor = Supervisor(
            "the uploader of intermediate output",
            lambda: HelperProcess(argv, descriptors=[self._sweep_reader]),
            self._talk,
            self._should_restart,
        )
        self._supervisor.start()

    @property
    def death(self) -> str | None:
        """Why the latest process ended without completing the sweep."""
        return self._supervisor.death

    def sweep(self) -> None:
        """Asks it to upload what is left, and end."""
        os.write(self._sweep_writer, b".")
        self._supervisor.hurry.set()

    def wait(self, seconds: float) -> bool:
        return self._supervisor.wait(seconds)

    def close(self) -> None:
        self._supervisor.close()
        os.close(self._sweep_reader)
        os.close(self._sweep_writer)

    def _should_restart(self) -> bool:
        self._deaths_in_sweep += self._supervisor.hurry.is_set()
        return self._deaths_in_sweep < _DEATHS_IN_SWEEP

    def _talk(self, process: HelperProcess) -> str | None:
        pickle.dump((self._target, self._account.ledger.receipts), process.requests)
        process.requests.flush()
        while True:
            try:
                kind, *details = pickle.load(process.answers)
            except pickle.UnpicklingError as error:
                raise EOFError from error
            if kind is Notice.ENDED:
                return str(details[0]) if details else None
            self._account.enter(kind, *details)


class Account:
    """The launcher's own record of the uploads, which can name the losses without the uploader."""

    def __init__(self, directory: str, prefix: str) -> None:
        self._directory, self._prefix = directory, prefix
        self.ledger = Ledger(directory, {})
        self.last_progress = time.monotonic()
        self._reasons: dict[str, str] = {}
        self._vanished: list[str] = []
        self._vanished_count = 0
        self._quiet_until = float("-inf")

    def enter(self, kind: Notice, *details: Any) -> None:
        if kind is Notice.UPLOADED:
            name, receipt = details
            self.ledger.record(name, receipt)
            self._reasons.pop(name, None)
        elif kind is Notice.FAILED:
            self._enter_failure(*details)
        elif kind is Notice.VANISHED:
            self._enter_vanished(*details)
        elif kind is Notice.NOTICE:
            log.info("%s", *details)
        if kind in (Notice.UPLOADED, Notice.PROGRESS):
            self.last_progress = time.monotonic()

    def close(self, default_reason: str) -> None:
        """``default_reason`` stands for each file that has met no error of its own."""
        if self._vanished:
            log.warning(
                "Intermediate output was deleted or moved before it could be uploaded, %s",
                _listing([_printable(name) for name in self._vanished], self._vanished_count),
            )
        if missing := self._missing(default_reason):
            log.error(
                "Intermediate output was NOT UPLOADED to %s, %s",
                self._prefix,
                _listing(missing[:_MOST_LISTED], len(missing)),
            )

    def _enter_failure(self, name: str, reason: str) -> None:
        self.ledger.forget(name)
        self._reasons[name] = reason
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("Cannot upload the intermediate file %s yet: %s", _printable(name), reason)

    def _enter_vanished(self, name: str) -> None:
        self._reasons.pop(name, None)
        self._vanished_count += 1
        if len(self._vanished) < _MOST_VANISHED_LISTED:
            self._vanished.append(name)

    def _missing(self, default_reason: str) -> list[str]:
        missing: dict[str, str] = {}
        for name, version in walk(self._directory, on_error=missing.__setitem__):
            if not self.ledger.holds(name, version):
                missing[name] = self._reasons.get(name, default_reason)
        return [f"{_printable(name)}: {missing[name]}" for name in sorted(missing)]


def _listing(lines: list[str], total: int) -> str:
    rest = [f"and {total - len(lines)} more"] if total > len(lines) else []
    return "\n  ".join([f"{total} {'file' if total == 1 else 'files'}:", *lines, *rest])


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
