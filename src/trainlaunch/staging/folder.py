"""Builds the code directory out of sight, within limits, and only inside it whatever names say."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
from pathlib import Path

from trainlaunch.model.errors import LaunchError
from trainlaunch.staging import SCRATCH_PREFIX

log = logging.getLogger("trainlaunch")

MOST_BYTES = 50 * 10**9
MOST_FILES = 250_000


class Folder:
    """The code's folder while it is built.

    Leaving the block without an error moves everything into ``directory``.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        # Inside the directory, which may be a mount point.
        self.scratch = os.path.realpath(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=directory))
        # With a name that nobody knows, no link can leave the folder and come back in.
        self.root = tempfile.mkdtemp(dir=self.scratch)
        # Members with absolute names wait here, so that they replace no other.
        self._absolute = tempfile.mkdtemp(dir=self.scratch)
        self.budget = Budget()
        self._links: list[tuple[str, str]] = []

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                _move(self._absolute, self.root, replace=False)
                self._make_links()
                _move(self.root, self._directory, replace=True)
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def add_directory(self, name: str) -> None:
        if path := self._path_of(name):
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                os.makedirs(path, exist_ok=True)

    def add_file(self, name: str, mode: int = 0o644) -> str | None:
        """Makes an empty file, in place of any earlier one, and returns its path if it could."""
        path = self._path_of(name)
        if not path:
            return None
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.isfile(path):
                # Not truncated: it may be a hard link to another member.
                os.unlink(path)
            Path(path).touch(mode & 0o777 | 0o600, exist_ok=False)
            return path
        skip(name, "a file and a folder have the same name")
        return None

    def add_hard_link(self, name: str, target: str) -> None:
        path, original = self._path_of(name), self._path_of(target)
        if path and original and os.path.isfile(original) and not os.path.exists(path):
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.link(original, path)
                return
        skip(name, "it links to no file of the code, or would replace one")

    def add_link(self, name: str, target: str) -> None:
        """Notes a symbolic link.

        Links come last, so that nothing is written through one, and none replaces a file.
        """
        if self._path_of(name):
            self._links.append((os.path.normpath(name).lstrip("/"), target))

    def _path_of(self, name: str) -> str | None:
        relative = os.path.normpath(name.lstrip("/") or ".")
        if relative.split("/")[0] == ".." or "\0" in name:
            skip(name, "it leads out of the code")
            return None
        top = self._absolute if os.path.isabs(name) else self.root
        return os.path.normpath(os.path.join(top, relative))

    def _make_links(self) -> None:
        made = []
        for name, target in self._links:
            path = os.path.normpath(os.path.join(self.root, name))
            parent = os.path.dirname(path)
            try:
                if os.path.realpath(parent) != parent:
                    raise NotADirectoryError
                os.makedirs(parent, exist_ok=True)
                os.symlink(target, path)
                made.append(path)
            except (FileExistsError, FileNotFoundError, NotADirectoryError, ValueError):
                skip(name, "this link has no target, or would replace another member")
        # Removing one link changes where those that pass through it lead.
        while escaping := [path for path in made if not self._stays_inside(path)]:
            for path in escaping:
                skip(os.path.relpath(path, self.root), "it links to outside the code")
                os.unlink(path)
            made = [path for path in made if os.path.islink(path)]

    def _stays_inside(self, link: str) -> bool:
        return os.path.commonpath([os.path.realpath(link), self.root]) == self.root


def skip(name: str, why: str) -> None:
    log.warning("Skipped %r: %s", name, why)


def _move(source: str, destination: str, *, replace: bool) -> None:
    for name in os.listdir(source):
        old, new = os.path.join(source, name), os.path.join(destination, name)
        if _is_folder(old) and _is_folder(new):
            _move(old, new, replace=replace)
        elif not os.path.lexists(new):
            os.rename(old, new)
        elif not replace:
            skip(name, "its path is absolute, and it would replace another member")
        else:
            (shutil.rmtree if _is_folder(new) else os.unlink)(new)
            os.rename(old, new)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


class Budget:
    """Refuses too many bytes or files, so that a wrong address cannot fill the disk."""

    def __init__(self) -> None:
        self.bytes = self.files = 0

    def spend(self, size: int, files: int = 1) -> None:
        """Counts what is about to be written."""
        self.bytes += size
        self.files += files
        if self.bytes > MOST_BYTES or self.files > MOST_FILES:
            limit = (
                f"{MOST_FILES:,} files" if self.files > MOST_FILES else f"{MOST_BYTES / 1e9:g} GB"
            )
            raise LaunchError(f"it holds more than {limit}. Bring data through a channel")
