"""Reads and checks the three files in ``input/config``."""

from __future__ import annotations

import json
import os
import re
from typing import Any, Mapping

from trainlaunch.model.errors import LaunchError, suggest
from trainlaunch.platforms.sagemaker.takeover import BUNDLE_CHANNEL

USUAL_BASE_DIR = "/opt/ml"
HYPERPARAMETERS = "hyperparameters.json"
INPUT_DATA = "inputdataconfig.json"
RESOURCES = "resourceconfig.json"
CHECKPOINTS = "checkpointconfig.json"


LARGEST_FILE = 16 << 20

_INPUT_MODES = ("File", "FastFile", "Pipe")
# Host names end up in mpirun's host list and in SSH's configuration.
_HOST_NAME = r"\w[\w.-]*"


def base_directory(variables: Mapping[str, str]) -> str:
    return os.path.abspath(variables.get("SAGEMAKER_BASE_DIR") or USUAL_BASE_DIR)


def read(base_dir: str, name: str) -> dict[str, Any]:
    """One file's content, which is empty if there is no such file."""
    path = _path(base_dir, name)
    return read_object(path) if os.path.lexists(path) else {}


def read_resources(base_dir: str, variables: Mapping[str, str]) -> dict[str, Any]:
    """The resource file, with what a single host may leave out."""
    return completed(read(base_dir, RESOURCES)) or single_host(base_dir, variables)


def has_checkpoints(base_dir: str) -> bool:
    """Whether the job has an address in S3 for its checkpoints."""
    return os.path.exists(_path(base_dir, CHECKPOINTS))


def read_checkpoint_path(base_dir: str) -> str:
    """The checkpoints' folder, if the job names one.

    Only a job that keeps checkpoints has the file. No job fails for a broken one.
    """
    try:
        return str(read(base_dir, CHECKPOINTS).get("LocalPath") or "")
    except LaunchError:
        return ""


def read_more_hyperparameters(base_dir: str, setting: str) -> dict[str, Any]:
    """Reads a file of ordinary JSON into the encoding of hyperparameters.json."""
    path = os.path.join(base_dir, "input", "data", setting)
    if not os.path.isfile(path):
        raise LaunchError(
            f"sagemaker_launcher_hyperparameters_file names {path}, which is no file. "
            "Write it as CHANNEL/FILE, for a channel in File or FastFile mode."
        )
    return {
        name: value if type(value) is _Spelling else json.dumps(value)
        for name, value in read_object(path).items()
    }


def single_host(base_dir: str, variables: Mapping[str, str]) -> dict[str, Any]:
    """Stands in for a missing resource file, where there is a job and it cannot be a cluster."""
    path = _path(base_dir, RESOURCES)
    if variables.get("TRAINING_JOB_ARN"):
        raise unknown_hosts(base_dir)
    named = any(variables.get(f"SAGEMAKER_{name}") for name in ("PROGRAM", "TRAINING_MODULE"))
    if os.path.isdir(os.path.dirname(path)) or (named and os.path.isdir(base_dir)):
        return {"current_host": "algo-1", "hosts": ["algo-1"]}
    raise LaunchError(
        f"{path} does not exist, so this is no SageMaker job. To run a script on this "
        "machine use `train local SCRIPT`, or point SAGEMAKER_BASE_DIR at a job's folder."
    )


def unknown_hosts(base_dir: str) -> LaunchError:
    return LaunchError(
        f"{_path(base_dir, RESOURCES)} is missing or empty, and this job may have several hosts. "
        'For one host, write {"hosts": ["algo-1"]} there.'
    )


def completed(resources: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in ``current_host``. A single host need not be named twice."""
    hosts = resources.get("hosts")
    if isinstance(hosts, list) and len(hosts) == 1 and resources.get("current_host") is None:
        return {**resources, "current_host": hosts[0]}
    return dict(resources)


class _Spelling(str):
    """A bare number as it was written, because 3.10 is not 3.1."""


def _path(base_dir: str, name: str) -> str:
    return os.path.join(base_dir, "input", "config", name)


def read_object(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > LARGEST_FILE:
                raise LaunchError(f"{path} is larger than 16 MiB. Put data in a file of its own.")
            # Given bytes, json copes with UTF-16 and with byte order marks.
            content = json.loads(data := file.read())
    except OSError as error:
        raise LaunchError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        state = "is not valid JSON" if data.strip() else "is empty"
        raise LaunchError(f"{path} {state}: {error}. Write a JSON object there.") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise LaunchError(f"{path} must hold a JSON object, such as {{}}.")
    if floats := [name for name, value in content.items() if type(value) is float]:
        spelt = json.loads(data, parse_float=_Spelling, parse_constant=_Spelling)
        content.update({name: spelt[name] for name in floats})
    return content


def check_resources(config: Mapping[str, Any]) -> None:
    hosts = config.get("hosts")
    _check_hosts(hosts, "hosts")
    if config.get("current_host") not in config["hosts"]:
        raise _bad("current_host", f"must be one of {hosts}", config.get("current_host"))
    for key in ("network_interface_name", "current_instance_type", "current_group_name"):
        if not isinstance(config.get(key) or "", str):
            raise _bad(key, "must be a string", config[key])
    for key in ("instance_groups", "topology"):
        entries = config.get(key) or []
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise _bad(key, "must be a list of objects", entries)
    for group in config.get("instance_groups") or []:
        name = group.get("instance_group_name")
        if not isinstance(name, str):
            raise _bad("instance_group_name", "must be a string", name)
        _check_hosts(group.get("hosts"), f"hosts of the group {name}")
        if not set(group["hosts"]) <= set(config["hosts"]):
            raise _bad(f"hosts of the group {name}", f"must be among {hosts}", group["hosts"])


def channels_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out our own, and keys such as "_comment", whose values describe no channel."""
    return {
        name: channel or {}
        for name, channel in config.items()
        if name != BUNDLE_CHANNEL and (channel is None or isinstance(channel, dict))
    }


def check_channels(config: Mapping[str, Any]) -> None:
    for name, channel in config.items():
        mode = channel.get("TrainingInputMode") or "File"
        if mode not in _INPUT_MODES:
            raise LaunchError(
                f"{INPUT_DATA}: the channel {name} has the unknown TrainingInputMode {mode!r}. "
                + suggest(str(mode), _INPUT_MODES)
            )


def _check_hosts(hosts: Any, key: str) -> None:
    if not (
        isinstance(hosts, list)
        and hosts
        and all(isinstance(h, str) and re.fullmatch(_HOST_NAME, h, re.ASCII) for h in hosts)
        and len(set(hosts)) == len(hosts)
    ):
        raise _bad(key, 'must be a list of distinct host names, such as ["algo-1"]', hosts)


def _bad(key: str, rule: str, found: Any) -> LaunchError:
    return LaunchError(f"{RESOURCES}: {key} {rule}, but it is {json.dumps(found)}.")
