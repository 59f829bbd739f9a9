"""What `train run` starts, and what that is given."""

import json
import os
import re
import sys

import pytest

from harness import TRAIN, base_variables, write_files
from running import records, run_here

SHOW = "import json, os, sys; print('RECORD', json.dumps([os.getcwd(), sys.argv[1:], dict(os.environ)]))"
ODD = ["-v", "--lr", "1.10", "--lr", "", "a b", "$HOME; é", "--", "--hosts=9"]
FILES = {
    "t.py": SHOW,
    "src/deep.py": SHOW,
    "pkg/__init__.py": "",
    "pkg/__main__.py": SHOW,
    "pkg/relative.py": f"from . import __name__ as _\n{SHOW}",
    "go.sh": 'exec python t.py "$@"',
    "bin/tool": f"#!{sys.executable}\n{SHOW}",
    # Neither is installed unless that is asked for.
    "requirements.txt": "no-such-package",
    "setup.py": "raise SystemExit('installed')",
}


def shown(directory, *words, variables=None):
    done = run_here(directory, *words, variables=variables)
    assert done.returncode == 0, done.stderr
    return records(done.stdout)[0]


@pytest.mark.every_python
@pytest.mark.parametrize(
    "script",
    [
        "t.py",
        "./t.py",
        "src/deep.py",
        "{0}/t.py",
        "../{0.name}/t.py",
        "t",
        "src.deep",
        "pkg",
        "pkg/relative.py",
        "go.sh",
        "{0}/go.sh",
        "tool",
    ],
)
def test_any_entry_point_runs_in_place_with_its_arguments_as_they_are(tmp_path, script):
    write_files(tmp_path, FILES)
    path = {"PATH": f"{tmp_path}/bin:{base_variables()['PATH']}"}
    assert shown(tmp_path, script.format(tmp_path), "--", *ODD, variables=path)[:2] == [
        str(tmp_path),
        ODD,
    ]


def test_an_installed_module_and_a_source_dir(tmp_path):
    write_files(tmp_path, FILES)
    assert run_here(tmp_path, "json.tool", "--", "--help").stdout.startswith("usage: ")
    for script in ("deep.py", "src/deep.py"):
        assert shown(tmp_path, script, "--source-dir", "src")[0] == str(tmp_path / "src")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["tt.py"], 1, "Did you mean t.py?"),
        (["t.py", "--lr", "1"], 2, "after a lone --"),
        (["python", "t.py"], 2, "after a lone --"),
        ([], 1, "Give either a SCRIPT or a --command"),
        (["t.py", "--source-dir", "nowhere"], 1, "is no folder"),
        (["t.py", "--output", "t.py"], 1, "Cannot make --output"),
        (["t.py", "--set", "arg_style=equals", "--", "fit"], 1, "all --key value pairs"),
        (["t.py", "--hosts", "2", "--host-index", "0"], 1, "each would train alone"),
        (["t.py", "--processes-per-host", "2"], 1, "each would train alone"),
        (["--command", "exit 3"], 3, "exited with status 3"),
    ],
)
def test_mistakes_are_named(tmp_path, words, status, message):
    write_files(tmp_path, FILES)
    done = run_here(tmp_path, *words)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


@pytest.mark.parametrize(("distribution", "started"), [("none", 1), ("direct", 2)])
def test_a_number_of_processes_is_not_ignored_in_silence(tmp_path, distribution, started):
    write_files(tmp_path, FILES)
    done = run_here(tmp_path, "t.py", "--distribution", distribution, "--processes-per-host", "2")
    assert (done.returncode, done.stdout.count("RECORD")) == (0, started)
    assert ("--processes-per-host does nothing" in done.stderr) == (started == 1), done.stderr


def test_a_script_for_sagemaker_gets_its_paths_and_none_of_awss_tuning(tmp_path):
    write_files(tmp_path, {**FILES, "data/rows.csv": "1", "one.csv": "2"})
    image = {
        "SAGEMAKER_TRAINING_MODULE": "sagemaker_pytorch_container.training:main",
        "SAGEMAKER_PROGRAM": "other.py",
        "SM_CHECKPOINT_DIR": "/opt/ml/checkpoints",
    }
    words = "t.py --distribution direct --channel train=data --channel test=one.csv --output out"
    more = "--checkpoints ckpt --env A=b=c -- --epochs 3 --fp16"
    seen = shown(tmp_path, *words.split(), *more.split(), variables=image)[2]
    folders = {
        "CHANNEL_TRAIN": "data",
        "MODEL_DIR": "out/model",
        "OUTPUT_DATA_DIR": "out/data",
        "CHECKPOINT_DIR": "ckpt",
    }
    for name, folder in folders.items():
        assert seen[f"SM_{name}"] == str(tmp_path / folder)
        assert (tmp_path / folder).is_dir()
    assert os.listdir(seen["SM_CHANNEL_TEST"]) == ["one.csv"]
    assert (json.loads(seen["SM_HPS"]), seen["A"]) == ({"epochs": 3}, "b=c")
    assert not {"NCCL_IB_DISABLE", "NCCL_DEBUG", "FI_PROVIDER"} & seen.keys()


def test_the_settings_about_arguments_work(tmp_path):
    write_files(tmp_path, {**FILES, "config/more.json": '{"depth": 2, "max_len": 1}'})
    settings = (
        "arg_style=equals",
        "arg-hyphens=true",
        "sagemaker_launcher_hyperparameters_file=c/more.json",
        'args=["x"]',
    )
    words = [word for setting in settings for word in ("--set", setting)]
    seen = shown(tmp_path, "t.py", "--channel", "c=config", *words, "--", "--max_len", "8")
    assert seen[1] == ["--depth=2", "--max-len=8", "x"]


def test_only_the_jobs_gpus_count(tmp_path):
    tool = '#!/bin/sh\necho "$@" >> "$0.asked"\n[ "$1" != --list-gpus ] || printf "GPU %s: T4\\n" 0 1 2 3'
    write_files(tmp_path, {**FILES, "bin/nvidia-smi": tool})
    variables = {
        "PATH": f"{tmp_path}/bin:{base_variables()['PATH']}",
        "CUDA_VISIBLE_DEVICES": "2,3",
    }
    words = "t.py", "--distribution", "direct", "--set", "max_restarts=1"
    seen = shown(tmp_path, *words, variables=variables)[2]
    assert (seen["SM_NUM_GPUS"], seen["WORLD_SIZE"]) == ("2", "2")
    assert "--id=2,3" in (tmp_path / "bin/nvidia-smi.asked").read_text()


def test_a_dry_run_shows_the_plan_hides_secrets_and_writes_nothing(tmp_path):
    write_files(tmp_path, {"t.py": SHOW})
    words = (
        "t.py --distribution direct --hosts 2 --host-index 1 --leader localhost --dry-run --json"
    )
    done = run_here(tmp_path, *words.split(), "--", "--hf-token", "hush-hush")
    plan = json.loads(done.stdout)
    assert (plan["role"], plan["commands"][0]["variables"]["RANK"]) == ("follower", "1")
    assert "hush" not in done.stdout
    assert os.listdir(tmp_path) == ["t.py"]


def test_an_earlier_runs_own_reason_is_not_this_ones(tmp_path):
    line = 'echo the data is bad > "$SM_OUTPUT_DIR/failure"; exit 1'
    assert ": the data is bad" in run_here(tmp_path, "--command", line, "--output", "out").stderr
    assert "data is bad" not in run_here(tmp_path, "false", "--output", "out").stderr


def test_a_job_inside_a_job_is_its_own(tmp_path):
    write_files(tmp_path, FILES)
    assert shown(tmp_path, TRAIN, "--", "run", "t.py", "--", "inner")[1] == ["inner"]
    assert "no SageMaker job" in run_here(tmp_path, TRAIN).stderr


def test_an_earlier_runs_checkpoints_are_used_only_on_request(tmp_path):
    words = "--command", 'cd "$SM_CHECKPOINT_DIR"; ls; touch state'
    assert run_here(tmp_path, *words).returncode == 0
    refused = run_here(tmp_path, *words)
    assert (refused.returncode, refused.stdout) == (1, "")
    name = re.search(r"add --name (\S+)\.", refused.stderr)[1]
    assert run_here(tmp_path, *words, "--name", name).stdout == "state\n"
    assert run_here(tmp_path, *words, "--name", "other").stdout == ""
