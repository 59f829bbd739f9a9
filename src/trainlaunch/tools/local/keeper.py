"""Ends a local run's processes when the run ends, even if that is by SIGKILL.

The keeper is a process of its own. It reads process ids, and acts when its stdin closes.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import psutil

from trainlaunch.platforms.base import LOOPBACK_VARIABLE
from trainlaunch.system import processes


class Keeper:
    def __init__(self) -> None:
        #: Removed at the end. Not in TMPDIR, which on macOS is too long for a socket's path.
        self.directory = tempfile.mkdtemp(prefix="trainlaunch-", dir="/tmp")
        argv = [sys.executable, "-m", __name__, self.directory]
        self._process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, cwd="/", start_new_session=True
        )

    def keep(self, pid: int) -> None:
        assert self._process.stdin
        os.write(self._process.stdin.fileno(), b"%d\n" % pid)

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.communicate()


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
