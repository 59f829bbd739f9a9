"""The Environment, which is the job as plain data, and its parts."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field
from typing import Any, Callable, ClassVar, Mapping, Sequence

from trainlaunch.model import hyperparameters as hp
from trainlaunch.model.errors import LaunchError, suggest
from trainlaunch.model.platform import Conventions, Network, Options, Roster, TrainingModule, Tuning
from trainlaunch.model.record import Record
from trainlaunch.model.settings import Settings

#: Where the reports are, in the job's output data.
REPORT_FOLDER = "trainlaunch"
#: In it, the reports of the runs before this one.
EARLIER_FOLDER = "earlier"
#: A running job's report is written at least this often, in seconds.
LONGEST_REPORT_PAUSE = 300
_USUAL_FOLDERS = {
    "code_dir": "code",
    "model_dir": "model",
    "checkpoint_dir": "checkpoints",
    "input_dir": "input",
    "output_dir": "output",
}


@dataclass(frozen=True)
class Devices(Record):
    """How many processors of each kind the job has on this host."""

    cpus: int = 1
    gpus: int = 0
    neurons: int = 0
    #: The GPUs as nvidia-smi knows them, if the host has others that are not the job's.
    gpu_ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class Channel(Record):
    """One named input of the job."""

    name: str
    #: A directory, except in Pipe mode: see ``pipe``.
    path: str
    #: "File", "FastFile" or "Pipe".
    mode: str = "File"
    sharded: bool = False
    record_io: bool = False
    content_type: str | None = None

    def pipe(self, epoch: int) -> str:
        """The FIFO for an epoch in Pipe mode. It may appear some time after the job starts."""
        return f"{self.path}_{epoch}"


@dataclass(frozen=True)
class InstanceGroup(Record):
    """Hosts of one type, in a job that may have several."""

    name: str
    instance_type: str
    hosts: tuple[str, ...]


@dataclass(frozen=True)
class Environment(Record):
    """The job, as this host sees it. A platform makes it, and need give only the first fields."""

    #: Reads this process's job, whatever its platform. ``platforms/registry.py`` sets it to its
    #: ``load_environment``, so that the records need not know any platform.
    load: ClassVar[Callable[..., Environment]]

    #: The ``name`` of the platform that has made it.
    platform: str
    #: The job's own folder.
    base_dir: str
    options: Options
    #: The variables that the launcher was given, which the script inherits.
    variables: Mapping[str, str] = field(repr=False)

    # The hosts. Their names need not resolve: see ``Network``.
    current_host: str = "localhost"
    hosts: tuple[str, ...] = ("localhost",)
    network: Network = field(default_factory=Network)
    network_interface: str = "eth0"
    instance_type: str = "local"
    instance_group: str = ""
    instance_groups: tuple[InstanceGroup, ...] = ()
    topology: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    #: All hosts in the order of their ranks, if that is not the order of their groups.
    rank_order: tuple[str, ...] = ()
    devices: Devices = field(default_factory=Devices)

    # Folders. Each that is left empty lies in ``base_dir``.
    code_dir: str = ""
    model_dir: str = ""
    checkpoint_dir: str = ""
    input_dir: str = ""
    output_dir: str = ""
    channels: Mapping[str, Channel] = field(default_factory=dict)
    #: An S3 address for the files in ``output_intermediate_dir``.
    intermediate_destination: str = ""

    # What the script receives.
    arguments: Sequence[str] = field(default=(), repr=False)
    script_variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: Its hyperparameters, each as JSON or as plain text.
    raw_hyperparameters: Mapping[str, Any] = field(default_factory=dict, repr=False)
    framework_parameters: Mapping[str, Any] = field(default_factory=dict, repr=False)

    # How it is run.
    settings: Settings = field(default_factory=Settings)
    #: The distributions that are on without the setting ``distribution``, highest priority first.
    switched_on: tuple[str, ...] = ()
    #: The framework that the image is for, unless the setting ``framework`` names one.
    image_framework: str | None = None
    training_module: TrainingModule | None = None
    job_name: str | None = None
    region: str | None = None
    log_level: int = logging.INFO
    conventions: Conventions = field(default_factory=Conventions, repr=False)
    tuning: Tuning = field(default_factory=Tuning, repr=False)

    def __post_init__(self) -> None:
        for name, folder in _USUAL_FOLDERS.items():
            if not getattr(self, name):
                object.__setattr__(self, name, os.path.join(self.base_dir, folder))

    @property
    def output_data_dir(self) -> str:
        return os.path.join(self.output_dir, "data")

    @property
    def output_intermediate_dir(self) -> str:
        return os.path.join(self.output_dir, "intermediate")

    @property
    def report_dir(self) -> str:
        """The folder for the report, and for the output of ranks that are not logged."""
        return os.path.join(self.output_data_dir, REPORT_FOLDER)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The script's hyperparameters, decoded."""
        return {name: hp.decode(raw) for name, raw in self.raw_hyperparameters.items()}

    @property
    def hyperparameters_as_typed(self) -> dict[str, Any]:
        """The script's hyperparameters, decoded, except that a bare number keeps its spelling."""
        return {name: hp.as_typed(raw) for name, raw in self.raw_hyperparameters.items()}

    def address_of(self, host: str) -> str:
        """The name or address at which a host is reached."""
        return self.network.address_of(host)

    def port_on(self, host: str, usual: int) -> int:
        """The port to use on a host. Hosts that share a network cannot all have the usual one."""
        return self.network.port_on(self.hosts.index(host) if host in self.hosts else 0, usual)

    def with_roster(self, roster: Roster, interface: str) -> Environment:
        """The job once its hosts have met. This host is reached at that ``interface``."""
        network, hosts = self.network, self.hosts
        assert network.rendezvous
        if not (network.rendezvous.has_real_names or network.shared_address or len(hosts) == 1):
            hosts = roster.addresses
        addresses = dict(zip((*self.hosts, *hosts), 2 * roster.addresses))
        return self.replace(
            current_host=hosts[self.hosts.index(self.current_host)],
            hosts=hosts,
            network=network.replace(addresses=addresses, roster=roster),
            network_interface=interface,
        )

    @property
    def program(self) -> str | None:
        return self.options.program.text() or None

    @property
    def submit_directory(self) -> str:
        return self.options.source.text() or self.code_dir

    @property
    def framework(self) -> str | None:
        """The framework whose container's defaults the job gets."""
        return self.settings.framework or self.image_framework

    @property
    def distributions(self) -> tuple[str, ...]:
        """The distributions asked for, highest priority first."""
        if self.settings.distribution:
            return () if self.settings.distribution == "none" else (self.settings.distribution,)
        return self.switched_on

    @property
    def distribution_groups(self) -> tuple[str, ...]:
        option = self.options.distribution_groups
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
        chosen, hosts = self.distribution_groups, self.hosts
        if self.instance_groups and (chosen or self.distributions):
            groups = [group for group in self.instance_groups if group.name in chosen]
            hosts = tuple(host for group in groups for host in group.hosts)
        return tuple(host for host in self.rank_order if host in hosts) or hosts

    @property
    def leader(self) -> str:
        return (self.distribution_hosts or self.hosts)[0]

    @property
    def is_leader(self) -> bool:
        return self.current_host == self.leader

    def takes_part(self) -> bool:
        """Whether a distribution is on, and this host is one of those that train together."""
        if not self.distributions:
            return False
        known = [group.name for group in self.instance_groups]
        unknown = [name for name in self.distribution_groups if name not in known]
        if known and unknown:
            raise LaunchError(
                f"The job has no instance group {unknown[0]}. {suggest(unknown[0], known)}"
            )
        if not self.distribution_hosts:
            key, wanted = self.options.distribution_groups.key, self.distributions[0]
            raise LaunchError(f"{wanted} is on, but {key} is empty. {suggest('', known)}")
        return self.current_host in self.distribution_hosts
