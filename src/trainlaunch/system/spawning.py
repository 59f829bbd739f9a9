"""Starts a process in a group of its own that it does not lead.

The group lets us kill its whole family, and keeps a ``kill 0`` from reaching us. But the leader of
a group may not call ``setsid``, and ``setsid(1)`` then forks and exits 0 whatever happens.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import subprocess
import termios
from typing import Any, Sequence

_inherited_file_limit: tuple[int, int] | None = None


def raise_file_limit() -> None:
    """Each rank takes several of our descriptors. Children get the limit that we were given."""
    global _inherited_file_limit
    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
        _inherited_file_limit = _inherited_file_limit or limits


def spawn(
    argv: Sequence[str], cpus: Sequence[int] = (), **options: Any
) -> tuple[subprocess.Popen[bytes], int]:
    """Takes Popen's options. Returns the process and the id of its group."""
    # It exits at once, but its group lasts until it is reaped.
    leader = os.posix_spawn("/bin/sh", ["sh", "-c", ""], {}, setpgroup=0)

    def prepare() -> None:
        try:
            os.setpgid(0, leader)
        except PermissionError:
            # Our caller ignores SIGCHLD, so the leader is gone.
            os.setpgid(0, 0)
        # Or reading the terminal, as a debugger does, would suspend it.
        with contextlib.suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
            fcntl.ioctl(terminal, termios.TIOCNOTTY)
        if cpus and hasattr(os, "sched_setaffinity"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, cpus)
        if _inherited_file_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, _inherited_file_limit)

    try:
        process = subprocess.Popen(argv, preexec_fn=prepare, **options)
    finally:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(leader, 0)
    return process, leader
