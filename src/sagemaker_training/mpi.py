"""The two sides of an MPI job."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from sagemaker_training import _jobs, params, process
from trainlaunch.runners.mpi import MPIRunner as _MPIRunner


class MasterRunner(process.ProcessRunner):
    """``interval`` and ``timeout_in_seconds`` are accepted; the setting join_timeout rules."""

    def __init__(
        self,
        user_entry_point: str,
        args: Sequence[str],
        env_vars: Mapping[str, str],
        processes_per_host: int,
        master_hostname: str,
        hosts: Sequence[str],
        custom_mpi_options: str,
        network_interface_name: str,
        interval: float = 1,
        timeout_in_seconds: float = 3600,
        num_processes: int | None = None,
        instance_type: str = "ml.p3.16xlarge",
    ) -> None:
        super().__init__(user_entry_point, args, env_vars, processes_per_host)
        self._master_hostname = master_hostname
        self._hosts = hosts
        self._custom_mpi_options = custom_mpi_options
        self._network_interface_name = network_interface_name
        self._num_processes = num_processes
        self._instance_type = instance_type

    def _core_runner(self) -> _MPIRunner:
        return _MPIRunner()

    def _hyperparameters(self) -> dict[str, Any]:
        return {
            **super()._hyperparameters(),
            params.MPI_CUSTOM_OPTIONS: self._custom_mpi_options,
            params.MPI_NUM_PROCESSES: self._num_processes,
            "sagemaker_instance_type": self._instance_type,
        }

    def _resources(self) -> dict[str, Any]:
        interface = self._network_interface_name
        return process._cluster(
            self._master_hostname, self._hosts, network_interface_name=interface
        )


class WorkerRunner(process.ProcessRunner):
    """A follower, whose ranks the leader's mpirun starts."""

    def __init__(
        self,
        user_entry_point: str,
        args: Sequence[str],
        env_vars: Mapping[str, str],
        processes_per_host: int,
        master_hostname: str,
        current_host: str,
    ) -> None:
        super().__init__(user_entry_point, args, env_vars, processes_per_host)
        self._master_hostname = master_hostname
        self._current_host = current_host

    def _core_runner(self) -> _MPIRunner:
        return _MPIRunner()

    def _resources(self) -> dict[str, Any]:
        env = _jobs.load()
        interface = self._extra_opts.get(params.SAGEMAKER_NETWORK_INTERFACE_NAME)
        return process._cluster(
            self._master_hostname,
            env.distribution_hosts or env.hosts,
            current_host=self._current_host,
            network_interface_name=interface or env.network_interface,
        )
