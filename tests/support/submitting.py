"""Submits jobs with a real SageMaker SDK, against moto, and captures its requests and uploads.

    jobs = capture("sdk3", "program.py", folder)
    jobs["name"].request, jobs["name"].download("s3://...", target)

Each public function of the program submits one job, under the function's name. It may use the
role in the variable ROLE, and the shards of examples/data at s3://data/train. Importing an SDK
takes seconds, so put all of a module's jobs into one program.
"""

import fcntl
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import trainlaunch
from harness import CACHE, SCRIPTS, base_variables, write_files

REGION = "us-east-1"
_NO_TELEMETRY = """
    SchemaVersion: '1.0'
    SageMaker:
      PythonSDK:
        Modules:
          TelemetryOptOut: true
"""


def python_of(sdk):
    """`sdk` is "sdk2" or "sdk3", as in tox.ini."""
    return CACHE / "tox" / sdk / "bin" / "python"


@dataclass(frozen=True)
class Submission:
    #: Those of CreateTrainingJob and CreateHyperParameterTuningJob, in order.
    requests: list
    #: What the function returned.
    result: object
    #: Has a folder for each bucket.
    s3: Path

    @property
    def request(self):
        """The training job. Of a tuning job, the first trial; of a Pipelines step, the arguments."""
        request = self.requests[0] if self.requests else self.result
        return first_trial(request) if "TrainingJobDefinition" in request else request

    def download(self, uri, target):
        """As the service fills a channel: from one object, or from all below a prefix."""
        source = self.s3 / uri[len("s3://") :]
        Path(target).mkdir(parents=True, exist_ok=True)
        if source.is_file():
            shutil.copyfile(source, Path(target, source.name))
        else:
            shutil.copytree(source, target, dirs_exist_ok=True)


class Submissions:
    def __init__(self, directory):
        self._directory = directory
        self._outcomes = json.loads((directory / "outcomes.json").read_text())

    def __getitem__(self, name):
        outcome = self._outcomes[name]
        assert "error" not in outcome, outcome["error"]
        return Submission(outcome["requests"], outcome["result"], self._directory / "s3")


def capture(sdk, program, directory):
    """Runs the program, unless another caller has already done so in this directory."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "outcomes.json").exists():
            _run(sdk, Path(program).resolve(), directory)
    return Submissions(directory)


def capture_once(sdk, program, tmp_path_factory):
    """For a fixture. The workers of pytest-xdist share one run."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    return capture(sdk, program, shared / f"{sdk}-{Path(program).stem}")


def first_trial(tuning):
    """The CreateTrainingJob request that the service makes of a tuning job."""
    definition, config = tuning["TrainingJobDefinition"], tuning["HyperParameterTuningJobConfig"]
    chosen = {
        span["Name"]: span["MinValue"] if "MinValue" in span else span["Values"][0]
        for spans in config["ParameterRanges"].values()
        for span in spans
    }
    request = {name: value for name, value in definition.items() if not name.startswith("Static")}
    return {
        **request,
        "TrainingJobName": tuning["HyperParameterTuningJobName"] + "-001",
        "ResourceConfig": definition.get("ResourceConfig")
        or definition["HyperParameterTuningResourceConfig"],
        "HyperParameters": {
            **definition["StaticHyperParameters"],
            **chosen,
            "_tuning_objective_metric": config["HyperParameterTuningJobObjective"]["MetricName"],
        },
    }


def _run(sdk, program, directory):
    write_files(directory, {"home/config.yaml": _NO_TELEMETRY})
    # The trainlaunch that is being tested, whichever the SDK's environment has.
    link = directory / "home" / "trainlaunch"
    link.unlink(missing_ok=True)
    link.symlink_to(Path(trainlaunch.__file__).resolve().parent)
    variables = {
        **base_variables(python_of(sdk)),
        "AWS_ACCESS_KEY_ID": "only-for-tests",
        "AWS_SECRET_ACCESS_KEY": "only-for-tests",
        "AWS_DEFAULT_REGION": REGION,
        "HOME": str(link.parent),
        "PYTHONPATH": str(link.parent),
        "ROLE": "arn:aws:iam::123456789012:role/trainer",
        "SAGEMAKER_USER_CONFIG_OVERRIDE": str(directory / "home/config.yaml"),
        "SAGEMAKER_VALIDATE_ROLE": "false",
    }
    no_network = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    done = subprocess.run(
        [*no_network, python_of(sdk), SCRIPTS / "capture_requests.py", program, directory],
        env=variables,
        cwd=program.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
