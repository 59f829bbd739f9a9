"""Real jobs that are slow. tests/support/planted.py judges many more, and healthy ones too."""

import contextlib
import re

import pytest

from harness import settings
from planted import Case, findings_of
from reports import train_report


def test_a_slow_rank_is_named_while_the_job_runs_at_its_end_and_in_the_report(tmp_path):
    case = Case("slow_rank", "mpi", victims=(1,), step=0.2, factor=4)
    with contextlib.closing(case.start(tmp_path)) as job:
        job.wait_for("Finding: ", hosts=["algo-2"])
        job.stop("algo-1")
        job.wait()
        first, again = findings_of(job)
        assert first == again and case.is_named_in(first, job)
        assert first in train_report(job.path("algo-1", "output")).stdout


@pytest.mark.every_python
@pytest.mark.parametrize("profile", [True, False])
def test_sampling_can_be_turned_off_and_leaves_the_collector_as_it_was(solo, profile):
    """The report of a job that is 5 s old is written well after the first request for samples."""
    script = """
        import gc, json, os, sys, time
        calls, frames = [], sys._current_frames
        sys._current_frames = lambda: calls.append(1) or frames()
        def age():
            with open(os.environ["SM_OUTPUT_DIR"] + "/trainlaunch/algo-1.json") as file:
                report = json.load(file)
            return report["end"] - report["start"]
        gc.disable()
        while not (os.path.exists(os.environ["SM_OUTPUT_DIR"] + "/trainlaunch/algo-1.json") and age() > 5):
            time.sleep(0.05)
        print(json.dumps([bool(calls), gc.isenabled()]))
    """
    assert solo({"t.py": script}, settings(profile=profile)).run().printed() == [profile, False]


STUCK = """
    import ctypes, os, time
    def read_shard(): {}
    def wait_for_peer(): time.sleep(600)
    print("underway")
    read_shard() if os.environ["RANK"] == "1" else wait_for_peer()
"""
HOLDS_THE_GIL = "ctypes.PyDLL(None).sleep(600)"


def test_the_notice_of_silence_comes_once_and_a_stop_keeps_its_places(cluster):
    files = {"t.py": STUCK.format("time.sleep(600)")}
    job = cluster(files, settings(distribution="direct", quiet_notice=4), hosts=3).start()
    job.wait_for("No output for", hosts=["algo-2"])
    job.stop("algo-3")
    places = r"rank 1 on algo-1 (was )?in read_shard \(t.py:2\); 2 ranks (were )?in (sleep|wait_for_peer) "
    assert re.search(places, job.fails())
    (notice,) = re.findall("No output for 4 s: (.*)", job.logs)
    assert re.match(places + ".* set sagemaker_launcher_hang_timeout", notice)
    text = train_report(job.path("algo-1", "output")).stdout
    assert re.search(r"\nAt .*: No output for 4 s: " + places, text) and "t.py:2 in read_" in text


def test_a_collective_is_named_though_it_is_not_the_first_call_on_its_line(cluster):
    files = {"t.py": "from time import sleep as allreduce\nloss = float(allreduce(600))"}
    job = cluster(files, settings(hang_timeout=3), hosts=1).start()
    assert "algo-1 in allreduce (t.py:2)" in job.fails()


def test_a_rank_that_holds_the_gil_is_named_and_not_disturbed(cluster):
    files = {"t.py": STUCK.format(HOLDS_THE_GIL)}
    job = cluster(files, settings(distribution="direct", quiet_notice=4), hosts=3).start()
    job.wait_for("No output for", hosts=["algo-2"])
    assert "s: rank 1 on algo-1 in a call that holds the GIL (no stack); 2 ranks in " in job.logs
    # Any signal would have ended that sleep.
    assert job.find("algo-1", lambda process: "t.py" in process.cmdline())


LIBRARY = {
    "site-packages/nagging.py": """
        import sys, threading, time
        def nag():
            while True:
                time.sleep(0.3)
                sys.stderr.write(time.strftime("[%H:%M:%S: W stall.cc] Missing ranks: 1\\n"))
        threading.Thread(target=nag, daemon=True).start()
    """
}


def with_library(cluster, script):
    variables = {"PYTHONPATH": "/opt/ml/code/site-packages"}
    return cluster({"t.py": script, **LIBRARY}, settings(hang_timeout=4), variables, 1).start()


def test_a_repeated_complaint_is_no_progress_and_is_quoted(cluster):
    reason = with_library(cluster, "import nagging, time; time.sleep(600)").fails()
    assert reason.startswith("algo-1: no output for 4 s (hang_timeout): algo-1 in sleep (t.py:1)")
    assert re.search(r'A library on algo-1 only repeats ".*Missing ranks: 1"', reason)


@pytest.mark.parametrize(
    "script",
    [
        "import time\nfor _ in range(30): print('warning: retry'); time.sleep(0.3)",
        "import nagging, time\nfor _ in range(30): print('step done'); time.sleep(0.3)",
        "import threading, time\n"
        "def work():\n  for _ in range(30): print('Warning: clipped'); time.sleep(0.3)\n"
        "thread = threading.Thread(target=work); thread.start(); thread.join()",
        "import nagging, os\nos.system('for n in $(seq 30); do echo error: 0; sleep 0.3; done')",
        "import concurrent.futures as f, logging, time\npool = f.ThreadPoolExecutor()\n"
        "for _ in range(30): pool.submit(logging.warning, 'overflow'); time.sleep(0.3)",
    ],
    ids=["the main thread", "beside a complaint", "a thread", "another program", "a pool"],
)
def test_a_script_that_prints_the_same_line_at_each_step_is_not_ended(cluster, script):
    with_library(cluster, script).succeeds()


def test_nor_is_a_program_that_does_so_beside_an_idle_python(cluster):
    loop = "for n in $(seq 30); do echo error: 0; sleep 0.3; done"
    files = {"run.sh": f"python monitor.py & {loop}", "monitor.py": "import time; time.sleep(600)"}
    cluster(files, settings(hang_timeout=4), hosts=1).start().succeeds()
