"""Lays a job out on the hosts of a cluster, and starts them."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import subprocess
from dataclasses import dataclass
from typing import Sequence

from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.hyperparameters import decode
from trainlaunch.model.record import Record
from trainlaunch.platforms.sagemaker.config_files import CHECKPOINTS, USUAL_BASE_DIR
from trainlaunch.platforms.sagemaker.platform import SageMaker
from trainlaunch.staging import entry_points, steps
from trainlaunch.tools.local import gpus
from trainlaunch.tools.local.channels import Channels
from trainlaunch.tools.local.code import Code
from trainlaunch.tools.local.copies import Copies
from trainlaunch.tools.local.files import is_inside
from trainlaunch.tools.local.hosts import Hosts, RunningHost
from trainlaunch.tools.local.interpreters import layered_python, variables_for
from trainlaunch.tools.local.job import USUAL_CHECKPOINT_PATH, LocalJob
from trainlaunch.tools.local.keeper import Keeper
from trainlaunch.tools.local.workspace import DATA, MODEL

log = logging.getLogger("trainlaunch")


@dataclass(frozen=True)
class Inputs(Record):
    """All that the hosts are given, once it is on this machine."""

    job: LocalJob
    code: Code
    channels: Channels
    #: Python's arguments for the program that each host runs.
    launcher: Sequence[str]
    is_replay: bool


class Layout:
    """Puts a job on the hosts: their folders, variables and Pythons."""

    def __init__(self, inputs: Inputs, cluster: Hosts, checkpoints: str, *, shared: bool) -> None:
        """With ``shared``, every host has the folder ``checkpoints`` itself."""
        self._inputs, self._job, self._cluster = inputs, inputs.job, cluster
        self._shared = checkpoints if shared else None
        path = self._job.checkpoint_path
        #: The job's own path for checkpoints, if the hosts can have it. Otherwise the usual one.
        self._checkpoint_path = path
        if not is_inside(path, USUAL_BASE_DIR) and not cluster.add_mount_point(path):
            self._checkpoint_path = USUAL_CHECKPOINT_PATH
            log.warning(
                "The hosts cannot have their own %s here. Arguments and variables that name it "
                "lead to $SM_CHECKPOINT_DIR instead, but a path in the code does not",
                path,
            )
        results = (os.path.join(USUAL_BASE_DIR, folder) for folder in (MODEL, DATA))
        if shared and any(is_inside(path, r) or is_inside(r, path) for r in results):
            raise LaunchError(f"The hosts cannot share {path}. Use --checkpoint-mode separate.")
        locations = (channel.location for channel in self._job.channels.values())
        self._copies = Copies(inputs.code, {checkpoints, *locations})
        self._pythons: dict[str, str] = {}
        self._variables: dict[str, dict[str, str]] = {}

    def make(self) -> None:
        job, cluster = self._job, self._cluster
        self._copies.announce(len(job.hosts), cluster.directory)
        documents = dict(self._inputs.code.documents)
        if job.checkpoint_uri:
            path = os.path.join("input", "config", CHECKPOINTS)
            documents[path] = json.dumps({"LocalPath": job.checkpoint_path})
        for host in job.hosts:
            hyperparameters = {n: self._moved(v, host) for n, v in job.hyperparameters.items()}
            configs = {channel.name: channel.config() for channel in job.channels_of(host)}
            cluster.configure(host, hyperparameters, configs, job.resources(host))
            os.makedirs(self.checkpoint_folder(host), exist_ok=True)
            if self._inputs.is_replay:
                # Where this folder exists already, no launcher uploads from it.
                os.mkdir(cluster.path(host, "output", "intermediate"))
            for path, text in documents.items():
                with open(cluster.path(host, path), "w", encoding="utf-8") as file:
                    file.write(self._moved(text, host))
            self._copies.make(cluster.path(host))
            python = self._pythons[host] = layered_python(cluster.path(host, ".system", "python"))
            own = {name: self._moved(value, host) for name, value in job.variables.items()}
            self._variables[host] = {"TRAINING_JOB_NAME": job.name, **variables_for(python, own)}
            # It marks a real job, which waits for the service after a stop.
            self._variables[host].pop("TRAINING_JOB_ARN", None)
        self._divide_gpus()

    def checkpoint_folder(self, host: str) -> str:
        """The host's own, as this machine names it."""
        path = self._checkpoint_path
        inside = path if is_inside(path, USUAL_BASE_DIR) else USUAL_CHECKPOINT_PATH
        return self._cluster.path(host, os.path.relpath(inside, USUAL_BASE_DIR))

    def install(self, host: str) -> None:
        """Installs the requirements outside the hosts, because those may have no network."""
        code = self._cluster.path(host, self._inputs.code.folder)
        kind = entry_points.kind_of(self._inputs.code.program, code)
        for command in steps.install_steps(self.environment(host), kind, code).values():
            log.info("For %s, %s", host, command.name)
            argv = [self._pythons[host], *command.argv[1:]]
            variables = {"PIP_QUIET": "1", **self._variables[host]}
            with contextlib.closing(Keeper()) as keeper:
                process = subprocess.Popen(argv, env=variables, cwd="/", stdout=2)
                keeper.keep(process.pid)
                if process.wait():
                    raise LaunchError(f"{command.name} failed. The output above says why.")
        installed = os.path.join(self._cluster.base_dir(host), self._inputs.code.folder)
        self._variables[host][steps.INSTALLED_VARIABLE] = installed

    def start(self, host: str, output: int, errors: int, *arguments: str) -> RunningHost:
        read_only, writable = self._inputs.channels.mounts(host, self._cluster.path(host))
        if self._shared or not is_inside(self._checkpoint_path, USUAL_BASE_DIR):
            writable[self._checkpoint_path] = self._shared or self.checkpoint_folder(host)
        return self._cluster.start(
            host,
            [self._pythons[host], *self._inputs.launcher, *arguments],
            self._variables[host],
            output=output,
            errors=errors,
            read_only=read_only,
            shared=writable,
        )

    def tidy(self) -> None:
        self._copies.tidy()
        for host in self._job.hosts:
            self._inputs.channels.tidy(self._cluster.path(host))

    def environment(self, host: str) -> Environment:
        """The job as the host will load it, but for a file in a channel, which is not there yet."""
        key = setting_key("hyperparameters_file")
        variables = {**self._variables[host], "SAGEMAKER_BASE_DIR": self._cluster.path(host)}
        return SageMaker({n: v for n, v in variables.items() if n.lower() != key}).load(
            hyperparameters={n: v for n, v in self._job.hyperparameters.items() if n != key},
        )

    def _divide_gpus(self) -> None:
        variables = {**os.environ, **self._job.variables}
        found = gpus.find_gpus(variables)
        if found is None:
            return
        for host, share in gpus.divide(found, self._job).items():
            if gpus.VARIABLE in variables or share != found:
                folder = os.path.dirname(self._pythons[host])
                self._variables[host].update(gpus.confine(share, folder, variables))

    def _moved(self, value: str, host: str) -> str:
        """A value in which the paths that the host lacks are changed to those that it has."""
        value = _with_path_changed(value, self._job.checkpoint_path, self._checkpoint_path)
        return _with_path_changed(value, USUAL_BASE_DIR, self._cluster.base_dir(host))


def _with_path_changed(value: str, old: str, new: str) -> str:
    if old == new or old not in value:
        return value
    # The value may be JSON, and the new path may need quoting in that.
    if decode(value) != value:
        new = json.dumps(new, ensure_ascii=False)[1:-1]
    return re.sub(rf"(?:(?<![\w./-])|(?<=://)){re.escape(old)}(?![\w.-])", lambda _: new, value)
