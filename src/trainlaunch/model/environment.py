"""The Environment and its parts."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field
from typing import Any, Mapping

from trainlaunch.model import hyperparameters as hp
from trainlaunch.model.errors import LaunchError, suggest
from trainlaunch.model.platform import Network, Option, Platform
from trainlaunch.model.record import Record
from trainlaunch.model.settings import Settings

#: AWS's container packages, whose work we do when they are not installed, and their frameworks.
CONTAINERS = {
    "sagemaker_mxnet_container": "mxnet",
    "sagemaker_pytorch_container": "pytorch",
    "sagemaker_sklearn_container": None,
    "sagemaker_tensorflow_container": "tensorflow",
    "sagemaker_xgboost_container": None,
}
_LOG_LEVELS = ("critical", "debug", "error", "fatal", "info", "notset", "warn", "warning")


@dataclass(frozen=True)
class Devices(Record):
    cpus: int = 1
    gpus: int = 0
    neurons: int = 0


@dataclass(frozen=True)
class Channel(Record):
    name: str
    #: A directory, except in Pipe mode: see ``pipe``.
    path: str
    #: "File", "FastFile" or "Pipe".
    mode: str
    sharded: bool
    record_io: bool
    content_type: str | None

    def pipe(self, epoch: int) -> str:
        """The FIFO for an epoch in Pipe mode. It may appear some time after the job starts."""
        return f"{self.path}_{epoch}"


@dataclass(frozen=True)
class InstanceGroup(Record):
    name: str
    instance_type: str
    hosts: tuple[str, ...]


@dataclass(frozen=True)
class Environment(Record):
    """The job, as this host sees it. Get one from ``Environment.load()``."""

    platform: Platform
    network: Network
    base_dir: str
    current_host: str
    hosts: tuple[str, ...]
    network_interface: str
    instance_type: str
    instance_group: str
    instance_groups: tuple[InstanceGroup, ...]
    channels: Mapping[str, Channel]
    devices: Devices
    settings: Settings
    #: The three files and the variables, as given.
    resource_config: Mapping[str, Any] = field(repr=False)
    input_data_config: Mapping[str, Any] = field(repr=False)
    raw_hyperparameters: Mapping[str, Any] = field(repr=False)
    variables: Mapping[str, str] = field(repr=False)
    #: Empty unless the job has chosen one; see ``checkpoint_dir``.
    checkpoint_path: str = ""

    @classmethod
    def load(
        cls,
        variables: Mapping[str, str] | None = None,
        *,
        resource_config: Mapping[str, Any] | None = None,
        input_data_config: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> Environment:
        """Read the job. Each argument replaces ``os.environ`` or the content of one file."""
        from trainlaunch import platforms

        variables = dict(os.environ if variables is None else variables)
        platform = platforms.detect(variables)
        return platform.load(variables, resource_config, input_data_config, hyperparameters)

    @property
    def code_dir(self) -> str:
        return self.platform.code_dir(self)

    @property
    def model_dir(self) -> str:
        return os.path.join(self.base_dir, "model")

    @property
    def checkpoint_dir(self) -> str:
        return self.checkpoint_path or os.path.join(self.base_dir, "checkpoints")

    @property
    def input_dir(self) -> str:
        return os.path.join(self.base_dir, "input")

    @property
    def output_dir(self) -> str:
        return os.path.join(self.base_dir, "output")

    @property
    def output_data_dir(self) -> str:
        return os.path.join(self.output_dir, "data")

    @property
    def output_intermediate_dir(self) -> str:
        return os.path.join(self.output_dir, "intermediate")

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The script's hyperparameters, decoded."""
        return {name: hp.decode(raw) for name, raw in self._for_script().items()}

    @property
    def hyperparameters_as_typed(self) -> dict[str, Any]:
        """The same, except that a bare number keeps its spelling."""
        return {name: hp.as_typed(raw) for name, raw in self._for_script().items()}

    @property
    def framework_parameters(self) -> dict[str, Any]:
        return self.platform.framework_parameters(self)

    @property
    def topology(self) -> list[dict[str, Any]]:
        return [dict(entry) for entry in self.resource_config.get("topology") or ()]

    def address_of(self, host: str) -> str:
        """The name or address at which a host is reached."""
        return self.network.address_of(host)

    def port_on(self, host: str, usual: int) -> int:
        """The port to use on a host. Hosts that share a network cannot all have the usual one."""
        return self.network.port_on(self.hosts.index(host) if host in self.hosts else 0, usual)

    def option(self, name: str) -> Option:
        return self.platform.option(self, name)

    @property
    def program(self) -> str | None:
        return self.option("program").text() or None

    @property
    def submit_directory(self) -> str:
        return self.option("source").text() or self.code_dir

    @property
    def training_module(self) -> str | None:
        return self.option("training_module").text() or None

    @property
    def framework(self) -> str | None:
        """The framework whose container's defaults the job gets."""
        package = (self.training_module or "").partition(".")[0]
        return self.settings.framework or CONTAINERS.get(package)

    @property
    def job_name(self) -> str | None:
        return self.option("job_name").text() or None

    @property
    def region(self) -> str | None:
        fallback = self.variables.get("AWS_DEFAULT_REGION") or self.variables.get("AWS_REGION")
        return self.option("region").text() or fallback

    @property
    def log_level(self) -> int:
        option = self.option("log_level")
        word = str(hp.unwrap(option.value)).strip().lower().replace("logging.", "")
        if option.value is None or not word.isalpha():
            return option.integer(logging.INFO, 0)
        if word not in _LOG_LEVELS:
            raise LaunchError(f"{option.key} is {option.value!r}. {suggest(word, _LOG_LEVELS)}")
        return int(getattr(logging, word.upper()))

    @property
    def distributions(self) -> tuple[str, ...]:
        """The distributions asked for, highest priority first."""
        if self.settings.distribution:
            return () if self.settings.distribution == "none" else (self.settings.distribution,)
        return self.platform.distributions(self)

    @property
    def distribution_groups(self) -> tuple[str, ...]:
        option = self.option("distribution_groups")
        groups = hp.unwrap(option.value)
        if groups is None:
            return (self.instance_group,) if self.distributions else ()
        if not isinstance(groups, list) or not all(isinstance(group, str) for group in groups):
            raise LaunchError(
                f'{option.key} is {groups!r}. Set it to a JSON list, such as ["workers"].'
            )
        return tuple(groups)

    @property
    def distribution_hosts(self) -> tuple[str, ...]:
        """The hosts that train together, in the order that gives them their indexes.

        Where the job names no distribution and no group, that is all of them.
        """
        chosen = self.distribution_groups
        if not self.instance_groups or not (chosen or self.distributions):
            return self.platform.in_order(self.hosts)
        groups = [group for group in self.instance_groups if group.name in chosen]
        return self.platform.in_order([host for group in groups for host in group.hosts])

    @property
    def leader(self) -> str:
        return (self.distribution_hosts or self.hosts)[0]

    @property
    def is_leader(self) -> bool:
        return self.current_host == self.leader

    def _for_script(self) -> dict[str, Any]:
        raw = self.raw_hyperparameters
        return {name: raw[name] for name in raw if self.platform.is_for_script(self, name)}
