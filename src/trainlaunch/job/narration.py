"""The log's first and last lines: what the job is, and how its time was spent."""

from __future__ import annotations

import contextlib
import logging
import resource
import sys
import threading
import time
from typing import Sequence

from trainlaunch import __version__
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.events import (
    Event,
    RanksSeen,
    Remarked,
    TasksStarted,
    Topic,
    seconds_by_activity,
)
from trainlaunch.model.samples import Sample, idle_gpus
from trainlaunch.platforms.registry import platform_of
from trainlaunch.runners.base import Runner, runner_for

log = logging.getLogger("trainlaunch")

_ADVICE_SECONDS = 600


def distribution_name(env: Environment, runner: Runner | None) -> str:
    """The name for the log and the report. ``runner`` is one that was passed in."""
    if runner:
        return runner.name or type(runner).__name__
    return env.distributions[0] if env.distributions else "none"


def opening_line(env: Environment, runner: Runner | None) -> str:
    first = f"Version {__version__} on {env.current_host}, one of {len(env.hosts)}"
    try:
        name, tied, processes = _shape(env, runner)
    except LaunchError:
        # It comes up again once the other hosts can be told.
        return first
    role = "it runs the script by itself"
    if env.current_host in tied:
        leads = env.current_host == tied[0]
        role = f"it leads under {name}" if leads else f"it follows {tied[0]} under {name}"
    gpus, channels = env.devices.gpus, ", ".join(env.channels) or "none"
    hosts = ", ".join([*env.hosts[:4], *(["..."] if len(env.hosts) > 4 else [])])
    return f"{first} ({hosts}): {role}. Processes: {processes}. GPUs: {gpus}. Channels: {channels}"


class Advice:
    """Remarks on hosts and GPUs that may sit idle, unless the script starts ranks of its own.

    That shows only as it runs, so the remarks come after ten minutes, or at an earlier end.
    """

    def __init__(self, env: Environment, runner: Runner | None) -> None:
        self._lines = _idle_resources(env, runner) if env.settings.watch else []
        self._timer = threading.Timer(_ADVICE_SECONDS, self.give)
        self._timer.name, self._timer.daemon = "advice", True
        self._has_run = False

    def observe(self, event: Event) -> None:
        if isinstance(event, RanksSeen):
            self._lines = []
        elif isinstance(event, TasksStarted) and self._lines and not self._has_run:
            self._has_run = True
            with contextlib.suppress(RuntimeError):
                self._timer.start()

    def give(self) -> None:
        self._timer.cancel()
        lines, self._lines = self._lines, []
        if self._has_run:
            for line in lines:
                log.info("%s", line)


def _shape(env: Environment, runner: Runner | None) -> tuple[str, Sequence[str], int]:
    """The distribution's name, the tied hosts, and the number of processes on this one."""
    name = distribution_name(env, runner)
    runner = runner or runner_for(name, platform_of(env).distributions)
    tied = runner.tied_hosts(env)
    return name, tied, runner.processes_here(env) if env.current_host in tied else 1


def _idle_resources(env: Environment, runner: Runner | None) -> list[str]:
    try:
        name, tied, processes = _shape(env, runner)
    except LaunchError:
        return []
    lines, gpus = [], env.devices.gpus
    if len(env.hosts) > 1 and not (tied or env.network.rendezvous):
        lines.append(
            f"No distribution is on, so each of the {len(env.hosts)} hosts runs the script by "
            f"itself. If the script does not connect them, set {setting_key('distribution')}"
        )
    if processes == 1 and gpus > 1 and name not in ("leader", "ray"):
        lines.append(
            f"This host has {gpus} GPUs and starts one process. If that does not use them all, "
            "start one for each GPU, as the distribution torch_distributed does by default"
        )
    return lines


def unused_settings(env: Environment) -> list[str]:
    settings, warnings = env.settings, []
    if not (settings.hang_timeout or settings.startup_timeout):
        names = [
            name for name in ("progress_pattern", "restart_on_hang") if getattr(settings, name)
        ]
        warnings += [
            f"{name} has no effect without hang_timeout or startup_timeout" for name in names
        ]
    if settings.restart_on_hang and not settings.max_restarts:
        warnings.append("restart_on_hang has no effect without max_restarts")
    return warnings


def findings_to_repeat(timeline: Sequence[Event], host: str) -> list[str]:
    """What this host has said of a slow job, in the last attempt in which it has said anything."""
    remarks = [event for event in timeline if isinstance(event, Remarked)]
    own = [one for one in remarks if one.speaker == host and one.topic != Topic.SILENCE]
    return [one.line for one in own if one.attempt == own[-1].attempt]


def closing_line(timeline: Sequence[Event], samples: Sequence[Sample]) -> str:
    spent = seconds_by_activity(timeline, time.time())
    times = {
        "waiting for hosts": spent.get("wait", 0),
        "fetching": spent.get("fetch", 0),
        "installing": spent.get("install", 0),
        "running": spent.get("run", 0) + spent.get("stop", 0),
    }
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    megabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e6
    listed = ", ".join(f"{seconds:.1f} s {name}" for name, seconds in times.items())
    line = f"Time: {listed}. Peak memory: {megabytes:.0f} MB in the largest process"
    if idle := idle_gpus(samples):
        line += f". {'GPUs' if len(idle) > 1 else 'GPU'} {', '.join(idle)} sat idle in every sample"
    return line
