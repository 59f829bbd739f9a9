"""max_restarts."""

import pytest

from training import COLLECTIVE, assert_restarts

RESTARTS = "sagemaker_launcher_max_restarts"
DIRECT = {"sagemaker_launcher_distribution": "direct", RESTARTS: 2}
SLEEPER = "import time; print('underway'); time.sleep(200)"


@pytest.mark.quick
def test_mpi(cluster, mpi):
    assert_restarts(
        cluster,
        {"sagemaker_mpi_enabled": True, "sagemaker_mpi_num_of_processes_per_host": 2},
        4,
        mpi,
    )


def test_the_scripts_own_launcher(cluster):
    files = {"run.sh": 'mpirun --hostfile "$SM_HOSTFILE" python collective.py "$@"', **COLLECTIVE}
    given = {
        "sagemaker_launcher_distribution": "leader",
        RESTARTS: 1,
        "then": "raise-once",
        "culprit": "algo-1",
    }
    assert cluster(files, given).start().succeeds().logs.count("finished") == 2


MODULE = {"SAGEMAKER_TRAINING_MODULE": "container:main", "PYTHONPATH": "/opt/ml/code"}
CONTAINER = "from sagemaker_training import entry_point\ndef main(): entry_point.run('/opt/ml/code', 't.py', [])"


@pytest.mark.parametrize("variables", [{}, MODULE], ids=["built-in", "training module"])
def test_each_attempt_starts_clean_until_the_limit(cluster, variables):
    """A daemon of the last attempt would hold the port, and its failure file give the reason."""
    script = """
        import os, socket, subprocess, time
        count = os.environ["SM_RESTART_COUNT"]
        held = socket.create_server(("127.0.0.1", 9000))
        subprocess.Popen(["sleep", "200"], pass_fds=[held.fileno()], start_new_session=True)
        subprocess.Popen(["sleep", "200"], pass_fds=[held.fileno()], env={})
        print("RECORD", count)
        with socket.create_server(("", 9001)) if os.environ["RANK"] == "1" else held as own:
            while os.environ["RANK"] == "0":
                socket.socket().connect_ex(("algo-1", 9001))
                time.sleep(0.1)
            own.accept()
        if count == "0":
            open("/opt/ml/output/failure", "w").write("stale")
        raise KeyError(count)
    """
    files = {"t.py": script, "container.py": CONTAINER, "requirements.txt": "pytest"}
    job = cluster(files, DIRECT, variables).start()
    assert job.fails().startswith("algo-1 rank 1: KeyError: '2'")
    assert job.records() == [0, 1, 2] * 2
    if not variables:
        assert job.outputs["algo-2"].text.count("Installing requirements.txt") == 1


def test_a_plain_job(solo):
    job = solo(
        {"t.py": "import os; exit(os.environ['SM_RESTART_COUNT'] != '2')"}, {RESTARTS: 5}
    ).run()
    assert (job.status, job.err.text.count("Restart ")) == (0, 2)


def test_a_failed_install_is_not_retried(cluster):
    job = cluster({"t.py": "", "requirements.txt": "absent"}, DIRECT).start()
    assert "installing requirements.txt failed" in job.fails()
    assert "Restart" not in job.logs


@pytest.mark.parametrize("host, other", [("algo-2", "algo-1"), ("algo-1", "algo-2")])
def test_a_lost_host_is_not_retried_even_after_a_restart(cluster, host, other):
    script = f"import os\nif os.environ['SM_RESTART_COUNT'] == '0': exit(3)\n{SLEEPER}"
    job = cluster({"t.py": script}, DIRECT).start()
    job.wait_for("underway")
    job.kill(host)
    assert job.fails(other).startswith(f"{host}: lost this host")
    assert "Restart 2" not in job.logs


def test_a_stop_is_not_retried(cluster):
    job = cluster({"t.py": SLEEPER}, DIRECT).start()
    job.wait_for("underway")
    job.stop("algo-1")
    assert "was stopped by SIGTERM" in job.fails()
    assert "Restart" not in job.logs


def test_a_stop_ends_a_job_that_keeps_restarting(cluster):
    job = cluster({"t.py": "raise KeyError"}, {**DIRECT, RESTARTS: 10_000}, hosts=3).start()
    job.wait_for("Restart 5 of")
    job.stop("algo-3")
    assert job.fails().startswith("algo-")
