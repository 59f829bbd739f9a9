"""Loading the job, and the deliberate differences in what the script receives."""

import dataclasses
import json
import os

import pytest

from harness import SoloJob, write_files
from planning import script_arguments, script_variables
from trainlaunch import Environment, LaunchError
from trainlaunch.platforms.sagemaker import variables

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "number", ["3.10", "12e45678", "1e-5", "-0", "1E3", "NaN", "9" * 5000, "007"]
)
def test_a_bare_number_stays_as_typed(load, number):
    env = load({"key": number})
    assert script_arguments(env) == ["--key", number]
    assert script_variables(env)["SM_HP_KEY"] == number


@pytest.mark.parametrize("quotings", [0, 1, 2])
@pytest.mark.parametrize(
    "text, on", [("true", True), ("True", True), ("TRUE", True), ("False", False), ("false", False)]
)
def test_switches_in_any_case_and_encoding(load, text, on, quotings):
    for _ in range(quotings):
        text = json.dumps(text)
    name = "sagemaker_mpi_enabled"
    for env in (load({name: text}), load({}, {name: text}), load({}, {name.upper(): text})):
        assert env.distributions == ("mpi",) * on


def test_the_hyperparameter_wins_except_for_the_program(load):
    given = {
        "sagemaker_mpi_enabled": ("False", "true"),
        "sagemaker_submit_directory": ("/one", "/two"),
        "sagemaker_container_log_level": ("10", "WARNING"),
        "sagemaker_launcher_stop_grace": ("5", "6"),
        "sagemaker_program": ("one.py", "two.py"),
    }
    variables = {name.upper(): pair[1] for name, pair in given.items()}

    def seen(env):
        return (
            env.distributions,
            env.submit_directory,
            env.log_level,
            env.settings.stop_grace,
            env.program,
        )

    assert seen(load({name: pair[0] for name, pair in given.items()}, variables)) == (
        (),
        "/one",
        10,
        5,
        "two.py",
    )
    assert seen(load({}, variables)) == (("mpi",), "/two", 30, 6, "two.py")


def test_aliases_yield_to_real_names_and_to_the_user(load):
    env = load({"a-b": "1", "c.d": "2", "c_d": "3", "e-f": "4"}, {"SM_HP_E_F": "mine"})
    found = {
        name: value for name, value in script_variables(env).items() if name.startswith("SM_HP_")
    }
    assert found == {
        "SM_HP_A-B": "1",
        "SM_HP_A_B": "1",
        "SM_HP_C.D": "2",
        "SM_HP_C_D": "3",
        "SM_HP_E-F": "4",
    }


def test_pythonpath_gains_only_the_code(load):
    assert variables.python_path(load()) == {"PYTHONPATH": "/opt/ml/code"}
    assert variables.python_path(load({}, {"PYTHONPATH": "/mine"})) == {
        "PYTHONPATH": "/opt/ml/code:/mine"
    }


def test_the_record_is_typed_and_frozen(tmp_path):
    channels = {
        "a": {
            "TrainingInputMode": "Pipe",
            "RecordWrapperType": "RecordIO",
            "ContentType": "text/csv",
        },
        "b": {"TrainingInputMode": "FastFile", "S3DistributionType": "ShardedByS3Key"},
    }
    env = Environment.load(
        SoloJob(tmp_path, None, {"list": [1]}, {"topology": None}, channels).variables()
    )
    a, b = env.channels.values()
    assert (a.mode, a.record_io, a.content_type, a.pipe(2)) == (
        "Pipe",
        True,
        "text/csv",
        f"{tmp_path}/input/data/a_2",
    )
    assert (b.mode, b.sharded, b.path, env.topology) == (
        "FastFile",
        True,
        f"{tmp_path}/input/data/b",
        [],
    )
    env.hyperparameters["list"].append(2)
    assert env.hyperparameters == {"list": [1]}
    with pytest.raises(dataclasses.FrozenInstanceError):
        env.hosts = ()
    assert [path.name for path in tmp_path.iterdir()] == ["input"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    job = SoloJob(tmp_path)
    (tmp_path / "input/config/hyperparameters.json").write_text('{\r\n"a": "é"}', encoding)
    assert Environment.load(job.variables()).hyperparameters == {"a": "é"}


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("hyperparameters", "{'a': 1}", "hyperparameters.json is not valid JSON.* line 1 column 2"),
        ("inputdataconfig", " \n", "inputdataconfig.json is empty.* line 2 column 1"),
        ("hyperparameters", "[]", "must hold a JSON object"),
        ("hyperparameters", '{"sagemaker_launcher_secret": "x"}', "must not be a hyperparameter"),
        ("hyperparameters", '{"sagemaker_launcher_tf_layout": "cheif"}', "Did you mean chief"),
        ("hyperparameters", '{"sagemaker_launcher_peer_timeout": "-1"}', "a number of seconds"),
        ("hyperparameters", '{"sagemaker_launcher_ssh_port": "70000"}', "from 1 to 65534"),
        (
            "inputdataconfig",
            '{"a": {"TrainingInputMode": "pipe"}}',
            "channel a .* Did you mean Pipe",
        ),
        ("resourceconfig", '{"current_host": "b", "hosts": ["a"]}', "current_host must be one of"),
        ("resourceconfig", '{"current_host": "a", "hosts": "a"}', "hosts must be a list"),
        (
            "resourceconfig",
            '{"current_host": "a", "hosts": ["a", "-oProxy x"]}',
            "hosts must be a list",
        ),
    ],
)
def test_bad_files(tmp_path, name, text, message):
    job = SoloJob(tmp_path)
    (tmp_path / f"input/config/{name}.json").write_text(text)
    with pytest.raises(LaunchError, match=message):
        Environment.load(job.variables())


def test_a_probe_that_hangs_or_babbles_counts_nothing(load, tmp_path, caplog):
    write_files(
        tmp_path,
        {
            "nvidia-smi": "#!/bin/sh\necho GPU 0\n/bin/sleep 1000",
            "neuron-ls": "#!/bin/sh\necho oops",
        },
    )
    env = load({"sagemaker_launcher_probe_timeout": "0.5"}, {"PATH": str(tmp_path)})
    assert (env.devices.gpus, env.devices.neurons) == (0, 0)
    assert "nvidia-smi gave no answer" in caplog.text


def test_a_script_reuses_its_launchers_probes(load):
    counts = {"SM_NUM_GPUS": "8", "SM_NUM_NEURONS": "0"}
    assert load({}, counts).devices.gpus == 0
    assert load({}, {**counts, "TRAINLAUNCH_JOB": "job"}).devices.gpus == 8


def test_nulls_and_unknown_keys_load(tmp_path):
    resources = {
        "current_host": None,
        "instance_groups": None,
        "network_interface_name": None,
        "new": 1,
    }
    job = SoloJob(
        tmp_path,
        None,
        None,
        resources,
        {"_comment": "x", "a": None, "b": {"TrainingInputMode": None, "New": 1}},
    )
    text = '{"v": 3.10, "n": null, "sagemaker_launcher_stop_grace": null, "sagemaker_mpi_enabled": null}'
    write_files(tmp_path, {"input/config/hyperparameters.json": text})
    env = Environment.load(job.variables())
    assert (env.current_host, env.network_interface, env.settings.stop_grace) == (
        "algo-1",
        "eth0",
        110,
    )
    assert [channel.mode for channel in env.channels.values()] == ["File", "File"]
    assert script_arguments(env) == ["-n", "", "-v", "3.10"]


@pytest.mark.parametrize(
    "name, level", [('"DEBUG"', 10), ("warn", 30), ("logging.ERROR", 40), ("25", 25)]
)
def test_log_levels_by_name(load, name, level):
    assert load({"sagemaker_container_log_level": name}).log_level == level


def test_missing_files_mean_one_host_unless_there_may_be_more(tmp_path):
    variables = {"SAGEMAKER_BASE_DIR": str(tmp_path), "SAGEMAKER_PROGRAM": "t.py"}
    env = Environment.load(variables)
    assert (env.hosts, env.hyperparameters, dict(env.channels)) == (("algo-1",), {}, {})
    for doubt in ({"SAGEMAKER_MPI_ENABLED": "true"}, {"TRAINING_JOB_ARN": "arn"}):
        with pytest.raises(LaunchError, match=r"resourceconfig\.json is missing .* several hosts"):
            Environment.load({**variables, **doubt})
    with pytest.raises(LaunchError, match="no SageMaker job"):
        Environment.load({"SAGEMAKER_BASE_DIR": str(tmp_path)})


def test_a_hyperparameters_file_is_merged_below_the_jobs_own(tmp_path):
    job = SoloJob(
        tmp_path, None, {"sagemaker_launcher_hyperparameters_file": "config/a.json", "lr": 1}
    )
    with pytest.raises(LaunchError, match=r"input/data/config/a\.json, which is no file"):
        Environment.load(job.variables())
    text = '{"lr": 2, "text": "true", "v": 3.10, "layers": [1], "sagemaker_launcher_arg_style": "json"}'
    write_files(tmp_path, {"input/data/config/a.json": text})
    env = Environment.load(job.variables())
    assert env.hyperparameters == {"lr": 1, "text": "true", "v": 3.1, "layers": [1]}
    assert script_arguments(env) == [
        "--layers",
        "[1]",
        "--lr",
        "1",
        "--text",
        "true",
        "-v",
        "3.10",
    ]


def test_a_file_past_the_limit(tmp_path):
    job = SoloJob(tmp_path)
    os.truncate(tmp_path / "input/config/hyperparameters.json", 17 << 20)
    with pytest.raises(LaunchError, match="larger than 16 MiB"):
        Environment.load(job.variables())


@pytest.mark.parametrize(
    "config, own, folder",
    [('{"LocalPath": "/state"}', "", "/state"), ("", "", None), ("{}", "/own", "/own")],
)
def test_the_checkpoint_variable(load, tmp_path, config, own, folder):
    write_files(tmp_path, {"input/config/checkpointconfig.json": config})
    env = load({}, {"SAGEMAKER_BASE_DIR": str(tmp_path), "SM_CHECKPOINT_DIR": own})
    variables = script_variables(env)
    assert variables["SM_CHECKPOINT_DIR"] == (folder or f"{tmp_path}/checkpoints")
