"""The spot guide's job, with version 3 of the SDK."""

import os
import shutil
import tempfile
from pathlib import Path

from sagemaker.train.configs import CheckpointConfig, Compute, SourceCode
from sagemaker.train.distributed import Torchrun
from sagemaker.train.model_trainer import ModelTrainer

from trainlaunch.sdk import attach


def on_spot():
    code = tempfile.mkdtemp(dir=Path.home())
    shutil.copytree("../../scripts/interrupted", code, dirs_exist_ok=True)
    trainer = ModelTrainer(
        training_image="123456789012.dkr.ecr.us-east-1.amazonaws.com/training:1",
        role=os.environ["ROLE"],
        source_code=SourceCode(source_dir=code, entry_script="with_trainer.py"),
        distributed=Torchrun(process_count_per_node=1),
        compute=Compute(
            instance_type="ml.m5.large", instance_count=2, enable_managed_spot_training=True
        ),
        checkpoint_config=CheckpointConfig(s3_uri="s3://data/checkpoints"),
    )
    attach(trainer, autosave=True, max_restarts=2).train(wait=False, logs=False)
