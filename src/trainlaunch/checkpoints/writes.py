"""Watches the saves that are under way when a job fails, so that they can finish.

A save is one file after another, so a short pause does not end it. Logs are no saves, and a script
that goes on training is not waited for beyond the save that it had begun.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from typing import Callable, Sequence

import psutil

from trainlaunch.inject.layouts import step_in_name

#: An open file that has not changed for this long is not being written.
STALL_SECONDS = 3
#: A save is over when no file of it has been open for this long.
PAUSE_SECONDS = 0.5
_POLL_SECONDS = 0.01
# Logs, metrics and samples.
_LOG = (
    r"(?i)tfevents|(^|[/._-])(logs?|stdout|stderr)([._-][^/]*)?$|\.(db|sqlite3?)(-\w+)?$"
    r"|\.(csv|err|gif|html|jpe?g|jsonl?|lock|mp[34]|out|png|svg|tsv|txt|wandb|wav)$"
)
_MOST_ENTRIES = 1000


class SaveWatch:
    """Looks at what some processes write to in some folders."""

    def __init__(self, processes: Sequence[psutil.Process], folders: Sequence[str]) -> None:
        self._processes = processes
        self._folders = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)

    def under_way(self) -> str:
        """A file that is being written, or else a checkpoint's folder that has just gained one."""
        if not self._processes:
            return ""
        return min(self._open_files(), default="") or self._newest_folder()

    def wait(self, first: str, is_cancelled: Callable[[], bool]) -> None:
        """Returns when the save to which ``first`` belongs has ended or stalled."""
        closed: set[str] = set()
        steps, before = self._steps_of(first), {first}
        pause, last_seen = PAUSE_SECONDS, time.monotonic()
        while not is_cancelled():
            files, folder = self._open_files(), self._newest_folder()
            closed, before = closed | (before - files), files
            if any(path in closed or self._steps_of(path) not in (steps, []) for path in files):
                # The next save has begun. The best moment now is one at which no file is open.
                pause = 0
            is_growing = pause and folder and self._steps_of(folder) == steps
            if files:
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen >= pause and not is_growing:
                return
            time.sleep(_POLL_SECONDS)

    def _open_files(self) -> set[str]:
        found = set()
        for process in self._processes:
            with contextlib.suppress(OSError, psutil.Error):
                for file in process.open_files():
                    # Only Linux gives the mode.
                    is_written = getattr(file, "mode", "r") in ("w", "r+")
                    if is_written and file.path.startswith(self._folders):
                        found.add(file.path)
        return {p for p in found if not re.search(_LOG, p) and _age(p) < STALL_SECONDS}

    def _newest_folder(self) -> str:
        found = [inner for top in self._folders for inner in _folders_in(top)]
        unnumbered = [path for path in found if not step_in_name(os.path.basename(path))]
        found += [inner for path in unnumbered[:10] for inner in _folders_in(path)]
        numbered = (path for path in found if step_in_name(os.path.basename(path)))
        return next(filter(_is_growing, numbered), "")

    def _steps_of(self, path: str) -> list[tuple[str, int]]:
        """The step in the outermost part of a path that has one, which tells saves apart."""
        top = next(folder for folder in self._folders if path.startswith(folder))
        return list(filter(None, map(step_in_name, path[len(top) :].split("/"))))[:1]


def _folders_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [entry.path for entry in itertools.islice(entries, _MOST_ENTRIES) if entry.is_dir()]
    return []


def _is_growing(checkpoint: str) -> bool:
    """Whether it, or a folder in it, has just been made or has gained a file that is no log."""
    for folder in (checkpoint, *_folders_in(checkpoint)):
        if 0 <= _age(folder) < PAUSE_SECONDS:
            with contextlib.suppress(OSError):
                names = os.listdir(folder)
                if not (names and all(re.search(_LOG, name) for name in names)):
                    return True
    return False


def _age(path: str) -> float:
    try:
        return time.time() - os.stat(path).st_mtime
    except OSError:
        return float("inf")
