"""Finds a newest checkpoint that is incomplete, and moves it out of the script's way.

Every host decides by itself, and so only by names and contents: a download gives files any time.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Sequence

from trainlaunch.inject import layouts
from trainlaunch.model.record import Record

log = logging.getLogger("trainlaunch")

#: Holds what has been set aside, at the top of the checkpoint folder or the model folder.
ASIDE = ".trainlaunch-incomplete"
# The script must not wait for a search through a folder that holds much else.
_MOST_FOLDERS, _MOST_NAMES, _DEEPEST = 200, 20_000, 5
_QUIET_SECONDS = 2
_OF_A_RANK = r"(?i)(rank|shard|part|host|node|algo)[-_]?[0-9]|-of-"
_LIGHTNINGS_LAST = r"last(-v[0-9]+)?\.ckpt"


@dataclass(frozen=True)
class CheckpointSeries(Record):
    """The checkpoints of one kind in one folder."""

    folder: str
    #: The newest ones that are incomplete, newest first. Each is its paths, and its flaw.
    flawed: Sequence[tuple[Sequence[str], str]]
    #: The one before those, if that is whole.
    whole: str
    #: The paths of all that are not in ``flawed``, newest first.
    older: Sequence[Sequence[str]] = ()


def find_series(top: str, markers: Sequence[str]) -> Iterator[CheckpointSeries]:
    """Searches a folder, the shallowest places first."""
    pending, room = collections.deque([(top, 0)]), _MOST_NAMES
    for _ in range(_MOST_FOLDERS):
        if not pending:
            return
        folder, depth = pending.popleft()
        entries = []
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, room + 1))
        if len(entries) > room:
            continue
        room -= len(entries)
        entries = [e for e in entries if e.name[0] != "." and not e.name.endswith(tuple(markers))]
        for checkpoints in _by_kind(entries):
            yield _examined(folder, checkpoints, markers)
        yield from _lightnings_last(folder, entries, markers)
        others = (e for e in entries if not (layouts.step_in_name(e.name) or e.is_symlink()))
        inner = sorted(e.path for e in others if e.is_dir() and not e.name.endswith(".ckpt"))
        pending += [(path, depth + 1) for path in inner if depth < _DEEPEST]


def set_aside_incomplete(
    top: str, markers: Sequence[str], *, may_be_written: bool
) -> dict[str, str]:
    """Sets aside what is incomplete and newer than a whole one. Gives each old path its new one.

    With ``may_be_written``, another host may have begun to train in this very folder.
    """
    moves = {}
    for series in list(find_series(top, markers)):
        if series.flawed and not series.whole:
            flaw = series.flawed[0][1]
            log.warning(
                "The newest checkpoint is incomplete, and no earlier one is known to be whole: %s",
                flaw,
            )
        elif series.flawed and may_be_written and _is_changing(series):
            continue
        for paths, flaw in series.flawed if series.whole else ():
            # On a shared file system, another host may be first.
            with contextlib.suppress(FileNotFoundError):
                moves.update({path: _move_aside(path, top) for path in paths})
                log.warning(
                    "An incomplete checkpoint is set aside as %s, because %s. The last whole one "
                    "is %s",
                    *(moves[paths[0]], flaw, series.whole),
                )
                _point_to_whole(series, paths[0])
        if series.whole:
            _correct_deepspeeds_latest(series, top)
    return moves


def _by_kind(entries: Sequence[os.DirEntry[str]]) -> Iterator[list[list[str]]]:
    """Sorts a folder's entries into kinds, and each kind into checkpoints, the newest first."""
    kinds: dict[tuple[str, str], dict[tuple[int, int], list[str]]] = {}
    for entry in entries:
        if entry.is_symlink() or not (named := layouts.step_in_name(entry.name)):
            continue
        # Lightning adds this to a name that is taken.
        version = re.search(r"-v([0-9]+)\.ckpt$", entry.name)
        # The files of one step, such as a model and its optimizer, stand and fall together.
        shape = re.sub(r"(-v)?[0-9]+(\.[0-9]+)?", "", entry.name) if entry.is_dir() else ""
        step = named[1], int(version[1]) if version else 0
        kinds.setdefault((named[0], shape), {}).setdefault(step, []).append(entry.path)
    for (unit, _), checkpoints in sorted(kinds.items()):
        may_be_ranks = not unit and max(checkpoints)[0] == len(checkpoints) - 1
        if not (may_be_ranks or any(map(_are_ambiguous, checkpoints.values()))):
            yield [sorted(checkpoints[step]) for step in sorted(checkpoints, reverse=True)]


def _are_ambiguous(paths: Sequence[str]) -> bool:
    """Whether names with one step differ only in another number: a rank's, or a time of day."""
    names = [name for name in map(os.path.basename, paths) if not re.search(_OF_A_RANK, name)]
    return len({re.sub("[0-9]+", "", name) for name in names}) < len(names)


def _examined(
    folder: str, checkpoints: Sequence[Sequence[str]], markers: Sequence[str]
) -> CheckpointSeries:
    flawed: list[tuple[Sequence[str], str]] = []
    for paths in checkpoints:
        conditions = [layouts.condition_of(path, markers) for path in paths]
        is_known = all(condition.flaw or condition.is_whole for condition in conditions)
        flaw = next((condition.flaw for condition in conditions if condition.flaw), "")
        if not (is_known and flaw):
            has_all = all(len(paths) >= len(newer) for newer, _ in flawed)
            whole = paths[0] if is_known and has_all else ""
            return CheckpointSeries(folder, flawed, whole, checkpoints[len(flawed) :])
        flawed.append((paths, flaw))
    return CheckpointSeries(folder, flawed, "")


def _lightnings_last(
    folder: str, entries: Sequence[os.DirEntry[str]], markers: Sequence[str]
) -> Iterator[CheckpointSeries]:
    """Its last.ckpt is the newest, whatever the others are called."""
    for last in sorted(e.path for e in entries if re.fullmatch(_LIGHTNINGS_LAST, e.name)):
        condition = layouts.condition_of(last, markers)
        if condition.is_whole:
            yield CheckpointSeries(folder, (), last, [[last]])
        elif condition.flaw and not os.path.islink(last):
            others = (entry.path for entry in entries if entry.name.endswith(".ckpt"))
            whole = (path for path in others if layouts.condition_of(path, markers).is_whole)
            steps = ((layouts.lightning_step(path), path) for path in whole)
            newest = max(((step, path) for step, path in steps if step), default=(0, ""))[1]
            yield CheckpointSeries(
                folder, [([last], condition.flaw)], newest, [[newest]] if newest else ()
            )


def _is_changing(series: CheckpointSeries) -> bool:
    def sizes() -> list[tuple[Path, int]]:
        tops = [Path(path) for paths, _ in series.flawed for path in paths]
        return [(p, p.lstat().st_size) for top in tops for p in (top, *sorted(top.rglob("*")))]

    try:
        before = sizes()
        time.sleep(_QUIET_SECONDS)
        return sizes() != before
    except FileNotFoundError:
        return True


def _place_aside(path: str, top: str) -> str:
    """A free path, whose ending keeps a script's search for *.ckpt from finding it."""
    stem = os.path.join(top, ASIDE, os.path.relpath(path, top))
    os.makedirs(os.path.dirname(stem), exist_ok=True)
    names = (f"{stem}.incomplete{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _move_aside(path: str, top: str) -> str:
    os.rename(path, target := _place_aside(path, top))
    return target


def _point_to_whole(series: CheckpointSeries, moved: str) -> None:
    """Mends what led to the moved one. A script that found nothing there would start afresh."""
    new = os.path.join(series.folder, f".trainlaunch-{os.urandom(6).hex()}")
    if re.fullmatch(_LIGHTNINGS_LAST, os.path.basename(moved)):
        # No link: Lightning will write to it.
        (shutil.copytree if os.path.isdir(series.whole) else shutil.copy)(series.whole, new)
        os.replace(new, moved)
    for link in (os.path.join(series.folder, name) for name in os.listdir(series.folder)):
        if os.path.islink(link) and os.path.realpath(link) == os.path.realpath(moved):
            os.symlink(os.path.basename(series.whole), new)
            os.replace(new, link)


def _correct_deepspeeds_latest(series: CheckpointSeries, top: str) -> None:
    """Has the file ``latest`` name the whole checkpoint, if it names a later one that is gone."""
    latest = Path(series.folder, "latest")
    if latest.is_symlink() or not (
        latest.is_file() and any(Path(series.whole).glob("*_states.pt"))
    ):
        return
    named, whole = latest.read_text(errors="replace").strip(), os.path.basename(series.whole)
    steps = layouts.step_in_name(named), layouts.step_in_name(whole)
    is_later = steps[0] and steps[1] and steps[0][0] == steps[1][0] and steps[0] > steps[1]
    if not named or (is_later and not os.path.lexists(latest.with_name(named))):
        shutil.copy(latest, _place_aside(str(latest), top))
        (new := latest.with_name(f".trainlaunch-{os.urandom(6).hex()}")).write_text(whole)
        new.replace(latest)
        log.warning("%s now names %s, the last whole checkpoint", latest, whole)
