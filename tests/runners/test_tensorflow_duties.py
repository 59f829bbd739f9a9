"""The duties of TensorFlow's container, which need no TensorFlow."""

import sys

import pytest

pytestmark = pytest.mark.every_python


def test_tensorflows_duties(solo, s3):
    script = "import json, os, sys; print(json.dumps([sys.argv[2], *map(os.environ.get, ['SM_HP_MODEL_DIR', 'S3_REGION'])]))"
    hyperparameters = {
        "model_dir": "s3://bucket/out",
        "_tuning_objective_metric": "loss",
        "sagemaker_region": "us-west-2",
        "sagemaker_launcher_framework": "tensorflow",
    }
    job = solo({"t.py": script}, hyperparameters).run(
        s3.variables, [sys.executable, "-m", "trainlaunch"]
    )
    assert job.printed() == ["s3://bucket/out/test-job/model"] * 2 + ["eu-north-1"]
    assert "warning: The script saved no model" in job.err.text
