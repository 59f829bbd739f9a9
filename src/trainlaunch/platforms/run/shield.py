"""Keeps Slurm's signals from all of a job's processes but the launcher. See ``inject/shield.c``."""

from __future__ import annotations

import os
import signal
from typing import Any, Mapping

from trainlaunch.inject import procfs
from trainlaunch.runners.probes import preloadable
from trainlaunch.system.packages import system_line

_VARIABLE = "TRAINLAUNCH_SHIELD"
_DAEMON = "slurmstepd"
_MOST_WRAPPERS = 24


def variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """What the job's processes need in order to be shielded. Empty if that cannot be done."""
    library, (daemon, _) = preloadable("shield"), _ancestry()
    if not library or daemon is None:
        return {}
    others = inherited.get("LD_PRELOAD", "")
    preload = others if library in others else ":".join(filter(None, (others, library)))
    return {"LD_PRELOAD": preload, _VARIABLE: str(daemon)}


def is_on(variables: Mapping[str, str]) -> bool:
    return _VARIABLE in variables


def warnings(variables: Mapping[str, str]) -> list[str]:
    """Says what would keep a cancelled or preempted job from saving."""
    daemon, wrappers = _ancestry()
    if daemon is None:
        return []
    found = [
        f"{wrapper['name']} stands between srun and train, and will die of a stop's signal. Slurm "
        "may then kill the job before it has saved. Start train with `exec`"
        for wrapper in wrappers
        if signal.SIGTERM not in (*wrapper["caught"], *wrapper["blocked"])
    ][:1]
    if not is_on(variables):
        remedy = f"Install trainlaunch with a C compiler present ({system_line('gcc')})"
        found.append(
            "Slurm's signals will reach every process, and a data loader that dies of one can cost "
            f"the checkpoint. {'Remove watch=false' if preloadable('shield') else remedy}"
        )
    return found


def _ancestry() -> tuple[int | None, list[dict[str, Any]]]:
    """The id of Slurm's daemon for this step, and the processes between that and our init.

    The id is 0 if the daemon is outside the container, and None if there is none, as under salloc.
    """
    pid = os.getppid()
    line: list[dict[str, Any]] = []
    while len(line) < _MOST_WRAPPERS:
        # /proc may hide the processes of other users.
        if not (process := procfs.describe(pid)) or process["name"] == _DAEMON:
            is_machines_init = pid == 0 and "SLURM_STEP_ID" not in os.environ
            return None if is_machines_init else pid, line[1:]
        line.append(process)
        pid = process["parent"]
    return None, []
