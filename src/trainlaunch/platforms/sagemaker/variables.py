"""The arguments and the ``SM_*`` variables that AWS's toolkit gives a script."""

from __future__ import annotations

import os
from typing import Any, Mapping

from trainlaunch.model import hyperparameters as hp
from trainlaunch.model.environment import Environment
from trainlaunch.platforms.sagemaker import arguments
from trainlaunch.platforms.sagemaker.toolkit import SageMakerEnvironment, job_variables
from trainlaunch.system.programs import find_program

# Keys of SM_TRAINING_ENV that have a variable of their own, under the same name or another.
_SAME_NAME = (
    "current_host",
    "current_instance_group",
    "current_instance_group_hosts",
    "current_instance_type",
    "distribution_instance_groups",
    "framework_module",
    "hosts",
    "input_config_dir",
    "input_data_config",
    "input_dir",
    "instance_groups",
    "instance_groups_dict",
    "is_hetero",
    "log_level",
    "model_dir",
    "module_dir",
    "module_name",
    "network_interface_name",
    "num_cpus",
    "num_gpus",
    "num_neurons",
    "output_data_dir",
    "output_dir",
    "output_intermediate_dir",
    "resource_config",
    "user_entry_point",
)
_RENAMED = {"hps": "hyperparameters", "framework_params": "additional_framework_parameters"}


def with_script_inputs(env: SageMakerEnvironment) -> SageMakerEnvironment:
    words = arguments.for_script(env.hyperparameters_as_typed, env.settings)
    variables = {
        **job_variables(env),
        **sm_variables(describe(env), env.hyperparameters_as_typed, env.variables),
        **python_path(env),
        "SM_USER_ARGS": hp.to_variable(words),
    }
    return env.replace(arguments=words, script_variables=variables)


def python_path(env: Environment) -> dict[str, str]:
    paths = env.variables.get("PYTHONPATH", "")
    if env.code_dir not in paths.split(os.pathsep):
        paths = env.code_dir + os.pathsep + paths if paths else env.code_dir
    return {"PYTHONPATH": paths}


def describe(env: SageMakerEnvironment) -> dict[str, Any]:
    """The content of SM_TRAINING_ENV."""
    groups = {g["instance_group_name"]: g for g in env.resource_config.get("instance_groups") or ()}
    model_parallel = env.variables.get("SM_HP_MP_PARAMETERS")
    program = str(env.program)
    is_distributed = env.distribution_groups or not groups
    return {
        "additional_framework_parameters": dict(env.framework_parameters),
        "channel_input_dirs": {name: channel.path for name, channel in env.channels.items()},
        "current_host": env.current_host,
        "current_instance_group": env.instance_group,
        "current_instance_group_hosts": list(groups.get(env.instance_group, {}).get("hosts", ())),
        "current_instance_type": env.instance_type,
        "distribution_hosts": list(env.distribution_hosts) if is_distributed else [],
        "distribution_instance_groups": list(env.distribution_groups),
        "framework_module": env.framework_module,
        "hosts": list(env.hosts),
        "hyperparameters": env.hyperparameters,
        "input_config_dir": os.path.join(env.input_dir, "config"),
        "input_data_config": dict(env.input_data_config),
        "input_dir": env.input_dir,
        "instance_groups": list(groups),
        "instance_groups_dict": groups,
        "is_hetero": len(groups) > 1,
        "is_master": env.is_leader,
        "is_modelparallel_enabled": model_parallel and model_parallel != "{}",
        "is_smddpmprun_installed": bool(find_program("smddpmprun", env.variables)),
        "is_smddprun_installed": bool(find_program("smddprun", env.variables)),
        "job_name": env.job_name,
        "log_level": env.log_level,
        "master_hostname": env.leader,
        "model_dir": env.model_dir,
        "module_dir": env.submit_directory,
        "module_name": program[:-3] if program.endswith(".py") else program,
        "network_interface_name": env.network_interface,
        "num_cpus": env.devices.cpus,
        "num_gpus": env.devices.gpus,
        "num_neurons": env.devices.neurons,
        "output_data_dir": env.output_data_dir,
        "output_dir": env.output_dir,
        "output_intermediate_dir": env.output_intermediate_dir,
        "resource_config": dict(env.resource_config),
        "topology": env.resource_config.get("topology", []),
        "user_entry_point": env.program,
    }


def sm_variables(
    description: Mapping[str, Any], typed: Mapping[str, Any], inherited: Mapping[str, str]
) -> dict[str, str]:
    """Every ``SM_*`` variable, from ``describe``'s result and the hyperparameters as typed."""
    channels = description["channel_input_dirs"]
    values = {name: description[name] for name in _SAME_NAME}
    values.update({name: description[key] for name, key in _RENAMED.items()})
    values.update(
        channels=sorted(channels), user_args=arguments.to_arguments(typed), training_env=description
    )
    if description["topology"]:
        values["topology"] = description["topology"]
    values.update({f"channel_{name}": path for name, path in channels.items()})
    values.update({f"hp_{name}": value for name, value in typed.items()})
    variables = {f"SM_{name.upper()}": hp.to_variable(value) for name, value in values.items()}
    return with_shell_names(variables, inherited)


def with_shell_names(variables: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """Adds a name with _ for each that has - or . in it, which shells cannot read."""
    extended = dict(variables)
    for name, value in variables.items():
        alias = name.replace("-", "_").replace(".", "_")
        if alias not in inherited:
            extended.setdefault(alias, value)
    return extended
