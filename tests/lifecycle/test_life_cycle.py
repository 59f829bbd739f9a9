"""Signals, orphans and output, with `train` as PID 1 and as an ordinary process."""

import hashlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness import PATIENCE, TRAIN, Output, is_gone
from trainlaunch.system import processes

pytestmark = pytest.mark.every_python

SAVER = """
    import multiprocessing, signal, sys, time
    def save(number, _):
        time.sleep(1.5)
        print("saved on", signal.Signals(number).name, "loader alive:", loader.is_alive())
        sys.exit(0)
    loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=[200], daemon=True)
    loader.start()
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
    print("underway")
    time.sleep(200)
"""
SLEEPER = "import time; print('underway'); time.sleep(200)"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_as_pid_1_a_stop_reaches_the_script_and_not_its_loaders(cluster, number):
    job = cluster({"t.py": SAVER}, hosts=1).start(pid_1=True)
    job.wait_for("underway")
    job.stop("algo-1", number)
    job.stop("algo-1", number)
    assert job.succeeds().logs.count(f"saved on {number.name} loader alive: True") == 1


@pytest.mark.parametrize(
    "wrapper",
    [
        "python t.py\necho next",
        "exec python t.py",
        "python t.py 2>&1 | tee log",
        "setsid python t.py & wait",
        "trap : TERM; python t.py",
    ],
)
def test_a_stop_reaches_a_script_behind_a_shell(solo, wrapper):
    job = solo({"run.sh": wrapper, "t.py": SAVER}).start()
    job.out.wait_for("underway")
    job.process.terminate()
    assert job.wait().status == 0
    assert "saved on SIGTERM" in job.out.text
    assert "next" not in job.out.text


def test_a_script_that_does_not_handle_the_stop(solo):
    job = solo({"t.py": SLEEPER}).start()
    job.out.wait_for("underway")
    job.process.terminate()
    assert job.wait().status == 143
    assert job.failure.startswith("algo-1: t.py was stopped by SIGTERM")


@pytest.mark.parametrize("wrapper", [{}, {"run.sh": "python t.py; true"}], ids=["python", "shell"])
def test_a_script_that_outlasts_the_grace_is_killed(solo, wrapper):
    script = f"import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); {SLEEPER}"
    job = solo({**wrapper, "t.py": script}, {"sagemaker_launcher_stop_grace": 0.5}).start()
    job.out.wait_for("underway")
    job.process.terminate()
    assert job.wait().status == 137
    assert "killed 0.5 s after the stop (stop_grace)" in job.failure


def test_a_stop_ends_an_install(solo):
    files = {"t.py": "", "setup.py": SLEEPER}
    job = solo(files).start()
    job.out.wait_for("Preparing metadata")
    job.process.terminate()
    assert job.wait().status == 143
    assert job.failure == "algo-1: stopped by SIGTERM before the script had started"


def test_orphans_are_reaped_without_stealing_the_scripts_status(cluster):
    script = """
        import os, subprocess, sys, time
        orphans = subprocess.check_output("for n in 1 2 3; do (exit 9) & echo $!; done", shell=True)
        while any(os.path.exists(b"/proc/" + pid) for pid in orphans.split()):
            time.sleep(0.01)
        sys.exit(7)
    """
    assert cluster({"t.py": script}, hosts=1).start(pid_1=True).wait() == {"algo-1": 7}


def test_a_daemon_neither_holds_the_job_open_nor_outlives_it(solo):
    job = solo(
        {
            "run.sh": "(setsid env -i sh -c 'trap \"\" TERM; while :; do echo noise >&2; done' & echo $!)"
        }
    )
    assert is_gone(job.run().printed())


@pytest.mark.parametrize("victim", ["init", "launcher"])
def test_nothing_outlives_a_killed_launcher(solo, victim):
    job = solo({"t.py": SLEEPER}).start()
    job.out.wait_for("underway")
    launcher, script = psutil.Process(job.process.pid).children(recursive=True)
    (job.process if victim == "init" else launcher).kill()
    job.wait()
    if victim == "launcher":
        assert (job.status, job.failure) == (137, "algo-1: the launcher was killed by SIGKILL")
    else:
        # With init gone, nobody waits for the kernel to finish the script off.
        processes.wait_until_gone([script], PATIENCE)
    assert is_gone(script.pid)


@pytest.mark.parametrize("victim", ["init", "launcher"])
def test_nothing_outlives_a_killed_launcher_while_the_script_forks(solo, victim):
    script = """
        import os, time
        for number in range(300):
            if not os.fork():
                os.setsid()
                break
            if number == 5:
                print("underway")
        time.sleep(200)
    """
    job = solo({"t.py": script}).start()
    job.out.wait_for("underway")
    init = psutil.Process(job.process.pid)
    (init if victim == "init" else init.children()[0]).kill()
    job.wait()
    left = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("SAGEMAKER_BASE_DIR") == str(job.base)
    ]
    processes.wait_until_gone(left, PATIENCE)
    survivors = [process for process in left if not is_gone(process.pid)]
    processes.send_signal(survivors, signal.SIGKILL)
    assert survivors == []


def test_the_script_starts_with_ordinary_signals(solo):
    script = "grep -E 'Sig(Blk|Ign)' /proc/self/status"
    hostile = "import os, signal as s, sys; s.signal(s.SIGCHLD, s.SIG_IGN); s.signal(s.SIGINT, s.SIG_IGN); os.execv(sys.argv[1], sys.argv[1:])"
    job = solo({"run.sh": f"{script}; exit 7"}).run(argv=[sys.executable, "-c", hostile, TRAIN])
    blocked, ignored = (int(line.split()[1], 16) for line in job.out.text.splitlines())
    ours = sum(1 << n - 1 for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE))
    assert (job.status, blocked, ignored & ours) == (7, 0, 0)


def test_output_is_relayed_at_once_and_byte_for_byte(solo):
    script = """
        import os, random, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print(os.getpid(), end=" waits")
        signal.sigwait([signal.SIGUSR1])
        data = random.Random(1).getrandbits(8 << 22).to_bytes(1 << 22, "big")
        sys.stdout.buffer.write(data)
        print(__import__("hashlib").sha256(data).hexdigest(), file=sys.stderr)
    """
    job = solo({"t.py": script}).start()
    job.out.wait_for("waits")
    os.kill(int(job.out.text.split()[0]), signal.SIGUSR1)
    assert hashlib.sha256(job.wait().out.data.partition(b" waits")[2]).hexdigest() in job.err.text


def test_a_blocked_log_holds_the_script_back_but_not_a_stop(solo):
    """The script can fill only the pipes, so the launcher's memory is bounded."""
    script = """
        import os, select, signal, sys
        os.set_blocking(1, False)
        written = 0
        while select.select([], [1], [], 1)[1] and written < 1 << 26:
            written += os.write(1, b"x" * 4096)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if written < 1 << 20 else 1))
        print("blocked", file=sys.stderr)
        signal.pause()
    """
    unread, pipe = os.pipe()
    job = solo({"t.py": script}).start(stdout=pipe)
    job.err.wait_for("blocked")
    job.process.terminate()
    assert job.wait().status == 0
    os.close(unread)
    os.close(pipe)


def test_a_slow_reader_loses_nothing(solo):
    unread, pipe = os.pipe()
    script = "import sys; print('x' * 120_000); print('finished', file=sys.stderr)"
    job = solo({"t.py": script}).start(stdout=pipe)
    os.close(pipe)
    job.err.wait_for("finished")
    output = Output(os.fdopen(unread))
    output.join()
    assert (job.wait().status, len(output.data)) == (0, 120_001)


@pytest.mark.parametrize("redirection", [">&- 2>&- <&-", ">/dev/full 2>&1"])
def test_a_useless_log_does_not_change_the_result(solo, redirection):
    job = solo({"t.py": "print('x' * 200_000); raise SystemExit(6)"})
    assert job.run(argv=["sh", "-c", f'exec "$0" {redirection}', TRAIN]).status == 6


LOOK_AROUND = """
    import multiprocessing, pickle, sys
    class Mine:
        pass
    def square(n):
        return n * n
    if __name__ == "__main__":
        names = {k: type(v).__name__ for k, v in vars(sys.modules["__main__"]).items()}
        print(sorted(names.items()), __file__, __package__, __spec__ and __spec__.name, globals().get("__cached__"))
        print(sys.argv, sys.path, getattr(sys, "orig_argv", [])[-2:], sys.flags, pickle.dumps(Mine))
        print(__import__("os").environ["PYTHONPATH"], __import__("threading").enumerate()[1:], sys.excepthook)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(square, [3]))
        raise ValueError("the end")
"""


@pytest.mark.parametrize(
    "program, command",
    [
        ("sub/look.py", ["sub/look.py"]),
        ("sub.look", ["-m", "sub.look"]),
        ("run.sh", ["-O", "-W", "ignore", "sub/look.py"]),
        ("run.sh", ["-m", "sub.look"]),
        ("run.sh", ["-c", "import sys; print(sys.argv, sys.path, __name__)"]),
    ],
)
def test_watching_changes_nothing_that_a_script_sees(solo, program, command):
    wrapper = "python " + " ".join(f"'{word}'" for word in command) + ' "$@"'
    files = {"sub/look.py": LOOK_AROUND, "sub/__init__.py": "", "run.sh": wrapper}
    job = solo(
        files, {"sagemaker_program": program, "key": "a b", "sagemaker_container_log_level": 50}
    ).run()
    code = job.base / "code"
    bare = subprocess.run(
        [sys.executable, *command, "--key", "a b"],
        cwd=code,
        env=job.variables({"PYTHONPATH": str(code)}),
        capture_output=True,
        text=True,
    )
    assert "'--key', 'a b'" in bare.stdout
    assert (job.status, job.out.text, job.err.text) == (bare.returncode, bare.stdout, bare.stderr)


@pytest.mark.parametrize(
    "body, status, said",
    [
        (
            "subprocess.run([sys.executable, os.environ['SAVER']], check=True)",
            0,
            "saved on SIGTERM",
        ),
        (f"process.check_error(['true'], None, 1); {SLEEPER}", 143, "underway"),
    ],
    ids=["its own child", "its own process"],
)
def test_a_stop_reaches_a_training_modules_own_work(solo, body, status, said):
    imports = "import os, subprocess, sys\nfrom sagemaker_training import process\n"
    job = solo({"t.py": SAVER, "container.py": f"{imports}def main(): {body}"})
    code = job.base / "code"
    module = {"SAGEMAKER_TRAINING_MODULE": "container:main", "PYTHONPATH": str(code)}
    job.start({**module, "SAVER": str(code / "t.py")}).out.wait_for("underway")
    job.process.terminate()
    assert (job.wait().status, said in job.out.text) == (status, True)
