"""Reads the channel ``sm_drivers``, in which version 3 of the SDK describes its job."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from typing import Any, Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.record import Record
from trainlaunch.platforms.sagemaker import config_files

CHANNEL = "sm_drivers"

_SOURCE_CODE, _DISTRIBUTED, _SCRIPT = "sourcecode.json", "distributed.json", "sm_train.sh"
_SOURCE_CODE_TYPES = {
    "source_dir": str,
    "requirements": str,
    "entry_script": str,
    "command": str,
    "args": list,
    "ignore_patterns": list,
}


@dataclass(frozen=True)
class _Driver(Record):
    """One of the programs by which the SDK starts a script."""

    distribution: str | None
    #: The name of the SDK's class, and its file.
    name: str
    file: str
    #: The types in distributed.json.
    fields: Mapping[str, type]


_BASIC = _Driver(None, "Basic Script", "basic_script_driver.py", {})
_TORCHRUN = _Driver(
    "torch_distributed",
    "Torchrun",
    "torchrun_driver.py",
    {"process_count_per_node": int, "smp": dict},
)
_MPI = _Driver(
    "mpi", "MPI", "mpi_driver.py", {"process_count_per_node": int, "mpi_additional_options": list}
)


@dataclass(frozen=True)
class DriverFiles(Record):
    """What the channel says about the job."""

    #: The fields of the SDK's ``SourceCode``, and of its ``Torchrun`` or ``MPI``.
    source_code: Mapping[str, Any]
    distributed: Mapping[str, Any]
    #: The launcher's name for the distribution that does the driver's work.
    distribution: str | None


def read(base_dir: str) -> DriverFiles | None:
    """Reads the channel.

    None if this is no such job. Raises LaunchError for one that we would not run as meant.
    """
    folder = os.path.join(base_dir, "input", "data", CHANNEL)
    if not os.path.exists(os.path.join(folder, _SOURCE_CODE)):
        return None
    source_code = config_files.read_object(os.path.join(folder, _SOURCE_CODE))
    _check_fields(_SOURCE_CODE, source_code, _SOURCE_CODE_TYPES)
    path = os.path.join(folder, _DISTRIBUTED)
    distributed = config_files.read_object(path) if os.path.exists(path) else {}
    if source_code.get("command"):
        # The SDK then runs no driver.
        return DriverFiles(source_code, distributed, None)
    if not source_code.get("entry_script"):
        raise LaunchError(f"{_SOURCE_CODE} has neither an entry_script nor a command.")
    # The file does not name its class.
    driver = _BASIC
    if "smp" in distributed:
        driver = _TORCHRUN
    elif "mpi_additional_options" in distributed:
        driver = _MPI
    path = os.path.join(folder, _SCRIPT)
    with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as script:
        _check_script(script.read(), driver)
    _check_fields(_DISTRIBUTED, distributed, driver.fields)
    return DriverFiles(source_code, distributed, driver.distribution)


def _check_fields(file: str, content: Mapping[str, Any], types: Mapping[str, type]) -> None:
    """A field that a newer SDK has added does no harm while it is unset."""
    for name, value in content.items():
        if value is not None and name not in types:
            raise LaunchError(f"{file} has the unknown field {name}.")
        if value is not None and not isinstance(value, types[name]):
            raise LaunchError(f"{name} in {file} is no {types[name].__name__}.")


def _check_script(script: str, expected: _Driver) -> None:
    """A subclass of the SDK's classes has their fields, and may bring a driver of its own."""
    announced = re.search(r"Running (\w+) Driver", script)
    if announced and announced[1] != expected.name:
        raise LaunchError(f"The job has a driver of its own, {announced[1]}.")
    if f"/distributed_drivers/{expected.file}" not in script:
        raise LaunchError(f"{_SCRIPT} does not run the SDK's {expected.file}.")
