"""The helper processes that stage the code. Each can be ended at any moment."""

from __future__ import annotations

import logging
import os
import shutil
import sys

from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.plan import Command
from trainlaunch.staging import SCRATCH_PREFIX, entry_points, without_file_scheme

log = logging.getLogger("trainlaunch")

REQUIREMENTS = "requirements.txt"
#: Set by ``train local``, whose hosts may have no network.
INSTALLED_VARIABLE = "TRAINLAUNCH_INSTALLED"
#: Tells the installer that other hosts may be installing into the same Python.
TURNS_VARIABLE = "TRAINLAUNCH_TAKE_TURNS"


def fetch_step(env: Environment, name: str) -> Command | None:
    """The command that fetches the code.

    None when the image or an earlier run has already put the entry point there.
    """
    source, directory = without_file_scheme(env.submit_directory), env.code_dir
    if "://" not in source:
        source = os.path.abspath(source)
        if os.path.realpath(source) == os.path.realpath(directory):
            if not os.path.isdir(directory) or not os.listdir(directory):
                raise LaunchError(
                    f"The entry point {name} is not in {directory}. "
                    f"That is empty: set {env.options.source.key}."
                )
            return None
    if entry_points.is_there(name, directory):
        log.info("%s is in %s already, so %s is not fetched", name, directory, source)
        return None
    argv = (sys.executable, "-m", "trainlaunch.staging.fetch", source, directory)
    return Command("fetching the code", (*argv, env.region or ""), cwd="/")


def tidy(directory: str) -> None:
    """A fetch that was killed has left its scratch folder."""
    for name in os.listdir(directory) if os.access(directory, os.R_OK) else ():
        if name.startswith(SCRATCH_PREFIX):
            shutil.rmtree(os.path.join(directory, name), ignore_errors=True)


def install_steps(
    env: Environment, kind: str, directory: str, copy: str | None = None, *, strict: bool = False
) -> dict[str, Command]:
    """The installs, by their phases and in order. The code may so far be only in ``copy``.

    Unless ``strict``, a script may run though the pyproject.toml beside it cannot be installed.
    """
    if env.variables.get(INSTALLED_VARIABLE) == directory:
        return {}
    requirements = _requirements(env.settings.requirements, copy or directory)
    cache = env.conventions.cache_dir
    turns = {TURNS_VARIABLE: "1"} if env.conventions.runs_in_place else {}

    def step(what: str, target: str) -> Command:
        argv = (sys.executable, "-m", "trainlaunch.staging.installer", target, requirements, cache)
        # Not the code directory, whose modules could shadow the installer's own.
        return Command(f"installing {what}", (*argv, directory), turns, "/", signal_group=True)

    steps = {"requirements": step(requirements, "requirements")} if requirements else {}
    if kind == "package" and env.settings.install_package:
        # A module may exist only once it is installed.
        needed = env.program and not entry_points.is_there(env.program, copy or directory)
        target = "package" if strict or needed else "optional-package"
        steps["package"] = step("the package", target)
    return steps


def _requirements(setting: str, directory: str) -> str:
    if setting.lower() == "none":
        return ""
    if os.path.isfile(os.path.join(directory, setting)):
        return setting
    if setting != REQUIREMENTS:
        raise LaunchError(
            f"{setting_key('requirements')} names {setting}, which is not in {directory}. "
            "Give a file of the code, or none."
        )
    return ""
