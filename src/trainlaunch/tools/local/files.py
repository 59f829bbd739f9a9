"""Sizes, links and snapshots of the files that a local run hands to its hosts."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from typing import Dict, Sequence, Tuple

from trainlaunch.model.errors import LaunchError, size_in_words

#: Each file's size and time of change, by its path from the folder.
Snapshot = Dict[str, Tuple[int, int]]


def check_room(folder: str, size: int, what: str, remedy: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise LaunchError(
            f"{what} would take {size_in_words(size)}, "
            f"and {folder} has {size_in_words(free)} free. {remedy}"
        )


def snapshot(folder: str) -> Snapshot:
    found = {}
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for path in (os.path.join(parent, name) for name in (*files, *links)):
            status = os.lstat(path)
            found[os.path.relpath(path, folder)] = status.st_size, status.st_mtime_ns
    return found


def remove_unchanged(folder: str, before: Snapshot) -> None:
    """Frees the room of copies that nobody has touched."""
    for name, state in snapshot(folder).items():
        if before.get(name) == state:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(folder, name))


def are_alike(paths: Sequence[str]) -> bool:
    """Whether all are files with one content, or links with one target."""
    if all(map(os.path.islink, paths)):
        return len(set(map(os.readlink, paths))) == 1
    is_file = all(os.path.isfile(path) and not os.path.islink(path) for path in paths)
    return is_file and all(filecmp.cmp(paths[0], path, shallow=False) for path in paths[1:])


def link_or_copy(path: str, target: str) -> None:
    try:
        os.link(path, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(path, target, follow_symlinks=False)


def is_inside(path: str, folder: str) -> bool:
    """Whether a path is that folder or lies in it."""
    return os.path.commonpath([path, folder]) == folder
