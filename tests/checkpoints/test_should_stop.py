"""trainlaunch.should_stop(), and what a script that ignores a stop is told."""

import signal
import subprocess
import sys

import pytest

from harness import settings

DIRECT = {**settings(distribution="direct"), "sagemaker_mpi_num_of_processes_per_host": 2}
LOOP = """
    import itertools, os, random, signal, threading, time, trainlaunch
    if "OMPI_COMM_WORLD_SIZE" in os.environ or "PMI_SIZE" in os.environ:
        from mpi4py import MPI
        work = MPI.COMM_WORLD.barrier
    else:
        work = lambda: time.sleep(random.random() / 100)
    def train():
        for step in itertools.count():
            work()
            if trainlaunch.should_stop():
                print("RECORD", step, flush=True)
                assert trainlaunch.should_stop()
                return
            if step == 3:
                print("underway\\n", end="", flush=True)
    if "HANDLER" in os.environ:
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"signalled\\n"))
    threading.Thread(target=train).start() if "THREAD" in os.environ else train()
"""


# As `accelerate launch` is with one process.
KILLER = {
    "site-packages/kills.py": """
        import signal, subprocess
        child = subprocess.Popen(["python", "t.py"], stderr=subprocess.PIPE)
        signal.signal(signal.SIGTERM, lambda *_: child.kill())
        child.stderr.read()
        exit(child.wait())
    """
}


def assert_agreed(job, ranks):
    job.start().wait_for("underway", ranks // 2)
    job.stop("algo-1")
    steps = job.succeeds().records()
    assert steps == steps[:1] * ranks, job.logs
    assert job.report("algo-1")["outcome"]["stopped"]
    assert job.count("The script has 110 s to save") == 2


def test_ranks_that_call_as_fast_as_they_can_stop_at_one_call(cluster, mpi):
    given = {**DIRECT, **settings(distribution="mpi")}
    assert_agreed(cluster({"t.py": LOOP}, given, mpi), 4)


@pytest.mark.quick
@pytest.mark.parametrize("how", ["PLAIN", "THREAD", "HANDLER"])
def test_so_do_ranks_with_no_collective_in_any_thread_and_beside_a_handler(cluster, how):
    job = cluster({"t.py": LOOP}, DIRECT, {how: "1"})
    assert_agreed(job, 4)
    assert job.count("signalled") == 4 * (how == "HANDLER")


@pytest.mark.parametrize(
    "wrapper",
    [
        "python t.py; echo went on",
        "trap 'kill $job' TERM; python t.py & job=$!; wait $job; wait $job",
        "python -m kills",
        "WORLD_SIZE=2 exec python t.py",
    ],
)
def test_behind_a_wrapper_and_with_no_distribution(cluster, wrapper):
    given = {} if "WORLD_SIZE" in wrapper else settings(distribution="direct")
    job = cluster(
        {"run.sh": f"#!/bin/bash\n{wrapper}", "t.py": LOOP, **KILLER},
        given,
        {"PYTHONPATH": "/opt/ml/code/site-packages"},
    )
    assert_agreed(job, 2)
    assert not job.count("went on")


def stopped_behind(solo, wrapper, script):
    job = solo({"run.sh": wrapper, "t.py": script}).start()
    job.out.wait_for("underway")
    job.process.terminate()
    return job.wait()


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize("waits", ["wait $job", "wait $job; wait $job", "wait"])
def test_a_trap_does_not_kill_a_thread_that_calls_it(solo, shell, waits):
    wrapper = f"#!/bin/{shell}\ntrap 'kill $job' TERM; python t.py & job=$!; {waits}"
    script = """
        import threading, time, trainlaunch
        def train():
            trainlaunch.should_stop()
            print("underway", flush=True)
            while not trainlaunch.should_stop():
                time.sleep(0.01)
            time.sleep(0.3)  # The save.
            print("saved")
        threading.Thread(target=train).start()
    """
    job = stopped_behind(solo, wrapper, script)
    assert (job.process.returncode, "saved" in job.out.text) == (0, True), job.err.text


@pytest.mark.parametrize(
    "later", ["threading.Thread(target=save).start()", "atexit.register(save)"]
)
def test_a_save_that_is_killed_after_the_programs_last_line_is_no_success(solo, later):
    script = f"""
        import atexit, os, signal, threading, time
        def save():
            if threading.current_thread() is not threading.main_thread():
                threading.main_thread().join()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(30)
        signal.signal(signal.SIGTERM, lambda *_: exit())
        try:
            print("underway", flush=True)
            time.sleep(200)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            {later}
    """
    wrapper = "#!/bin/bash\ntrap : TERM; python t.py & job=$!; wait $job; wait $job"
    assert stopped_behind(solo, wrapper, script).process.returncode == 143


def test_a_stop_that_a_wrapper_passes_on_while_python_shuts_down_does_no_harm(solo):
    script = """
        import time, trainlaunch
        class Slow:  # Python has dropped its handlers by the time that it frees this.
            def __del__(self, open=open):
                open("exiting", "w").close()
                open("passed").close()
        trainlaunch.should_stop()
        print("underway", flush=True)
        while not trainlaunch.should_stop():
            time.sleep(0.01)
        slow = Slow()
    """
    wrapper = """#!/bin/bash
        mkfifo exiting passed
        trap ': < exiting; kill $job; exec 3<> passed' TERM
        python t.py & job=$!; wait $job; wait $job; echo "status $?"
    """
    assert stopped_behind(solo, wrapper, script).out.text.splitlines()[-1] == "status 0"


def test_under_a_training_module(cluster):
    container = "from sagemaker_training import entry_point, runner\ndef main(): entry_point.run('/opt/ml/code', 't.py', [], runner_type=runner.MPIRunnerType)"
    variables = {"SAGEMAKER_TRAINING_MODULE": "container:main", "PYTHONPATH": "/opt/ml/code"}
    files = {"t.py": LOOP, "container.py": container}
    assert_agreed(cluster(files, {"sagemaker_mpi_enabled": True}, variables), 2)


def test_hosts_that_train_alone_do_not_wait_for_each_others_step(cluster):
    script = """
        import os, time, trainlaunch
        for _ in range(10**6 if os.environ["SM_CURRENT_HOST"] == "algo-1" else 1):
            trainlaunch.should_stop()
        print("underway")
        while not trainlaunch.should_stop():
            time.sleep(0.05)
    """
    job = cluster({"t.py": script}).start()
    job.wait_for("underway")
    job.stop("algo-2")
    job.succeeds()


def test_it_turns_true_when_the_leader_is_lost_during_the_stop(cluster):
    job = cluster({"t.py": LOOP}, DIRECT).start()
    job.wait_for("underway", 2)
    job.signal_all("algo-2", signal.SIGSTOP)
    job.stop("algo-1")
    job.wait_for("s to save", hosts=["algo-1"])
    job.kill("algo-2")
    job.fails("algo-1")
    assert len(job.records()) == 2 and len(set(job.records())) == 1


def test_a_sigterm_that_is_no_stop_of_the_job_still_kills(solo):
    script = "import os, trainlaunch; trainlaunch.should_stop(); os.kill(os.getpid(), 15); exit()"
    assert "was killed by SIGTERM" in solo({"t.py": script}).run().failure


def test_a_job_that_has_broken_its_rule_is_not_asked_to_save(solo):
    job = solo({"t.py": LOOP}, settings(fail_pattern="underway")).run()
    assert "matches fail_pattern" in job.failure and "RECORD" not in job.out.text


@pytest.mark.quick
def test_outside_a_job_it_is_the_signal():
    code = "import os; from trainlaunch import should_stop as s; print(s(), os.kill(os.getpid(), 15), s())"
    assert subprocess.check_output([sys.executable, "-c", code], env={}) == b"False None True\n"


@pytest.mark.quick
def test_a_script_with_no_handler_is_told_of_both_ways(solo):
    job = solo({"t.py": "import time; print('underway'); time.sleep(200)"}).start()
    job.out.wait_for("underway")
    job.process.terminate()
    said = job.wait().err.text
    assert "autosave to true" in said and "trainlaunch.should_stop()" in said
    assert "s to save" not in said
