"""Reads a job as AWS's training toolkit does: from three config files and some variables."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field
from typing import Any, Mapping

from trainlaunch.model import hyperparameters as hp
from trainlaunch.model.environment import Channel, Environment, InstanceGroup
from trainlaunch.model.errors import LaunchError, suggest
from trainlaunch.model.platform import Conventions, Option, Options, TrainingModule
from trainlaunch.model.settings import Settings, parse_settings
from trainlaunch.platforms.base import network_of
from trainlaunch.platforms.sagemaker import config_files, results
from trainlaunch.platforms.sagemaker.driver_files import DriverFiles
from trainlaunch.platforms.sagemaker.hardware import detect_devices
from trainlaunch.platforms.sagemaker.takeover import REPLACED_PATH_VARIABLE
from trainlaunch.runners import base
from trainlaunch.system.programs import is_bundle, is_installed

log = logging.getLogger("trainlaunch")

NAME = "sagemaker"
SECONDS_UNTIL_KILL = 120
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
_OWN_RUNNERS = "trainlaunch.platforms.sagemaker.distributions"
DISTRIBUTIONS = {
    **base.DISTRIBUTIONS,
    "parameter_server": f"{_OWN_RUNNERS}:ContainerParameterServerRunner",
    "pytorch_ddp": f"{_OWN_RUNNERS}:PyTorchDDPRunner",
    "smdataparallel": f"{_OWN_RUNNERS}:DataParallelRunner",
    "pytorch_xla": f"{_OWN_RUNNERS}:XLARunner",
}
# These choose their number of processes themselves.
_WITHOUT_PROCESS_COUNT = {
    "multi_worker_mirrored_strategy",
    "parameter_server",
    "pytorch_xla",
    "ray",
}
#: AWS's container packages, whose work we do when they are not installed, and their frameworks.
CONTAINERS = {
    "sagemaker_mxnet_container": "mxnet",
    "sagemaker_pytorch_container": "pytorch",
    "sagemaker_sklearn_container": None,
    "sagemaker_tensorflow_container": "tensorflow",
    "sagemaker_xgboost_container": None,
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
MODULE_VARIABLE = "SAGEMAKER_TRAINING_MODULE"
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
_LOG_LEVELS = ("critical", "debug", "error", "fatal", "info", "notset", "warn", "warning")
_ONLY_IN_SDK_3 = "SM_(CURRENT_HOST_RANK|HOST_COUNT|MASTER_ADDR|MASTER_PORT|SOURCE_DIR)"
_LOST_PATH = (
    "attach has had to set PYTHONPATH, which replaces the image's. If your image sets it, give the "
    "job that value in its environment."
)
_CONVENTIONS = Conventions(
    seconds_until_kill=SECONDS_UNTIL_KILL,
    longest_reason=results.LONGEST_REASON,
    expects_model=True,
    checkpoint_markers=(".sagemaker-uploading", ".sagemaker-uploaded", ".sagemaker-ignore"),
    job_prefix="SM_",
    host_variables=("SAGEMAKER_BASE_DIR", "CURRENT_HOST"),
    restart_variable="SM_RESTART_COUNT",
    hostfile_variable="SM_HOSTFILE",
    open_firewall="the security group admits its own members",
    name_service="the VPC's DNS settings",
    model_folder="the folder that SM_MODEL_DIR names",
    hardware_repair="SageMaker repairs an instance only once the job has failed",
    channel_error=r"KeyError: 'SM_CHANNEL_(\w*)|No such file .{0,500}/input/data/([\w.-]+)",
    code_folder="source_dir",
    hints=(
        (
            rf"KeyError: '{_ONLY_IN_SDK_3}'|{_ONLY_IN_SDK_3}: (unbound|parameter)",
            "Only the job of a ModelTrainer, of SDK 3, has that variable. "
            "To run one with train local, add --sdk 3.",
        ),
    ),
)


@dataclass(frozen=True)
class SageMakerEnvironment(Environment):
    """An Environment that keeps SageMaker's own description, from which ``SM_*`` is made."""

    resource_config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    input_data_config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: All of hyperparameters.json, and not only what is for the script.
    all_hyperparameters: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: The function that the image names, whether or not it is called.
    framework_module: str | None = None
    #: For a job of SDK version 3.
    driver_files: DriverFiles | None = None

    @property
    def instance_type_for_tuning(self) -> str:
        """The instance type, unless a hyperparameter names another."""
        return self.option("instance_type").text() or self.instance_type

    def option(self, name: str) -> Option:
        """Takes a name from KEYS."""
        return option(name, self.all_hyperparameters, self.variables)


def load(
    variables: Mapping[str, str],
    *,
    resource_config: Mapping[str, Any] | None = None,
    input_data_config: Mapping[str, Any] | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    default_settings: Mapping[str, Any] | None = None,
) -> SageMakerEnvironment:
    """Reads the job. Each of three arguments replaces the content of one config file."""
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
    settings = load_settings(raw, variables, default_settings)
    instance_type = resources.get("current_instance_type") or "local"
    module = variables.get(MODULE_VARIABLE) or None
    is_studio = variables.get("SM_STUDIO_LOCAL_MODE", "").lower() == "true"
    own_region = variables.get("AWS_DEFAULT_REGION") or variables.get("AWS_REGION")
    env = SageMakerEnvironment(
        NAME,
        base_dir,
        _options(raw, variables),
        dict(variables),
        current_host=resources["current_host"],
        hosts=tuple(resources["hosts"]),
        network=network_of(variables).replace(awaits_names=not is_studio),
        network_interface=resources.get("network_interface_name") or "eth0",
        instance_type=instance_type,
        instance_group=resources.get("current_group_name") or DEFAULT_GROUP,
        instance_groups=tuple(map(_group, resources.get("instance_groups") or ())),
        topology=[dict(entry) for entry in resources.get("topology") or ()],
        devices=detect_devices(instance_type, variables, settings.probe_timeout),
        checkpoint_dir=config_files.read_checkpoint_path(base_dir)
        or variables.get("SM_CHECKPOINT_DIR", ""),
        channels={name: _channel(base_dir, name, inputs[name]) for name in inputs},
        intermediate_destination=option("intermediate_destination", raw, variables).text(),
        raw_hyperparameters={name: raw[name] for name in raw if is_for_script(name)},
        framework_parameters={
            name: hp.decode(raw[name])
            for name in raw
            if name.startswith(PREFIX) and name not in RESERVED
        },
        settings=settings,
        switched_on=() if settings.distribution else _switched_on(raw, variables),
        image_framework=CONTAINERS.get((module or "").partition(".")[0]),
        job_name=variables.get("TRAINING_JOB_NAME") or None,
        region=option("region", raw, variables).text() or own_region,
        log_level=log_level(option("log_level", raw, variables)),
        conventions=_conventions(base_dir, variables),
        resource_config=resources,
        input_data_config=inputs,
        all_hyperparameters=raw,
        framework_module=module,
    )
    # Each host of a cluster would train alone, and succeed.
    if not described and env.distributions:
        raise config_files.unknown_hosts(base_dir)
    return env.replace(training_module=_training_module(env))


def load_settings(
    hyperparameters: Mapping[str, Any],
    variables: Mapping[str, str],
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """The launcher's settings, with SageMaker's distributions and its grace."""
    # The rest of the time is for the result and the last uploads.
    defaults = {"stop_grace": SECONDS_UNTIL_KILL - 10, **(defaults or {})}
    return parse_settings(hyperparameters, variables, DISTRIBUTIONS, defaults)


def is_for_script(hyperparameter: str) -> bool:
    return not hyperparameter.startswith(PREFIX) and hyperparameter not in RESERVED


def option(name: str, hyperparameters: Mapping[str, Any], variables: Mapping[str, str]) -> Option:
    """Takes a name from KEYS. Only for the program does a variable win over a hyperparameter."""
    key = KEYS[name]
    if name == "program" and variables.get(key.upper()):
        return Option(key.upper(), variables[key.upper()])
    return Option(key, look_up(key, hyperparameters, variables))


def look_up(key: str, hyperparameters: Mapping[str, Any], variables: Mapping[str, str]) -> Any:
    """The hyperparameter ``key``, else the variable of that name in lower or upper case."""
    for value in (
        hyperparameters.get(key),
        variables.get(key) or None,
        variables.get(key.upper()) or None,
    ):
        if value is not None and (decoded := hp.as_typed(value)) is not None:
            return decoded
    return None


def log_level(given: Option) -> int:
    """Takes a number, or a name such as ``logging.DEBUG``."""
    word = str(hp.unwrap(given.value)).strip().lower().replace("logging.", "")
    if given.value is None or not word.isalpha():
        return given.integer(logging.INFO, 0)
    if word not in _LOG_LEVELS:
        raise LaunchError(f"{given.key} is {given.value!r}. {suggest(word, _LOG_LEVELS)}")
    return int(getattr(logging, word.upper()))


def job_variables(env: SageMakerEnvironment) -> dict[str, str]:
    """The few variables that a training module gets too."""
    name = look_up("sagemaker_job_name", env.all_hyperparameters, env.variables)
    return {
        "CURRENT_HOST": env.current_host,
        "SAGEMAKER_JOB_NAME": "" if name is None else str(name),
        "SAGEMAKER_REGION": env.region or "",
        **checkpoint_variable(env),
    }


def checkpoint_variable(env: Environment) -> dict[str, str]:
    """Names the checkpoints' folder. AWS sets no such variable, so jobs may have their own."""
    return {"SM_CHECKPOINT_DIR": env.variables.get("SM_CHECKPOINT_DIR") or env.checkpoint_dir}


def check_process_count(env: Environment) -> None:
    """Warns if --processes-per-host, which has been given, does nothing."""
    if not env.distributions:
        log.warning("--processes-per-host does nothing without a --distribution, such as direct")
    elif _WITHOUT_PROCESS_COUNT.issuperset(env.distributions):
        log.warning("--processes-per-host does nothing for %s", env.distributions[0])


def _options(raw: Mapping[str, Any], variables: Mapping[str, str]) -> Options:
    return Options(
        program=option("program", raw, variables),
        source=option("source", raw, variables),
        processes_per_host=option("processes_per_host", raw, variables),
        total_processes=option("total_processes", raw, variables),
        mpi_options=option("mpi_options", raw, variables),
        distribution_groups=option("distribution_groups", raw, variables),
    )


def _switched_on(raw: Mapping[str, Any], variables: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(
        name for name, key in SWITCHES.items() if hp.to_switch(key, look_up(key, raw, variables))
    )


def _conventions(base_dir: str, variables: Mapping[str, str]) -> Conventions:
    warm_pool = variables.get("SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY")
    return _CONVENTIONS.replace(
        lost_path=_LOST_PATH if REPLACED_PATH_VARIABLE in variables else "",
        cache_dir=warm_pool or os.path.join(base_dir, "sagemaker", "warmpoolcache"),
        failure_file=os.path.join(base_dir, "output", "failure"),
    )


def _training_module(env: SageMakerEnvironment) -> TrainingModule | None:
    """The image's function. AWS's own is called only where it would run on our toolkit."""
    package = (env.framework_module or "").partition(".")[0]
    if package == "sagemaker_xgboost_container":
        # With no script it is the built-in algorithm. A script it would run by an older toolkit.
        is_called = not env.program and is_installed(package)
    elif package in CONTAINERS:
        is_called = is_installed(package) and not (is_bundle() or _would_misnumber(env))
    else:
        is_called = bool(package)
    if not is_called:
        return None
    # With the counts at hand, the function's own Environment need not probe again.
    counts = {"SM_NUM_GPUS": str(env.devices.gpus), "SM_NUM_NEURONS": str(env.devices.neurons)}
    return TrainingModule(
        Option(MODULE_VARIABLE, env.framework_module),
        {**job_variables(env), **counts},
        only_runs_the_script=package in CONTAINERS,
    )


def _would_misnumber(env: SageMakerEnvironment) -> bool:
    """Whether AWS's TensorFlow container would give its parameter servers the wrong numbers.

    It lists them in the order of their group, but numbers them in the order of all hosts.
    """
    has_servers = env.image_framework == "tensorflow" and "parameter_server" in env.distributions
    return has_servers and env.distribution_hosts != env.hosts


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
