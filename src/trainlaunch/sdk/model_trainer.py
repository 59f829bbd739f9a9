"""``attach`` for version 3 of the SDK."""

from __future__ import annotations

from typing import Any, Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms.sagemaker.takeover import BUNDLE_CHANNEL
from trainlaunch.sdk import bundle
from trainlaunch.sdk.job import SdkJob, cannot_serve


class ModelTrainerJob(SdkJob):
    """A ModelTrainer of SDK version 3."""

    sdk_class = "sagemaker.train.model_trainer.ModelTrainer"
    package, major_version = "sagemaker-train", "1"

    def check(self) -> None:
        super().check()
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

    def add_bundle(self) -> None:
        trainer = self.original
        others = [c for c in trainer.input_data_config or () if c.channel_name != BUNDLE_CHANNEL]
        # The tuner takes only a channel that is in S3 already. In local mode, it stays a folder.
        channel = trainer.create_input_data_channel(
            BUNDLE_CHANNEL, bundle.folder(), key_prefix=bundle.key_prefix()
        )
        # The service wants instance groups on every channel or on none.
        if any(map(_instance_groups, others)):
            groups = [group.instance_group_name for group in trainer.compute.instance_groups or ()]
            channel.data_source.s3_data_source.instance_group_names = groups
        trainer.input_data_config = [*others, channel]


def _instance_groups(channel: Any) -> object:
    """Takes a Channel or an InputData."""
    source = getattr(channel.data_source, "s3_data_source", channel.data_source)
    return getattr(source, "instance_group_names", None)
