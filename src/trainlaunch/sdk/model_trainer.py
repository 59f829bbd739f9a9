"""``attach`` for version 3 of the SDK."""

from __future__ import annotations

import posixpath
from typing import Any, Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms.sagemaker.takeover import BUNDLE_CHANNEL
from trainlaunch.sdk import bundle
from trainlaunch.sdk.images import cannot_serve
from trainlaunch.sdk.job import JobRequest, SdkJob


class ModelTrainerJob(SdkJob):
    """A ModelTrainer of SDK version 3."""

    sdk_class = "sagemaker.train.model_trainer.ModelTrainer"
    package, major_version = "sagemaker-train", "1"
    checkpoint_option = "checkpoint_config=CheckpointConfig(s3_uri=...)"

    def check_kind(self) -> None:
        from sagemaker.train.distributed import MPI, Torchrun

        trainer = self.original
        if trainer.algorithm_name:
            raise cannot_serve("an algorithm from the Marketplace")
        # No field says so, but the SDK unpacks every recipe there.
        if not trainer.source_code and getattr(trainer, "_temp_recipe_train_dir", None):
            raise cannot_serve("a recipe for one of AWS's closed images")
        uses_driver = trainer.distributed and not (
            trainer.source_code and trainer.source_code.command
        )
        if uses_driver and type(trainer.distributed) not in (MPI, Torchrun):
            raise LaunchError(
                f"The job has a driver of its own, {type(trainer.distributed).__name__}, which "
                "trainlaunch would replace. Use Torchrun, MPI or the setting distribution, "
                "or submit the job without attach."
            )

    def image(self) -> object:
        return self.original.training_image

    def hyperparameters(self) -> Mapping[str, Any]:
        return self.original.hyperparameters or {}

    def has_script(self) -> bool:
        return bool(self.original.source_code) or super().has_script()

    def has_checkpoints(self) -> bool:
        # Without an s3_uri, the SDK makes one up.
        return self.original.checkpoint_config is not None

    def is_on_spot(self) -> bool:
        return self.original.compute.enable_managed_spot_training is True

    def instance_groups(self) -> list[Any]:
        return [group.instance_group_name for group in self.original.compute.instance_groups or ()]

    def in_api_form(self, channel: Any) -> Mapping[str, Any]:
        from sagemaker.core.utils.utils import serialize

        return dict(serialize(channel))

    def hook_into_sdk(self) -> None:
        from sagemaker.train.model_trainer import ModelTrainer
        from sagemaker.train.tuner import HyperparameterTuner

        # For `train`, a pipeline's step and a Batch queue alike.
        self.after(ModelTrainer, "_create_training_job_args", "self", _amend_training)
        self.after(
            HyperparameterTuner,
            "_build_training_job_definition",
            "self.model_trainer",
            _amend_tuning,
        )

    def bundle_channel(self, groups: list[Any] | None) -> Any:
        own = getattr(self.original, "input_s3_key_prefix", None) or ""
        # In local mode, it stays a folder.
        channel = self.original.create_input_data_channel(
            BUNDLE_CHANNEL, bundle.folder(), key_prefix=posixpath.join(own, bundle.key_prefix())
        )
        if groups:
            channel.data_source.s3_data_source.instance_group_names = groups
        return channel


def _amend_training(job: ModelTrainerJob, config: dict[str, Any]) -> None:
    if algorithm := config.get("algorithm_specification"):
        variables, channels = config["environment"] or {}, config["input_data_config"] or []
        request = job.amended(JobRequest(variables, channels, algorithm.container_entrypoint or ()))
        config.update(environment=request.variables, input_data_config=request.channels)
        algorithm.container_entrypoint = request.entry_point or None
        return
    # For a pipeline or a queue, the SDK has put it into the API's form.
    algorithm = config["AlgorithmSpecification"]
    variables, channels = config.get("Environment", {}), config.get("InputDataConfig", [])
    request = job.amended(JobRequest(variables, channels, algorithm.get("ContainerEntrypoint", ())))
    config["Environment"] = request.variables
    config["InputDataConfig"] = list(map(job.in_api_form, request.channels))
    if request.entry_point:
        algorithm["ContainerEntrypoint"] = request.entry_point


def _amend_tuning(job: ModelTrainerJob, definition: Any) -> None:
    variables, channels = definition.environment or {}, definition.input_data_config or []
    request = job.amended(JobRequest(variables, channels, is_tuning=True))
    definition.environment, definition.input_data_config = request.variables, request.channels
