"""Gives each host a copy of the code, and takes care that large ones do not fill the disk."""

from __future__ import annotations

import fnmatch
import logging
import os
import shutil
from typing import Collection, Iterator, Sequence

from trainlaunch.model.errors import size_in_words
from trainlaunch.tools.local import files
from trainlaunch.tools.local.code import Code
from trainlaunch.tools.local.workspace import MARK

log = logging.getLogger("trainlaunch")

# For a file or a folder at the top of the code.
_LARGE = 20 * 10**6
_NAMES_SHOWN = 3


class Copies:
    """Each host's own copy of the code."""

    def __init__(self, code: Code, skipped: Collection[str]) -> None:
        """``skipped`` holds paths on this machine, such as those of the channels."""
        self._code, self._skipped = code, set(skipped) - {code.source}
        self._sizes = {name: self._size(code.source, name) for name in self._kept(code.source)}
        self._large = [name for name, size in self._sizes.items() if size >= _LARGE]
        self._untouched: dict[str, files.Snapshot] = {}

    def announce(self, hosts: int, output: str) -> None:
        """Raises LaunchError if they would not fit."""
        largest = sorted(self._sizes, key=self._sizes.__getitem__, reverse=True)[:_NAMES_SHOWN]
        listed = ", ".join(
            f"{name} ({size_in_words(self._sizes[name])})"
            for name in [name for name in largest if name in self._large] or largest
        )
        remedy = f"The largest: {listed}. Leave one out with --exclude NAME, or make it a --channel"
        size, what = hosts * sum(self._sizes.values()), "Copying the code to every host"
        files.check_room(output, size, what, f"{remedy}.")
        if self._large:
            log.info("%s takes %s until the run ends. %s", what, size_in_words(size), remedy)

    def make(self, host_dir: str) -> None:
        target = os.path.join(host_dir, self._code.folder)
        shutil.copytree(self._code.source, target, ignore=self._ignored, dirs_exist_ok=True)
        for folder, _, _ in os.walk(target):
            os.chmod(folder, os.stat(folder).st_mode | 0o700)
        if self._large:
            self._untouched[target] = {
                name: state
                for name, state in files.snapshot(target).items()
                if name.partition("/")[0] in self._large
            }

    def tidy(self) -> None:
        """Deletes the large parts' copies, but for what the script has changed."""
        for folder, before in self._untouched.items():
            files.remove_unchanged(folder, before)

    def _size(self, folder: str, name: str) -> int:
        path = os.path.join(folder, name)
        if not os.path.isdir(path):
            return os.path.getsize(path)
        return sum(self._size(path, inner) for inner in self._kept(path))

    def _kept(self, folder: str) -> Iterator[str]:
        names = os.listdir(folder)
        ignored = self._ignored(folder, names)
        return (name for name in names if name not in ignored)

    def _ignored(self, folder: str, names: Sequence[str]) -> set[str]:
        return {name for name in names if self._is_ignored(os.path.join(folder, name))}

    def _is_ignored(self, path: str) -> bool:
        name, relative = os.path.basename(path), os.path.relpath(path, self._code.source)
        return (
            path in self._skipped
            or name in (".git", "__pycache__")
            # A virtual environment, or a run's output.
            or any(os.path.exists(os.path.join(path, sign)) for sign in ("pyvenv.cfg", MARK))
            or not (os.path.isfile(path) or os.path.isdir(path))
            or any(
                fnmatch.fnmatchcase(spelling, os.path.normpath(pattern))
                for pattern in self._code.excluded
                for spelling in (name, relative, os.path.relpath(path))
            )
        )
