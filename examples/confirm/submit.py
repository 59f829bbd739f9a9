"""Starts a small job in your own account, to confirm what cannot be tested outside SageMaker.

It works with either version of the SDK, and rents two ml.m5.large for about five minutes. Look for
CONFIRMED in the job's log, or with `--then fail` in its failure reason. `--then save` writes a
large checkpoint on the stop. When that job has ended, `--then resume` checks that it is in S3.
"""

import argparse
import importlib.util
from pathlib import Path

from trainlaunch.sdk import attach

CODE = str(Path(__file__).parent)
HOSTS = {"instance_type": "ml.m5.large", "instance_count": 2}
# The service stops the job after this long.
SECONDS = 180
ONE_TRIAL = {"max_jobs": 1, "base_tuning_job_name": "confirm-trainlaunch"}
METRICS = [{"Name": "ranks", "Regex": "CONFIRMED: ([0-9]+) ranks"}]


def with_sdk_3(options):
    from sagemaker.core.parameter import IntegerParameter
    from sagemaker.train.configs import CheckpointConfig, Compute, SourceCode, StoppingCondition
    from sagemaker.train.model_trainer import ModelTrainer
    from sagemaker.train.tuner import HyperparameterTuner

    trainer = ModelTrainer(
        training_image=options.image,
        role=options.role,
        base_job_name="confirm-trainlaunch",
        source_code=SourceCode(source_dir=CODE, entry_script="check.py"),
        compute=Compute(**HOSTS),
        stopping_condition=StoppingCondition(max_runtime_in_seconds=SECONDS),
        hyperparameters={"then": options.then},
        checkpoint_config=options.checkpoints and CheckpointConfig(s3_uri=options.checkpoints),
    )
    attach(trainer, distribution="direct")
    if options.tune:
        ranges = {"unused": IntegerParameter(1, 2)}
        HyperparameterTuner(trainer, "ranks", ranges, METRICS, **ONE_TRIAL).tune(wait=False)
    else:
        trainer.train(wait=False, logs=False)


def with_sdk_2(options):
    from sagemaker.estimator import Estimator
    from sagemaker.tuner import HyperparameterTuner, IntegerParameter

    estimator = Estimator(
        options.image,
        options.role,
        base_job_name="confirm-trainlaunch",
        source_dir=CODE,
        entry_point="check.py",
        max_run=SECONDS,
        hyperparameters={"then": options.then},
        checkpoint_s3_uri=options.checkpoints,
        **HOSTS,
    )
    attach(estimator, distribution="direct")
    if options.tune:
        ranges = {"unused": IntegerParameter(1, 2)}
        HyperparameterTuner(estimator, "ranks", ranges, METRICS, **ONE_TRIAL).fit(wait=False)
    else:
        estimator.fit(wait=False)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, help="the training image that you use")
    parser.add_argument("--role", required=True, help="the ARN of an execution role")
    parser.add_argument("--then", choices=("stop", "fail", "save", "resume"), default="stop")
    parser.add_argument("--checkpoints", help="for save and resume: an empty prefix in S3")
    parser.add_argument("--tune", action="store_true", help="as the one trial of a tuning job")
    options = parser.parse_args(arguments)
    if options.then in ("save", "resume") and not options.checkpoints:
        parser.error(f"--then {options.then} needs --checkpoints s3://BUCKET/PREFIX")
    submit = with_sdk_3 if importlib.util.find_spec("sagemaker.train") else with_sdk_2
    submit(options)
    print("Submitted. The job is in SageMaker's console.")


if __name__ == "__main__":
    main()
