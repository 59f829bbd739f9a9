"""A training module: a container's own function, called in place of our launch.

The function runs in a process of its own, as a task like any other. So whatever it does, the job
keeps its stop handling, its exit status and its failure reason. ``module_process`` is that process.
"""

from __future__ import annotations

import dataclasses
import os
import sys

from trainlaunch.job.job import Job
from trainlaunch.job.preparation import Parts
from trainlaunch.model.entry_point import EntryPoint
from trainlaunch.model.environment import CONTAINERS, Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.runners.base import DistributedRunner, ProcessRunner, WrappingRunner
from trainlaunch.runners.registry import takes_part
from trainlaunch.system import installation
from trainlaunch.system.programs import is_installed

_XGBOOST = "sagemaker_xgboost_container"
# A job that the function runs has the same stop_grace, and knows the better reason.
_EXTRA_GRACE_SECONDS = 2


class _TiedRunner(DistributedRunner, WrappingRunner):
    """Runs the function once on each host that trains."""


def is_wanted(env: Environment) -> bool:
    """The work of one of AWS's container packages is ours, unless it would run on our toolkit."""
    package = (env.training_module or "").partition(".")[0]
    if package not in CONTAINERS:
        return bool(package)
    if package == _XGBOOST:
        # With no script it is the built-in algorithm. A script it would run by an older toolkit.
        return not env.program and is_installed(package)
    return is_installed(package) and not installation.is_bundle()


def module_job(env: Environment, parts: Parts) -> Job:
    own = dataclasses.replace(
        parts,
        # The function does these itself.
        stage=False,
        resolve_hosts=False,
        entry_point=_entry_point,
        # A job that the function starts has a link of its own.
        link_port_offset=1,
        extra_grace=_EXTRA_GRACE_SECONDS,
    )
    # That job also knows whose lines are whose.
    env = env.replace(settings=env.settings.replace(rank_tags=False, log_ranks=()))
    return Job(env, _TiedRunner() if takes_part(env) else ProcessRunner(), parts=own)


def _entry_point(env: Environment, code: str) -> EntryPoint:
    option = env.option("training_module")
    target = option.text()
    if not all(target.partition(":")):
        raise LaunchError(f"{option.key} is {target!r}. Write it as module:function.")
    launch = (sys.executable, "-m", "trainlaunch.job.module_process", target, str(env.log_level))
    # With the counts at hand, the function's own Environment need not probe again.
    counts = {"SM_NUM_GPUS": str(env.devices.gpus), "SM_NUM_NEURONS": str(env.devices.neurons)}
    variables = {**env.platform.job_variables(env), **counts}
    return EntryPoint(target, "module", os.getcwd(), launch, (), variables, env.variables)
