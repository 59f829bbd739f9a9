"""Programs for version 3 of the SDK that call attach. attached2.py has the same names."""

import json
import os
import runpy
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from sagemaker.core.helper.session_helper import Session
from sagemaker.core.parameter import IntegerParameter
from sagemaker.core.shapes import InstanceGroup, S3DataSource
from sagemaker.core.workflow.parameters import ParameterInteger, ParameterString
from sagemaker.core.workflow.pipeline_context import PipelineSession
from sagemaker.mlops.workflow.pipeline import Pipeline
from sagemaker.mlops.workflow.steps import TrainingStep
from sagemaker.train.aws_batch.training_queue import TrainingQueue
from sagemaker.train.configs import Compute, InputData, OutputDataConfig, SourceCode
from sagemaker.train.distributed import MPI
from sagemaker.train.model_trainer import ModelTrainer
from sagemaker.train.tuner import HyperparameterTuner

from trainlaunch import LaunchError
from trainlaunch.sdk import attach

# The tuner would pack a link as a link.
_CODE = shutil.copytree("../code", tempfile.mkdtemp(dir=Path.home()), dirs_exist_ok=True)
_SESSION = Session()
_TRAIN = [InputData(channel_name="train", data_source="s3://data/train")]
_MODEL = InputData(channel_name="model", data_source="s3://data/train/shard-0.csv")
_FOR_A = S3DataSource(s3_data_type="S3Prefix", s3_uri="s3://data/t", instance_group_names=["a"])
_GROUPED = [InputData(channel_name="train", data_source=_FOR_A)]
_CONFIGURED = {"CA_REPOSITORY_ARN": "of the administrator"}
_REGISTRY = "123456789012.dkr.ecr.us-east-1.amazonaws.com"
_OWN = {"PYTHONPATH": "/own/path", "BASH_ENV": "/opt/ml/own.sh", "NOTE": "kept"}


def _trainer(**changes):
    usual = {
        "sagemaker_session": _SESSION,
        "training_image": f"{_REGISTRY}/training:1",
        "role": os.environ["ROLE"],
        "base_job_name": f"job-{os.urandom(3).hex()}",
        "source_code": SourceCode(source_dir=_CODE, entry_script="job.py"),
        "compute": Compute(instance_type="ml.m5.large", instance_count=2),
        "hyperparameters": {"depth": 3},
    }
    return ModelTrainer(**{**usual, **changes})


def _tuner(trainer):
    metrics = [{"Name": "loss", "Regex": "loss=(.*)"}]
    return HyperparameterTuner(trainer, "loss", {"depth": IntegerParameter(2, 5)}, metrics)


def plain():
    attach(_trainer(), hang_timeout=1800).train(_TRAIN, wait=False, logs=False)


def spot():
    compute = Compute(instance_type="ml.m5.large", enable_managed_spot_training=True)
    attach(_trainer(compute=compute)).train(_TRAIN, wait=False, logs=False)


def mpi():
    attach(_trainer(distributed=MPI(process_count_per_node=2))).train(
        _TRAIN, wait=False, logs=False
    )


def tuning():
    _tuner(attach(_trainer(distributed=MPI(process_count_per_node=2)))).tune(_TRAIN, wait=False)


def pipeline():
    session, seconds = PipelineSession(), ParameterInteger("seconds", default_value=600)
    trainer = attach(_trainer(sagemaker_session=session), hang_timeout=seconds)
    return _step(trainer, _TRAIN, seconds)


def own_things():
    trainer = _trainer(environment=_OWN, input_data_config=[_MODEL])
    assert attach(trainer, args=["-v"], max_restarts=2) is trainer
    attach(trainer, max_restarts=None, require_model=False).train(_TRAIN, wait=False, logs=False)


def untouched():
    _trainer(environment=_OWN).train(_TRAIN, wait=False, logs=False)


def _in_groups():
    both = [
        InstanceGroup(instance_type="ml.m5.large", instance_count=1, instance_group_name=name)
        for name in ("a", "b")
    ]
    return _trainer(compute=Compute(instance_groups=both))


def groups():
    attach(_in_groups()).train(_GROUPED, wait=False, logs=False)


def assigned_afterwards():
    trainer = attach(_trainer(), hang_timeout=1800)
    trainer.environment = {"NOTE": "kept", "NCCL_SOCKET_IFNAME": "^lo"}
    trainer.input_data_config = _TRAIN
    trainer.model_copy().train(wait=False, logs=False)


def configured():
    config = {"SchemaVersion": "1.0", "SageMaker": {"TrainingJob": {"Environment": _CONFIGURED}}}
    attach(_trainer(sagemaker_session=Session(sagemaker_config=config))).train(
        wait=False, logs=False
    )


def queued():
    TrainingQueue("queue").submit(attach(_trainer()), [*_TRAIN, _MODEL])


def queued_in_groups():
    TrainingQueue("queue").submit(attach(_in_groups()), _GROUPED)


def _step(trainer, channels, *parameters):
    step = TrainingStep("train", step_args=trainer.train(channels))
    session = trainer.sagemaker_session
    pipeline = Pipeline("all", list(parameters), steps=[step], sagemaker_session=session)
    return json.loads(pipeline.definition())["Steps"][0]["Arguments"]


def step():
    return _step(attach(_trainer(sagemaker_session=PipelineSession())), [*_TRAIN, _MODEL])


def step_in_groups():
    trainer = attach(_in_groups())
    trainer.sagemaker_session = PipelineSession()
    return _step(trainer, _GROUPED)


def output_by_parameters():
    path, key = ParameterString("path"), ParameterString("key")
    output = OutputDataConfig(s3_output_path=path, kms_key_id=key)
    trainer = _trainer(sagemaker_session=PipelineSession(), output_data_config=output)
    return _step(attach(trainer), _TRAIN, path, key)


def prefixed():
    trainer = _trainer(sagemaker_session=Session(default_bucket_prefix="team"))
    for number in range(2):
        trainer.base_job_name = f"prefixed-{number}"
        attach(trainer).train(_TRAIN, wait=False, logs=False)
        trainer.input_s3_key_prefix = "alice"


def limits():
    def refusal(submit, *arguments):
        try:
            submit(*arguments, wait=False)
        except LaunchError as error:
            return str(error)

    class Own(MPI):
        pass

    many = {f"V{number}": "x" for number in range(47)}
    # The SDK adds two.
    channels = [InputData(channel_name=f"c{n}", data_source="s3://data/train") for n in range(18)]
    changed = attach(_trainer())
    changed.distributed = Own()
    return {
        "variables": refusal(_tuner(attach(_trainer(environment=many))).tune, _TRAIN),
        "channels": refusal(attach(_trainer()).train, channels),
        "changed": refusal(changed.train, _TRAIN),
    }


def _confirm(*arguments):
    main = runpy.run_path("../../../examples/confirm/submit.py")["main"]
    main(["--image", f"{_REGISTRY}/training:1", "--role", os.environ["ROLE"], *arguments])


def confirm():
    _confirm()


def confirm_save():
    _confirm("--then", "save", "--checkpoints", "s3://data/confirm")


def confirm_resume():
    _confirm("--then", "resume", "--checkpoints", "s3://data/confirm")


def confirm_by_tuning():
    _confirm("--tune", "--then", "fail")


def refusals():
    class Own(MPI):
        pass

    def refusal(job, **settings):
        before = repr(job)
        try:
            attach(job, **settings)
        except LaunchError as error:
            assert repr(job) == before
            return str(error)

    recipe = {"run": {"name": "x", "model_type": "amazon.nova-lite", "model_name_or_path": "x"}}
    with open(os.path.expanduser("~/recipe.yaml"), "w") as file:
        json.dump(recipe, file)
    closed = ModelTrainer.from_recipe(
        file.name,
        Compute(instance_type="ml.p5.48xlarge", instance_count=1),
        training_image=f"{_REGISTRY}/nova:1",
        role=os.environ["ROLE"],
        sagemaker_session=_SESSION,
    )
    found = {
        "autosave": refusal(_trainer(), autosave=True),
        "setting": refusal(_trainer(), hang_timeout="soon"),
        "built-in": refusal(_trainer(training_image=f"{_REGISTRY}/kmeans:1", source_code=None)),
        "xgboost": refusal(
            _trainer(training_image=f"{_REGISTRY}/sagemaker-xgboost:3", source_code=None)
        ),
        "marketplace": refusal(_trainer(training_image=None, algorithm_name="bought")),
        "recipe": refusal(closed),
        "own start": refusal(_trainer(distributed=Own())),
        "old image": refusal(_trainer(training_image=f"{_REGISTRY}/pytorch-training:1.8-cpu-py36")),
        "tuner": refusal(_tuner(_trainer())),
    }
    with mock.patch("importlib.metadata.version", return_value="9.0.0"):
        return {**found, "version": refusal(_trainer())}
