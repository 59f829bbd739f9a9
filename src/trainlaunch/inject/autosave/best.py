"""Carries a training's best checkpoints over a stop, if the script keeps them on its own host.

The script loads the best at its end. Without it, the last weights would pass for the best.
"""

from __future__ import annotations

import os
import shutil
from typing import Iterable


def store(paths: Iterable[str], output: str, folder: str) -> None:
    """Makes ``folder`` hold just those of the paths that lie in ``output``."""
    names = {
        os.path.relpath(os.path.abspath(path), output) for path in paths if os.path.exists(path)
    }
    new = f"{folder}.new"
    shutil.rmtree(new, ignore_errors=True)
    for name in names:
        if not name.startswith(os.pardir):
            _copy(os.path.join(output, name), os.path.join(new, name))
    if os.path.isdir(new):
        shutil.rmtree(folder, ignore_errors=True)
        os.rename(new, folder)


def restore(folder: str, output: str, markers: tuple[str, ...]) -> None:
    """Puts back each stored file that ``output`` lacks."""
    for parent, _, names in os.walk(folder):
        for source in (os.path.join(parent, name) for name in names if not name.endswith(markers)):
            target = os.path.join(output, os.path.relpath(source, folder))
            if not os.path.lexists(target):
                _copy(source, new := f"{target}.{os.getpid()}.tmp")
                os.replace(new, target)


def _copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    (shutil.copytree if os.path.isdir(source) else shutil.copy)(source, target)
