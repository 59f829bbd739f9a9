"""Makes the Environment of ``train run``, in which a script for SageMaker feels at home."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import zlib
from typing import Any, Mapping

from trainlaunch.cluster.rendezvous import with_roster
from trainlaunch.model import hyperparameters as hp
from trainlaunch.model.environment import Channel, Devices, Environment
from trainlaunch.model.errors import LaunchError, setting_key, using
from trainlaunch.model.platform import Conventions, Network, Option, Options, Rendezvous
from trainlaunch.model.settings import Settings, parse_settings
from trainlaunch.platforms.base import LOOPBACK_ADDRESS
from trainlaunch.platforms.run import RUN_VARIABLE
from trainlaunch.platforms.run.membership import Membership
from trainlaunch.platforms.run.request import RunRequest
from trainlaunch.platforms.sagemaker import arguments, command_line, config_files, toolkit
from trainlaunch.platforms.sagemaker import variables as sagemaker_variables
from trainlaunch.platforms.sagemaker.hardware import detect_devices
from trainlaunch.platforms.sagemaker.toolkit import SageMakerEnvironment
from trainlaunch.system.hardware import usable_cpus, visible_gpus

log = logging.getLogger("trainlaunch")

_OUTPUTS = "train-output"
# These number the launchers, one to a host. A rank would take them for its own numbers.
_LAUNCHERS_NUMBERS = (
    r"(LOCAL_)?(RANK|WORLD_SIZE)|PMIX?_(?!MCA_).*|OMPI_COMM_WORLD_.*"
    r"|SLURM_(NTASKS(_PER_NODE)?|NPROCS|PROCID|LOCALID)"
    r"|PET_(NNODES|NODE_RANK|NPROC_PER_NODE|MASTER_ADDR|MASTER_PORT)"
)
_CONVENTIONS = Conventions(
    runs_packages=False,
    runs_in_place=True,
    skips_torchrun=True,
    job_prefix="SM_",
    host_variables=("CURRENT_HOST", RUN_VARIABLE),
    restart_variable="SM_RESTART_COUNT",
    hostfile_variable="SM_HOSTFILE",
    model_folder="the folder that SM_MODEL_DIR names",
    naming_requirements="Add --set requirements={}.",
    channel_error=r"KeyError: 'SM_CHANNEL_(\w*)",
)
_CHANNEL_CONFIG = {
    "TrainingInputMode": "File",
    "S3DistributionType": "FullyReplicated",
    "RecordWrapperType": "None",
}


def load(
    platform: str,
    request: RunRequest,
    given: Mapping[str, str],
    default_settings: Mapping[str, object],
    rendezvous: Rendezvous,
) -> SageMakerEnvironment:
    """``request`` must have its membership. ``given`` are this process's variables."""
    membership, output = request.membership, output_folder(request)
    assert membership
    settings = parse_settings(request.settings, given, toolkit.DISTRIBUTIONS, default_settings)
    variables = {**given, **request.as_variable()}
    if settings.distribution not in (None, "none"):
        variables = {n: v for n, v in variables.items() if not re.fullmatch(_LAUNCHERS_NUMBERS, n)}
    devices = _devices(given, settings)
    channels = {name: _channel(name, path, output) for name, path in request.channels.items()}
    hyperparameters = _hyperparameters(request, settings, channels)
    env = SageMakerEnvironment(
        platform,
        output,
        Options(
            program=Option("SCRIPT", request.script),
            command=Option("--command", request.command),
            processes_per_host=_processes_per_host(request, given, devices),
            mpi_options=Option("--mpi-options", request.mpi_options or None),
        ),
        variables,
        current_host=membership.hosts[membership.index],
        hosts=membership.hosts,
        network=_network(membership, rendezvous),
        network_interface="",
        instance_group=toolkit.DEFAULT_GROUP,
        devices=devices,
        code_dir=request.source_dir or request.directory,
        output_dir=output,
        checkpoint_dir=request.checkpoints,
        channels=channels,
        raw_hyperparameters=hyperparameters,
        settings=settings,
        job_name=_job_name(request),
        region=given.get("AWS_DEFAULT_REGION") or given.get("AWS_REGION"),
        conventions=_CONVENTIONS.replace(failure_file=os.path.join(output, "failure")),
        input_data_config=dict.fromkeys(channels, _CHANNEL_CONFIG),
        all_hyperparameters=hyperparameters,
    )
    met = with_roster(env, request.roster) if request.roster else env
    assert isinstance(met, SageMakerEnvironment)
    return _with_resource_config(met)


def output_folder(request: RunRequest) -> str:
    return request.output or os.path.join(request.directory, _OUTPUTS, _job_name(request))


def make_folders(env: Environment, request: RunRequest) -> None:
    """Checks what this host has been given, and makes the folders that the script may expect."""
    if not os.path.isdir(env.code_dir):
        raise LaunchError(f"--source-dir {env.code_dir} is no folder. Every host needs it.")
    for name, path in request.channels.items():
        if not os.path.exists(path):
            raise LaunchError(
                f"The path {path} of the channel {name} does not exist. Every host needs it."
            )
        if (folder := env.channels[name].path) != path:
            with using(folder, "Choose another --output."), contextlib.suppress(FileExistsError):
                os.makedirs(folder, exist_ok=True)
                os.symlink(path, os.path.join(folder, os.path.basename(path)))
    for option, folder in {
        "--output": request.output,
        "--checkpoints": request.checkpoints,
    }.items():
        try:
            if folder:
                os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise LaunchError(f"Cannot make {option} {folder}: {error.strerror}.") from error
    # A job that names neither may run in a folder that it cannot write to.
    try:
        for folder in (env.model_dir, env.checkpoint_dir):
            os.makedirs(folder, exist_ok=True)
    except OSError as error:
        problem = f"Cannot make {folder}: {error.strerror}. Choose another place with --output"
        if request.output or env.settings.autosave:
            raise LaunchError(f"{problem}.") from error
        log.warning("%s, if the script is to save there", problem)
    # An earlier run's reason must not pass for this one's.
    with contextlib.suppress(OSError):
        os.unlink(env.conventions.failure_file)


def with_script_inputs(env: SageMakerEnvironment) -> SageMakerEnvironment:
    """Adds the arguments as they were typed, and SageMaker's variables."""
    request, env = RunRequest.read(env.variables), _with_resource_config(env)
    typed = env.hyperparameters_as_typed
    words = [*request.arguments, *env.settings.args]
    if _rewrites_arguments(env.settings):
        words = arguments.for_script(typed, env.settings)
    variables = {
        **toolkit.job_variables(env),
        **sagemaker_variables.sm_variables(sagemaker_variables.describe(env), typed, env.variables),
        # The folder in which the user happens to be has no claim to come before other packages.
        **(sagemaker_variables.python_path(env) if request.source_dir else {}),
        **request.replace(roster=env.network.roster).as_variable(),
        "SM_USER_ARGS": hp.to_variable(words),
        "SM_CHECKPOINT_DIR": env.checkpoint_dir,
    }
    return env.replace(arguments=words, script_variables=variables)


def _job_name(request: RunRequest) -> str:
    job = request.membership.job if request.membership else ""
    return "-".join(filter(None, (job, request.job_name)))


def _network(membership: Membership, rendezvous: Rendezvous) -> Network:
    hosts, leader = membership.hosts, membership.leader
    addresses = {**dict.fromkeys(hosts), hosts[0]: leader or None}
    network = Network(addresses, awaits_names=False, rendezvous=rendezvous)
    if len(hosts) > 1 and (leader == "localhost" or leader.startswith("127.")):
        folder = f"/tmp/trainlaunch-user-{os.geteuid()}"
        return network.replace(shared_address=LOOPBACK_ADDRESS, shared_dir=folder)
    return network


def _devices(variables: Mapping[str, str], settings: Settings) -> Devices:
    """The processors that this job may use, which may be fewer than the machine has."""
    found = detect_devices("", variables, settings.probe_timeout)
    # Slurm need not enforce what it has granted.
    granted = variables.get("SLURM_CPUS_PER_TASK") or variables.get("SLURM_CPUS_ON_NODE", "")
    cpus = min(usable_cpus(), int(granted)) if granted.isdecimal() else usable_cpus()
    found = found.replace(cpus=cpus)
    if RunRequest.read(variables).roster:
        # A script is asking, and has its launcher's counts.
        return found
    if (listed := variables.get("CUDA_VISIBLE_DEVICES")) is not None:
        ids = visible_gpus(listed, found.gpus)
        found = found.replace(gpus=len(ids), gpu_ids=ids)
    if spans := re.findall(r"(\d+)(?:-(\d+))?", variables.get("NEURON_RT_VISIBLE_CORES", "")):
        cores = sum(int(last or first) - int(first) + 1 for first, last in spans)
        found = found.replace(neurons=min(found.neurons, cores))
    return found


def _processes_per_host(
    request: RunRequest, variables: Mapping[str, str], devices: Devices
) -> Option:
    if request.processes_per_host:
        return Option("--processes-per-host", request.processes_per_host)
    given = variables.get("PET_NPROC_PER_NODE", "")
    words = {"": None, "auto": None, "gpu": None, "cpu": str(devices.cpus)}
    return Option("PET_NPROC_PER_NODE", words.get(given, given))


def _channel(name: str, path: str, output: str) -> Channel:
    """A script expects a folder, so a lone file gets one that holds a link to it."""
    if os.path.isfile(path):
        path = os.path.join(output, "input", f"{name}-{zlib.crc32(os.fsencode(path)):08x}")
    return Channel(name, path)


def _rewrites_arguments(settings: Settings) -> bool:
    is_styled = settings.arg_style != Settings.arg_style or settings.arg_hyphens
    return bool(is_styled or settings.drop_args or settings.hyperparameters_file)


def _hyperparameters(
    request: RunRequest, settings: Settings, channels: Mapping[str, Channel]
) -> dict[str, Any]:
    """The ``--key value`` pairs among the arguments, and those of ``hyperparameters_file``."""
    pairs, others = command_line.read(request.arguments, {})
    if others and _rewrites_arguments(settings):
        raise LaunchError(
            "arg_style, arg_hyphens, drop_args and hyperparameters_file need arguments that are "
            "all --key value pairs. Give the other words with --set args."
        )
    if not settings.hyperparameters_file:
        return {**pairs}
    channel, _, rest = settings.hyperparameters_file.partition("/")
    if channel not in channels:
        raise LaunchError(
            f"{setting_key('hyperparameters_file')} must be CHANNEL/FILE, for a --channel."
        )
    given = request.channels[channel]
    path = os.path.join(os.path.dirname(given) if os.path.isfile(given) else given, rest)
    return {**config_files.read_more_hyperparameters("", path), **pairs}


def _with_resource_config(env: SageMakerEnvironment) -> SageMakerEnvironment:
    group = {"instance_group_name": env.instance_group, "instance_type": env.instance_type}
    config = {
        "current_host": env.current_host,
        "current_instance_type": env.instance_type,
        "current_group_name": env.instance_group,
        "hosts": list(env.hosts),
        "instance_groups": [{**group, "hosts": list(env.hosts)}],
        "network_interface_name": env.network_interface,
    }
    return env.replace(resource_config=config)
