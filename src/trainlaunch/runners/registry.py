"""The built-in distributions, and the choice among them."""

from __future__ import annotations

import logging

from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, suggest
from trainlaunch.runners.base import ProcessRunner, Runner
from trainlaunch.runners.direct import DirectRunner
from trainlaunch.runners.leader import LeaderRunner
from trainlaunch.runners.mpi.runner import DataParallelRunner, MPIRunner, PyTorchDDPRunner
from trainlaunch.runners.parameter_servers import EitherParameterServerRunner
from trainlaunch.runners.ray import RayRunner
from trainlaunch.runners.tensorflow import MirroredRunner, TensorFlowDefaults
from trainlaunch.runners.torch import PyTorchDefaults, TorchRunner, XLARunner

log = logging.getLogger("trainlaunch")

#: A line here is all that a distribution needs: the setting, `train local` and doctor read it.
_RUNNERS: tuple[type[Runner], ...] = (
    ProcessRunner,
    EitherParameterServerRunner,
    MPIRunner,
    PyTorchDDPRunner,
    TorchRunner,
    DataParallelRunner,
    XLARunner,
    MirroredRunner,
    DirectRunner,
    LeaderRunner,
    RayRunner,
)
DISTRIBUTIONS = {runner.name: runner for runner in _RUNNERS}

# A distribution, and another that works together with it.
_PARTNERS = {
    EitherParameterServerRunner.name: MPIRunner.name,
    MPIRunner.name: MirroredRunner.name,
    DataParallelRunner.name: MirroredRunner.name,
}


def choose_runner(env: Environment) -> Runner:
    """The runner for the job's settings and switches."""
    wanted = list(env.distributions) if takes_part(env) else []
    if len(env.distribution_hosts) == 1:
        # On one host, parameter servers yield to every other distribution.
        wanted.sort(key=lambda name: name == EitherParameterServerRunner.name)
    chosen = wanted[0] if wanted else ProcessRunner.name
    partner = _PARTNERS.get(chosen)
    if overruled := [name for name in wanted[1:] if name != partner]:
        log.warning("%s takes priority over %s", chosen, " and ".join(overruled))
    if chosen == EitherParameterServerRunner.name:
        return EitherParameterServerRunner(with_mpi=partner in wanted)
    runner = DISTRIBUTIONS[chosen]()
    if partner in wanted:
        runner = MirroredRunner(runner)
    if env.framework == "tensorflow" or isinstance(runner, MirroredRunner):
        return TensorFlowDefaults(runner)
    if env.framework == "pytorch" or isinstance(runner, PyTorchDDPRunner):
        return PyTorchDefaults(runner)
    return runner


def takes_part(env: Environment) -> bool:
    """Whether a distribution is on, and this host is one of those that train together."""
    if not env.distributions:
        return False
    known = [group.name for group in env.instance_groups]
    unknown = [name for name in env.distribution_groups if name not in known]
    if known and unknown:
        raise LaunchError(
            f"The job has no instance group {unknown[0]}. {suggest(unknown[0], known)}"
        )
    if not env.distribution_hosts:
        key = env.option("distribution_groups").key
        raise LaunchError(f"{env.distributions[0]} is on, but {key} is empty. {suggest('', known)}")
    return env.current_host in env.distribution_hosts
