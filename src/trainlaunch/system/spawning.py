"""Starts processes and threads.

A process gets a group of its own, which lets us kill its whole family and keeps a ``kill 0`` from
reaching us. It does not lead that group: a leader may not call ``setsid``, and ``setsid(1)`` then
forks and exits 0 whatever happens.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import subprocess
import termios
import threading
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, Sequence

from trainlaunch.model.record import Record

_inherited_file_limit: tuple[int, int] | None = None


@dataclass(frozen=True)
class Inheritance(Record):
    """What a child gets in place of our own, because it is started for another process."""

    cpus: Sequence[int] = ()
    umask: int | None = None
    limits: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    directory: str | None = None
    #: The descriptors of that process's stdout and stderr, if they do not lead to our log.
    streams: Sequence[int] = ()

    @classmethod
    def of_this_process(cls) -> Inheritance:
        # It can only be read by setting it.
        os.umask(umask := os.umask(0o077))
        kinds = (getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_"))
        return cls(
            list(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (),
            umask,
            {kind: resource.getrlimit(kind) for kind in kinds},
            os.getcwd(),
        )

    def apply(self) -> None:
        if self.cpus and hasattr(os, "sched_setaffinity"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, self.cpus)
        if self.umask is not None:
            os.umask(self.umask)
        for kind, limits in self.limits.items():
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(kind, limits)


def raise_file_limit() -> None:
    """Allows us more descriptors, as each rank takes several. Children keep the old limit."""
    global _inherited_file_limit
    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
        _inherited_file_limit = _inherited_file_limit or limits


def spawn(
    argv: Sequence[str], inheritance: Inheritance | None = None, **options: Any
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
        if _inherited_file_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, _inherited_file_limit)
        if inheritance:
            inheritance.apply()

    try:
        process = subprocess.Popen(argv, preexec_fn=prepare, **options)
    finally:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(leader, 0)
    return process, leader


def run_beside(name: str, work: Callable[[], None]) -> None:
    """Runs work in a new thread, or in the caller's if the script has used them all up."""
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:
        work()
