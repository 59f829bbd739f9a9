"""``attach`` for version 2 of the SDK."""

from __future__ import annotations

import posixpath
from typing import Any, Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms.sagemaker.takeover import BUNDLE_CHANNEL
from trainlaunch.sdk import bundle
from trainlaunch.sdk.images import cannot_serve
from trainlaunch.sdk.job import JobRequest, SdkJob


class EstimatorJob(SdkJob):
    """An estimator of SDK version 2."""

    sdk_class = "sagemaker.estimator.EstimatorBase"
    package, major_version = "sagemaker", "2"
    checkpoint_option = "checkpoint_s3_uri"

    def check_kind(self) -> None:
        from sagemaker.algorithm import AlgorithmEstimator
        from sagemaker.amazon.amazon_estimator import AmazonAlgorithmEstimatorBase

        estimator = self.original
        if isinstance(estimator, AlgorithmEstimator):
            raise cannot_serve("an algorithm from the Marketplace")
        if isinstance(estimator, AmazonAlgorithmEstimatorBase):
            raise cannot_serve("a built-in algorithm")
        if getattr(estimator, "training_recipe_file", None) and not estimator.entry_point:
            raise cannot_serve("a recipe for one of AWS's closed images")
        for field in ("container_entry_point", "container_arguments"):
            if (words := getattr(estimator, field, None)) and words[0] != "train":
                raise LaunchError(
                    f"With its {field}, the job would never start the `train` that trainlaunch "
                    "replaces. Give its script as entry_point."
                )

    def image(self) -> object:
        return self.original.training_image_uri()

    def hyperparameters(self) -> Mapping[str, Any]:
        # The public method may fill in fields, such as TensorFlow's model_dir.
        return getattr(self.original, "_hyperparameters", None) or {}

    def has_script(self) -> bool:
        return bool(self.original.entry_point) or super().has_script()

    def has_checkpoints(self) -> bool:
        return self.original.checkpoint_s3_uri not in (None, "")

    def is_on_spot(self) -> bool:
        return self.original.use_spot_instances not in (None, False)

    def instance_groups(self) -> list[Any]:
        return [group.instance_group_name for group in self.original.instance_groups or ()]

    def hook_into_sdk(self) -> None:
        from sagemaker import estimator, tuner
        from sagemaker.workflow import airflow

        # For `fit`, a pipeline's step and a Batch queue alike.
        self.after(estimator._TrainingJob, "_get_train_args", "estimator", _amend_training)
        self.after(tuner._TuningJob, "_prepare_training_config", "estimator", _amend_tuning)
        self.after(airflow, "training_base_config", "estimator", _amend_for_airflow)

    def bundle_channel(self, groups: list[Any] | None) -> Any:
        if self.original.sagemaker_session.local_mode:
            from sagemaker.local import file_input

            return {"ChannelName": BUNDLE_CHANNEL, **file_input(f"file://{bundle.folder()}").config}
        source: dict[str, Any] = {"S3DataType": "S3Prefix", "S3Uri": self._upload()}
        source["S3DataDistributionType"] = "FullyReplicated"
        if groups:
            source["InstanceGroupNames"] = groups
        return {
            "ChannelName": BUNDLE_CHANNEL,
            "DataSource": {"S3DataSource": source},
            "InputMode": "File",
        }

    def _upload(self) -> str:
        """Uploads the bundle to the bucket that gets the job's code, with the code's key."""
        from sagemaker.s3 import S3Uploader, parse_s3_url

        estimator, session = self.original, self.original.sagemaker_session
        output = estimator.output_path
        has_output = isinstance(output, str) and output.startswith("s3://")
        output_bucket = parse_s3_url(output)[0] if has_output else session.default_bucket()
        is_default = getattr(estimator, "_is_output_path_set_from_default_bucket_and_prefix", False)
        if estimator.code_location:
            bucket, prefix = parse_s3_url(estimator.code_location)
        elif has_output and not is_default:
            bucket, prefix = output_bucket, ""
        else:
            bucket, prefix = output_bucket, session.default_bucket_prefix or ""
        # A pipeline's parameter has no value yet.
        has_key = bucket == output_bucket and isinstance(estimator.output_kms_key, str)
        uri = "s3://" + posixpath.join(bucket, prefix, bundle.key_prefix(), BUNDLE_CHANNEL)
        key = estimator.output_kms_key if has_key else None
        S3Uploader.upload(bundle.folder(), uri, key, session)
        return uri


def _amend_training(job: EstimatorJob, config: dict[str, Any]) -> None:
    from sagemaker.config import TRAINING_JOB_ENVIRONMENT_PATH
    from sagemaker.utils import resolve_value_from_config

    # The session would do this next, but only for a job with no variables.
    config["environment"] = resolve_value_from_config(
        config["environment"],
        TRAINING_JOB_ENVIRONMENT_PATH,
        sagemaker_session=job.original.sagemaker_session,
    )
    _amend(job, config, "environment", "input_config")


def _amend_tuning(job: EstimatorJob, config: dict[str, Any]) -> None:
    _amend(job, config, "environment", "input_config", is_tuning=True)


def _amend_for_airflow(job: EstimatorJob, config: dict[str, Any]) -> None:
    _amend(job, config, "Environment", "InputDataConfig")


def _amend(
    job: EstimatorJob,
    config: dict[str, Any],
    variables_key: str,
    channels_key: str,
    *,
    is_tuning: bool = False,
) -> None:
    variables, channels = config.get(variables_key) or {}, config.get(channels_key) or []
    request = job.amended(JobRequest(variables, channels, is_tuning=is_tuning))
    config[variables_key], config[channels_key] = request.variables, request.channels
