"""A stop reaches whoever saves, once, however the script is wrapped. PyTorch has its own tests."""

import signal
import subprocess
import textwrap

import psutil
import pytest

from harness import TRAIN, write_files
from trainlaunch.system.processes import parents_first

pytestmark = pytest.mark.every_python

# Its loader is like PyTorch's: a daemonic fork with a handler that is set in C.
TRAINER = """
    import ctypes, multiprocessing, os, signal, sys, time
    def load(ready):
        libc = ctypes.CDLL(None)
        libc.signal(15, libc._exit)
        ready.set()
        time.sleep(200)
    context = multiprocessing.get_context("fork")
    ready, stops = context.Event(), []
    loader = context.Process(target=load, args=[ready], daemon=True)
    loader.start()
    ready.wait()
    if "careless" not in sys.argv:
        signal.signal(15, lambda *_: stops.append(1))
    print("underway")
    while not stops:
        time.sleep(0.02)
    time.sleep(1)
    print("saving")
    with open(os.environ["SM_MODEL_DIR"] + "/saved" + os.environ.get("RANK", ""), "w") as file:
        print(len(stops), loader.is_alive(), file=file)
    print("saved")
"""
STUBS = {
    "system.py": "import os, sys; sys.exit(bool(os.system('python t.py ' + os.environ['HOW'])))",
    "run.py": "import os, subprocess; subprocess.run(['python', 't.py', os.environ['HOW']], check=True)",
    "pump.py": """
        import os, subprocess, sys
        with subprocess.Popen(["python", "t.py", os.environ["HOW"]], stdout=subprocess.PIPE) as trainer:
            for line in trainer.stdout:
                os.write(1, line)
        sys.exit(trainer.returncode)
    """,
    "filter.py": "import signal, sys\nsignal.signal(15, lambda *_: sys.exit())\nfor line in sys.stdin: print(line, end='')",
}
WRAPPERS = {
    "exec python t.py $HOW": 0,
    "python t.py $HOW; echo next": 0,
    "exec python system.py": 0,
    "exec python run.py": 0,
    "exec python pump.py": 0,
    "exec timeout 200 python t.py $HOW": 0,
    "exec bash -c 'python t.py $HOW | while read line; do echo $line; done'": 0,
    "python t.py $HOW | perl -pe '$|=1' | python filter.py": 0,
    "mkfifo log; cat log & exec python t.py $HOW > log": 0,
    "exec bash -c 'exec > >(tee log); exec python t.py $HOW'": 0,
    "cat /dev/null | python t.py $HOW": 0,
    "exec 3>&1; said=$(python t.py $HOW | tee /dev/fd/3)": 0,
    "set -e; trap 'kill $pid; wait $pid; exit $?' TERM; python t.py $HOW & pid=$!; wait $pid; echo next": 0,
    "trap 'wait $pid; exit 0' TERM; python t.py $HOW & pid=$!; wait $pid; echo next": 0,
    "exec bash -c 'trap true EXIT; python t.py $HOW & wait; echo next'": 0,
    "python t.py $HOW & pid=$!; tail -f /dev/null & wait $pid; echo next": 0,
    "(python t.py $HOW &); exec sleep 200": 143,
}


def stopped(solo, wrapper, how="", number=signal.SIGTERM):
    job = solo({"run.sh": wrapper, "t.py": TRAINER, **STUBS}).start({"HOW": how})
    job.out.wait_for("underway")
    job.process.send_signal(number)
    return job.wait()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_trainer_saves_once_with_its_loader_and_its_output_alive(solo, wrapper):
    job = stopped(solo, wrapper)
    assert (job.base / "model/saved").read_text() == "1 True\n", job.err.text
    assert (job.status, job.out.text) == (WRAPPERS[wrapper], "underway\nsaving\nsaved\n")


@pytest.mark.parametrize("wrapper", list(WRAPPERS)[:5])
def test_a_tree_in_which_nobody_handles_the_signal_ends_with_143(solo, wrapper):
    job = stopped(solo, wrapper, "careless")
    assert (job.status, job.failure.splitlines()[0]) == (
        143,
        "algo-1: run.sh was stopped by SIGTERM before it finished",
    )


@pytest.mark.parametrize("waiting", ["wait", "while [ ! -e told ]; do sleep 0.1; done"])
def test_a_trap_may_tell_the_trainer_in_its_own_way(solo, waiting):
    trainer = "import os, time\nprint('underway')\nwhile not os.path.exists('told'): time.sleep(0.02)\nprint('saved')"
    job = solo(
        {"run.sh": f"trap 'touch told' TERM; python t.py & {waiting}; wait", "t.py": trainer}
    )
    job.start().out.wait_for("underway")
    job.process.terminate()
    assert (job.wait().status, job.out.text) == (0, "underway\nsaved\n")


def test_an_exit_trap_is_no_reason_to_wait(solo):
    job = stopped(solo, "exec bash -c 'trap true EXIT; python t.py $HOW & wait'", "careless")
    assert job.failure.startswith("algo-1: run.sh was stopped by SIGTERM before it finished")


def test_a_stub_that_loops_over_runs_is_spared_only_once(solo):
    sweep = "import subprocess\nfor _ in range(99): subprocess.run(['python', 't.py'], check=True)"
    job = solo({"sweep.py": sweep, "t.py": TRAINER}).start()
    job.out.wait_for("underway")
    job.process.terminate()
    assert (job.wait().status, job.out.text.count("underway")) == (143, 2)


@pytest.mark.parametrize("action", ["None", "rank.terminate()"])
def test_a_rank_gets_the_stop_once_whether_or_not_its_parents_handler_passes_it_on(solo, action):
    parent = f"""
        import os, signal, subprocess
        signal.signal(15, lambda *_: {action})
        rank = subprocess.Popen(["python", "t.py"], env=dict(os.environ, RANK="1"))
        raise SystemExit(rank.wait())
    """
    job = solo({"main.py": parent, "t.py": TRAINER}).start()
    job.out.wait_for("underway")
    job.process.terminate()
    assert (job.wait().status, (job.base / "model/saved1").read_text()) == (0, "1 True\n")


@pytest.mark.parametrize("action", ["None", "trainer.terminate()"])
def test_so_does_the_program_behind_a_wrapper_with_a_handler(solo, action):
    wrapper = f"""
        import signal, subprocess
        signal.signal(15, lambda *_: {action})
        trainer = subprocess.Popen(["python", "t.py"])
        raise SystemExit(trainer.wait())
    """
    job = solo({"main.py": wrapper, "t.py": TRAINER}).start()
    job.out.wait_for("underway")
    job.process.terminate()
    assert (job.wait().status, (job.base / "model/saved").read_text()) == (0, "1 True\n")


def test_a_rank_0_that_has_started_rank_1_does_not_save_alone(solo):
    start = "import os, subprocess, sys\nif 'RANK' not in os.environ:\n"
    start += (
        "    rank = subprocess.Popen([sys.executable, __file__], env=dict(os.environ, RANK='1'))\n"
    )
    job = solo({"t.py": start + textwrap.dedent(TRAINER)}).start()
    job.out.wait_for("underway", 2)
    job.process.terminate()
    assert job.wait().status == 0
    assert [path.read_text() for path in (job.base / "model").iterdir()] == ["1 True\n"] * 2


def test_a_stop_arrives_when_no_thread_or_process_can_be_started(limited, solo):
    script = """
        import signal, sys, threading
        signal.signal(15, lambda *_: print("saved") or sys.exit())
        try:
            while True: threading.Thread(target=threading.Event().wait, daemon=True).start()
        except RuntimeError:
            print("underway")
        while True: signal.pause()
    """
    job = solo({"run.sh": "python t.py", "t.py": script})
    job.start(argv=[*limited("pids", 64), TRAIN]).out.wait_for("underway")
    job.process.terminate()
    assert (job.wait().status, job.out.text) == (0, "underway\nsaved\n"), job.err.text


def test_a_script_that_saves_on_keyboard_interrupt_keeps_its_loader(solo):
    script = """
        import multiprocessing, time
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        loader = context.Process(target=lambda: ready.set() or time.sleep(200), daemon=True)
        loader.start()
        ready.wait()
        try:
            print("underway"); time.sleep(200)
        except KeyboardInterrupt:
            time.sleep(0.5); print("saved", loader.is_alive())
    """
    job = solo({"t.py": script}).start()
    job.out.wait_for("underway")
    job.process.send_signal(signal.SIGINT)
    assert (job.wait().status, job.out.text) == (0, "underway\nsaved True\n")


@pytest.mark.parametrize("distribution", ["mpi", "direct", "leader"])
def test_behind_a_stub_under_a_distribution(cluster, distribution):
    files = {"run.py": STUBS["run.py"], "t.py": TRAINER}
    job = cluster(files, {"sagemaker_launcher_distribution": distribution}, {"HOW": ""}).start()
    hosts = job.order[:1] if distribution == "leader" else job.order
    job.wait_for("underway", hosts=hosts)
    job.stop("algo-1")
    job.succeeds()
    saved = [path.read_text() for host in hosts for path in job.path(host, "model").iterdir()]
    assert saved == ["1 True\n"] * len(hosts)


def test_a_stop_before_train_has_imported_anything_is_not_lost(cluster, tmp_path):
    """The kernel drops a signal for which PID 1 has no handler."""
    write_files(
        tmp_path, {"site/sitecustomize.py": "import os\nif os.getpid() == 1: os.kill(1, 15)"}
    )
    job = cluster({"t.py": "print('ran')"}, hosts=1)
    job.start(pid_1=True, variables={"PYTHONPATH": str(tmp_path / "site")})
    assert job.fails() == "algo-1: stopped by SIGTERM before the script had started"
    assert (job.wait(), "ran" in job.logs.split()) == ({"algo-1": 143}, False)


def test_a_parent_is_signalled_before_its_child():
    with subprocess.Popen(["sh", "-c", "echo ready; read line"], stdin=-1, stdout=-1) as child:
        ours, theirs = psutil.Process(), psutil.Process(child.pid)
        assert parents_first([theirs, ours]) == [ours, theirs]
    assert parents_first([theirs]) == [theirs]
