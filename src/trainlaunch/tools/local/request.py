"""The job that the arguments of ``train local`` ask for."""

from __future__ import annotations

import argparse
import logging
import os
from dataclasses import dataclass
from typing import Iterable, Mapping, Sequence

from trainlaunch.model.errors import LaunchError, setting_key, suggest
from trainlaunch.model.hyperparameters import named_values, unpassable
from trainlaunch.model.record import Record
from trainlaunch.model.settings import Settings
from trainlaunch.platforms.base import MOST_LOCAL_HOSTS
from trainlaunch.platforms.sagemaker import command_line, driver_files
from trainlaunch.platforms.sagemaker.takeover import OWN_INTERFACES_VARIABLE
from trainlaunch.platforms.sagemaker.toolkit import KEYS, SWITCHES, load_settings
from trainlaunch.tools.local.job import GroupSize, Input, LocalJob, is_channel_name, scaled
from trainlaunch.tools.local.metrics import Metric
from trainlaunch.tools.local.replay import load_job

log = logging.getLogger("trainlaunch")

_ABOUT_ARGUMENTS = ("arg_style", "arg_hyphens", "drop_args")
# Each word of --channel-config, and the field of Input that it sets.
_CHANNEL_WORDS = {
    **dict.fromkeys(("File", "FastFile", "Pipe"), "mode"),
    **dict.fromkeys(("FullyReplicated", "ShardedByS3Key"), "distribution"),
    **dict.fromkeys(("S3Prefix", "ManifestFile"), "data_type"),
    "RecordIO": "record_wrapper",
    "Gzip": "compression",
}


@dataclass(frozen=True)
class Request(Record):
    """All that the command line asks for."""

    job: LocalJob
    is_replay: bool
    #: It is a job of SDK version 3.
    is_model_trainers: bool
    #: The settings that carry a pasted command line.
    pasted: Mapping[str, str]
    settings: Settings


def read_request(options: argparse.Namespace, script_arguments: Sequence[str]) -> Request:
    original = load_job(options.job) if options.job else LocalJob()
    is_model_trainers = _is_model_trainers(original, options)
    job = original.replace(groups=_groups(original, options))
    if job.groups != original.groups and options.job:
        job = job.noting(f"the number of hosts: {len(job.hosts)} for its {len(original.hosts)}")
    hyperparameters = _with_distribution(job.hyperparameters, options, is_model_trainers)
    settings = {
        setting_key(name.replace("-", "_")): value
        for name, value in named_values("--set", options.set, "NAME=VALUE, such as hang_timeout=60")
    }
    pairs, pasted = command_line.read(script_arguments, {**hyperparameters, **settings})
    if pasted and setting_key("args") in settings:
        raise LaunchError("Give the script's words after --, or with --set args, but not both.")
    if pasted and any(setting_key(name) in settings for name in _ABOUT_ARGUMENTS):
        log.warning(
            "The words after -- are not all --key value pairs, so they reach the script as they "
            "are, whatever %s say",
            ", ".join(_ABOUT_ARGUMENTS),
        )
    variables = dict(named_values("--env", options.env, "NAME=VALUE, such as NCCL_DEBUG=INFO"))
    if "NCCL_SOCKET_IFNAME" in variables:
        variables[OWN_INTERFACES_VARIABLE] = "1"
    job = job.replace(
        hyperparameters={**hyperparameters, **settings, **pairs, **pasted},
        variables={**job.variables, **variables},
        channels=_channels(job, options),
        metrics=with_metrics(job.metrics, options.metric),
    )
    _check(job, options)
    # Checked once, here, instead of on every host.
    loaded = load_settings(job.hyperparameters, {**os.environ, **job.variables})
    return Request(job, bool(options.job), is_model_trainers, pasted, loaded)


def _is_model_trainers(job: LocalJob, options: argparse.Namespace) -> bool:
    if options.line is not None and (options.script or not options.line.strip()):
        raise LaunchError("Give either a SCRIPT or a --command, such as 'bash launch.sh'.")
    sdk = options.sdk or ("3" if options.line else "2")
    if options.job:
        sdk = "3" if driver_files.CHANNEL in job.channels else "2"
    if options.sdk not in (None, sdk):
        raise LaunchError(f"The job is not one of SDK {options.sdk}. Leave --sdk out.")
    if options.line and sdk == "2":
        raise LaunchError("Only a job of SDK 3 has a --command. Give a SCRIPT.")
    if options.line and options.distribution in ("mpi", "torch_distributed"):
        log.warning(
            "A ModelTrainer's command wins over its `distributed`. For the same job on SageMaker, "
            "give attach distribution=%r",
            options.distribution,
        )
    return sdk == "3"


def _known(option: str, name: str, names: Iterable[str], kind: str) -> str:
    if name not in (names := list(names)):
        advice = suggest(name, names) if names else f"The job has no {kind}."
        raise LaunchError(f"{option} names {name}, which is no {kind}. {advice}")
    return name


def _groups(job: LocalJob, options: argparse.Namespace) -> tuple[GroupSize, ...]:
    groups = {group.name: group for group in job.groups}
    if options.instance_group and not options.job:
        groups = {name: GroupSize(name) for name, _ in options.instance_group}
    for name, count in options.instance_group:
        _known("--instance-group", name, groups, "instance group")
        groups[name] = groups[name].replace(count=count)
    if options.hosts:
        return scaled(list(groups.values()), options.hosts)
    if (hosts := sum(group.count for group in groups.values())) > MOST_LOCAL_HOSTS:
        raise LaunchError(f"The job has {hosts} hosts. Give --hosts {MOST_LOCAL_HOSTS} or fewer.")
    return tuple(groups.values())


def _with_distribution(
    present: Mapping[str, str], options: argparse.Namespace, is_model_trainers: bool
) -> dict[str, str]:
    hyperparameters = dict(present)
    if options.distribution:
        for key in (*SWITCHES.values(), setting_key("distribution")):
            hyperparameters.pop(key, None)
        # A job may also have switches in its variables or files, and only the setting beats those.
        if options.distribution in SWITCHES and not (options.job or is_model_trainers):
            hyperparameters[SWITCHES[options.distribution]] = "true"
        else:
            hyperparameters[setting_key("distribution")] = options.distribution
    if options.processes_per_host:
        hyperparameters[KEYS["processes_per_host"]] = str(options.processes_per_host)
    if options.processes_per_host or options.hosts or options.instance_group:
        hyperparameters.pop(KEYS["total_processes"], None)
    return hyperparameters


def _channels(job: LocalJob, options: argparse.Namespace) -> dict[str, Input]:
    channels = dict(job.channels)
    form = "NAME=PATH, such as train=./data or train=s3://bucket/data"
    for name, location in named_values("--channel", options.channel, form):
        if not is_channel_name(name) or not location:
            raise LaunchError(f"--channel {name}={location} must be {form}.")
        if options.job and name not in job.channels:
            known = ", ".join(job.channels) or "none"
            log.warning("The job has no channel %s, so that is added. It has: %s", name, known)
        channels[name] = _relocated(channels.get(name, Input(name, "")), location)
    form = "NAME=WORD,..., such as train=Pipe,ShardedByS3Key"
    for name, words in named_values("--channel-config", options.channel_config, form):
        _known("--channel-config", name, channels, "channel")
        for word in words.split(","):
            channels[name] = _configured(channels[name], word.strip())
    # A limit for one channel wins over the limit for all.
    for name, limit in sorted(options.max_files, key=lambda pair: pair[0]):
        # A part of a pretrained model is no sample.
        everything = [channel for channel in channels if channel != "model"]
        for limited in [_known("--max-files", name, channels, "channel")] if name else everything:
            channels[limited] = channels[limited].replace(max_files=limit)
    return channels


def _relocated(channel: Input, location: str) -> Input:
    if location.startswith("s3://"):
        is_manifest = location.endswith(".manifest")
    elif os.path.exists(location := os.path.expanduser(location)):
        location = os.path.abspath(location)
        is_manifest = location.endswith(".manifest") and "Manifest" in channel.data_type
    else:
        raise LaunchError(f"The path {location} of the channel {channel.name} does not exist.")
    if not is_manifest:
        return channel.replace(location=location, data_type="S3Prefix")
    data_type = channel.data_type if "Manifest" in channel.data_type else "ManifestFile"
    return channel.replace(location=location, data_type=data_type)


def _configured(channel: Input, word: str) -> Input:
    key, colon, value = word.partition(":")
    if colon and key == "group":
        return channel.replace(groups=(*channel.groups, value))
    if colon and key == "type":
        return channel.replace(content_type=value)
    for known, field in _CHANNEL_WORDS.items():
        if word.lower() == known.lower():
            return channel.replace(**{field: known})
    choices = [*_CHANNEL_WORDS, "group:NAME", "type:CONTENT_TYPE"]
    raise LaunchError(f"--channel-config has the unknown word {word!r}. {suggest(word, choices)}")


def with_metrics(own: Iterable[Metric], given: Iterable[str]) -> tuple[Metric, ...]:
    """A job's own metrics, and those of ``--metric``, which replace any of the same name."""
    pairs = dict(named_values("--metric", given, r"NAME=REGEX, such as 'loss=loss: (\S+)'"))
    added = [Metric.from_api({"Name": name, "Regex": regex}) for name, regex in pairs.items()]
    return (*(metric for metric in own if metric.name not in pairs), *added)


def _check(job: LocalJob, options: argparse.Namespace) -> None:
    for name, value in job.variables.items():
        if problem := "its name holds =" if "=" in name else unpassable(f"{name}={value}"):
            raise LaunchError(f"The variable {name} cannot be set: {problem}. Remove it.")
    for channel in job.channels.values():
        for name in channel.groups:
            groups = [group.name for group in job.groups]
            _known(f"The channel {channel.name}", name, groups, "instance group")
    for name, _ in options.kill_host:
        _known("--kill-host", name, job.hosts, "host")
    for name, _ in options.kill_host_on:
        _known("--kill-host-on", name, job.hosts, "host")
