"""Claims a job's name and its ports on this host, so that jobs which share it never meet.

A claim is a socket with an abstract name. Like a port, it belongs to the host's network, needs no
file, and ends with the process.
"""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Sequence

from trainlaunch.model.errors import LaunchError, using

# The first keeps the usual ports. The others stay clear of the link's, and of those that Linux
# gives to outgoing connections.
_SHIFTS = (0, *range(12_000, 24_000, 20))


class Claims:
    """Holds claims until it is closed."""

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()

    def claim_name(self, name: str) -> None:
        """A second job of one name would take the first one's hosts for its own."""
        if not _claim(self._held, name):
            raise LaunchError(
                "The same job is running on this host already. To run it twice, give each run a "
                "--name of its own. To try several hosts on one machine, use --leader localhost."
            )

    def claim_ports(self, usual: Sequence[int]) -> int:
        """Finds a number that, added to each of these ports, gives one that is free."""
        for shift in _SHIFTS:
            with contextlib.ExitStack() as trial:
                ports = [port + shift for port in usual]
                if all(_claim(trial, f"port-{port}") and _is_free(port) for port in ports):
                    self._held.enter_context(trial.pop_all())
                    return shift
        raise LaunchError("This host has no free ports for the job. End some of its other jobs.")

    def close(self) -> None:
        self._held.close()


def _is_free(port: int) -> bool:
    """Whether a server could listen there. A connection that has just closed is no obstacle."""
    try:
        socket.create_server(("", port)).close()
    except (OSError, OverflowError):
        return False
    return True


def make_private_folder(path: str) -> None:
    """Makes a folder that only this user can enter, unless another of the hosts has done so."""
    with using(path, "Remove it."):
        os.makedirs(path, 0o700, exist_ok=True)
        found = os.lstat(path)
    if found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise LaunchError(f"{path} is open to other users. Remove it.")


def _claim(held: contextlib.ExitStack, name: str) -> bool:
    try:
        held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0trainlaunch-claim-{name}")
    except OSError:
        return False
    return True
