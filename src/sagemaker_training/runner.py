"""Chooses a runner by type."""

from __future__ import annotations

import enum
from typing import Any, Mapping, Sequence

from sagemaker_training import (
    _jobs,
    environment,
    mpi,
    params,
    process,
    pytorch_xla,
    smdataparallel,
    torch_distributed,
)
from trainlaunch.platforms.sagemaker.toolkit import look_up as _look_up
from trainlaunch.runners import ranks as _host


class RunnerType(enum.Enum):
    """The kinds of runner that ``get`` can make."""

    MPI = "MPI"
    Process = "Process"
    SMDataParallel = "SMDataParallel"
    PyTorchXLA = "PyTorchXLA"
    TorchDistributed = "TorchDistributed"


MPIRunnerType = RunnerType.MPI
ProcessRunnerType = RunnerType.Process
SMDataParallelRunnerType = RunnerType.SMDataParallel
PyTorchXLARunnerType = RunnerType.PyTorchXLA
TorchDistributedRunnerType = RunnerType.TorchDistributed


def get(
    identifier: RunnerType | process.ProcessRunner,
    user_entry_point: str | None = None,
    args: Sequence[str] | None = None,
    env_vars: Mapping[str, str] | None = None,
    extra_opts: Mapping[str, Any] | None = None,
) -> process.ProcessRunner:
    if isinstance(identifier, process.ProcessRunner):
        return identifier
    if not isinstance(identifier, RunnerType):
        raise ValueError(f"Invalid identifier {identifier}. Give a RunnerType or a ProcessRunner.")
    changes = {name: value for name, value in (extra_opts or {}).items() if value is not None}
    with process._as_client_error():
        env, defaults = _jobs.load(hyperparameters=changes), environment.Environment()
        entry = (
            user_entry_point or defaults.user_entry_point,
            defaults.to_cmd_args() if args is None else args,
            env_vars or defaults.to_env_vars(),
            _host.processes_per_host(env),
        )
    hosts, host = list(env.distribution_hosts or env.hosts), env.current_host
    interface = (
        _look_up(params.SAGEMAKER_NETWORK_INTERFACE_NAME, env.all_hyperparameters, env.variables)
        or env.network_interface
    )
    instance_type = env.instance_type_for_tuning
    chosen: process.ProcessRunner
    if identifier is RunnerType.Process or host not in hosts:
        chosen = process.ProcessRunner(*entry)
    elif identifier is RunnerType.TorchDistributed:
        chosen = torch_distributed.TorchDistributedRunner(
            *entry, env.leader, hosts, host, interface, instance_type
        )
    elif identifier is RunnerType.PyTorchXLA:
        chosen = pytorch_xla.PyTorchXLARunner(*entry, env.leader, host, hosts, env.devices.gpus)
    elif identifier is RunnerType.SMDataParallel:
        options = env.option("dataparallel_options").text()
        chosen = smdataparallel.SMDataParallelRunner(*entry, env.leader, hosts, options, interface)
    elif env.is_leader:
        options, total = (
            env.option("mpi_options").text(),
            env.option("total_processes").value,
        )
        chosen = mpi.MasterRunner(
            *entry,
            env.leader,
            hosts,
            options,
            interface,
            num_processes=total,
            instance_type=instance_type,
        )
    else:
        chosen = mpi.WorkerRunner(*entry, env.leader, host)
    chosen._extra_opts = changes
    return chosen
