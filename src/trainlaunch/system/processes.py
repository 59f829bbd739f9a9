"""Finds, signals and waits for processes that are not our own children."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from functools import partial
from typing import Callable, Iterable, Mapping

import psutil

from trainlaunch.inject import JOB_VARIABLE


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def freeze_descendants(pid: int, deadline: float) -> list[psutil.Process]:
    """Suspends them all, so that none can fork behind our back. Parents are listed first."""
    frozen: list[psutil.Process] = []
    while True:
        known = set(frozen)
        new = [process for process in descendants(pid) if process not in known]
        send_signal(new, signal.SIGSTOP)
        frozen += new
        if not new or time.monotonic() >= deadline:
            return frozen


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def parents_first(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """A shell that saw its child die before it got the signal itself would go on."""
    depths = dict.fromkeys(processes, sys.maxsize)
    for process in depths:
        with contextlib.suppress(psutil.Error):
            depths[process] = len(process.parents())
    return sorted(depths, key=depths.__getitem__)


def wait_until_gone(processes: list[psutil.Process], seconds: float = float("inf")) -> None:
    """Waits for processes to end.

    They are not our children, so only polling can tell. psutil's own wait would reap.
    """
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def marked(job: str) -> list[psutil.Process]:
    """The processes that carry the job's mark. Orphans may have left our tree."""
    return _find(partial(_has_mark, job))


def sweep(job: str, adopter: int | None) -> None:
    """Kills the job's processes, and the orphans that init has adopted from it."""

    def orphans() -> list[psutil.Process]:
        found, began = [], psutil.Process().create_time()
        if adopter:
            for process in psutil.Process(adopter).children():
                # An older one is from the entry point that made itself `train`.
                with contextlib.suppress(psutil.Error):
                    if process.pid != os.getpid() and process.create_time() > began:
                        found.append(process)
        return list(filter(is_alive, found))

    _kill_all(lambda: marked(job) + orphans())


def sweep_where(matches: Callable[[Mapping[str, str]], bool]) -> None:
    _kill_all(partial(_find, matches))


def _kill_all(find: Callable[[], list[psutil.Process]]) -> None:
    for _ in range(3):
        if not (left := find()):
            return
        # A worker may have variables of its own, or have overwritten them with a title.
        left += [child for process in left for child in descendants(process.pid)]
        send_signal(left, signal.SIGKILL)
        wait_until_gone(left, 0.5)


def usage(processes: list[psutil.Process]) -> tuple[float, int]:
    """The cores that they keep busy over the next half second, and their resident bytes."""
    cores, memory = 0.0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.cpu_percent()
    time.sleep(0.5)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            cores += process.cpu_percent() / 100
            memory += process.memory_info().rss
    return cores, memory


def _has_mark(job: str, variables: Mapping[str, str]) -> bool:
    return variables.get(JOB_VARIABLE) == job


def _find(matches: Callable[[Mapping[str, str]], bool]) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if matches((process := psutil.Process(pid)).environ()):
                found.append(process)
    return found
