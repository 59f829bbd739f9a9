"""Ends a local run's processes when the run ends, even if that is by SIGKILL.

The keeper is a process of its own. It reads process ids, and acts when its stdin closes.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import tempfile

import psutil

from trainlaunch.platforms.base import LOOPBACK_VARIABLE
from trainlaunch.system import processes
from trainlaunch.system.helpers import HelperProcess


class Keeper:
    """The run's side of the keeper."""

    def __init__(self) -> None:
        #: Removed at the end. Not in TMPDIR, which on macOS is too long for a socket's path.
        self.directory = tempfile.mkdtemp(prefix="trainlaunch-", dir="/tmp")
        argv = [sys.executable, "-m", __name__, self.directory]
        self._process = HelperProcess(argv)

    def keep(self, pid: int) -> None:
        os.write(self._process.requests.fileno(), b"%d\n" % pid)

    def close(self) -> None:
        self._process.finish()


def _keep(directory: str) -> None:
    kept = []
    for line in sys.stdin:
        # psutil notices if the id goes to another process later.
        with contextlib.suppress(psutil.Error):
            kept.append(psutil.Process(int(line)))
    for process in filter(processes.is_alive, kept):
        family = [process, *processes.descendants(process.pid)]
        processes.send_signal(family, signal.SIGKILL)
        processes.wait_until_gone(family, 1)
    processes.sweep_where(
        lambda variables: variables.get(LOOPBACK_VARIABLE, "").endswith(f":{directory}")
    )
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _keep(sys.argv[1])
