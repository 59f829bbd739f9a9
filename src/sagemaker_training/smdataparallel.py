"""MPI for AWS's data parallel library. Leader and followers use the same class."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from sagemaker_training import mpi, params
from trainlaunch.platforms.sagemaker.distributions import DataParallelRunner as _DataParallelRunner


class SMDataParallelRunner(mpi.MasterRunner):
    """Runs the script under MPI and smddprun."""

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
    ) -> None:
        entry = user_entry_point, args, env_vars, processes_per_host
        super().__init__(*entry, master_hostname, hosts, custom_mpi_options, network_interface_name)

    def _core_runner(self) -> _DataParallelRunner:
        return _DataParallelRunner()

    def _hyperparameters(self) -> dict[str, Any]:
        return {
            params.MPI_PROCESSES_PER_HOST: self._processes_per_host,
            params.SMDATAPARALLEL_CUSTOM_MPI_OPTIONS: self._custom_mpi_options,
        }
