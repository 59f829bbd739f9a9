"""The contract of AWS's training toolkit: config files in, ``SM_*`` variables and results out."""

from __future__ import annotations

import os
from typing import Any, Mapping, Sequence

from trainlaunch.model import arguments
from trainlaunch.model import hyperparameters as hp
from trainlaunch.model.environment import Channel, Environment, InstanceGroup
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.platform import Option, Platform
from trainlaunch.platforms import config_files, stock_images, toolkit_variables
from trainlaunch.platforms.local import network_of
from trainlaunch.platforms.result_files import ResultFiles
from trainlaunch.platforms.settings import load_settings
from trainlaunch.system.devices import detect_devices

DEFAULT_GROUP = "homogeneousCluster"

#: Each distribution that the SDK can switch on, highest priority first.
SWITCHES = {
    "parameter_server": "sagemaker_parameter_server_enabled",
    "mpi": "sagemaker_mpi_enabled",
    "pytorch_ddp": "sagemaker_pytorch_ddp_enabled",
    "torch_distributed": "sagemaker_torch_distributed_enabled",
    "smdataparallel": "sagemaker_distributed_dataparallel_enabled",
    "pytorch_xla": "sagemaker_pytorch_xla_multi_worker_enabled",
    "multi_worker_mirrored_strategy": "sagemaker_multi_worker_mirrored_strategy_enabled",
}
#: Options that are a hyperparameter, or a variable of the same name.
KEYS = {
    "dataparallel_options": "sagemaker_distributed_dataparallel_custom_mpi_options",
    "distribution_groups": "sagemaker_distribution_instance_groups",
    "instance_type": "sagemaker_instance_type",
    "intermediate_destination": "sagemaker_s3_output",
    "log_level": "sagemaker_container_log_level",
    "mpi_options": "sagemaker_mpi_custom_mpi_options",
    "processes_per_host": "sagemaker_mpi_num_of_processes_per_host",
    "program": "sagemaker_program",
    "region": "sagemaker_region",
    "source": "sagemaker_submit_directory",
    "total_processes": "sagemaker_mpi_num_processes",
    "tuning_metric": "_tuning_objective_metric",
}
# Options that a variable gives. It wins over a hyperparameter.
_VARIABLES = {
    "cache_dir": "SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY",
    "job_name": "TRAINING_JOB_NAME",
    "program": "SAGEMAKER_PROGRAM",
    "skip_name_lookup": "SM_STUDIO_LOCAL_MODE",
    "training_module": "SAGEMAKER_TRAINING_MODULE",
}
PREFIX = "sagemaker_"
# Neither the script's nor framework parameters.
RESERVED = (
    "sagemaker_program",
    "sagemaker_submit_directory",
    "sagemaker_enable_cloudwatch_metrics",
    "sagemaker_region",
    "sagemaker_container_log_level",
    "sagemaker_job_name",
    "default_user_module_name",
    "_tuning_objective_metric",
    "sagemaker_s3_output",
)


class Toolkit(Platform):
    usual_base_dir = config_files.USUAL_BASE_DIR
    seconds_until_kill = 120

    def load(
        self,
        variables: Mapping[str, str],
        resource_config: Mapping[str, Any] | None = None,
        input_data_config: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> Environment:
        base_dir = config_files.base_directory(variables)

        def content(given: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
            return config_files.read(base_dir, name) if given is None else dict(given)

        described = config_files.completed(content(resource_config, config_files.RESOURCES))
        resources = described or config_files.single_host(base_dir, variables)
        inputs = config_files.channels_of(content(input_data_config, config_files.INPUT_DATA))
        raw = content(hyperparameters, config_files.HYPERPARAMETERS)
        config_files.check_resources(resources)
        config_files.check_channels(inputs)
        if more := load_settings(raw, variables).hyperparameters_file:
            raw = {**config_files.read_more_hyperparameters(base_dir, more), **raw}
        settings = load_settings(raw, variables, self.default_settings())
        instance_type = resources.get("current_instance_type") or "local"
        env = Environment(
            platform=self,
            network=network_of(variables),
            base_dir=base_dir,
            current_host=resources["current_host"],
            hosts=tuple(resources["hosts"]),
            network_interface=resources.get("network_interface_name") or "eth0",
            instance_type=instance_type,
            instance_group=resources.get("current_group_name") or DEFAULT_GROUP,
            instance_groups=tuple(map(_group, resources.get("instance_groups") or ())),
            channels={name: _channel(base_dir, name, inputs[name]) for name in inputs},
            devices=detect_devices(instance_type, variables, settings.probe_timeout),
            settings=settings,
            resource_config=resources,
            input_data_config=inputs,
            raw_hyperparameters=raw,
            variables=dict(variables),
            checkpoint_path=config_files.read_checkpoint_path(base_dir),
        )
        # Each host of a cluster would train alone, and succeed.
        if not described and env.distributions:
            raise config_files.unknown_hosts(base_dir)
        return env

    def default_settings(self) -> dict[str, Any]:
        """Those that differ from the table's."""
        return {}

    def host_name(self, variables: Mapping[str, str]) -> str:
        try:
            base_dir = config_files.base_directory(variables)
            return str(config_files.read_resources(base_dir, variables)["current_host"])
        except (LaunchError, KeyError):
            return os.uname().nodename

    def results(self, variables: Mapping[str, str]) -> ResultFiles:
        return ResultFiles(os.path.join(config_files.base_directory(variables), "output"))

    def code_dir(self, env: Environment) -> str:
        return os.path.join(env.base_dir, "code")

    def in_order(self, hosts: Sequence[str]) -> tuple[str, ...]:
        return tuple(hosts)

    def warnings(self, env: Environment) -> list[str]:
        # With its folders elsewhere, the job is in no container, and PID 1 is not its own.
        is_container = env.base_dir == self.usual_base_dir
        warning = stock_images.swallowed_stop() if is_container else None
        return [warning] if warning else []

    def option(self, env: Environment, name: str) -> Option:
        if name == "command":
            # A line for bash, in place of a program. The toolkit has no way to give one.
            return Option(name)
        if name in _VARIABLES and (env.variables.get(_VARIABLES[name]) or name not in KEYS):
            return Option(_VARIABLES[name], env.variables.get(_VARIABLES[name]) or None)
        return Option(KEYS[name], toolkit_variables.look_up(env, KEYS[name]))

    def distributions(self, env: Environment) -> tuple[str, ...]:
        return tuple(
            name
            for name, key in SWITCHES.items()
            if hp.to_switch(key, toolkit_variables.look_up(env, key))
        )

    def is_for_script(self, env: Environment, hyperparameter: str) -> bool:
        return not hyperparameter.startswith(PREFIX) and hyperparameter not in RESERVED

    def framework_parameters(self, env: Environment) -> dict[str, Any]:
        return {
            name: hp.decode(value)
            for name, value in env.raw_hyperparameters.items()
            if name.startswith(PREFIX) and name not in RESERVED
        }

    def script_arguments(self, env: Environment) -> list[str]:
        return arguments.for_script(env.hyperparameters_as_typed, env.settings)

    def script_variables(self, env: Environment) -> dict[str, str]:
        described = toolkit_variables.sm_variables(
            toolkit_variables.describe(env), env.hyperparameters_as_typed, env.variables
        )
        return {
            **self.job_variables(env),
            **described,
            **toolkit_variables.python_path(env),
            "SM_USER_ARGS": hp.to_variable(self.script_arguments(env)),
        }

    def image_variables(self, env: Environment) -> dict[str, str]:
        return stock_images.entry_point_variables(env)

    def job_variables(self, env: Environment) -> dict[str, str]:
        return {
            "CURRENT_HOST": env.current_host,
            "SAGEMAKER_JOB_NAME": str(toolkit_variables.look_up(env, "sagemaker_job_name", "")),
            "SAGEMAKER_REGION": env.region or "",
            **toolkit_variables.checkpoint_variable(env),
        }


def _group(config: Mapping[str, Any]) -> InstanceGroup:
    name, hosts = config["instance_group_name"], tuple(config["hosts"])
    return InstanceGroup(name, config.get("instance_type") or "", hosts)


def _channel(base_dir: str, name: str, config: Mapping[str, Any]) -> Channel:
    return Channel(
        name=name,
        path=os.path.join(base_dir, "input", "data", name),
        mode=config.get("TrainingInputMode") or "File",
        sharded=config.get("S3DistributionType") == "ShardedByS3Key",
        record_io=config.get("RecordWrapperType") == "RecordIO",
        content_type=config.get("ContentType"),
    )
