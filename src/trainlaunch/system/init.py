"""The init process: forwards stops, reaps orphans, and lets nothing outlive the launcher.

It is a process of its own because waitpid(-1) in the launcher would steal its children's statuses.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from typing import Callable, NoReturn

from trainlaunch.system import signals

_PR_SET_CHILD_SUBREAPER = 36
_WATCHED = {*signals.USUAL_STOPS, *signals.OTHERS, signals.RESIZE, signals.INSPECT, signal.SIGCHLD}
# A process stuck in a device driver cannot be killed, and must not hold the job open.
_SWEEP_SECONDS = 2


def fork_launcher(on_killed: Callable[[int], int]) -> None:
    """Returns in the launcher. The calling process becomes init and never returns.

    If a signal kills the launcher, ``on_killed`` gets its number and gives the exit status.
    """
    # Blocking also makes PID 1 receive signals for which it has no handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    # Until now, trainlaunch-watch.pth has taken a note of a stop that PID 1 would have dropped.
    if os.environ.pop("TRAINLAUNCH_EARLY_STOP", ""):
        os.kill(os.getpid(), signal.SIGTERM)
    _open_standard_streams()
    if sys.stdout:
        # Neither process flushes at exit what a container printed before calling us.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
    # An inherited SIG_IGN would make the kernel discard every exit status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    lifeline, held = os.pipe()
    launcher = os.fork()
    if launcher:
        os.close(lifeline)
        _serve(launcher, on_killed)
    os.close(held)
    signals.install()
    threading.Thread(target=_die_with_init, args=(lifeline,), name="lifeline", daemon=True).start()


def _open_standard_streams() -> None:
    """Opens any of descriptors 0 to 2 that is closed.

    If one is closed, the next file or socket would take its number and receive the log.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _serve(launcher: int, on_killed: Callable[[int], int]) -> NoReturn:
    # macOS discards a signal that would be ignored, even while it is blocked.
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    if os.getpid() != 1:
        _adopt_orphans()
    statuses: dict[int, int] = {}
    while launcher not in statuses:
        number = signal.sigwait(_WATCHED)
        if number == signal.SIGCHLD:
            statuses, _ = _reap()
        else:
            os.kill(launcher, number)
    deadline = time.monotonic() + _SWEEP_SECONDS
    while _reap()[1] and time.monotonic() < deadline:
        _kill_descendants(deadline)
        time.sleep(0.005)
    status = statuses[launcher]
    if os.WIFEXITED(status):
        os._exit(os.WEXITSTATUS(status))
    code = 128 + os.WTERMSIG(status)
    try:
        code = on_killed(os.WTERMSIG(status))
    finally:
        os._exit(code)


def _adopt_orphans() -> None:
    with contextlib.suppress(AttributeError, ImportError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _reap() -> tuple[dict[int, int], bool]:
    """The statuses of the children that have ended, and whether any child is left."""
    statuses: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return statuses, False
        if not pid:
            return statuses, True
        statuses[pid] = status


def _kill_descendants(deadline: float) -> None:
    from trainlaunch.system import processes

    # Our own children last: in the launcher, the main thread exits soon after one has died.
    processes.send_signal(
        reversed(processes.freeze_descendants(os.getpid(), deadline)), signal.SIGKILL
    )


def _die_with_init(lifeline: int) -> None:
    """Kills the job when init has gone. Whoever kills ``train`` means the whole job."""
    os.read(lifeline, 1)
    try:
        _adopt_orphans()
        _kill_descendants(time.monotonic() + _SWEEP_SECONDS)
    finally:
        os._exit(128 + signal.SIGKILL)
