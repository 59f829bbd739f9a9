"""SageMaker as a Platform. Start here: each step leads to the file that does it."""

from __future__ import annotations

import logging
import os
from typing import Any, Callable, Mapping, Sequence

from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.hyperparameters import unwrap
from trainlaunch.model.outcome import Outcome
from trainlaunch.model.platform import Tuning
from trainlaunch.platforms.base import Platform
from trainlaunch.platforms.sagemaker import (
    config_files,
    driver_files,
    hardware,
    images,
    takeover,
    toolkit,
    variables,
)
from trainlaunch.platforms.sagemaker.results import ResultFiles
from trainlaunch.platforms.sagemaker.toolkit import SageMakerEnvironment
from trainlaunch.runners.base import Runner
from trainlaunch.system.programs import find_program, installed

log = logging.getLogger("trainlaunch")

# The form that metric regexes written for AWS's containers expect.
_MPI_TAG = "[1,mpirank:{rank},{host}]<{stream}>:"


class SageMaker(Platform):
    """Runs the jobs of AWS's training toolkit, and those of ModelTrainer in SDK version 3."""

    name = toolkit.NAME
    distributions = toolkit.DISTRIBUTIONS

    def __init__(self, variables: Mapping[str, str], *, is_launcher: bool = False) -> None:
        super().__init__(variables, is_launcher=is_launcher)
        if is_launcher and (preload := variables.get("LD_PRELOAD")):
            # Our own helpers inherit it too.
            kept = images.without_missing_libraries(preload)
            self.variables["LD_PRELOAD"] = os.environ["LD_PRELOAD"] = kept
        self._base_dir = config_files.base_directory(variables)
        self._results = ResultFiles(os.path.join(self._base_dir, "output"))

    @classmethod
    def is_present(cls, variables: Mapping[str, str]) -> bool:
        """Always true, so that a process with no job gets the error of ``load``."""
        return True

    def host_name(self) -> str:
        try:
            return str(config_files.read_resources(self._base_dir, self.variables)["current_host"])
        except (LaunchError, KeyError):
            return super().host_name()

    def load(self, **config: Mapping[str, Any]) -> SageMakerEnvironment:
        """``config`` replaces config files, as for ``toolkit.load``."""
        if not (files := self._driver_files()):
            return toolkit.load(self.variables, **config)
        from trainlaunch.platforms.sagemaker import model_trainer

        defaults = model_trainer.default_settings(files)
        env = toolkit.load(self.variables, default_settings=defaults, **config)
        return model_trainer.as_drivers_run_it(env, files)

    def warnings(self, env: Environment) -> Sequence[str]:
        # With its folders elsewhere, the job is in no container, and PID 1 is not its own.
        is_container = env.base_dir == config_files.USUAL_BASE_DIR
        found = [takeover.installation_problem(), images.swallowed_stop() if is_container else None]
        is_real = env.variables.get("TRAINING_JOB_ARN")
        if env.settings.autosave and is_real and not config_files.has_checkpoints(env.base_dir):
            found.append(
                "autosave is on, but the job has no checkpoint address in S3. What it saves is "
                "LOST when the job ends"
            )
        if env.options.command.text():
            from trainlaunch.platforms.sagemaker import model_trainer

            found.append(model_trainer.unpassed_hyperparameters(env))
        return [warning for warning in found if warning]

    def choose_runner(self, env: Environment) -> Runner:
        if not (env.distributions or env.framework):
            return super().choose_runner(env)
        from trainlaunch.platforms.sagemaker import distributions

        return distributions.choose_runner(env)

    def prepare(self, env: Environment) -> None:
        self._results.prepare()

    def with_tuning(self, env: Environment) -> Environment:
        assert isinstance(env, SageMakerEnvironment)
        torch = installed("torch").get("torch", "")
        tuning = tuning_for(env, torch, find_program("smddpmprun", env.variables))
        if env.driver_files:
            from trainlaunch.platforms.sagemaker import model_trainer

            tuning = tuning.replace(omitted=model_trainer.OMITTED_DEFAULTS)
            # The SDK's entry point skips the image's, but a tuning job cannot have the SDK's.
            if not model_trainer.is_tuning(env.channels, env.all_hyperparameters):
                return env.replace(tuning=tuning)
        image = {**images.entry_point_variables(env), **tuning.image}
        return env.replace(tuning=tuning.replace(image=image))

    def with_script_inputs(self, env: Environment) -> Environment:
        assert isinstance(env, SageMakerEnvironment)
        if not env.driver_files:
            return variables.with_script_inputs(env)
        from trainlaunch.platforms.sagemaker import model_trainer

        return model_trainer.with_script_inputs(env, env.driver_files)

    def finish(self, outcome: Outcome, host: str, mask: Callable[[str], str]) -> int:
        if outcome.cause:
            self._results.write_failure(outcome.cause, host, mask)
        else:
            self._results.write_success()
        return outcome.exit_code

    def reason_to_stay(self) -> str:
        """AWS's launchers never exit on a stop, and only that is known to let a job resume."""
        if not self.variables.get("TRAINING_JOB_ARN"):
            return ""
        if config_files.has_checkpoints(self._base_dir):
            return "SageMaker may still be uploading the checkpoints, and may resume the job"
        return (
            "SageMaker may resume this spot job" if takeover.SPOT_VARIABLE in self.variables else ""
        )

    def _driver_files(self) -> driver_files.DriverFiles | None:
        """The description of a ModelTrainer's job, if this is one that we can run as meant."""
        if self.is_launcher and "SM_SOURCE_DIR" in self.variables:
            # That job is running, and its own program has called us. It must not run again.
            return None
        try:
            return driver_files.read(self._base_dir)
        except LaunchError as error:
            if self.is_launcher:
                channel = driver_files.CHANNEL
                log.warning("Ignoring the channel %s, as AWS's `train` does. %s", channel, error)
            return None


def tuning_for(env: SageMakerEnvironment, torch: str, smddpmprun: str | None) -> Tuning:
    """The defaults of AWS's toolkit. Takes PyTorch's version, and the path of that program."""
    instance_type = env.instance_type_for_tuning
    has_fabric = instance_type in hardware.EFA_INSTANCES
    is_old = has_fabric and hardware.has_old_plugin(env.variables)
    fabric = hardware.efa_defaults(instance_type, has_old_plugin=is_old)
    closed = hardware.closed_library_defaults(instance_type)
    # Neuron's runtime is closed too.
    torchrun = {**images.pytorch_defaults(env, torch), **(closed if env.devices.neurons else {})}
    mpi, prefix = {"NCCL_DEBUG": "INFO", "NCCL_MIN_NRINGS": "4"}, []
    given = env.raw_hyperparameters.get("mp_parameters") or env.variables.get("SM_HP_MP_PARAMETERS")
    if isinstance(model_parallel := unwrap(given), dict) and model_parallel:
        torchrun.update(closed, NCCL_PROTO="simple")
        if has_fabric:
            mpi["NCCL_PROTO"] = "simple"
        known = env.variables.get("SM_DLC_TORCH_VERSION")
        if version := known or (torch if env.framework == "pytorch" else ""):
            mpi["NCCL_PROTO"] = "simple"
            if not version.startswith(("0.", "1.")):
                mpi["NCCL_ALGO"] = "ring"
        if smddpmprun and model_parallel.get("ddp_dist_backend", "auto") == "auto":
            prefix = [smddpmprun, "-i", instance_type, "--allow-bypass"]
    return Tuning(
        image=_narrowed_interfaces(env),
        fabric=fabric,
        torchrun=torchrun,
        mpi=mpi,
        mpi_prefix=prefix,
        mpi_tag=_MPI_TAG,
        has_fabric=has_fabric,
    )


def _narrowed_interfaces(env: Environment) -> dict[str, str]:
    """Corrects an image's NCCL_SOCKET_IFNAME, such as the ^docker,lo,veth of AWS's EFA image."""
    given = env.variables.get("NCCL_SOCKET_IFNAME", "")
    if not given.startswith("^") or takeover.OWN_INTERFACES_VARIABLE in env.variables:
        return {}
    return {"NCCL_SOCKET_IFNAME": hardware.without_dead_ends(given)}
