"""One switch serves two frameworks. Which one is known only after the requirements are in."""

from __future__ import annotations

import logging
from typing import Sequence

from trainlaunch.model.entry_point import EntryPoint
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.plan import Plan
from trainlaunch.runners.base import DistributedRunner, Facts, Readiness, Runner
from trainlaunch.runners.dmlc import ParameterServerRunner
from trainlaunch.runners.mpi.runner import MPIRunner
from trainlaunch.runners.tensorflow import TensorFlowDefaults, TensorFlowServersRunner
from trainlaunch.system.programs import is_installed

log = logging.getLogger("trainlaunch")


class EitherParameterServerRunner(DistributedRunner):
    name = "parameter_server"
    ports = (*ParameterServerRunner.ports, *TensorFlowServersRunner.ports)

    def __init__(self, *, with_mpi: bool = False) -> None:
        self._with_mpi = with_mpi
        self._chosen: Runner | None = None

    def check(self, env: Environment) -> Readiness:
        found = _installed_frameworks()
        if not found:
            return Readiness(["RUN pip install tensorflow  # or mxnet"])
        choice = f"; choose with {setting_key('framework')}" if len(found) > 1 else ""
        return Readiness(remarks=f"for {' and '.join(found)}{choice}")

    def amend(self, env: Environment) -> Environment:
        return self._runner(env).amend(env)

    def probe(self, env: Environment) -> Facts:
        return self._runner(env).probe(env)

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        return self._runner(env).plan(env, entry, facts)

    def review(self, env: Environment) -> Sequence[str]:
        return self._runner(env).review(env)

    def _runner(self, env: Environment) -> Runner:
        self._chosen = self._chosen or self._choose(env.framework)
        return self._chosen

    def _choose(self, framework: str | None) -> Runner:
        found = [framework] if framework else _installed_frameworks()
        if found == ["mxnet"]:
            return ParameterServerRunner(MPIRunner() if self._with_mpi else None)
        if found == ["tensorflow"]:
            if self._with_mpi:
                log.warning("TensorFlow's parameter servers take priority over mpi")
            return TensorFlowDefaults(TensorFlowServersRunner())
        if framework:
            state = f"the framework is {framework}"
        else:
            state = "both are installed" if found else "neither is installed"
        raise LaunchError(
            f"Parameter servers are for MXNet or TensorFlow, and {state}. Install the one that "
            f"the script uses, and set {setting_key('framework')} to mxnet or tensorflow."
        )


def _installed_frameworks() -> list[str]:
    return list(filter(is_installed, ("mxnet", "tensorflow")))
