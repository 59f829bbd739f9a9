"""PyTorch under torch_xla."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from sagemaker_training import _jobs, errors, process
from trainlaunch.model.environment import Environment as _Environment
from trainlaunch.model.outcome import Failure as _Failure
from trainlaunch.platforms.sagemaker import distributions as _distributions


class _XLARunnerWithGpus(_distributions.XLARunner):
    """Plans for the caller's number of GPUs, and not the probed one."""

    def __init__(self, gpus: int) -> None:
        self._gpus = gpus

    def amend(self, env: _Environment) -> _Environment:
        return env.replace(devices=env.devices.replace(gpus=self._gpus))


class PyTorchXLARunner(process.ProcessRunner):
    """Runs the script under torch_xla's launcher."""

    MESH_SERVICE_PORT = _distributions.XLA_MESH_PORT
    WORKER_PORT = _distributions.XLA_WORKER_PORT

    def __init__(
        self,
        user_entry_point: str,
        args: Sequence[str],
        env_vars: Mapping[str, str],
        processes_per_host: int,
        master_hostname: str,
        current_host: str,
        hosts: Sequence[str],
        num_gpus: int,
    ) -> None:
        super().__init__(user_entry_point, args, env_vars, processes_per_host)
        self._cluster = process._cluster(master_hostname, hosts, current_host=current_host)
        self._num_gpus = num_gpus

    def _error(self, job: _jobs.JobProcess, failure: _Failure) -> Exception:
        if job.launched or failure.phase != "run":
            return super()._error(job, failure)
        error = errors.SMTrainingCompilerConfigurationError(failure.reason)
        error.failure = failure
        return error

    def _core_runner(self) -> _distributions.XLARunner:
        return _XLARunnerWithGpus(self._num_gpus)

    def _resources(self) -> dict[str, Any]:
        return self._cluster
