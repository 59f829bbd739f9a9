"""The watchdog, the notice of a long silence, and stacks on request."""

import re
import signal

import pytest

from training import COLLECTIVE, assert_hang_is_found

DIRECT = {"sagemaker_launcher_distribution": "direct"}
HANG = "sagemaker_launcher_hang_timeout"


@pytest.mark.every_python
def test_under_mpi_equal_stacks_are_grouped(cluster, mpi):
    reason = assert_hang_is_found(
        cluster, {"sagemaker_mpi_enabled": True, "sagemaker_mpi_num_of_processes_per_host": 2}, mpi
    )
    assert re.search(
        r": rank 3 on algo-1 in download_dataset .*; 3 ranks in allreduce \(collective.py", reason
    )


def test_ranks_behind_the_scripts_own_launcher(cluster):
    files = {"run.sh": 'mpirun --hostfile "$SM_HOSTFILE" python collective.py "$@"', **COLLECTIVE}
    given = {
        "sagemaker_launcher_distribution": "leader",
        HANG: 8,
        "then": "hang",
        "culprit": "algo-1",
    }
    assert "): rank 1 on algo-1 in download_dataset" in cluster(files, given).start().fails()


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
    script = "import signal, sys; signal.signal(15, lambda *_: sys.exit(print('saved' + chr(10), end=''))); __import__('time').sleep(200)"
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
    job.wait_for("No output for", hosts=["algo-2"])
    notice = (
        r"No output for 1 s: .*sagemaker_launcher_hang_timeout.* \d+% of a core and [1-9]\d* MB"
    )
    assert re.search(notice, job.logs)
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
        import ctypes, threading, time; mutex = ctypes.create_string_buffer(64)
        for _ in range(120): threading.Thread(target=time.sleep, args=[200], daemon=True).start()
        while True: ctypes.{library}(None).pthread_mutex_lock(mutex)
    """
    assert f"algo-1 in {place}" in cluster({"t.py": script}, {HANG: 3}, hosts=1).start().fails()


def test_when_the_grace_runs_out_the_reason_says_where_each_rank_was(cluster):
    script = """
        import os, signal, time
        def upload(): time.sleep(200)
        def wait_for_peer(): time.sleep(200)
        signal.signal(15, lambda *_: upload() if os.environ["RANK"] == "1" else wait_for_peer())
        print("underway"); time.sleep(200)
    """
    job = cluster({"t.py": script}, {**DIRECT, "sagemaker_launcher_stop_grace": 3}).start()
    job.wait_for("underway")
    job.stop("algo-1")
    headline, places = job.fails().splitlines()[:2]
    assert headline.endswith("was killed 3 s after the stop (stop_grace)")
    assert places == (
        "At that moment, rank 0 on algo-2 was in wait_for_peer (t.py:3); "
        "rank 1 on algo-1 was in upload (t.py:2)"
    )
    assert "Stack of rank 1" in job.outputs["algo-1"].text


def test_an_abort_by_nccls_watchdog_gives_its_words_and_the_stuck_rank(cluster):
    """The words stand in for NCCL, which needs GPUs."""
    script = """
        import os, sys, time
        def read_from_nfs(): print("underway"); time.sleep(200)
        if os.environ["RANK"] == "1": read_from_nfs()
        while not os.path.exists("/opt/ml/go"): time.sleep(0.02)
        print("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL", file=sys.stderr)
        print("frame #0: c10d::ProcessGroupNCCL\\n" * 20, file=sys.stderr)
        os.abort()
    """
    job = cluster({"t.py": script}, DIRECT).start()
    job.wait_for("underway", hosts=["algo-1"])
    job.path("algo-2", "go").touch()
    reason = job.fails()
    assert reason.startswith("algo-2 rank 0: t.py was killed by SIGABRT")
    assert "rank 1 on algo-1 was in read_from_nfs (t.py:2)\n" in reason
    assert "Watchdog caught collective operation timeout" in reason


def test_a_wrapper_does_not_stand_for_its_rank(cluster):
    files = {
        "stub.py": "import os; os.system('python t.py')",
        "t.py": "import mpi4py.run, time\ntime.sleep(200)",
    }
    assert "2 ranks in sleep (t.py:2)" in cluster(files, {**DIRECT, HANG: 4}).start().fails()


def test_a_hang_says_who_had_left(cluster):
    script = "from mpi4py import MPI\nif MPI.COMM_WORLD.rank == 0: MPI.COMM_WORLD.barrier()"
    reason = cluster({"t.py": script}, {"sagemaker_mpi_enabled": True, HANG: 8}).start().fails()
    assert "\nBefore that, rank 1 on algo-1 had left: t.py exited with status 0\n" in reason
