"""A job as SageMaker is asked for it. ``--job`` reads one, and the other options change it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

from trainlaunch.model.environment import InstanceGroup
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.record import Record
from trainlaunch.platforms.sagemaker.config_files import USUAL_BASE_DIR
from trainlaunch.platforms.sagemaker.toolkit import DEFAULT_GROUP
from trainlaunch.tools.local.hosts import INSTANCE_TYPE
from trainlaunch.tools.local.metrics import Metric

USUAL_CHECKPOINT_PATH = f"{USUAL_BASE_DIR}/checkpoints"


@dataclass(frozen=True)
class GroupSize(Record):
    """An instance group, by its size."""

    name: str = DEFAULT_GROUP
    count: int = 1
    instance_type: str = INSTANCE_TYPE


@dataclass(frozen=True)
class Input(Record):
    """A channel: where its data is, and how the hosts get it. The words are the API's."""

    name: str
    #: An S3 address or an absolute path; empty where the data is out of our reach.
    location: str
    data_type: str = "S3Prefix"
    mode: str = "File"
    distribution: str = "FullyReplicated"
    record_wrapper: str = "None"
    compression: str = "None"
    content_type: str | None = None
    #: The instance groups that get it; empty for all.
    groups: tuple[str, ...] = ()
    shuffle_seed: int | None = None
    #: What to take from each line of an augmented manifest.
    attributes: tuple[str, ...] = ()
    max_files: int | None = None

    @property
    def is_sharded(self) -> bool:
        return self.distribution == "ShardedByS3Key"

    def config(self) -> dict[str, str]:
        """Its entry in inputdataconfig.json."""
        return {
            "TrainingInputMode": self.mode,
            "S3DistributionType": self.distribution,
            "RecordWrapperType": self.record_wrapper,
            **({"ContentType": self.content_type} if self.content_type else {}),
        }


@dataclass(frozen=True)
class LocalJob(Record):
    """The job that ``train local`` runs, from its options or from a replayed description."""

    name: str = "local"
    region: str | None = None
    image: str = ""
    hyperparameters: Mapping[str, str] = field(default_factory=dict, repr=False)
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    groups: tuple[GroupSize, ...] = (GroupSize(),)
    channels: Mapping[str, Input] = field(default_factory=dict)
    metrics: tuple[Metric, ...] = ()
    checkpoint_path: str = USUAL_CHECKPOINT_PATH
    checkpoint_uri: str = ""
    #: What the container is started with, in place of the image's own command.
    container_command: tuple[str, ...] = ()
    is_isolated: bool = False
    #: Why it failed on SageMaker.
    failure_reason: str = ""
    #: What the job asks for and a local run does not give, each worded for a list.
    not_reproduced: tuple[str, ...] = ()

    @property
    def instance_groups(self) -> list[InstanceGroup]:
        """The groups with their hosts, which are numbered through."""
        named, first = [], 1
        for group in self.groups:
            hosts = tuple(f"algo-{number}" for number in range(first, first + group.count))
            named.append(InstanceGroup(group.name, group.instance_type, hosts))
            first += group.count
        return named

    @property
    def hosts(self) -> list[str]:
        return [host for group in self.instance_groups for host in group.hosts]

    def hosts_with(self, channel: Input) -> list[str]:
        groups = [g for g in self.instance_groups if not channel.groups or g.name in channel.groups]
        return [host for group in groups for host in group.hosts]

    def channels_of(self, host: str) -> list[Input]:
        return [channel for channel in self.channels.values() if host in self.hosts_with(channel)]

    def resources(self, host: str) -> dict[str, Any]:
        """What the host's resourceconfig.json says about instances."""
        (own,) = (group for group in self.instance_groups if host in group.hosts)
        return {
            "current_group_name": own.name,
            "current_instance_type": own.instance_type,
            "instance_groups": [
                {"instance_group_name": g.name, "instance_type": g.instance_type, "hosts": g.hosts}
                for g in self.instance_groups
            ],
        }

    def noting(self, *not_reproduced: str) -> LocalJob:
        return self.replace(not_reproduced=(*self.not_reproduced, *not_reproduced))


def is_channel_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9._-]{1,64}", name) and name.strip("."))


def scaled(groups: Sequence[GroupSize], hosts: int) -> tuple[GroupSize, ...]:
    """The same groups in about the same proportions. Each keeps at least one host."""
    if hosts < len(groups):
        raise LaunchError(
            f"--hosts {hosts} is too few for the instance groups "
            f"{', '.join(group.name for group in groups)}. Give at least {len(groups)}."
        )
    counts = dict.fromkeys(groups, 1)
    for _ in range(hosts - len(groups)):
        counts[min(groups, key=lambda group: counts[group] / group.count)] += 1
    return tuple(group.replace(count=counts[group]) for group in groups)
