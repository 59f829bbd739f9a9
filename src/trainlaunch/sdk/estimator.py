"""``attach`` for version 2 of the SDK.

An Estimator takes its channels only at ``fit``, but for one: ``model_uri``. Where that is in use,
the bundle is added to the request as it is sent.
"""

from __future__ import annotations

import posixpath
from typing import Any, Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms.sagemaker.takeover import BUNDLE_CHANNEL
from trainlaunch.sdk import bundle
from trainlaunch.sdk.job import SdkJob, cannot_serve

#: Marks the requests that need the channel, and holds its address.
_VARIABLE = "TRAINLAUNCH_BUNDLE"
_OPERATIONS = ("CreateTrainingJob", "CreateHyperParameterTuningJob")


class EstimatorJob(SdkJob):
    """An estimator of SDK version 2."""

    sdk_class = "sagemaker.estimator.EstimatorBase"
    package, major_version = "sagemaker", "2"
    _marker: Mapping[str, str] = {}

    def check(self) -> None:
        super().check()
        from sagemaker.algorithm import AlgorithmEstimator
        from sagemaker.amazon.amazon_estimator import AmazonAlgorithmEstimatorBase

        estimator = self.original
        if isinstance(estimator, AlgorithmEstimator):
            raise cannot_serve("an algorithm from the Marketplace")
        if isinstance(estimator, AmazonAlgorithmEstimatorBase):
            raise cannot_serve("a built-in algorithm")
        if getattr(estimator, "training_recipe_file", None) and not estimator.entry_point:
            raise cannot_serve("a recipe for one of AWS's closed images")
        if getattr(estimator, "container_entry_point", None):
            raise LaunchError(
                "The job has a container_entry_point, so it would never start the `train` that "
                "trainlaunch replaces. Give its script as entry_point."
            )
        if not self._is_model_channel_free() and not self._sends_requests():
            raise LaunchError(
                "In a pipeline and in local mode, attach needs the estimator's model_uri. "
                "Pass your model as a channel to fit instead."
            )

    def image(self) -> object:
        return self.original.training_image_uri()

    def hyperparameters(self) -> Mapping[str, Any]:
        return self.original.hyperparameters() or {}

    def has_script(self) -> bool:
        return bool(self.original.entry_point) or super().has_script()

    def add_bundle(self) -> None:
        estimator, uri = self.original, self._upload()
        # The service wants instance groups on every channel or on none, and model_uri has none.
        has_groups = estimator.instance_groups and self._sends_requests()
        if self._is_model_channel_free() and not has_groups:
            estimator.model_uri, estimator.model_channel_name = uri, BUNDLE_CHANNEL
        elif estimator.model_channel_name == BUNDLE_CHANNEL and not self._is_model_channel_free():
            # The user has set model_uri since an earlier call.
            estimator.model_channel_name = "model"
        if not self._sends_requests():
            return
        self._marker = {_VARIABLE: uri}
        events = estimator.sagemaker_session.sagemaker_client.meta.events
        for operation in _OPERATIONS:
            event = f"provide-client-params.sagemaker.{operation}"
            events.register(event, _add_channel, unique_id=f"trainlaunch-{operation}")

    def set_environment(self, variables: dict[str, Any]) -> None:
        super().set_environment({**variables, **self._marker})

    def _is_model_channel_free(self) -> bool:
        uri = self.original.model_uri
        return not uri or (isinstance(uri, str) and uri.endswith(f"/{BUNDLE_CHANNEL}"))

    def _sends_requests(self) -> bool:
        from sagemaker.workflow.pipeline_context import PipelineSession

        session = self.original.sagemaker_session
        return not (session.local_mode or isinstance(session, PipelineSession))

    def _upload(self) -> str:
        """Uploads the bundle to the bucket that gets the job's code, with the code's key."""
        from sagemaker.s3 import S3Uploader, parse_s3_url

        estimator, session = self.original, self.original.sagemaker_session
        output = estimator.output_path
        has_output = isinstance(output, str) and output.startswith("s3://")
        output_bucket = parse_s3_url(output)[0] if has_output else None
        if estimator.code_location:
            bucket, prefix = parse_s3_url(estimator.code_location)
        elif output_bucket:
            bucket, prefix = output_bucket, ""
        else:
            bucket, prefix = session.default_bucket(), session.default_bucket_prefix or ""
        is_with_output = bucket == (output_bucket or session.default_bucket())
        kms_key = estimator.output_kms_key if is_with_output else None
        uri = "s3://" + posixpath.join(bucket, prefix, bundle.key_prefix(), BUNDLE_CHANNEL)
        S3Uploader.upload(bundle.folder(), uri, kms_key, session)
        return uri


def _add_channel(params: dict[str, Any], **_: object) -> None:
    """A botocore handler. It sees every job of the session, and changes only those marked."""
    # A training job, a tuning job, or a tuning job with several estimators.
    jobs = [params, params.get("TrainingJobDefinition"), *params.get("TrainingJobDefinitions", ())]
    for job in filter(None, jobs):
        uri = job.get("Environment", {}).get(_VARIABLE)
        if not uri:
            continue
        channels = list(map(_reclaimed, job.get("InputDataConfig", [])))
        if any(channel["ChannelName"] == BUNDLE_CHANNEL for channel in channels):
            continue
        source = {"S3DataType": "S3Prefix", "S3Uri": uri}
        if any(c["DataSource"].get("S3DataSource", {}).get("InstanceGroupNames") for c in channels):
            groups = job["ResourceConfig"]["InstanceGroups"]
            source["InstanceGroupNames"] = [group["InstanceGroupName"] for group in groups]
        ours = {
            "ChannelName": BUNDLE_CHANNEL,
            "DataSource": {"S3DataSource": {**source, "S3DataDistributionType": "FullyReplicated"}},
            "InputMode": "File",
        }
        job["InputDataConfig"] = [*channels, ours]


def _reclaimed(channel: dict[str, Any]) -> dict[str, Any]:
    """A ``model_uri`` that the user has set after ``attach`` comes under our channel's name."""
    uri = channel["DataSource"].get("S3DataSource", {}).get("S3Uri", "")
    is_model = channel["ChannelName"] == BUNDLE_CHANNEL and not uri.endswith(f"/{BUNDLE_CHANNEL}")
    return {**channel, "ChannelName": "model"} if is_model else channel
