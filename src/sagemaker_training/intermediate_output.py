"""Copies ``output/intermediate`` to S3."""

from __future__ import annotations

import os

from sagemaker_training import environment, params
from trainlaunch.sync import handle as _sync

intermediate_path = environment.output_intermediate_dir
failure_file_path = os.path.join(environment.output_dir, "failure")
success_file_path = os.path.join(environment.output_dir, "success")


def start_sync(
    s3_output_location: str | None, region: str | None, endpoint_url: str | None = None
) -> _sync.Sync | None:
    if not s3_output_location:
        return None
    job = os.environ.get(params.TRAINING_JOB_ENV)
    region = region or os.environ.get(params.REGION_NAME_ENV)
    return _sync.start_sync(environment.output_dir, s3_output_location, job, region, endpoint_url)
