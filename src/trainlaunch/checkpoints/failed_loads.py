"""Says which checkpoint a script could not load, and which is the last whole one."""

from __future__ import annotations

import os
import re
from typing import Sequence

from trainlaunch.checkpoints import lies_in
from trainlaunch.checkpoints.repair import CheckpointSeries, find_series
from trainlaunch.inject import layouts

# What the readers say of a damaged file. None of them names it.
_DAMAGE = (
    r"PytorchStreamReader|SafetensorError|CheckpointException|UnpicklingError|BadZipFile"
    r"|EOFError|\.distcp|\.metadata"
)


def hint_for_load(
    error: str, paths: Sequence[str], folders: Sequence[str], markers: Sequence[str]
) -> str:
    """``paths`` are those that loading functions had in hand. Empty if it was no checkpoint."""
    named = re.findall(r"/[^\s'\"]+", error) if re.search("Errno 2|No such file", error) else []
    inside = [p for p in (*named, *paths) if any(p.startswith(f"{top}/") for top in folders)]
    # A name that the function only looked for says less than one that is there.
    tried = next((path for path in inside if path in named or os.path.lexists(path)), "")
    if not (tried or re.search(_DAMAGE, error)):
        return ""
    found = [series for top in folders for series in find_series(top, markers)]
    if tried:
        found = [series for series in found if lies_in(tried, series.folder)]
        flaws = [flaw for s in found for paths, flaw in s.flawed if _holds(paths, tried)]
        flaws.append(layouts.condition_of(tried, markers).flaw)
        is_in_one = any(_holds(one, tried) for s in found for one in s.older) or flaws[:-1]
        if not (is_in_one or tried in paths):
            # It may have failed to write.
            return ""
        problem = next(filter(None, flaws), f"{tried} could not be loaded")
    elif found := [series for series in found if series.flawed]:
        problem = found[0].flawed[0][1]
    else:
        return ""
    whole = next(filter(None, (_last_whole(series, tried) for series in found[::-1])), "")
    last = (
        f"The last whole checkpoint is {whole}" if whole else "No earlier one is known to be whole"
    )
    return f"{problem}. {last}."


def _holds(paths: Sequence[str], tried: str) -> bool:
    return any(lies_in(tried, path) for path in paths)


def _last_whole(series: CheckpointSeries, tried: str) -> str:
    """Passes over the one that has failed, which may look whole."""
    whole = (paths for paths in series.older if not _holds(paths, tried))
    return next((paths[0] for paths in whole if layouts.condition_of(paths[0]).is_whole), "")
