"""The job as a mapping. As callers expect, importing this module prepares the job's folders."""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import TYPE_CHECKING, Any, Mapping

from sagemaker_training import mapping
from trainlaunch.model import hyperparameters as _hyperparameters
from trainlaunch.model.settings import Settings as _Settings
from trainlaunch.platforms import registry as _registry
from trainlaunch.platforms.sagemaker import config_files as _files
from trainlaunch.platforms.sagemaker import hardware as _hardware
from trainlaunch.platforms.sagemaker import toolkit as _toolkit
from trainlaunch.platforms.sagemaker import variables as _exports
from trainlaunch.platforms.sagemaker.toolkit import SWITCHES as _SWITCHES
from trainlaunch.platforms.sagemaker.toolkit import load_settings as _load_settings
from trainlaunch.system import hardware as _gpus
from trainlaunch.system import programs as _programs

BASE_PATH_ENV = "SAGEMAKER_BASE_DIR"
SAGEMAKER_BASE_PATH = "/opt/ml"
HYPERPARAMETERS_FILE = _files.HYPERPARAMETERS
INPUT_DATA_CONFIG_FILE = _files.INPUT_DATA
RESOURCE_CONFIG_FILE = _files.RESOURCES


def _make_practice_job() -> str:
    base = os.path.expanduser(f"~/sagemaker_local/jobs/{time.time()}/opt/ml")
    for folder in ("input/config", "model", "output/data"):
        os.makedirs(os.path.join(base, folder))
    host = os.uname().nodename
    resources = {"current_host": host, "hosts": [host]}
    for name in (HYPERPARAMETERS_FILE, INPUT_DATA_CONFIG_FILE, RESOURCE_CONFIG_FILE):
        with open(os.path.join(base, "input", "config", name), "w") as file:
            json.dump(resources if name == RESOURCE_CONFIG_FILE else {}, file)
    return base


def _job_of_train_run() -> _toolkit.SageMakerEnvironment | None:
    """Such a job has no config files, and its folders are where the user has put them."""
    env = _registry.load_environment() if _registry.is_train_run(os.environ) else None
    return env if isinstance(env, _toolkit.SageMakerEnvironment) else None


_run = _job_of_train_run()
if not (_run or os.environ.get(BASE_PATH_ENV) or os.path.exists(SAGEMAKER_BASE_PATH)):
    os.environ[BASE_PATH_ENV] = _make_practice_job()

base_dir = _run.base_dir if _run else _files.base_directory(os.environ)
code_dir = _run.code_dir if _run else os.path.join(base_dir, "code")
model_dir = os.path.join(base_dir, "model")
input_dir = os.path.join(base_dir, "input")
input_config_dir = os.path.join(input_dir, "config")
output_dir = _run.output_dir if _run else os.path.join(base_dir, "output")
output_data_dir = os.path.join(output_dir, "data")
output_intermediate_dir = os.path.join(output_dir, "intermediate")
hyperparameters_file_dir = os.path.join(input_config_dir, HYPERPARAMETERS_FILE)
input_data_config_file_dir = os.path.join(input_config_dir, INPUT_DATA_CONFIG_FILE)
resource_config_file_dir = os.path.join(input_config_dir, RESOURCE_CONFIG_FILE)

with contextlib.suppress(OSError):
    os.makedirs(code_dir, exist_ok=True)


class _SpeltFloat(float):
    """A number that remembers how it was written.

    Containers take decoded values and give them back, and 3.10 must survive the trip.
    """

    spelling: str

    def __str__(self) -> str:
        return self.spelling


def _decode(raw: Any) -> Any:
    value = _hyperparameters.decode(raw)
    if isinstance(value, float) and isinstance(raw, str) and str(value) != raw:
        value = _SpeltFloat(value)
        value.spelling = raw
    return value


def _encode(values: Mapping[str, Any]) -> dict[str, Any]:
    """The core decodes each string once."""
    return {
        name: json.dumps(v) if isinstance(v, str) else _as_typed(v) for name, v in values.items()
    }


def _as_typed(value: Any) -> Any:
    return value.spelling if isinstance(value, _SpeltFloat) else value


def read_hyperparameters() -> dict[str, Any]:
    if _run:
        return {name: _decode(raw) for name, raw in _run.all_hyperparameters.items()}
    given = _files.read(base_dir, HYPERPARAMETERS_FILE)
    if more := _load_settings(given, os.environ).hyperparameters_file:
        given = {**_files.read_more_hyperparameters(base_dir, more), **given}
    return {name: _decode(raw) for name, raw in given.items()}


def read_resource_config() -> dict[str, Any]:
    return dict(_run.resource_config) if _run else _files.read_resources(base_dir, os.environ)


def read_input_data_config() -> dict[str, Any]:
    return dict(_run.input_data_config) if _run else _files.read(base_dir, INPUT_DATA_CONFIG_FILE)


def channel_path(channel: str) -> str:
    if _run and channel in _run.channels:
        return _run.channels[channel].path
    return os.path.join(input_dir, "data", channel)


def num_cpus() -> int:
    return _run.devices.cpus if _run else os.cpu_count() or 1


def num_gpus() -> int:
    return _run.devices.gpus if _run else _gpus.count_gpus(os.environ, _Settings.probe_timeout)


def num_neurons(instance_type: str) -> int:
    return _hardware.count_neurons(instance_type, os.environ, _Settings.probe_timeout)


def validate_smddprun() -> bool:
    return bool(_programs.find_program("smddprun", os.environ))


def validate_smddpmprun() -> bool:
    return bool(_programs.find_program("smddpmprun", os.environ))


def write_env_vars(env_vars: Mapping[str, str] | None = None) -> None:
    """Leaves out what would keep this process from starting others. The script gets it all."""
    room = os.sysconf("SC_ARG_MAX") // 4
    for name, value in sorted((env_vars or {}).items(), key=lambda pair: len(pair[1])):
        room -= _hyperparameters.size_of(name + value)
        if room > 0 and "=" not in name and not _hyperparameters.unpassable(f"{name}={value}"):
            os.environ[name] = value


class Environment(mapping.MappingMixin):
    """Has a property for each key of SM_TRAINING_ENV."""

    def __init__(
        self,
        resource_config: Mapping[str, Any] | None = None,
        input_data_config: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> None:
        given = hyperparameters or read_hyperparameters()
        self._core = _run or _toolkit.load(
            {**os.environ, BASE_PATH_ENV: base_dir},
            resource_config=resource_config or None,
            input_data_config=input_data_config or None,
            hyperparameters=_encode(given),
        )
        self._values = _exports.describe(self._core)
        self._values["hyperparameters"] = {
            name: given.get(name, value) for name, value in self._core.hyperparameters.items()
        }
        # Containers look for their switches only here, and take any text for "on".
        parameters, wanted = (
            self._values["additional_framework_parameters"],
            self._core.distributions,
        )
        for distribution, switch in _SWITCHES.items():
            if bool(parameters.get(switch)) != (distribution in wanted):
                parameters[switch] = distribution in wanted
        os.environ.update(_toolkit.job_variables(self._core))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def to_cmd_args(self) -> list[str]:
        return mapping.to_cmd_args(self.hyperparameters)

    def to_env_vars(self) -> dict[str, str]:
        typed = {name: _as_typed(value) for name, value in self.hyperparameters.items()}
        return _exports.sm_variables(dict(self), typed, os.environ)

    def sagemaker_s3_output(self) -> Any:
        return self._core.option("intermediate_destination").value

    def get_current_instance_group(self) -> Any:
        return self.current_instance_group

    def get_current_instance_group_hosts(self) -> Any:
        return self.current_instance_group_hosts

    def get_distribution_hosts(self) -> Any:
        return self.distribution_hosts

    def get_distribution_instance_groups_from_resource_config(self) -> Any:
        return self.distribution_instance_groups

    def get_instance_groups(self) -> Any:
        return self.instance_groups

    def get_instance_groups_dict(self) -> Any:
        return self.instance_groups_dict

    def get_master_hostname(self) -> Any:
        return self.master_hostname


def _add_properties() -> None:
    """The names come from describing an empty job, so that the core alone lists them."""
    resources = {"current_host": "host", "hosts": ["host"]}
    empty = _toolkit.load(
        {"PATH": os.devnull}, resource_config=resources, input_data_config={}, hyperparameters={}
    )

    def reader(name: str) -> property:
        return property(lambda self: self._values[name])

    for name in _exports.describe(empty):
        setattr(Environment, name, reader(name))


_add_properties()
