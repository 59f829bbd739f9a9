"""The built-in platforms, and the choice among them."""

from __future__ import annotations

import os
from typing import Mapping

from trainlaunch.model.environment import Environment
from trainlaunch.platforms.base import Platform
from trainlaunch.platforms.run import RUN_FILE_VARIABLE, RUN_VARIABLE
from trainlaunch.platforms.sagemaker.platform import SageMaker
from trainlaunch.runners.base import Runner

__all__ = ["PLATFORMS", "Environment", "choose_runner", "detect", "platform_of"]

#: The first that is present runs the job. SageMaker always is, so it stays last.
PLATFORMS: list[type[Platform]] = [SageMaker]


def is_train_run(variables: Mapping[str, str]) -> bool:
    """Whether a process with these variables belongs to a job of ``train run``."""
    return RUN_VARIABLE in variables or RUN_FILE_VARIABLE in variables


def _candidates(variables: Mapping[str, str]) -> list[type[Platform]]:
    """``train run`` has platforms of its own, which no other job need load."""
    if not is_train_run(variables):
        return PLATFORMS
    from trainlaunch.platforms.run.hosts import PlainHosts
    from trainlaunch.platforms.run.kubernetes import Kubernetes
    from trainlaunch.platforms.run.slurm import Slurm

    # Slurm may itself run in pods.
    return [Slurm, Kubernetes, PlainHosts]


def detect(variables: Mapping[str, str], *, is_launcher: bool = False) -> Platform:
    """The platform on which a process with these variables runs."""
    kind = next(kind for kind in _candidates(variables) if kind.is_present(variables))
    return kind(variables, is_launcher=is_launcher)


def platform_of(env: Environment) -> Platform:
    """The platform that has loaded an Environment."""
    kinds = _candidates(env.variables)
    kind = next((kind for kind in kinds if kind.name == env.platform), Platform)
    return kind(env.variables)


def load_environment(variables: Mapping[str, str] | None = None) -> Environment:
    """Reads the job of this process, or of one with other variables. It writes nothing."""
    return detect(os.environ if variables is None else variables).load()


def choose_runner(env: Environment) -> Runner:
    """The runner that the job asks for."""
    return platform_of(env).choose_runner(env)


# The public name ``trainlaunch.Environment`` is taken from here, so it always has this method.
Environment.load = staticmethod(load_environment)
