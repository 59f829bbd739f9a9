"""Unchanged SDK programs, in images that have trainlaunch. tests/images builds the real files."""

import subprocess
import sys

import pytest

from harness import base_variables
from service import HOOK, STOCK, Image, swapped
from training import assert_all_saved, assert_trained

WITH_HOOK = Image(variables={"BASH_ENV": HOOK})
LEAVE = {"THEN": "leave"}


@pytest.fixture
def sdk3(submitted):
    return submitted("sdk3", "unchanged")


@pytest.fixture
def sdk2(submitted):
    return submitted("sdk2", "attached2")


def test_a_model_trainers_job_runs_on_trainlaunch_as_pid_1(service, sdk3):
    job = service(sdk3["mpi"], WITH_HOOK, {"THEN": "wait"}).start(hostname="aws")
    job.wait_for("underway", 2)
    job.stop("algo-2")
    assert_all_saved(job, 4)
    assert_trained(job, 4)
    assert job.seen("algo-1")[0]["pid_1"].endswith("/train\0")
    assert "warning" not in job.logs


@pytest.mark.parametrize("name", ["script", "command"])
def test_a_model_trainers_exception_is_the_reason(service, sdk3, name):
    reason = service(sdk3[name], WITH_HOOK, {"THEN": "raise"}).start().fails("algo-2")
    assert reason.startswith("algo-2: ValueError: the loss is not a number")


def test_a_stop_passes_the_shell_of_a_model_trainers_command(service, sdk3):
    job = service(sdk3["command"], WITH_HOOK, {"THEN": "wait"}).start()
    job.wait_for("underway")
    for host in job.names:
        job.stop(host)
    assert_all_saved(job, 2)


def test_the_hook_leaves_somebody_elses_driver_to_run(service, sdk3):
    job = service(sdk3["own_driver"], WITH_HOOK).start()
    assert job.wait() == {"algo-1": 0}
    log = job.outputs["algo-1"].text
    assert "a driver of its own, Own" in log and log.count("Standing aside") == 1
    assert "the own driver ran" in log


def test_the_hook_has_an_off_switch(service, sdk3):
    job = service(sdk3["archive"], WITH_HOOK, {**LEAVE, "TRAINLAUNCH_TAKEOVER": "off"}).start()
    assert job.wait() == {"algo-1": 0}
    assert (
        "Running Basic Script driver" in job.logs
        and "trainlaunch:" not in job.outputs["algo-1"].text
    )


def test_the_hook_does_not_start_awss_train(service, sdk3, tmp_path):
    (tmp_path / "train").symlink_to(STOCK / "xgboost/bin/train")
    job = service(sdk3["archive"], Image((tmp_path, *Image().path), (), WITH_HOOK.variables), LEAVE)
    assert job.start().wait() == {"algo-1": 0}
    assert "belongs to sagemaker-containers" in job.outputs["algo-1"].text


def test_the_hook_says_when_the_sdks_entry_point_has_changed(service, sdk3):
    job = service(sdk3["archive"], WITH_HOOK, LEAVE)
    job.start(argv=["bash", "-c", f"cd / && {job.entry_point[-1]}"])
    assert job.wait() == {"algo-1": 0}
    assert "has an unknown form" in job.outputs["algo-1"].text and job.seen("algo-1")


def test_the_hook_touches_no_other_bash(service, sdk3):
    state = "compgen -A function -v | grep -v BASH_ENV; trap; set +o"
    job = service(sdk3["archive"], WITH_HOOK, LEAVE)
    script = f"""
        {{ {state}; }} > /opt/ml/first
        bash -euc '{state}' > /opt/ml/second
        env -u BASH_ENV bash -euc '{state}' > /opt/ml/plain
        bash -c "$SDK_ENTRY_POINT"; exit
    """
    job.variables["SDK_ENTRY_POINT"] = job.entry_point[-1]
    assert job.start(argv=["bash", "-euc", script]).wait() == {"algo-1": 0}
    first, second, plain = (job.path("algo-1", n).read_text() for n in ("first", "second", "plain"))
    assert {*first.splitlines(), *second.splitlines()} - {"PIPESTATUS"} == {*plain.splitlines()} - {
        "PIPESTATUS"
    }
    assert "trainlaunch:" not in job.outputs["algo-1"].text and job.seen("algo-1")


@pytest.mark.parametrize("kind", ["sklearn", "xgboost", "huggingface"])
def test_sdk2_script_mode_trains_saves_and_gives_its_reason(service, sdk2, kind):
    job = service(sdk2["unchanged"], swapped(kind), {"THEN": "wait"}).start(hostname="aws")
    job.wait_for("underway")
    for host in job.names:
        job.stop(host)
    assert_all_saved(job, 2)
    assert_trained(job, 2)
    assert ("the scikit-learn container is running" in job.logs) == (kind == "sklearn")
    (seen,) = job.seen("algo-2")
    # Only where the image's own entry point gave them.
    assert (seen["hostname"], seen["variables"].get("TOKENIZERS_PARALLELISM")) == (
        ("algo-2", "false") if kind == "huggingface" else ("aws", None)
    )
    reason = service(sdk2["unchanged"], swapped(kind), {"THEN": "raise"}).start().fails("algo-2")
    assert reason.startswith("algo-2: ValueError: the loss is not a number")


def test_sdk2_without_a_script_xgboost_is_the_built_in_algorithm(service, sdk2):
    job = service(sdk2["unchanged_built_in"], swapped("xgboost")).start("algo-1").succeeds()
    assert "the built-in algorithm is running" in job.logs


def test_a_model_trainers_job_gets_nothing_from_the_entry_point_that_it_skips(service, sdk3):
    job = service(sdk3["archive"], swapped("huggingface"), LEAVE).start(hostname="aws")
    (seen,) = job.succeeds().seen("algo-1")
    assert (seen["hostname"], seen["variables"].get("TOKENIZERS_PARALLELISM")) == ("aws", None)


@pytest.mark.parametrize(
    "shell, warns",
    [
        (["bash", "-c", "train; exit"], True),
        (["sh", "-c", "train; exit"], True),
        (["bash", "-c", "trap 'kill $!' TERM; train & wait $!"], False),
        (["bash", "-c", "exec train"], False),
    ],
)
def test_a_shell_that_will_swallow_the_stop_is_warned_of(service, sdk3, shell, warns):
    job = service(sdk3["archive"], Image(), LEAVE).start(argv=shell).succeeds()
    assert (f"warning: PID 1 is {shell[0]}, which passes no signal on" in job.logs) == warns


@pytest.mark.parametrize(
    "folder, owner",
    [
        (Image().path[0], "trainlaunch"),
        (STOCK / "bin", "sagemaker-training"),
        (STOCK / "xgboost/bin", "sagemaker-containers"),
    ],
    ids=["ours", "toolkit", "older toolkit"],
)
def test_doctor_says_whose_train_is_on_path(folder, owner):
    variables = {**base_variables(), "PATH": f"{folder}:/usr/bin"}
    argv = [sys.executable, "-m", "trainlaunch", "doctor"]
    done = subprocess.run(argv, env=variables, capture_output=True, text=True)
    assert f"The `train` on PATH is {folder}/train, from {owner}" in done.stdout
    assert (done.returncode, "--force-reinstall" in done.stderr) == (
        (0, False) if owner == "trainlaunch" else (1, True)
    )
