"""The watchdog, the notice of a long silence, and stacks on request."""

import re
import signal

import pytest

from training import COLLECTIVE, assert_hang_is_found

DIRECT = {"sagemaker_launcher_distribution": "direct"}
HANG = "sagemaker_launcher_hang_timeout"


def test_under_mpi_equal_stacks_are_grouped(cluster, mpi):
    reason = assert_hang_is_found(
        cluster, {"sagemaker_mpi_enabled": True, "sagemaker_mpi_num_of_processes_per_host": 2}, mpi
    )
    assert re.search(
        r": 3 ranks in allreduce \(collective.py:\d+\); rank 3 on algo-1 in download", reason
    )


def test_ranks_behind_the_scripts_own_launcher(cluster):
    files = {"run.sh": 'mpirun --hostfile "$SM_HOSTFILE" python collective.py "$@"', **COLLECTIVE}
    given = {
        "sagemaker_launcher_distribution": "leader",
        HANG: 8,
        "then": "hang",
        "culprit": "algo-1",
    }
    assert "; rank 1 on algo-1 in download_dataset" in cluster(files, given).start().fails()


@pytest.mark.parametrize(
    "files, variables",
    [
        ({}, {}),
        ({"run.sh": "python données.py 2>&1 | cat"}, {}),
        (
            {
                "container.py": "from sagemaker_training import entry_point\ndef main(): entry_point.run('/opt/ml/code', 'données.py', [])"
            },
            {"SAGEMAKER_TRAINING_MODULE": "container:main", "PYTHONPATH": "/opt/ml/code"},
        ),
    ],
    ids=["script", "shell", "training module"],
)
def test_a_plain_job_stuck_in_c_with_the_gil_held(cluster, files, variables):
    script = """
        import ctypes, threading, time
        threading.Thread(target=time.sleep, args=[200], daemon=True).start()
        def load():
            while True: ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        mutex = ctypes.create_string_buffer(64)
        load()
    """
    job = cluster({**files, "données.py": script}, {HANG: 4}, variables, hosts=1).start()
    assert re.match(r"algo-1: no output for 4 s .* algo-1 in load \(données.py:4\)\n", job.fails())
    assert "Another thread:" in job.logs


def test_a_hung_job_gets_its_stop_and_fails_even_if_it_then_exits_0(cluster):
    script = "import signal, sys; signal.signal(15, lambda *_: sys.exit(print('saved'))); __import__('time').sleep(200)"
    job = cluster(
        {"t.py": script}, {**DIRECT, HANG: 3, "sagemaker_launcher_max_restarts": 3}
    ).start()
    assert "2 ranks in " in job.fails()
    assert (job.logs.count("saved\n"), job.logs.count("Restart")) == (2, 0)


@pytest.mark.parametrize("given", [DIRECT, {}], ids=["tied", "plain"])
def test_output_on_any_host_keeps_the_job_alive(cluster, given):
    """The hosts take turns to be silent for longer than the limit."""
    script = """
        import os, time
        for step in range(100):
            if step // 50 == int(os.environ["SM_CURRENT_HOST"][-1]) - 1:
                print(".", end="")
            time.sleep(0.1)
    """
    cluster({"t.py": script}, {**given, HANG: 4}).start().succeeds()


def test_without_the_setting_silence_is_only_logged_and_stacks_come_on_request(cluster):
    script = """
        import os, time
        def wait_for_data():
            while not os.path.exists("/opt/ml/enough"): time.sleep(0.05)
        print("underway")
        wait_for_data()
    """
    job = cluster({"t.py": script}, {**DIRECT, "sagemaker_launcher_quiet_notice": 1}).start(
        pid_1=True
    )
    job.wait_for("underway")
    job.wait_for("No output for", 2)
    assert re.search(r"No output for \d+ s.* use \d+% of a core and [1-9]\d* MB", job.logs)
    for count in (1, 2):
        job.stop("algo-1", signal.SIGQUIT)
        job.wait_for("Stacks: 2 ranks in ", count)
    assert "t.py:3 in wait_for_data" in job.outputs["algo-2"].text
    for host in job.names:
        job.path(host, "enough").touch()
    job.succeeds()


@pytest.mark.parametrize(
    "library, place", [("CDLL", "CDLL (t.py:3)"), ("PyDLL", "an unknown place")], ids=["", "GIL"]
)
def test_no_other_thread_is_taken_for_the_main_one(cluster, library, place):
    """With the GIL held, only faulthandler can answer, and it stops after 100 threads."""
    script = f"""
        import ctypes, threading, time
        for _ in range(120): threading.Thread(target=time.sleep, args=[200], daemon=True).start()
        while True: ctypes.{library}(None).sleep(200)
    """
    assert f"algo-1 in {place}" in cluster({"t.py": script}, {HANG: 3}, hosts=1).start().fails()
