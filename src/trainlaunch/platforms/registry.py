"""The built-in platforms, and the choice among them."""

from __future__ import annotations

import os
from typing import Mapping

from trainlaunch.model.environment import Environment
from trainlaunch.platforms.base import Platform
from trainlaunch.platforms.sagemaker.platform import SageMaker
from trainlaunch.runners.base import Runner

__all__ = ["PLATFORMS", "Environment", "choose_runner", "detect", "platform_of"]

#: The first that is present runs the job. SageMaker always is, so it stays last.
PLATFORMS: list[type[Platform]] = [SageMaker]


def detect(variables: Mapping[str, str], *, is_launcher: bool = False) -> Platform:
    """The platform on which a process with these variables runs."""
    kind = next(kind for kind in PLATFORMS if kind.is_present(variables))
    return kind(variables, is_launcher=is_launcher)


def platform_of(env: Environment) -> Platform:
    """The platform that has loaded an Environment."""
    kind = next((kind for kind in PLATFORMS if kind.name == env.platform), Platform)
    return kind(env.variables)


def load_environment(variables: Mapping[str, str] | None = None) -> Environment:
    """Reads the job of this process, or of one with other variables. It writes nothing."""
    return detect(os.environ if variables is None else variables).load()


def choose_runner(env: Environment) -> Runner:
    """The runner that the job asks for."""
    return platform_of(env).choose_runner(env)


# The public name ``trainlaunch.Environment`` is taken from here, so it always has this method.
Environment.load = staticmethod(load_environment)
