"""progress_pattern, startup_timeout, fail_pattern, and restarts after a hang or on GPUs."""

import re

import pytest

from harness import settings
from training import IN_A_CONTAINER, gpus

MPIRUN = {"run.sh": 'exec mpirun --hostfile "$SM_HOSTFILE" python t.py'}
RANK = "import os, sys, time\nrank = int(os.getenv('RANK') or os.environ['OMPI_COMM_WORLD_RANK'])\n"
CHATTY = """
    import os, threading, time
    def chat():
        while True: print("heartbeat"); time.sleep(0.05)
    threading.Thread(target=chat, daemon=True).start()
    def stall(): time.sleep(200)
"""


def test_a_chatty_thread_is_no_progress(cluster):
    script = CHATTY + "    print('step 1'); stall()"
    given = settings(distribution="direct", hang_timeout=3, progress_pattern=r"^step \d")
    reason = cluster({"t.py": script}, given).start().fails()
    assert reason.startswith("algo-2: no progress for 3 s (hang_timeout): 2 ranks in ")


def test_the_start_up_has_its_own_limit(cluster):
    given = settings(hang_timeout=1, startup_timeout=4, progress_pattern="step")
    reason = cluster({"t.py": CHATTY + "    stall()"}, given).start().fails()
    assert "no progress for 4 s (startup_timeout)" in reason


@pytest.mark.parametrize("container", [False, True], ids=["plain", "in a container"])
def test_a_slow_start_and_progress_on_one_unlogged_rank_are_healthy(cluster, container):
    script = RANK + (
        "time.sleep(6)\n"
        "for step in range(70):\n"
        "    rank and print(f'\\r\\x1b[1mstep {step}', end='')\n"
        "    time.sleep(0.1)"
    )
    given = settings(
        distribution="mpi" if container else "direct",
        hang_timeout=5,
        startup_timeout=100,
        progress_pattern=r"^step \d+$",
        log_ranks=0,
    )
    files, variables = IN_A_CONTAINER if container else ({}, {})
    cluster({"t.py": script, **files}, given, variables).start().succeeds()


@pytest.mark.parametrize("shape", ["direct", "mpi", "leader", "container"])
def test_a_bad_line_stops_and_fails_the_job(cluster, shape):
    script = RANK + (
        "import signal; signal.signal(15, lambda *_: sys.exit(print('stopped')))\n"
        "print(os.environ); print('underway')\n"
        "while not os.path.exists('/opt/ml/go'): time.sleep(0.02)\n"
        "print('step 7 loss=nan token=abcdef'); time.sleep(200)"
    )
    given = settings(
        distribution=shape.replace("container", "mpi"),
        fail_pattern="loss=nan",
        max_restarts=2,
        rank_tags=shape == "leader",
    )
    files, variables = IN_A_CONTAINER if shape == "container" else ({}, {})
    files = {**(MPIRUN if shape == "leader" else {}), "t.py": script, **files}
    job = cluster(files, given, variables).start()
    job.wait_for("underway", *([2, ["algo-2"]] if shape == "leader" else []))
    job.path("algo-1", "go").touch()
    assert re.fullmatch(
        r"algo-\d rank 1: this line matches fail_pattern: step 7 loss=nan token=\*+", job.fails()
    )
    assert (job.count("stopped\n"), job.count("Restart")) == (2, 0)


def test_the_last_unfinished_line_after_a_flood_still_fails_the_job(solo):
    script = "print('step 1 loss=0.5\\n' * 500_000); print('loss=NaN', end='')"
    job = solo({"t.py": script}, settings(fail_pattern="(?i)loss=nan")).run()
    assert job.failure == "algo-1: this line matches fail_pattern: loss=NaN"


@pytest.mark.parametrize(
    "pattern, problem",
    [("loss=(nan", "no regular expression"), ("nan|", "even an empty line"), ("\bnan", "r'...'")],
)
def test_a_bad_pattern_is_refused_before_the_start(solo, pattern, problem):
    job = solo({"t.py": "print('ran')"}, settings(fail_pattern=pattern)).run()
    assert "sagemaker_launcher_fail_pattern" in job.failure and problem in job.failure
    assert job.out.text == ""


def test_a_slow_pattern_blocks_no_stop_and_makes_no_hang(solo):
    script = """
        import signal, sys, time
        signal.signal(15, lambda *_: sys.exit(print("saved")))
        while True: print("a" * 60); time.sleep(0.1)
    """
    given = settings(hang_timeout=1, progress_pattern="(a+)+b", fail_pattern="(a+)+c")
    job = solo({"t.py": script}, given).start()
    job.err.wait_for("too slow for this output")
    job.out.wait_for("a\n", 30)
    job.process.terminate()
    assert (job.wait().status, job.out.text[-6:]) == (0, "saved\n")


def test_a_hang_uses_up_a_restart(cluster):
    script = "import os, time; print('attempt', os.environ['SM_RESTART_COUNT']); time.sleep(200)"
    given = settings(distribution="direct", hang_timeout=3, restart_on_hang=True, max_restarts=1)
    job = cluster({"t.py": script}, given).start()
    assert "(hang_timeout)" in job.fails()
    assert job.count("Restart 1 of 1, after: algo-2: no output for 3 s") == 2
    assert job.count("attempt 1\n") == 2


def gpu_job(cluster, state, **more):
    """In its first attempt, rank 1 leaves its GPU in that state and raises."""
    script = RANK + (
        "print('attempt', os.environ['SM_RESTART_COUNT'])\n"
        "if rank and os.environ['SM_RESTART_COUNT'] == '0':\n"
        f"    open('/opt/ml/code/gpus', 'w').write({state!r}); raise OSError('it broke')"
    )
    files, variables = gpus("0, 3, 0")
    given = settings(distribution="direct", max_restarts=1, **more)
    return cluster({"t.py": script, **files}, given, variables).start()


def test_a_restart_waits_until_the_gpus_memory_is_free(cluster):
    job = gpu_job(cluster, "0, 9000, 0")
    job.wait_for("Waiting for the memory of GPU 0", hosts=["algo-1"])
    assert job.count("attempt 1") == 0
    job.path("algo-1", "code/freed").write_text("0, 3, 0")
    job.path("algo-1", "code/freed").replace(job.path("algo-1", "code/gpus"))
    assert job.succeeds().count("attempt 1") == 2


def test_that_wait_has_a_limit(cluster):
    job = gpu_job(cluster, "0, 9000, 0", probe_timeout=3).succeeds()
    assert job.count("still in use after 3 s (probe_timeout)") == 1


@pytest.mark.parametrize(
    "state, fault", [("0, 3, 1", "GPU 0 has had an uncorrectable"), ("", "now finds 0 of")]
)
def test_no_restart_on_a_broken_gpu(cluster, state, fault):
    job = gpu_job(cluster, state)
    assert re.match(f"algo-1: .*{fault}.*\nBefore a restart, algo-1 rank 1: OSError", job.fails())
    assert job.count("attempt 1") == 0
