"""What must not harm, change or end a job that is doing well."""

import os
import resource
import signal
import socket
import threading

import psutil
import pytest

from harness import TRAIN, Output

pytestmark = pytest.mark.every_python

DIRECT = {"sagemaker_launcher_distribution": "direct"}
WAIT = "import os, time\nwhile not os.path.exists(os.environ['SM_OUTPUT_DIR'] + '/enough'): time.sleep(0.02)\n"
STUCK = "import threading, time; threading.Thread(target=time.sleep, args=[200]).start()\n"


def finish(job):
    (job.base / "output/enough").touch()
    return job.wait()


def launcher_of(job):
    return psutil.Process(job.process.pid).children()[0]


@pytest.mark.parametrize(
    "entry",
    [
        {"run.sh": "python monitor.py & python t.py"},
        {"main.py": "import subprocess; subprocess.Popen(['python', 'monitor.py']); import t"},
    ],
    ids=["shell", "python"],
)
def test_a_helper_that_has_raised_and_is_stuck_is_for_the_script_to_judge(cluster, entry):
    """The trainer works for longer than a stuck rank would be given."""
    files = {**entry, "monitor.py": STUCK + "1/0", "t.py": "import time; time.sleep(6)"}
    job = cluster(files, {**DIRECT, "sagemaker_launcher_stop_grace": 0}).start()
    assert "had failed: ZeroDivisionError" in job.succeeds().logs


def test_a_finished_script_that_does_not_exit_is_explained(solo):
    script = f"import threading\ndef upload():\n    exec({WAIT!r})\nthreading.Thread(target=upload).start()"
    job = solo({"t.py": script}).start()
    job.err.wait_for("t.py has finished, but has not exited after 10 s: Python waits for every")
    assert "Threads are in <module> (<string>:2)" in job.err.text
    assert finish(job).status == 0


def test_a_blocked_log_is_no_hang(solo):
    unread, pipe = os.pipe()
    script = """
        import threading, time
        threading.Timer(5, lambda: open("waited", "w")).start()
        for _ in range(100): print("x" * 10000)
    """
    job = solo({"t.py": script}, {"sagemaker_launcher_hang_timeout": 2}).start(stdout=pipe)
    os.close(pipe)
    while not (job.base / "code/waited").exists() and job.process.poll() is None:
        threading.Event().wait(0.05)
    Output(os.fdopen(unread))
    assert job.wait().status == 0, job.err.text


def test_a_pause_of_all_hosts_is_no_hang(cluster):
    script = "import os, time\nwhile not os.path.exists('/opt/ml/enough'): print('step'); time.sleep(0.5)"
    job = cluster({"t.py": script}, {**DIRECT, "sagemaker_launcher_hang_timeout": 4}).start()
    job.wait_for("step\n")
    for number, seconds in ((signal.SIGSTOP, 6), (signal.SIGCONT, 0)):
        for host in job.names:
            job.signal_all(host, number)
        threading.Event().wait(seconds)
    job.wait_for("step\n", job.outputs["algo-1"].text.count("step\n") + 4)
    for host in job.names:
        job.path(host, "enough").touch()
    assert "Stack" not in job.succeeds().logs


def test_stacks_on_request_harm_no_script(solo):
    """Threads start and end all the time, and a call that any signal would end is waiting."""
    script = """
        import signal, threading
        def churn():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            while True:
                thread = threading.Thread(target=lambda: sum(range(100))); thread.start(); thread.join()
        for _ in range(4): threading.Thread(target=churn, daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: print("stopped"))
        print("underway")
        signal.pause()
        print("woken")
    """
    job = solo({"t.py": script}).start()
    job.out.wait_for("underway")
    for count in range(1, 41):
        job.process.send_signal(signal.SIGQUIT)
        job.err.wait_for("Stacks: algo-1 in pause", count)
    job.process.terminate()
    assert (job.wait().status, job.out.text) == (0, "underway\nstopped\nwoken\n")


@pytest.mark.parametrize("fork", ["", "os.fork() or os.pause()"], ids=["alone", "with a fork"])
def test_no_stack_lands_in_a_file_that_has_taken_our_descriptor(solo, fork):
    script = f"""
        import os, signal
        os.pause = signal.pause
        {fork}
        os.closerange(3, 1000)
        files = [open(f"{{os.environ['SM_MODEL_DIR']}}/{{n}}", "w") for n in range(10)]
        print("underway")
        exec({WAIT!r})
        1/0
    """
    job = solo({"t.py": script}).start()
    job.out.wait_for("underway")
    job.process.send_signal(signal.SIGQUIT)
    job.err.wait_for("Stacks: ")
    assert finish(job).failure.startswith("algo-1: ZeroDivisionError")
    assert [path.stat().st_size for path in (job.base / "model").iterdir()] == [0] * 10


@pytest.mark.parametrize(
    "ending", ["raise KeyError('label')", "print('underway', file=sys.stderr); signal.pause()"]
)
def test_a_reader_that_stalls_around_the_end_loses_nothing(solo, ending):
    unread, pipe = os.pipe()
    script = f"""
        import signal, sys
        def save(*_):
            for _ in range(3000): print("y" * 99)
            print("saved", file=sys.stderr)
            sys.exit()
        signal.signal(15, save)
        for _ in range(1000): print("x" * 99)
        {ending}
    """
    job = solo({"t.py": script}).start(stdout=pipe)
    os.close(pipe)
    if "pause" in ending:
        job.err.wait_for("underway")
        job.process.terminate()
    job.err.wait_for("saved" if "pause" in ending else "KeyError")
    threading.Event().wait(5)
    output = Output(os.fdopen(unread))
    output.join()
    assert output.text.count("\n") == (4000 if "pause" in ending else 1000)
    assert "lost" not in job.wait().err.text


def test_output_that_nobody_reads_is_given_up_and_that_is_logged(solo):
    unread, pipe = os.pipe()
    job = solo({"t.py": "print('x' * 100_000); 1/0"}).start(stdout=pipe).wait()
    os.close(pipe)
    os.close(unread)
    assert "warning: Nobody is reading the log. Up to " in job.err.text
    assert job.failure.startswith("algo-1: ZeroDivisionError")


@pytest.mark.parametrize("seconds", [3, 200])
def test_a_slow_excepthook_gets_its_time_and_the_traceback_shows(cluster, seconds):
    script = f"""
        import os, sys, time
        sys.excepthook = lambda *_: (time.sleep({seconds}), print("reported"))
        time.sleep(200 * int(os.environ["RANK"]))
        raise KeyError("label")
    """
    job = cluster({"t.py": script}, DIRECT).start()
    assert job.fails().startswith("algo-2 rank 0: KeyError: 'label'")
    log = job.outputs["algo-2"].text
    assert "t.py\", line 4, in <module>\nKeyError: 'label'" in log
    assert ("reported\n" in log) == (seconds == 3)


def test_many_ranks_under_a_low_limit_on_descriptors(solo):
    script = 'echo "$(ulimit -n)"; touch started-$RANK; until [ -e started-127 ]; do sleep 1; done'
    job = solo({"run.sh": script}, {**DIRECT, "sagemaker_mpi_num_of_processes_per_host": 128})
    job.run(argv=["sh", "-c", 'ulimit -Sn 512; exec "$0"', TRAIN])
    assert (job.status, job.out.text) == (0, "512\n" * 128), job.err.text


def test_a_failed_accept_does_not_close_the_control_socket(solo):
    files = {"run.sh": "echo underway; python -S wait.py; python t.py", "wait.py": WAIT}
    job = solo({**files, "t.py": "import sys; sys.excepthook = lambda *_: None; 1/0"}).start()
    job.out.wait_for("underway")
    launcher = launcher_of(job)
    address = launcher.children()[0].environ()["TRAINLAUNCH_JOB"]
    limits = launcher.rlimit(resource.RLIMIT_NOFILE)
    launcher.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect("\0" + address)
        threading.Event().wait(0.3)
    launcher.rlimit(resource.RLIMIT_NOFILE, limits)
    assert finish(job).failure.startswith("algo-1: ZeroDivisionError")


def test_a_pythons_name_and_command_line_are_unchanged(solo):
    script = "python server.py a & until [ -e up ]; do sleep 0.02; done; cat /proc/$!/comm /proc/$!/cmdline"
    job = solo({"run.sh": script, "server.py": "import time; open('up', 'w'); time.sleep(200)"})
    assert job.run().out.text == "python\npython\0server.py\0a\0"


def test_a_restart_waits_for_a_helper_with_its_own_session_and_environment(cluster):
    script = """
        import os, socket, subprocess
        held = socket.create_server(("127.0.0.1", 9000))
        subprocess.run("sleep 200 &", shell=True, pass_fds=[held.fileno()], start_new_session=True, env={})
        raise SystemExit(os.environ["SM_RESTART_COUNT"] == "0")
    """
    cluster({"t.py": script}, {"sagemaker_launcher_max_restarts": 1}, hosts=1).start().succeeds()


def test_the_script_judges_generated_code_that_raises_and_does_not_exit(cluster):
    script = """
        import subprocess
        try: subprocess.run(["python", "generated.py"], timeout=6)
        except subprocess.TimeoutExpired: print("judged by the script")
    """
    files = {"t.py": script, "generated.py": STUCK + "1/0"}
    job = cluster(files, {**DIRECT, "sagemaker_launcher_stop_grace": 0}).start().succeeds()
    assert job.count("judged by the script") == 2


@pytest.mark.parametrize(
    "entry",
    [
        {"run.sh": "python trial.py || echo"},
        {"sweep.py": "import os; print(os.system('python trial.py'))"},
    ],
    ids=["shell", "python"],
)
def test_a_trial_that_imports_mpi4py_and_raises_keeps_its_slow_exit_handler(solo, entry):
    trial = """
        import atexit, time
        from mpi4py import MPI
        atexit.register(lambda: time.sleep(5) or print("uploaded"))
        1/0
    """
    job = solo({**entry, "trial.py": trial}, {"sagemaker_launcher_stop_grace": 0}).run()
    assert (job.status, job.out.text.split()[0]) == (0, "uploaded"), job.err.text


def test_the_shell_judges_a_helper_whose_pool_is_still_at_work(cluster):
    helper = """
        import concurrent.futures, sys, time
        concurrent.futures.ThreadPoolExecutor().submit(lambda: time.sleep(5) or print("finished"))
        sys.exit(1)
    """
    files = {"run.sh": "python h.py || echo skip", "h.py": helper}
    job = cluster(files, {**DIRECT, "sagemaker_launcher_stop_grace": 0}).start().succeeds()
    assert job.count("finished\nskip\n") == 2


def test_a_helper_that_fails_interrupts_nobody_for_stacks(cluster):
    """The thread that answers for stacks would have to wake."""
    script = """
        import os, subprocess, time
        def wakings():
            (watcher,) = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            return [line for line in open(f"/proc/self/task/{watcher}/status") if line.startswith("volun")]
        time.sleep(0.5)
        before = wakings()
        for _ in range(5): subprocess.run(["python", "-c", "1/0"])
        time.sleep(3)
        assert wakings() == before
    """
    cluster({"t.py": script}, {**DIRECT, "sagemaker_launcher_profile": False}).start().succeeds()
