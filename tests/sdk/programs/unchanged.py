"""Programs for version 3 of the SDK that know nothing of trainlaunch."""

import os
import shutil
import tempfile
from pathlib import Path

from sagemaker.core.helper.session_helper import Session
from sagemaker.core.parameter import IntegerParameter
from sagemaker.train.configs import Compute, InputData, SourceCode
from sagemaker.train.distributed import MPI, SMP, Torchrun
from sagemaker.train.model_trainer import ModelTrainer
from sagemaker.train.tuner import HyperparameterTuner

_SESSION = Session()
_TRAIN = [InputData(channel_name="train", data_source="s3://data/train")]
_VALUES = {
    "zeta": "first, though last when sorted",
    "lr": 1e-5,
    "x": 3,
    "batch-size": 32,
    "version": "3.10",
    "quoted": '"1.50"',
    "amp": True,
    "nothing": None,
    "empty": "",
    "ids": [1, "two", None],
    "nested": {"b": 1, "a": {"é": 2.0}},
    "shell": '$HOME `date` "a  b" \\n *',
    "sagemaker_mpi_enabled": True,
}


def _code(**files):
    folder = tempfile.mkdtemp(dir=Path.home())
    shutil.copytree("../code", folder, dirs_exist_ok=True)
    for name, text in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text(text)
    return folder


def _trainer(distributed=None, hyperparameters=_VALUES, hosts=2, **source):
    return ModelTrainer(
        training_image="123456789012.dkr.ecr.us-east-1.amazonaws.com/training:1",
        sagemaker_session=_SESSION,
        role=os.environ["ROLE"],
        base_job_name=f"job-{os.urandom(3).hex()}",
        source_code=SourceCode(**(source or {"source_dir": _code(), "entry_script": "job.py"})),
        distributed=distributed,
        compute=Compute(instance_type="ml.m5.large", instance_count=hosts),
        hyperparameters=dict(hyperparameters),
    )


def _train(*arguments, **options):
    _trainer(*arguments, **options).train(_TRAIN, wait=False, logs=False)


def script():
    _train()


def shell_script():
    code = _code(**{"run.sh": 'exec python job.py "$0" "$@"\n'})
    _train(source_dir=code, entry_script="run.sh", hosts=1)


def beside_a_package():
    files = {"setup.py": "raise SystemExit(1)", "requirements.txt": "absent", "pkg/__init__.py": ""}
    text = "import sys; sys.path.append('.'); exec(open('job.py').read())"
    _train(source_dir=_code(**files, **{"pkg/t.py": text}), entry_script="pkg/t.py", hosts=1)


def archive():
    path = shutil.make_archive(_code() + "-packed", "gztar", _code())
    _train(source_dir=path, entry_script="job.py", hosts=1)


def command():
    text = "export WORD=one &&\n  $SM_PYTHON_CMD job.py $WORD\n  $SM_CHANNEL_TRAIN"
    _train(MPI(), source_dir=_code(), entry_script="shards.py", command=text, args=["it's $x", 2])


def command_in_an_archive():
    path = shutil.make_archive(_code() + "-packed", "gztar", _code())
    _train(source_dir=path, command="python /opt/ml/input/data/code/job.py", hosts=1)


def command_without_code():
    _train(command="pwd; false; echo not stopped", hosts=1)


def command_that_calls_train():
    values = {
        "sagemaker_program": "job.py",
        "sagemaker_submit_directory": "/opt/ml/input/data/code",
    }
    _train(None, values, source_dir=_code(), command="exec train", hosts=1)


def requirements():
    code = _code(**{"needs/these.txt": "no-such-package\n"})
    _train(source_dir=code, entry_script="job.py", requirements="needs/these.txt", hosts=1)


def settings():
    values = {
        "note": "it's",
        "sagemaker_launcher_arg_style": "hydra",
        "sagemaker_launcher_args": ["-v"],
    }
    _train(None, values, hosts=1)


def mpi():
    _train(MPI(process_count_per_node=2, mpi_additional_options=["-x", "NOTE=a b"]))


def mpi_on_one_host():
    _train(MPI(), hosts=1)


def torchrun():
    _train(Torchrun(process_count_per_node=2, smp=SMP(random_seed=1)))


def torchrun_ddp():
    code = _code(**{"ddp.py": Path("../../../examples/train_ddp.py").read_text()})
    _train(Torchrun(process_count_per_node=2), {}, source_dir=code, entry_script="ddp.py")


def own_driver():
    folder = _code(**{"mpi_driver.py": "print('the own driver ran')"})

    class Own(MPI):
        @property
        def driver_dir(self):
            return folder

    _train(Own(), hosts=1)


def tuning():
    trainer = _trainer(MPI(process_count_per_node=2), {"amp": True})
    metrics = [{"Name": "loss", "Regex": "loss=(.*)"}]
    ranges = {"depth": IntegerParameter(2, 5)}
    HyperparameterTuner(trainer, "loss", ranges, metrics).tune(_TRAIN, wait=False)
