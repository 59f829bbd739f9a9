"""Keeps the script's checkpoints usable through failures and restarts.

``writes.py`` lets a save finish before its process is killed. ``sharing.py`` gives every host the
same files before a restart, by the plan of ``merge.py`` and over ``transport.py``. ``repair.py``
sets half a checkpoint aside. What is whole is in ``inject/layouts.py``, because autosave asks too.
"""

import contextlib
import os


def is_in_use(folder: str) -> bool:
    """Whether it holds anything. If not, no start and no failure need load the rest of this."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False


def lies_in(path: str, folder: str) -> bool:
    """Whether a path is that folder or is below it, by their names alone."""
    return f"{path}/".startswith(f"{folder}/")
