"""Divides this machine's GPUs among the hosts."""

from __future__ import annotations

import logging
import os
import re
import shlex
from dataclasses import dataclass
from typing import Mapping, Sequence

from trainlaunch.model.errors import counted
from trainlaunch.model.record import Record
from trainlaunch.model.settings import Settings
from trainlaunch.system.programs import find_program, probe
from trainlaunch.tools.local.hosts import INSTANCE_TYPE
from trainlaunch.tools.local.job import LocalJob

log = logging.getLogger("trainlaunch")

VARIABLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class LocalGpu(Record):
    """A GPU of this machine that a host can be given."""

    #: How CUDA_VISIBLE_DEVICES names it.
    id: str
    #: What nvidia-smi says about it.
    description: str


def has_gpus(instance_type: str) -> bool:
    return bool(re.match(r"ml\.[gp]\d", instance_type))


def find_gpus(variables: Mapping[str, str]) -> list[LocalGpu] | None:
    """The GPUs that the variables let a process use. None if the machine has none at all."""
    listing = probe(["nvidia-smi", "--list-gpus"], variables, Settings.probe_timeout) or ""
    whole = dict(re.findall(r"(?m)^GPU (\d+):? *(.*)", listing))
    if not whole:
        return None
    if VARIABLE not in variables:
        return [LocalGpu(*pair) for pair in whole.items()]
    found = []
    for name in map(str.strip, variables[VARIABLE].split(",")):
        by_uuid = name and re.search(rf"(?m)^(?:GPU \d+:)? *(.*UUID: {re.escape(name)}.*)", listing)
        if name not in whole and not by_uuid:
            # CUDA stops at the first that it does not know.
            break
        found.append(LocalGpu(name, by_uuid[1] if by_uuid else whole[name]))
    return found


def divide(gpus: Sequence[LocalGpu], job: LocalJob) -> dict[str, Sequence[LocalGpu]]:
    """Divides the GPUs among the hosts.

    In equal shares, because ranks are counted so. A host of a CPU instance type gets none.
    """
    takers = [
        host
        for group in job.instance_groups
        if group.instance_type == INSTANCE_TYPE or has_gpus(group.instance_type)
        for host in group.hosts
    ]
    shares: dict[str, Sequence[LocalGpu]] = dict.fromkeys(job.hosts, ())
    if not gpus or not takers:
        return shares
    each = max(1, len(gpus) // len(takers))
    for index, host in enumerate(takers):
        first = index * each % len(gpus)
        shares[host] = gpus[first : first + each]
    if len(takers) > len(gpus):
        log.warning(
            "%d hosts share %s. NCCL refuses two ranks on one GPU; use gloo, or fewer --hosts",
            *(len(takers), counted(len(gpus), "GPU")),
        )
    elif len(job.hosts) > 1:
        lists = (f"{host} has {','.join(gpu.id for gpu in shares[host])}" for host in takers)
        log.info("GPUs: %s", "; ".join(lists))
    return shares


def confine(gpus: Sequence[LocalGpu], folder: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the host's variable, and puts an nvidia-smi that agrees with it into ``folder``.

    The real one ignores the variable, and both the launcher and scripts count its lines.
    """
    lines = (f"GPU {number}: {gpu.description}" for number, gpu in enumerate(gpus))
    listing = "".join(f"printf '%s\\n' {shlex.quote(line)}; " for line in lines)
    real = shlex.quote(str(find_program("nvidia-smi", variables)))
    with open(os.path.join(folder, "nvidia-smi"), "w") as file:
        file.write(f'#!/bin/sh\ncase "$*" in -L|--list-gpus) {listing}exit 0;; esac\n')
        file.write(f'exec {real} "$@"\n')
    os.chmod(file.name, 0o755)
    return {VARIABLE: ",".join(gpu.id for gpu in gpus)}
