"""Programs for version 2 of the SDK that call attach. attached3.py has the same names."""

import copy
import json
import os
import runpy
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from sagemaker import KMeans, Session, TrainingInput, image_uris
from sagemaker.algorithm import AlgorithmEstimator
from sagemaker.aws_batch.training_queue import TrainingQueue
from sagemaker.estimator import Estimator, _TrainingJob
from sagemaker.huggingface import HuggingFace
from sagemaker.instance_group import InstanceGroup
from sagemaker.local import LocalSession
from sagemaker.pytorch import PyTorch
from sagemaker.sklearn import SKLearn
from sagemaker.tensorflow import TensorFlow
from sagemaker.tuner import HyperparameterTuner, IntegerParameter
from sagemaker.workflow import airflow
from sagemaker.workflow.parameters import ParameterInteger, ParameterString
from sagemaker.workflow.pipeline import Pipeline
from sagemaker.workflow.pipeline_context import PipelineSession
from sagemaker.workflow.steps import TrainingStep
from sagemaker.xgboost import XGBoost

from trainlaunch import LaunchError
from trainlaunch.sdk import attach

_SESSION = Session()
_TRAIN = {"train": "s3://data/train"}
_GROUPED = {"train": TrainingInput("s3://data/t", instance_groups=["a"])}
_CONFIGURED = {"CA_REPOSITORY_ARN": "of the administrator"}
_IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/training:1"
_MPI = {"mpi": {"enabled": True, "processes_per_host": 2}}
_OWN = {"PYTHONPATH": "/own/path", "BASH_ENV": "/opt/ml/own.sh", "NOTE": "kept"}
_MODEL = "s3://data/train/shard-0.csv"
# The SDK would pack a link as a link.
_CODE = shutil.copytree("../code", tempfile.mkdtemp(dir=Path.home()), dirs_exist_ok=True)
_ACCOUNT = {"role": os.environ["ROLE"], "sagemaker_session": _SESSION}
_HOSTS = {"instance_type": "ml.m5.large", "instance_count": 2}


def _estimator(kind=PyTorch, **changes):
    script = {"entry_point": "job.py", "source_dir": _CODE, "hyperparameters": {"depth": 3}}
    name = f"job-{os.urandom(3).hex()}"
    return kind(
        **{**_ACCOUNT, **_HOSTS, **script, "image_uri": _IMAGE, "base_job_name": name, **changes}
    )


def _tuner(estimator):
    metrics = [{"Name": "loss", "Regex": "loss=(.*)"}]
    ranges = {"depth": IntegerParameter(2, 5)}
    return HyperparameterTuner(
        estimator, "loss", ranges, metrics, base_tuning_job_name=estimator.base_job_name
    )


def plain():
    attach(_estimator(), hang_timeout=1800).fit(_TRAIN, wait=False)


def spot():
    estimator = _estimator(instance_count=1, use_spot_instances=True, max_wait=90000)
    attach(estimator).fit(_TRAIN, wait=False)


def mpi():
    attach(_estimator(distribution=_MPI)).fit(_TRAIN, wait=False)


def tuning():
    _tuner(attach(_estimator(distribution=_MPI))).fit(_TRAIN, wait=False)


def pipeline():
    session, seconds = PipelineSession(), ParameterInteger("seconds", default_value=600)
    estimator = attach(_estimator(sagemaker_session=session), hang_timeout=seconds)
    return _definition(TrainingStep("t", step_args=estimator.fit(_TRAIN)), seconds, session=session)


def own_things():
    estimator = _estimator(environment=_OWN, model_uri=_MODEL, enable_network_isolation=True)
    assert attach(estimator, args=["-v"], max_restarts=2) is estimator
    attach(estimator, max_restarts=None, require_model=False).fit(_TRAIN, wait=False)


def own_model_under_tuning():
    estimator = attach(_estimator())
    estimator.model_uri = _MODEL
    _tuner(attach(estimator)).fit(_TRAIN, wait=False)


def own_model_afterwards():
    estimator = attach(_estimator())
    estimator.model_uri = _MODEL
    estimator.fit(_TRAIN, wait=False)


def untouched():
    _estimator(environment=_OWN).fit(_TRAIN, wait=False)


def _in_groups():
    both = [InstanceGroup(name, "ml.m5.large", 1) for name in ("a", "b")]
    return _estimator(Estimator, instance_groups=both, instance_type=None, instance_count=None)


def groups():
    attach(_in_groups()).fit(_GROUPED, wait=False)


def encrypted():
    place = {"output_path": "s3://data/out", "code_location": "s3://data/code"}
    attach(_estimator(**place, output_kms_key="the-key", input_mode="Pipe")).fit(_TRAIN, wait=False)
    stored = (
        _SESSION.boto_session.resource("s3")
        .Bucket("data")
        .objects.filter(Prefix="code/trainlaunch/")
    )
    return [summary.Object().ssekms_key_id for summary in stored]


def assigned_afterwards():
    estimator = attach(_estimator(), hang_timeout=1800)
    estimator.environment = {"NOTE": "kept", "NCCL_SOCKET_IFNAME": "^lo"}
    copy.copy(estimator).fit(_TRAIN, wait=False)


def configured():
    config = {"SchemaVersion": "1.0", "SageMaker": {"TrainingJob": {"Environment": _CONFIGURED}}}
    session = Session(sagemaker_config=config)
    attach(_estimator(sagemaker_session=session)).fit(_TRAIN, wait=False)
    estimator = attach(_estimator(sagemaker_session=session))
    estimator.environment = None
    estimator.fit(_TRAIN, wait=False)


def queued():
    TrainingQueue("queue").submit(attach(_estimator(model_uri=_MODEL)), _TRAIN)


def queued_in_groups():
    TrainingQueue("queue").submit(attach(_in_groups()), _GROUPED)


def _definition(step, *parameters, session=_SESSION):
    pipeline = Pipeline("all", list(parameters), steps=[step], sagemaker_session=session)
    return json.loads(pipeline.definition())["Steps"][0]["Arguments"]


def step():
    return _definition(
        TrainingStep("t", estimator=attach(_estimator(model_uri=_MODEL)), inputs=_TRAIN)
    )


def step_in_groups():
    return _definition(TrainingStep("t", estimator=attach(_in_groups()), inputs=_GROUPED))


def for_airflow():
    return airflow.training_config(attach(_estimator(model_uri=_MODEL)), _TRAIN)


def output_by_parameters():
    session, path, key = PipelineSession(), ParameterString("path"), ParameterString("key")
    estimator = _estimator(sagemaker_session=session, output_path=path, output_kms_key=key)
    step = TrainingStep("t", step_args=attach(estimator).fit(_TRAIN))
    return _definition(step, path, key, session=session)


def prefixed():
    estimator = _estimator(sagemaker_session=Session(default_bucket_prefix="team"))
    for number in range(2):
        attach(estimator).fit(_TRAIN, wait=False, job_name=f"prefixed-{number}")


def unsent():
    tensorflow = attach(_estimator(TensorFlow, distribution=_MPI))
    local = attach(_estimator(instance_type="local", sagemaker_session=LocalSession()))
    local.prepare_workflow_for_training()
    (channel,) = _TrainingJob.get_train_args(local, None, None)["input_config"]
    return tensorflow.model_dir, channel["DataSource"]


def limits():
    def refusal(submit, *arguments):
        try:
            submit(*arguments, wait=False)
        except LaunchError as error:
            return str(error)

    many = {f"V{number}": "x" for number in range(47)}
    channels = {f"c{number}": "s3://data/train" for number in range(20)}
    changed = attach(_estimator(Estimator))
    changed.container_entry_point = ["python", "own.py"]
    return {
        "variables": refusal(_tuner(attach(_estimator(environment=many))).fit, _TRAIN),
        "channels": refusal(attach(_estimator()).fit, channels),
        "changed": refusal(changed.fit, _TRAIN),
    }


def sklearn():
    versions = {"framework_version": "1.2-1", "image_uri": None}
    attach(_estimator(SKLearn, **versions, instance_count=1)).fit(_TRAIN, wait=False)


def xgboost():
    attach(_estimator(XGBoost, framework_version="1.7-1", image_uri=None)).fit(_TRAIN, wait=False)


def huggingface():
    estimator = _estimator(
        HuggingFace, py_version="py310", environment={"TOKENIZERS_PARALLELISM": "true"}
    )
    attach(estimator).fit(_TRAIN, wait=False)


def unchanged():
    _estimator().fit(_TRAIN, wait=False)


def unchanged_built_in():
    image = image_uris.retrieve("xgboost", "us-east-1", "1.7-1")
    Estimator(image, **_ACCOUNT, **_HOSTS).fit(_TRAIN, wait=False)


def _confirm(*arguments):
    main = runpy.run_path("../../../examples/confirm/submit.py")["main"]
    main(["--image", _IMAGE, "--role", os.environ["ROLE"], *arguments])


def confirm():
    _confirm()


def confirm_save():
    _confirm("--then", "save", "--checkpoints", "s3://data/confirm")


def confirm_resume():
    _confirm("--then", "resume", "--checkpoints", "s3://data/confirm")


def confirm_by_tuning():
    _confirm("--tune", "--then", "fail")


def refusals():
    def refusal(job, **settings):
        before = repr(vars(job))
        try:
            attach(job, **settings)
        except LaunchError as error:
            assert repr(vars(job)) == before
            return str(error)

    recipe = {"run": {"name": "x", "model_type": "amazon.nova-lite", "model_name_or_path": "x"}}
    Path.home().joinpath("recipe.yaml").write_text(json.dumps(recipe))
    closed = {"training_recipe": str(Path.home() / "recipe.yaml"), "image_uri": _IMAGE}
    xgboost = image_uris.retrieve("xgboost", "us-east-1", "1.7-1")
    found = {
        "autosave": refusal(_estimator(), autosave=True),
        "setting": refusal(_estimator(), hang_timeout="soon"),
        "built-in": refusal(KMeans(**_ACCOUNT, **_HOSTS, k=2)),
        "xgboost": refusal(Estimator(xgboost, **_ACCOUNT, **_HOSTS)),
        # Its constructor would ask the Marketplace, which moto lacks.
        "marketplace": refusal(object.__new__(AlgorithmEstimator)),
        "recipe": refusal(PyTorch(**closed, **_ACCOUNT, **_HOSTS)),
        "own start": refusal(_estimator(Estimator, container_entry_point=["python", "own.py"])),
        "own arguments": refusal(_estimator(Estimator, container_arguments=["python", "own.py"])),
        "old image": refusal(
            _estimator(image_uri=None, framework_version="1.8", py_version="py36")
        ),
        "tuner": refusal(_tuner(_estimator())),
    }
    with mock.patch("importlib.metadata.version", return_value="9.0.0"):
        return {**found, "version": refusal(_estimator())}
