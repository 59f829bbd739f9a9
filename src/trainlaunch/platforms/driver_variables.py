"""The arguments and the ``SM_*`` variables that the drivers of SDK version 3 give a script."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Mapping

from trainlaunch.model import hyperparameters as hp
from trainlaunch.model.environment import Environment
from trainlaunch.platforms.driver_files import CHANNEL, DriverFiles
from trainlaunch.platforms.toolkit_variables import with_shell_names
from trainlaunch.runners.probes import MASTER_PORT
from trainlaunch.system.programs import find_program


def to_arguments(values: Mapping[str, Any]) -> list[str]:
    """In the job's order. The drivers decode each value a second time."""
    return [word for name in values for word in (f"--{name}", _text(hp.decode(values[name])))]


def sm_variables(env: Environment, files: DriverFiles) -> dict[str, str]:
    hosts, data_dir = sorted(env.hosts), os.path.join(env.input_dir, "data")
    channels = {name: channel.path for name, channel in env.channels.items()}
    # Each of these is a variable, and a key of SM_TRAINING_ENV too.
    shared = {
        "current_host": env.current_host,
        "current_instance_type": env.instance_type,
        "hosts": hosts,
        "master_addr": env.address_of(hosts[0]),
        "master_port": env.port_on(hosts[0], MASTER_PORT),
        "hyperparameters": env.hyperparameters,
        "input_data_config": env.input_data_config,
        "input_config_dir": os.path.join(env.input_dir, "config"),
        "input_data_dir": data_dir,
        "input_dir": env.input_dir,
        "job_name": env.job_name,
        "log_level": env.variables.get("SM_LOG_LEVEL", 20),
        "model_dir": env.model_dir,
        "network_interface_name": env.network_interface,
        "num_cpus": env.devices.cpus,
        "num_gpus": env.devices.gpus,
        "num_neurons": env.devices.neurons,
        "output_data_dir": env.output_data_dir,
        "resource_config": env.resource_config,
    }
    values: dict[str, Any] = {
        **shared,
        **{f"channel_{name}": path for name, path in channels.items()},
        **{f"hp_{name.replace('-', '_')}": value for name, value in env.hyperparameters.items()},
        "channels": list(channels),
        "current_host_rank": hosts.index(env.current_host),
        "entry_script": files.source_code.get("entry_script", ""),
        "host_count": len(hosts),
        "output_dir": env.output_dir,
        "output_failure": os.path.join(env.output_dir, "failure"),
        "source_dir": _source_dir(env, files),
        "training_env": {"channel_input_dirs": channels, **shared},
    }
    # But for these two.
    values["hps"] = values.pop("hyperparameters")
    del values["job_name"]
    if files.distributed:
        values["distributed_config"] = files.distributed
        values["distributed_driver_dir"] = os.path.join(data_dir, CHANNEL, "distributed_drivers")
    variables = {f"SM_{name.upper()}": _text(value) for name, value in values.items()}
    # A command runs inside the SDK's shell script, and so can use that script's own variables.
    programs = {
        "SM_PYTHON_CMD": sys.executable,
        "SM_PIP_CMD": find_program("pip3", env.variables) or "pip",
    }
    command = files.source_code.get("command") or ""
    variables.update({name: path for name, path in programs.items() if name in command})
    return with_shell_names(variables, env.variables)


def _source_dir(env: Environment, files: DriverFiles) -> str:
    """The drivers name the channel even where the job has no code."""
    has_code = files.source_code.get("source_dir")
    return env.code_dir if has_code else os.path.join(env.input_dir, "data", "code")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
