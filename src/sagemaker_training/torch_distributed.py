"""PyTorch under torchrun."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from sagemaker_training import _jobs, process
from trainlaunch.runners import ranks as _host
from trainlaunch.runners import torch as _torch

TORCH_DISTRIBUTED_MODULE = "torchrun"
MASTER_PORT = str(_host.MASTER_PORT)


class TorchDistributedRunner(process.ProcessRunner):
    """Runs the script under torchrun."""

    def __init__(
        self,
        user_entry_point: str,
        args: Sequence[str],
        env_vars: Mapping[str, str],
        processes_per_host: int,
        master_hostname: str,
        hosts: Sequence[str],
        current_host: str,
        network_interface_name: str,
        instance_type: str = "ml.trn1.2xlarge",
    ) -> None:
        super().__init__(user_entry_point, args, env_vars, processes_per_host)
        self._cluster = process._cluster(
            master_hostname,
            hosts,
            current_host=current_host,
            network_interface_name=network_interface_name,
            current_instance_type=instance_type,
        )

    # The original has these two arguments the other way round here.
    def run(self, capture_error: bool = True, wait: bool = True) -> _jobs.JobProcess:  # type: ignore[override]
        return super().run(wait, capture_error)

    def _core_runner(self) -> _torch.TorchRunner:
        return _torch.TorchRunner()

    def _resources(self) -> dict[str, Any]:
        return self._cluster
