"""The manual's toy platform, which has none of SageMaker's files, names or signals."""

import signal
import sys

import pytest

from manual import blocks
from trainlaunch import LaunchError
from trainlaunch.platforms.base import Platform

LIST_IT = """
from trainlaunch import main
from trainlaunch.platforms.registry import PLATFORMS
PLATFORMS.insert(0, Toy)
main()
"""
SECRET = {"SAGEMAKER_LAUNCHER_SECRET": "known to all hosts"}
SCRIPT = """
    import json, os, signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved" + chr(10), end="") or 0))
    theirs = [name for name in os.environ if name.startswith(("SM_", "NCCL_IB", "FI_"))]
    print("RECORD", json.dumps([os.environ["RANK"], os.environ["MASTER_ADDR"], theirs]))
    exec(os.environ["THEN"])
"""


@pytest.fixture
def toy(cluster):
    def start(then, more=SECRET):
        files = {"t.py": SCRIPT, "toy.py": blocks("architecture", "python")[1] + LIST_IT}
        job = cluster(files)
        variables = {
            "TOY_COUNT": "2",
            "TOY_SCRIPT": "t.py",
            "TOY_LEADER": job.cluster.addresses["algo-1"],
            "SAGEMAKER_LAUNCHER_DISTRIBUTION": "direct",
            "THEN": then,
            **more,
        }
        argv = ["sh", "-c", 'rm -r /opt/ml/input/config; cd /opt/ml/code; exec "$0" toy.py']
        for index, name in enumerate(job.names):
            job.cluster.set_known_names(name, [])
            job.start(
                name, argv=[*argv, sys.executable], variables={**variables, "TOY_INDEX": str(index)}
            )
        return job

    return start


def test_hosts_that_know_only_the_leaders_address_train_together(toy):
    job = toy("pass")
    assert job.wait() == {"algo-1": 0, "algo-2": 0}, job.logs
    leader = job.cluster.addresses["algo-1"]
    assert job.records() == [["0", leader, []], ["1", leader, []]]
    assert not job.path("algo-1", "output/success").exists()


def test_it_chooses_the_stops_signal_its_grace_and_the_exit_status(toy):
    job = toy("time.sleep(200)")
    job.wait_for("RECORD")
    job.stop("algo-2", signal.SIGINT)
    job.wait_for("Ignoring SIGINT", hosts=["algo-2"])
    job.stop("algo-2", signal.SIGUSR1)
    assert job.wait() == {"algo-1": 75, "algo-2": 75}, job.logs
    assert job.count("saved\n") == job.count("has 20 s to save") == 2


def test_a_failure_reaches_every_host(toy):
    job = toy("1 / int(os.environ['RANK']) and time.sleep(200)")
    assert job.wait() == {"algo-1": 1, "algo-2": 1}
    assert job.count("error: toy-0 rank 0: ZeroDivisionError") == 2


def test_a_host_with_no_known_address_needs_the_secret(toy):
    job = toy("pass", {"SAGEMAKER_LAUNCHER_JOIN_TIMEOUT": "3"})
    assert job.wait() == {"algo-1": 1, "algo-2": 1}
    assert "set the variable SAGEMAKER_LAUNCHER_SECRET on every host" in job.outputs["algo-2"].text
    assert job.count("RECORD") == 0


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_on_sagemaker_other_signals_are_logged_and_end_nothing(solo, name):
    script = "import signal, sys, time\nsignal.signal(15, lambda *_: sys.exit(0))\nprint('up')\ntime.sleep(200)"
    job = solo({"t.py": script}).start(
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    )
    job.out.wait_for("up")
    job.process.send_signal(getattr(signal, name))
    job.err.wait_for(f"Ignoring {name}")
    job.process.terminate()
    assert job.wait().status == 0


def test_a_stop_by_a_rule_is_no_interruption(toy):
    job = toy(
        "print('nan'); time.sleep(200)", {**SECRET, "SAGEMAKER_LAUNCHER_FAIL_PATTERN": "^nan"}
    )
    assert job.wait() == {"algo-1": 1, "algo-2": 1}


def test_a_platforms_own_settings_are_checked():
    assert Platform({}).settings(hang_timeout="5").hang_timeout == 5
    assert Platform({"SAGEMAKER_LAUNCHER_STOP_GRACE": "3"}).settings(stop_grace=9).stop_grace == 3
    with pytest.raises(LaunchError, match="Did you mean max_restarts"):
        Platform({}).settings(max_restart=1)
