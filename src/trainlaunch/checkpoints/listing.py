"""Lists the checkpoints in a folder by their names, for the report. It opens none of them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from typing import Sequence

from trainlaunch.inject import layouts

_MOST_NAMES, _DEEPEST = 2000, 4


def list_checkpoints(top: str, markers: Sequence[str]) -> dict[str, float]:
    """Gives each one's path the time of its last change. A numbered folder is one checkpoint."""
    found, pending, room = {}, collections.deque([(top, 1)]), _MOST_NAMES
    while pending and room > 0:
        folder, depth = pending.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, room):
                room -= 1
                if entry.name[0] == "." or entry.name.endswith(tuple(markers)):
                    continue
                if _is_checkpoint(entry, in_autosave=os.path.basename(folder) == "autosave"):
                    found[entry.path] = entry.stat().st_mtime
                elif entry.is_dir(follow_symlinks=False) and depth < _DEEPEST:
                    pending.append((entry.path, depth + 1))
    return found


def _is_checkpoint(entry: os.DirEntry[str], *, in_autosave: bool) -> bool:
    if entry.name.endswith((*layouts.TENSOR_SUFFIXES, ".h5", ".keras", ".npz", ".params")):
        return True
    # Autosave names a training's folder by a digest, which may begin with a number.
    is_log = entry.name.endswith((".csv", ".jpg", ".log", ".png", ".tmp", ".txt"))
    return bool(layouts.step_in_name(entry.name)) and not (in_autosave or is_log)
