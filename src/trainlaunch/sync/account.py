"""The launcher's own account of the uploads, which can name the losses without the helper."""

from __future__ import annotations

import logging
import time
from typing import Any

from trainlaunch.sync.files import Ledger, walk
from trainlaunch.sync.reports import Report

log = logging.getLogger("trainlaunch")

_MOST_LISTED = 1000
_MOST_VANISHED_LISTED = 20
_SECONDS_BETWEEN_WARNINGS = 60


class Account:
    def __init__(self, directory: str, prefix: str) -> None:
        self._directory, self._prefix = directory, prefix
        self.ledger = Ledger(directory, {})
        self.last_progress = time.monotonic()
        self._reasons: dict[str, str] = {}
        self._vanished: list[str] = []
        self._vanished_count = 0
        self._quiet_until = float("-inf")

    def enter(self, kind: Report, *details: Any) -> None:
        if kind is Report.UPLOADED:
            name, receipt = details
            self.ledger.record(name, receipt)
            self._reasons.pop(name, None)
        elif kind is Report.FAILED:
            self._enter_failure(*details)
        elif kind is Report.VANISHED:
            self._enter_vanished(*details)
        elif kind is Report.NOTICE:
            log.info("%s", *details)
        if kind in (Report.UPLOADED, Report.PROGRESS):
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
