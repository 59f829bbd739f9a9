"""After a stop, a real job that may be resumed waits for the platform to end it."""

import signal
import subprocess

import pytest

import descriptions
from harness import write_files
from local_run import LocalRun

REAL = {"TRAINING_JOB_ARN": "arn:aws:sagemaker:us-east-1:123456789012:training-job/test"}
SCRIPT = """
    import os, time, trainlaunch
    trainlaunch.should_stop()
    print("underway")
    while "ENDS" not in os.environ and not trainlaunch.should_stop():
        time.sleep(0.05)
"""
STAYING = "`train` stays until the container is ended, because SageMaker may"


def keep_checkpoints(base):
    write_files(base, {"input/config/checkpointconfig.json": "{}"})


@pytest.mark.quick
@pytest.mark.parametrize("spot", [{}, {"TRAINLAUNCH_SPOT": "1"}], ids=["checkpoints", "spot"])
@pytest.mark.parametrize(
    "script, status", [(SCRIPT, 0), ("print('underway'); import signal; signal.pause()", 143)]
)
def test_it_records_the_result_and_stays_until_a_second_signal(solo, spot, script, status):
    job = solo({"t.py": script})
    if not spot:
        keep_checkpoints(job.base)
    job.start({**REAL, **spot}).out.wait_for("underway")
    job.process.terminate()
    job.err.wait_for(STAYING)
    assert (job.base / "output" / ("failure" if status else "success")).exists()
    assert (job.base / "output/data/trainlaunch/algo-1.json").exists()
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(0.5)
    job.process.terminate()
    assert job.wait().status == status


@pytest.mark.parametrize(
    "variables, has_checkpoints, number",
    [
        ({}, True, signal.SIGTERM),
        (REAL, False, signal.SIGTERM),
        (REAL, True, signal.SIGINT),
        ({**REAL, "ENDS": "1"}, True, 0),
    ],
)
def test_any_other_job_exits(solo, variables, has_checkpoints, number):
    job = solo({"t.py": SCRIPT})
    if has_checkpoints:
        keep_checkpoints(job.base)
    job.start(variables).out.wait_for("underway")
    job.process.send_signal(number)
    assert (job.wait().status, STAYING in job.err.text) == (0, False)


def test_a_host_that_has_only_heard_of_the_stop_stays_through_its_own(cluster):
    job = cluster({"t.py": SCRIPT}, {"sagemaker_launcher_distribution": "direct"}, REAL)
    for host in job.names:
        keep_checkpoints(job.path(host))
    job.start().wait_for("underway")
    job.stop("algo-1")
    job.wait_for(STAYING)
    for host in job.names:
        job.stop(host)
    job.succeeds("algo-1")
    with pytest.raises(subprocess.TimeoutExpired):
        job.hosts["algo-2"].process.wait(0.5)
    job.stop("algo-2")
    job.succeeds()


def test_so_does_a_job_that_is_stopped_before_it_has_begun(solo):
    job = solo({"t.py": ""})
    keep_checkpoints(job.base)
    job.start({**REAL, "TRAINLAUNCH_EARLY_STOP": "1"}).err.wait_for(STAYING)
    job.process.terminate()
    assert "before the script had started" in job.wait().failure


def test_train_local_does_not_wait_even_inside_a_real_job(tmp_path):
    write_files(tmp_path / "code", {"t.py": SCRIPT})
    described = descriptions.job({}, 1, CheckpointConfig={"S3Uri": "s3://absent/state"})
    options = "--job", descriptions.save(tmp_path, described), "--stop-on", "underway"
    run = LocalRun(tmp_path, "code/t.py", *options, variables=REAL).wait()
    assert (run.status, STAYING in run.text) == (0, False), run.text
