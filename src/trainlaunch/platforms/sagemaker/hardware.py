"""AWS's instances: their devices, and the defaults that its toolkit gives NCCL on them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
from typing import Mapping

from trainlaunch.inject import JOB_VARIABLE
from trainlaunch.model.environment import Devices
from trainlaunch.system.hardware import count_gpus
from trainlaunch.system.programs import is_before, probe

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
_PLUGIN_FOLDERS = ("/opt/conda/lib", "/usr/local/lib", "/usr/lib")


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
        return Devices(cpus, int(known[0]), int(known[1]))
    return Devices(
        cpus, count_gpus(variables, timeout), count_neurons(instance_type, variables, timeout)
    )


def efa_defaults(instance_type: str, *, has_old_plugin: bool = False) -> dict[str, str]:
    """Chooses EFA, only where AWS's toolkit does.

    Only a plugin up to version 1.5 needs NCCL_PROTO. It turns the tuner of a newer one off.
    """
    defaults: dict[str, str] = {}
    if instance_type in EFA_INSTANCES:
        defaults.update(FI_PROVIDER="efa")
        if has_old_plugin:
            defaults.update(NCCL_PROTO="simple")
    if instance_type in RDMA_INSTANCES:
        defaults.update(FI_EFA_USE_DEVICE_RDMA="1")
    return defaults


def closed_library_defaults(instance_type: str) -> dict[str, str]:
    """What AWS's closed libraries get from its toolkit, though the plugin's guide is against it."""
    defaults = {"NCCL_PROTO": "simple"} if instance_type in EFA_INSTANCES else {}
    return {**defaults, "RDMAV_FORK_SAFE": "1"} if instance_type in RDMA_INSTANCES else defaults


def has_old_plugin(variables: Mapping[str, str]) -> bool:
    """Whether NCCL would load aws-ofi-nccl 1.5 or older. Its version is in a line that it logs."""
    for folder in (*variables.get("LD_LIBRARY_PATH", "").split(":"), *_PLUGIN_FOLDERS):
        with contextlib.suppress(OSError), open(f"{folder}/libnccl-net.so", "rb") as file:
            found = re.search(rb"aws-ofi-nccl (\d+\.\d+)", file.read())
            return bool(found and is_before(found[1].decode(), 1, 6))
    return False


def without_dead_ends(interfaces: str) -> str:
    """Adds the link-local interfaces to an NCCL_SOCKET_IFNAME that only excludes some.

    A container's first interface is such a one, and reaches no other host.
    """
    import psutil

    excluded = interfaces.lstrip("^=").split(",")
    for name, addresses in psutil.net_if_addrs().items():
        own = [one.address for one in addresses if one.family == socket.AF_INET]
        if own and all(one.startswith("169.254.") for one in own) and name not in excluded:
            interfaces += f",{name}"
    return interfaces
