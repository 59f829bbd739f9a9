"""What `train local` makes of a job's file and of its own arguments. No host is started."""

import argparse
import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

import descriptions
from planning import script_arguments
from trainlaunch import LaunchError
from trainlaunch.cli import local_options
from trainlaunch.platforms.sagemaker.config_files import check_resources
from trainlaunch.tools.local import gpus, metrics
from trainlaunch.tools.local.job import GroupSize, Input, LocalJob, scaled
from trainlaunch.tools.local.replay import load_job
from trainlaunch.tools.local.request import read_request

pytestmark = pytest.mark.quick

SHARDED = {"S3DataDistributionType": "ShardedByS3Key", "InstanceGroupNames": ["gpu"]}
FULL = descriptions.job(
    {
        "lr": "3.10",
        "amp": "true",
        "sagemaker_mpi_enabled": "true",
        "sagemaker_mpi_num_processes": "6",
    },
    algorithm={"MetricDefinitions": [{"Name": "loss", "Regex": r"loss=(\S+)"}]},
    ResourceConfig={
        "InstanceGroups": [
            descriptions.group("gpu", 6, "ml.g5.xlarge"),
            descriptions.group("data", 2),
        ]
    },
    InputDataConfig=[
        descriptions.channel("train", "s3://b/d/", SHARDED, InputMode="Pipe", ContentType="a/b")
    ],
    Environment={"MODE": "fast"},
    CheckpointConfig={"S3Uri": "s3://b/c", "LocalPath": "/opt/ml/state/"},
)
TEXT = json.dumps(FULL, indent=1)


@pytest.fixture
def request_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(command, description=FULL):
        descriptions.save(tmp_path, description)
        own, _, pasted = command.partition(" -- ")
        parser = argparse.ArgumentParser()
        local_options.add_command(parser.add_subparsers())
        return read_request(parser.parse_args(["local", *shlex.split(own)]), shlex.split(pasted))

    return read


def test_what_is_read(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("AWS_REGION", raising=False)
    job = load_job(descriptions.save(tmp_path, FULL))
    assert job.hyperparameters == FULL["HyperParameters"]
    assert job.variables == {"MODE": "fast", "AWS_REGION": "eu-north-1"}
    assert job.groups == (GroupSize("gpu", 6, "ml.g5.xlarge"), GroupSize("data", 2, "ml.c5.xlarge"))
    how = {"mode": "Pipe", "distribution": "ShardedByS3Key", "content_type": "a/b"}
    assert job.channels == {"train": Input("train", "s3://b/d/", groups=("gpu",), **how)}
    assert [m.to_api() for m in job.metrics] == FULL["AlgorithmSpecification"]["MetricDefinitions"]
    assert (job.name, job.checkpoint_path, caplog.text) == ("the-job", "/opt/ml/state", "")


def _snake_case(text):
    return re.sub(
        r'"[A-Z][a-z0-9]\w*":', lambda m: re.sub(r"\B([A-Z])", r"_\1", m[0]).lower(), text
    )


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace('"3.10"', "3.10").replace('"true"', "true").encode(),
        TEXT.replace('"InstanceCount": 6', '"InstanceCount": "6"').encode(),
        TEXT.replace('"Pipe"', '"pipe"').encode(),
        _snake_case(TEXT).encode(),
        TEXT.replace('"MODE"', '"UNSET": null, "MODE"').encode(),
        json.dumps(
            {**FULL, "VpcConfig": None, "CreationTime": 1.5, "ResponseMetadata": {}}
        ).encode(),
    ],
    ids=[
        "windows",
        "powershell",
        "bare values",
        "quoted",
        "lower case",
        "snake case",
        "null",
        "a reply",
    ],
)
def test_other_spellings_of_the_file(tmp_path, data, caplog):
    (tmp_path / "other.json").write_bytes(data)
    assert load_job(str(tmp_path / "other.json")) == load_job(descriptions.save(tmp_path, FULL))
    assert caplog.text == ""


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "it is empty"),
        (TEXT[:-40], "it is not valid JSON: .* line "),
        (str(FULL), "it is a Python dict"),
        (f"[{TEXT}]", "it holds no JSON object"),
        ('{"epochs": "3"}', "it is no training job. It holds epochs, but no"),
        (TEXT.replace('"3.10"', '{"Get": "Parameters.lr"}'), "HyperParameters.lr is a pipeline's"),
        ('{"TrainingJobDefinition": {}}', "it is a tuning job"),
        (" " * (17 << 20), "it is larger than 16 MiB"),
        (TEXT.replace('"amp"', '"lr"'), "it gives lr twice"),
        (TEXT.replace('"ShardedByS3Key"', '"ShardedByKey"'), ".*Did you mean ShardedByS3Key"),
        (
            TEXT.replace('"InstanceCount": 6', '"InstanceCount": 1.5'),
            r".*\[0\].InstanceCount is 1.5",
        ),
        (TEXT.replace('"data"', '"gpu"'), "two of its instance groups have one name"),
        (TEXT.replace('"train"', '"../x"'), "'../x' is no channel name"),
        (TEXT.replace("s3://b/d/", "b/d"), "the channel train has the S3Uri 'b/d'"),
        (json.dumps({**FULL, "HyperParameters": ["a"]}), "HyperParameters must be an object"),
        (
            json.dumps({**FULL, "ResourceConfig": {"VolumeSizeInGB": 1}}),
            "ResourceConfig has no Inst",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_is_no_job(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(LaunchError, match=f"^Cannot replay {tmp_path}/a.json: {cause}"):
        load_job(str(tmp_path / "a.json"))


def test_a_misspelt_field_is_pointed_out(tmp_path, caplog):
    (tmp_path / "a.json").write_text(TEXT.replace('"InputMode"', '"InputMod"'))
    load_job(str(tmp_path / "a.json"))
    assert (
        "InputDataConfig[0].InputMod is unknown, and is ignored. Did you mean InputMode?"
        in caplog.text
    )


def test_what_fits_only_the_instance_is_listed_and_left_out(tmp_path):
    algorithm = {
        "TrainingImage": "763104351884.dkr.ecr.eu-north-1.amazonaws.com/huggingface-pytorch-training:2",
        "MetricDefinitions": [{"Name": "java", "Regex": r"(\p{Digit})"}],
    }
    described = descriptions.job(
        algorithm=algorithm,
        Environment={"PATH": "/opt/conda/bin", "CUDA_VISIBLE_DEVICES": "7", "FI_PROVIDER": "efa"},
        ResourceConfig={"InstanceType": "ml.p4d.24xlarge", "InstanceCount": 2},
    )
    job = load_job(descriptions.save(tmp_path, described))
    variables = {name: value for name, value in job.variables.items() if name != "AWS_REGION"}
    assert variables == {"SAGEMAKER_LAUNCHER_FRAMEWORK": "pytorch", "FI_PROVIDER": "^efa"}
    for words in ("the variables PATH, CUDA_VISIBLE_DEVICES", "the image 7631", "metric java"):
        assert words in " ".join(job.not_reproduced)


def test_options_override_the_job(request_for, tmp_path):
    options = (
        "--hosts 4 --channel train=. --env MODE=a=b --metric 'loss=L(.)' --distribution direct"
    )
    job = request_for(f"--job job.json {options} -- --lr 1").job
    assert [(group.name, group.hosts) for group in job.instance_groups] == [
        ("gpu", ("algo-1", "algo-2", "algo-3")),
        ("data", ("algo-4",)),
    ]
    assert job.channels["train"] == load_job("job.json").channels["train"].replace(
        location=str(tmp_path)
    )
    assert (job.variables["MODE"], [m.pattern.pattern for m in job.metrics]) == ("a=b", ["L(.)"])
    assert job.hyperparameters == {
        "sagemaker_program": '"t.py"',
        "sagemaker_launcher_distribution": "direct",
        "lr": "1",
        "amp": "true",
    }


@given(st.lists(st.integers(1, 64), min_size=1, max_size=5), st.integers(0, 20))
def test_scaling_keeps_every_group(counts, more):
    groups = tuple(GroupSize(f"g{number}", count) for number, count in enumerate(counts))
    assert scaled(groups, sum(counts)) == groups
    job = LocalJob(groups=scaled(groups, len(groups) + more))
    assert len(set(job.hosts)) == len(job.hosts) == len(groups) + more
    for host in job.hosts:
        resources = json.loads(json.dumps(job.resources(host)))
        check_resources({"current_host": host, "hosts": job.hosts, **resources})
        (own,) = (g for g in resources["instance_groups"] if host in g["hosts"])
        assert own["instance_group_name"] == resources["current_group_name"]


@pytest.mark.parametrize(
    "command, message",
    [
        ("--job job.json --hosts 1", "too few for the instance groups gpu, data. Give at least 2"),
        ("--job job.json --instance-group gpus=1", "Did you mean gpu"),
        ("--job none.json", "Cannot replay none.json: No such file"),
        ("t.py --channel-config train=Pipe", "names train, which is no channel"),
        ("t.py --channel a=. --channel-config a=Pype", "Did you mean Pipe"),
        ("t.py --channel a=. --channel-config a=group:x", "names x, which is no instance group"),
        ("t.py --channel a=. --max-files b=1", "--max-files names b"),
        ("t.py --env A", "must be NAME=VALUE"),
        ("t.py --metric 'a=loss'", "has no group"),
        ("t.py --metric 'a=('", "bad pattern"),
        ("t.py --kill-host-on algo-2@x", "--kill-host-on names algo-2"),
        ("t.py --set 'args=[]' -- fit", "but not both"),
    ],
)
def test_mistakes(request_for, command, message):
    with pytest.raises(LaunchError, match=message):
        request_for(command)


@pytest.mark.parametrize(
    "pasted, arguments, hyperparameters",
    [
        ("--b -1 --a=2", "-a 2 -b -1", {"a": 2, "b": -1}),
        ("fit --fp16 --ids 1 2", None, {}),
        ("db.user=x", None, {}),
        ("-lr 0.1 -b 2", None, {"b": 2}),
        ("--z 1 db.user=x --flag --a=1.10 'a b'", None, {"z": 1, "a": 1.1}),
        ("--tag a --tag b", None, {"tag": "b"}),
        ("--a 1 -- --b 2", None, {"a": 1}),
        ("fit --sagemaker_container_log_level 10 x", "fit x", {}),
    ],
)
def test_words_for_the_script(request_for, load, pasted, arguments, hyperparameters):
    env = load(request_for(f"t.py -- {pasted}").job.hyperparameters)
    assert script_arguments(env) == shlex.split(arguments or pasted)
    assert env.hyperparameters == hyperparameters


def test_a_style_that_a_pasted_line_overrules_is_pointed_out(request_for, caplog):
    request_for("t.py --set drop_args=a -- --a 1")
    assert not caplog.text
    request_for("t.py --set drop_args=a -- --a 1 --fp16")
    assert "reach the script as they are" in caplog.text


def test_a_sample_leaves_the_model_whole(request_for):
    channels = request_for("t.py --channel a=. --channel model=. --max-files 1").job.channels
    assert (channels["a"].max_files, channels["model"].max_files) == (1, None)


def test_pasted_words_follow_a_replayed_jobs_own_arguments(request_for, load):
    env = load(request_for("--job job.json -- --fp16 --lr 2 --new 3").job.hyperparameters)
    assert shlex.join(script_arguments(env)) == "--amp True --lr 2 --fp16 --new 3"


@pytest.mark.parametrize(
    "count, groups, shares",
    [
        (5, [GroupSize(count=2)], ["01", "23"]),
        (2, [GroupSize(count=3)], ["0", "1", "0"]),
        (2, [GroupSize("a", 1, "ml.c5.xlarge"), GroupSize("b", 1, "ml.p5.48xlarge")], ["", "01"]),
    ],
)
def test_shares_of_the_gpus(count, groups, shares, caplog):
    divided = gpus.divide(
        [gpus.LocalGpu(str(n), "") for n in range(count)], LocalJob(groups=groups)
    )
    assert ["".join(gpu.id for gpu in share) for share in divided.values()] == shares
    assert ("NCCL refuses" in caplog.text) == (count < len(shares))


def test_metrics():
    patterns = {"loss": r"^loss=(\S+)", "accuracy": r"acc=(\S+)", "never": "f1=(.*)"}
    tallies = [
        metrics.MetricTally(metrics.Metric.from_api({"Name": n, "Regex": r}))
        for n, r in patterns.items()
    ]
    for line in ("loss=2", "loss=1e-3 acc=90%", "val loss=7"):
        for tally in tallies:
            tally.add(line)
    assert metrics.describe(tallies) == [
        "loss      0.001         the last of 2 values",
        "Warning: the metric accuracy captured '90%', which is no number.",
        "Warning: these metrics never matched: never",
    ]

    def value_in(line):
        tally = metrics.MetricTally(tallies[0].metric)
        tally.add(line)
        return tally.last

    assert [value_in(line) for line in ("loss=2", "loss=x", "")] == [
        2,
        None,
        None,
    ]
