"""Counts this host's devices, with a time limit on every probe."""

from __future__ import annotations

import json
import logging
import os
from typing import Mapping

from trainlaunch.inject import JOB_VARIABLE
from trainlaunch.model.environment import Devices
from trainlaunch.system.programs import find_program, probe

log = logging.getLogger("trainlaunch")


def count_gpus(variables: Mapping[str, str], timeout: float) -> int:
    listing = probe(["nvidia-smi", "--list-gpus"], variables, timeout, warn=True)
    if listing is None and find_program("nvidia-smi", variables):
        log.warning("So this host counts as having no GPU")
    return sum(line.startswith("GPU ") for line in (listing or "").splitlines())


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
