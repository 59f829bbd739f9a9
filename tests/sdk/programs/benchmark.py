"""The jobs of benchmarks/sdk.py, each with and without attach."""

import os
from pathlib import Path

from sagemaker.train.configs import Compute, SourceCode
from sagemaker.train.distributed import MPI
from sagemaker.train.model_trainer import ModelTrainer

from trainlaunch.sdk import attach

_CODE = Path.home() / "code"
_CODE.mkdir()
(_CODE / "empty.py").write_text("print('hello from', 1)")
(_CODE / "hello.py").write_text(
    "from mpi4py import MPI\nprint('hello from', MPI.COMM_WORLD.allreduce(1))"
)


def _trainer(script, hosts, distributed=None):
    return ModelTrainer(
        training_image="123456789012.dkr.ecr.us-east-1.amazonaws.com/training:1",
        role=os.environ["ROLE"],
        base_job_name=f"job-{os.urandom(3).hex()}",
        source_code=SourceCode(source_dir=str(_CODE), entry_script=script),
        distributed=distributed,
        compute=Compute(instance_type="ml.m5.large", instance_count=hosts),
    )


def empty():
    _trainer("empty.py", 1).train(wait=False, logs=False)


def empty_attached():
    attach(_trainer("empty.py", 1)).train(wait=False, logs=False)


def hello():
    _trainer("hello.py", 2, MPI()).train(wait=False, logs=False)


def hello_attached():
    attach(_trainer("hello.py", 2, MPI())).train(wait=False, logs=False)
