"""Two ways to find the files that may have changed: inotify, and polling."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
import time
from multiprocessing.connection import wait
from typing import Iterable

from trainlaunch.sync.backlog import Backlog
from trainlaunch.sync.files import Ledger, Version, walk

_POLL_SECONDS = 1
# A file that never stands still, such as a log, is uploaded once in this many polls.
_POLLS_FOR_CHANGING_FILES = 30


class CannotWatch(Exception):
    """inotify is missing, or can no longer see the whole folder."""


class Scanner:
    """Fills the backlog. Adding a name too many is cheap: the worker compares the content."""

    def __init__(self, directory: str, backlog: Backlog, ledger: Ledger, sweep: int) -> None:
        self._directory, self._backlog, self._ledger = directory, backlog, ledger
        self._sweep = sweep

    def _add_all(self, files: Iterable[tuple[str, Version]]) -> None:
        """Adds files to the backlog. Those that look unchanged go last, in case time runs out."""
        for name, _ in sorted(files, key=lambda file: self._ledger.holds(*file)):
            self._backlog.add(name)

    def _sweep_is_asked(self, seconds: float | None, *others: int) -> bool:
        """Waits for that, or for one of the other descriptors."""
        return self._sweep in wait([self._sweep, *others], seconds)


class Poller(Scanner):
    """Finds changes by walking the folder again and again."""

    def run(self) -> None:
        """Returns when the last sweep is in the backlog."""
        previous: dict[str, Version] = {}
        added: dict[str, Version] = {}
        for polls in itertools.count(1):
            began = time.monotonic()
            current = dict(walk(self._directory))
            added = {name: version for name, version in added.items() if name in current}
            for name, version in current.items():
                is_due = previous.get(name) == version or polls % _POLLS_FOR_CHANGING_FILES == 0
                if is_due and added.get(name) != version:
                    added[name] = version
                    self._backlog.add(name)
            previous = current
            # A huge folder must not take a core from the training.
            if self._sweep_is_asked(max(_POLL_SECONDS, 10 * (time.monotonic() - began))):
                break
        self._add_all(walk(self._directory))


class Listener(Scanner):
    """Finds changes by inotify."""

    def run(self) -> None:
        """Returns when the last sweep is in the backlog."""
        try:
            from inotify_simple import INotify, flags

            self._inotify, self._flags = INotify(), flags
        except (AttributeError, ImportError, OSError) as error:
            raise CannotWatch(f"inotify is not available: {error}") from error
        self._folders: dict[int, str] = {}
        with self._inotify:
            # A scan would pass over a folder that is gone already.
            self._watch("")
            self._scan("")
            while not self._sweep_is_asked(None, self._inotify.fileno()):
                self._read_events()
                # Lets events gather, so that a burst wakes us a few times and not for each file.
                self._sweep_is_asked(0.01)
            self._read_events()
        # No event tells of a file that is still open, or of a change behind a link.
        self._add_all(file for file in walk(self._directory) if not self._ledger.holds(*file))

    def _scan(self, top: str) -> None:
        """Files can appear before their folder is watched."""
        self._add_all(walk(self._directory, top, before_listing=self._watch))

    def _watch(self, folder: str) -> None:
        flags = self._flags
        wanted = flags.CLOSE_WRITE | flags.CREATE | flags.MOVED_FROM | flags.MOVED_TO
        path = os.fsencode(os.path.join(self._directory, folder))
        try:
            watch = self._inotify.add_watch(path, wanted | flags.MOVE_SELF | flags.ONLYDIR)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise CannotWatch("the limit on inotify watches is reached") from error
            if not folder or error.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise CannotWatch(f"cannot watch {folder or 'it'}: {error.strerror}") from error
        else:
            self._folders[watch] = folder

    def _unwatch(self, top: str) -> None:
        for watch, folder in list(self._folders.items()):
            if f"{folder}/".startswith(f"{top}/"):
                del self._folders[watch]
                with contextlib.suppress(OSError):
                    self._inotify.rm_watch(watch)

    def _read_events(self) -> None:
        flags = self._flags
        old_names: dict[int, str] = {}
        for event in self._inotify.read(timeout=0):
            if event.mask & flags.Q_OVERFLOW:
                self._scan("")
            elif (folder := self._folders.get(event.wd)) is None:
                continue
            elif event.name:
                name = os.path.join(folder, event.name)
                if event.mask & flags.MOVED_FROM:
                    old_names[event.cookie] = name
                elif event.cookie in old_names:
                    # Only a move out of the folder stays in the backlog, to be reported as lost.
                    self._backlog.discard(old_names[event.cookie], bool(event.mask & flags.ISDIR))
                self._handle(name, event.mask)
            elif not folder:
                raise CannotWatch("the folder itself was deleted or moved")
            elif event.mask & flags.IGNORED:
                del self._folders[event.wd]

    def _handle(self, name: str, mask: int) -> None:
        flags = self._flags
        if mask & flags.MOVED_FROM:
            if mask & flags.ISDIR:
                self._unwatch(name)
        elif mask & flags.ISDIR:
            self._scan(name)
        elif mask & (flags.CLOSE_WRITE | flags.MOVED_TO) or self._is_link(name):
            self._backlog.hold(name, os.path.join(self._directory, name))
            self._backlog.add(name)

    def _is_link(self, name: str) -> bool:
        """Whether it is a link of either kind.

        A new link is complete at once, and is never closed.
        """
        try:
            status = os.lstat(os.path.join(self._directory, name))
        except OSError:
            return False
        return stat.S_ISLNK(status.st_mode) or status.st_nlink > 1
