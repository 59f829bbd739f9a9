"""The output folder of a local run: what goes into it, and what comes out."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import tempfile
from typing import Sequence

from trainlaunch.model.errors import LaunchError

_MARK = ".trainlaunch-local"


def prepare_output(given: str | None) -> str:
    """An earlier run there moves aside, but for its checkpoints."""
    output = os.path.abspath(given) if given else tempfile.mkdtemp(prefix="trainlaunch-")
    os.makedirs(output, exist_ok=True)
    present = os.listdir(output)
    if present and _MARK not in present:
        raise LaunchError(f"{given} is not empty. Give a new --output, or an earlier run's.")
    if earlier := [name for name in present if re.fullmatch(r"algo-\d+|model", name)]:
        places = (os.path.join(output, "earlier", str(number)) for number in itertools.count(1))
        os.makedirs(aside := next(place for place in places if not os.path.exists(place)))
        for name in earlier:
            os.rename(os.path.join(output, name), os.path.join(aside, name))
    open(os.path.join(output, _MARK), "w").close()
    return output


def copy_code(source: str, destination: str, skipped: set[str]) -> None:
    def ignored(folder: str, names: list[str]) -> list[str]:
        paths = {name: os.path.join(folder, name) for name in names}
        return [
            name
            for name, path in paths.items()
            if path in skipped
            or name in (".git", "__pycache__")
            # A virtual environment, or a run's output.
            or any(os.path.exists(os.path.join(path, sign)) for sign in ("pyvenv.cfg", _MARK))
            or not (os.path.isfile(path) or os.path.isdir(path))
        ]

    shutil.copytree(source, destination, ignore=ignored)
    for folder, _, _ in os.walk(destination):
        os.chmod(folder, os.stat(folder).st_mode | 0o700)


def channel_mounts(host_dir: str, channels: dict[str, str]) -> dict[str, str]:
    mounts = {}
    for name, path in channels.items():
        target = os.path.join("input", "data", name)
        if not os.path.isdir(path):
            target = os.path.join(target, os.path.basename(path))
            open(os.path.join(host_dir, target), "w").close()
        mounts[os.path.join("/opt/ml", target)] = path
    return mounts


def merge_models(output: str, hosts: Sequence[str]) -> dict[str, list[str]]:
    """As SageMaker packs them into one archive. Returns the hosts behind each name that clashes."""
    owners: dict[str, list[str]] = {}

    def merge(host: str, folder: str) -> None:
        os.makedirs(os.path.join(output, "model", folder), exist_ok=True)
        for entry in list(os.scandir(os.path.join(output, host, "model", folder))):
            name = os.path.join(folder, entry.name)
            target = os.path.join(output, "model", name)
            if entry.is_dir(follow_symlinks=False) and name not in owners:
                merge(host, name)
                continue
            if not os.path.lexists(target):
                _link_or_copy(entry.path, target)
            elif name not in owners:
                owners[name] = ["another host, as a folder"]
            owners.setdefault(name, []).append(host)

    for host in hosts:
        if os.path.isdir(os.path.join(output, host, "model")):
            merge(host, "")
    os.makedirs(os.path.join(output, "model"), exist_ok=True)
    return {name: savers for name, savers in owners.items() if len(savers) > 1}


def _link_or_copy(path: str, target: str) -> None:
    try:
        os.link(path, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(path, target, follow_symlinks=False)
