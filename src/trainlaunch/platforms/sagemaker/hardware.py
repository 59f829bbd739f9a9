"""AWS's instances: their devices, and the defaults that its toolkit gives NCCL on them."""

from __future__ import annotations

import json
import os
from typing import Mapping

from trainlaunch.inject import JOB_VARIABLE
from trainlaunch.model.environment import Devices
from trainlaunch.system.hardware import count_gpus
from trainlaunch.system.programs import probe

RDMA_INSTANCES = (
    "ml.p4d.24xlarge",
    "ml.p4de.24xlarge",
    "ml.p5.48xlarge",
    "ml.p5e.48xlarge",
    "ml.trn1.32xlarge",
    "ml.p6e-gb200.36xlarge",
)
EFA_INSTANCES = (
    "ml.g4dn.8xlarge",
    "ml.g4dn.12xlarge",
    "ml.g5.48xlarge",
    "ml.p3dn.24xlarge",
    *RDMA_INSTANCES,
)


def count_neurons(instance_type: str, variables: Mapping[str, str], timeout: float) -> int:
    listing = probe(["neuron-ls", "-j"], variables, timeout)
    if listing is None:
        return 0
    if instance_type.endswith("trn2.48xlarge"):
        # Its 128 physical cores are paired into logical ones.
        return 64
    try:
        return sum(int(device.get("nc_count", 0)) for device in json.loads(listing))
    except (ValueError, TypeError, AttributeError):
        return 0


def detect_devices(instance_type: str, variables: Mapping[str, str], timeout: float) -> Devices:
    cpus = os.cpu_count() or 1
    known = variables.get("SM_NUM_GPUS", ""), variables.get("SM_NUM_NEURONS", "")
    if JOB_VARIABLE in variables and all(count.isdecimal() for count in known):
        # A script is asking, and its launcher has already probed.
        return Devices(cpus, *map(int, known))
    return Devices(
        cpus, count_gpus(variables, timeout), count_neurons(instance_type, variables, timeout)
    )


def efa_defaults(instance_type: str) -> dict[str, str]:
    """Chooses EFA, only where AWS's toolkit does. On newer instances it turns NCCL's tuning off."""
    defaults: dict[str, str] = {}
    if instance_type in EFA_INSTANCES:
        defaults.update(FI_PROVIDER="efa", NCCL_PROTO="simple")
    if instance_type in RDMA_INSTANCES:
        defaults.update(FI_EFA_USE_DEVICE_RDMA="1")
    return defaults
