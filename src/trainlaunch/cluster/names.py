"""Host names, which DNS may learn some time after a job starts."""

from __future__ import annotations

import socket
import threading
from typing import Sequence

from trainlaunch.model.errors import LaunchError


def addresses_of(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, socket.AF_INET, socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in found]


def listed(hosts: Sequence[str]) -> str:
    more = f" and {len(hosts) - 20} more" if len(hosts) > 20 else ""
    return ", ".join(hosts[:20]) + more


class Resolver:
    """Looks every host up in the background, while the code is staged."""

    def __init__(self, hosts: Sequence[str], timeout: float, remedy: str) -> None:
        self._remedy = remedy
        self._unresolved = list(hosts)
        self._timeout = timeout
        self._over = threading.Event()
        if hosts:
            # A timer, not the lookups' own limit: one lookup can block for a long time.
            self._timer = threading.Timer(timeout, self._over.set)
            self._timer.name, self._timer.daemon = "name-deadline", True
            self._timer.start()
            threading.Thread(target=self._resolve, name="names", daemon=True).start()
        else:
            self._over.set()

    def waiting_for(self) -> str:
        return f"the names {listed(self._unresolved)} to resolve" if self._unresolved else ""

    def wait(self) -> None:
        self._over.wait()
        if self._unresolved:
            raise LaunchError(
                f"{listed(self._unresolved)} did not resolve within {self._timeout:g} s "
                f"(join_timeout). Check that they started, and {self._remedy}."
            )

    def cancel(self) -> None:
        self._over.set()

    def _resolve(self) -> None:
        if self._should_retry():
            from retrying import Retrying

            retrying = Retrying(
                retry_on_result=bool, wait_exponential_multiplier=10, wait_exponential_max=1000
            )
            retrying.call(self._should_retry)
        self._timer.cancel()
        self._over.set()

    def _should_retry(self) -> bool:
        for host in self._unresolved:
            if addresses_of(host):
                self._unresolved = [other for other in self._unresolved if other != host]
        return bool(self._unresolved) and not self._over.is_set()
