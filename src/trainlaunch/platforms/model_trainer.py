"""The contract of ``ModelTrainer``, in version 3 of the SageMaker SDK.

Its jobs have the toolkit's config files and result files. The code, the distribution, and what
the script receives are as the SDK's own drivers have them.
"""

from __future__ import annotations

import json
import os
import shlex
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from trainlaunch.model import arguments
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import SETTING_PREFIX
from trainlaunch.model.platform import Option
from trainlaunch.platforms import driver_variables, toolkit_variables
from trainlaunch.platforms.driver_files import DriverFiles
from trainlaunch.platforms.toolkit import KEYS, Toolkit

CODE_CHANNEL = "code"
#: What a tuning job adds for the toolkit, because it cannot have the SDK's entry point.
_TUNING_KEY = KEYS["program"]


@dataclass(frozen=True)
class ModelTrainer(Toolkit):
    files: DriverFiles

    runs_packages = False
    # These come from the toolkit and its containers. The SDK's drivers set none of them.
    omitted_defaults = ("NCCL_DEBUG", "NCCL_IB_DISABLE", "NCCL_MIN_NRINGS", "SM_DLC_TORCH_VERSION")

    def load(
        self,
        variables: Mapping[str, str],
        resource_config: Mapping[str, Any] | None = None,
        input_data_config: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> Environment:
        env = super().load(variables, resource_config, input_data_config, hyperparameters)
        model_parallel = self.files.distributed.get("smp")
        if self.files.distribution and model_parallel and _is_tuning(env):
            # The tuner forgets the hyperparameter that ModelTrainer makes of it.
            given = {name: value for name, value in model_parallel.items() if value is not None}
            raw = {**env.raw_hyperparameters, "mp_parameters": json.dumps(given)}
            return env.replace(raw_hyperparameters=raw)
        return env

    def default_settings(self) -> dict[str, Any]:
        requirements = self.files.source_code.get("requirements") or "none"
        if requirements == "auto":
            return {"install_package": False}
        return {"install_package": False, "requirements": requirements}

    def code_dir(self, env: Environment) -> str:
        if not self.files.source_code.get("source_dir") and self.files.source_code.get("command"):
            # The image's WORKDIR.
            return os.getcwd()
        if _is_tuning(env):
            return super().code_dir(env)
        return os.path.join(env.input_dir, "data", CODE_CHANNEL)

    def in_order(self, hosts: Sequence[str]) -> tuple[str, ...]:
        # Scripts take SM_MASTER_ADDR for the host of rank 0, and SM_CURRENT_HOST_RANK for theirs.
        return tuple(sorted(hosts))

    def option(self, env: Environment, name: str) -> Option:
        source_code, distributed = self.files.source_code, self.files.distributed
        usual = super().option(env, name)
        if name == "program":
            script = None if source_code.get("command") else source_code["entry_script"]
            return Option("entry_script", script)
        if name == "command":
            return Option("command", self._command(env))
        if name == "source" and not _is_tuning(env):
            archive = os.path.basename(source_code.get("source_dir") or "")
            is_packed = archive.endswith(".tar.gz")
            return Option("source_dir", os.path.join(env.code_dir, archive) if is_packed else None)
        if name == "training_module":
            # The image may name one, but the SDK's entry point never calls it.
            return Option(usual.key)
        if name == "distribution_groups" and usual.value is None and env.distributions:
            return Option(usual.key, [group.name for group in env.instance_groups] or None)
        if name == "log_level" and usual.value is None:
            return Option("SM_LOG_LEVEL", env.variables.get("SM_LOG_LEVEL") or None)
        if name == "processes_per_host" and distributed.get("process_count_per_node"):
            return Option("process_count_per_node", distributed["process_count_per_node"])
        if name == "mpi_options" and (words := distributed.get("mpi_additional_options")):
            return Option("mpi_additional_options", shlex.join(map(str, words)))
        return usual

    def distributions(self, env: Environment) -> tuple[str, ...]:
        if self.files.distribution:
            return (self.files.distribution,)
        return super().distributions(env) if _is_tuning(env) else ()

    def is_for_script(self, env: Environment, hyperparameter: str) -> bool:
        if _is_tuning(env):
            return super().is_for_script(env, hyperparameter)
        if env.settings.distribution and hyperparameter == KEYS["processes_per_host"]:
            return False
        return not hyperparameter.lower().startswith(SETTING_PREFIX)

    def script_arguments(self, env: Environment) -> list[str]:
        if self.files.source_code.get("command"):
            return []
        if env.settings.arg_style != "pairs":
            return super().script_arguments(env)
        values = arguments.as_passed(env.hyperparameters, env.settings)
        arguments.check_passable(values, "json")
        return [*driver_variables.to_arguments(values), *env.settings.args]

    def script_variables(self, env: Environment) -> dict[str, str]:
        described = driver_variables.sm_variables(env, self.files)
        return {**toolkit_variables.checkpoint_variable(env), **described}

    def image_variables(self, env: Environment) -> dict[str, str]:
        # The SDK's entry point skips the image's, but a tuning job cannot have the SDK's.
        return super().image_variables(env) if _is_tuning(env) else {}

    def _command(self, env: Environment) -> str | None:
        source_code = self.files.source_code
        if not source_code.get("command"):
            return None
        # As in the SDK, a line break separates words and not commands.
        words = source_code["command"].split()
        more = [*map(str, source_code.get("args") or ()), *env.settings.args]
        return " ".join([*words, *map(shlex.quote, more)])


def _is_tuning(env: Environment) -> bool:
    return CODE_CHANNEL not in env.channels and _TUNING_KEY in env.raw_hyperparameters
