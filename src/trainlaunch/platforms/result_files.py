"""``output/success`` and ``output/failure``."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Callable

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Failure, Kind

log = logging.getLogger("trainlaunch")

_RESERVE = 16384


class ResultFiles:
    def __init__(self, output_dir: str) -> None:
        self._directory = output_dir
        self._success = os.path.join(output_dir, "success")
        self._failure = os.path.join(output_dir, "failure")
        self._reserve: int | None = None
        self.succeeded = False

    def prepare(self) -> None:
        """Forget an earlier run, and set room aside so that a full disk can still be reported."""
        try:
            os.makedirs(self._directory, exist_ok=True)
            for stale in (self._success, self._failure):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(stale)
            path = os.path.join(self._directory, f".reserve-{os.urandom(4).hex()}")
            self._reserve = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(path)
            os.write(self._reserve, bytes(_RESERVE))
        except OSError as error:
            raise self._unwritable(error) from error

    def own_reason(self) -> str:
        """What the script has written to the failure file."""
        try:
            with open(self._failure, encoding="utf-8", errors="replace", newline="") as file:
                text = file.read(1 << 20)
        except OSError:
            return ""
        return text if text.strip() else ""

    def forget_failure(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._failure)

    def write_success(self) -> None:
        try:
            self._write(self._success, "")
            self.succeeded = True
        except OSError as error:
            raise self._unwritable(error) from error

    def write_failure(self, cause: Failure, host: str, mask: Callable[[str], str] = str) -> None:
        # Outside a job there is no folder to report in, and we must not make one.
        if not os.path.isdir(os.path.dirname(self._directory)):
            return
        own = self.own_reason()
        if own and cause.host == host and cause.kind is Kind.OWN_REASON:
            text = mask(own)
        elif mask(own).strip() in cause.reason:
            text = cause.reason
        else:
            text = f"{cause.reason}\n{mask(own)}"
        with contextlib.suppress(OSError):
            os.unlink(self._success)
        try:
            if text != own:
                self._write(self._failure, text)
        except OSError as error:
            log.error("%s", self._unwritable(error))

    def _write(self, path: str, text: str) -> None:
        if self._reserve is not None:
            os.close(self._reserve)
            self._reserve = None
        os.makedirs(self._directory, exist_ok=True)
        with open(path, "w", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)

    def _unwritable(self, error: OSError) -> LaunchError:
        return LaunchError(
            f"Cannot write to {self._directory}: {error.strerror}. "
            "Make that folder writable, or give the job a larger volume."
        )
