"""`train local`, in namespaces and on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from harness import EXAMPLES, PATIENCE, Output, write_files
from local_run import LocalRun
from training import assert_trains_locally

RESUMABLE = (
    *(EXAMPLES / "train_resumable.py", "--hosts", 2, "--distribution", "mpi"),
    *("--channel", f"train={EXAMPLES}/data"),
)
SAVER = "import signal, sys; signal.signal(15, lambda *_: sys.exit(0)); print('underway'); __import__('time').sleep(200)"


def test_the_demo_as_ourselves(tmp_path):
    run = assert_trains_locally(
        tmp_path, "train_mpi.py", "mpi", "--processes-per-host", 2, workers=4, user=None
    )
    assert re.search(r"algo-1 +succeeded +[\d.]+ s\nalgo-2 +succeeded", run.text)
    assert f"The model is in {tmp_path}/out/model: model.json" in run.text


def test_mpi(tmp_path, user, mpi):
    two_each = "--processes-per-host", 2
    run = assert_trains_locally(
        tmp_path, "train_mpi.py", "mpi", *two_each, workers=4, user=user, variables=mpi
    )
    assert "algo-2 | [1,mpirank:3,algo-2]<stdout>:worker 3" in run.text
    assert ("cannot make namespaces here" in run.text) == (user == "confined")


def test_smdataparallel(tmp_path, user):
    assert_trains_locally(tmp_path, "train_mpi.py", "smdataparallel", user=user)


@pytest.mark.every_python
def test_leader(tmp_path, user):
    assert_trains_locally(tmp_path, "launch_mpirun.sh", "leader", user=user)


@pytest.mark.parametrize("distribution", ["none", "direct", "mpi"])
def test_each_host_has_its_own_folders_and_variables(tmp_path, user, distribution):
    script = """
        import os, pathlib, trainlaunch
        env = trainlaunch.Environment.load()
        assert env.model_dir == os.environ["SM_MODEL_DIR"] and os.getcwd() == env.code_dir
        assert env.current_host == os.environ["SM_CURRENT_HOST"] == os.environ["CURRENT_HOST"]
        for name in (env.current_host, "same"):
            pathlib.Path(env.model_dir, name).write_text(env.current_host)
        pathlib.Path("litter").touch()
    """
    write_files(tmp_path, {"code/t.py": script})
    run = LocalRun(
        tmp_path, "code/t.py", "--hosts", 2, "--distribution", distribution, user=user
    ).wait()
    assert run.status == 0, run.text
    assert sorted(os.listdir(run.output / "model")) == ["algo-1", "algo-2", "same"]
    assert "Warning: same was saved by algo-1 and algo-2" in run.text
    assert os.listdir(tmp_path / "code") == ["t.py"]


def test_without_what_macos_lacks(tmp_path):
    """A stand-in for macOS: the calls that only Linux has are taken away."""
    missing = """
        import os, signal, socket
        del os.waitid, os.sched_getaffinity, os.sched_setaffinity, os.ST_NOEXEC
        del signal.sigtimedwait, socket.SO_PEERCRED, socket.MSG_CMSG_CLOEXEC, socket.MSG_NOSIGNAL
    """
    write_files(tmp_path, {"site/sitecustomize.py": missing})
    variables = {"PYTHONPATH": str(tmp_path / "site")}
    assert_trains_locally(tmp_path, "train_mpi.py", "mpi", user="confined", variables=variables)


def test_two_runs_at_once_on_loopback(tmp_path):
    write_files(tmp_path, {"t.py": SAVER})
    options = "--hosts", 2, "--distribution", "leader", "--isolation", "loopback"
    runs = [LocalRun(tmp_path, "t.py", *options, output=name).wait_for("underway") for name in "ab"]
    for run in runs:
        run.process.terminate()
    assert [run.wait().status for run in runs] == [0, 0]


def test_arguments_channels_and_an_output_inside_the_source(tmp_path):
    script = """
        import json, os, socket, sys
        channel = os.environ["SM_CHANNEL_TEST"]
        seen = [sys.argv, sorted(os.listdir()), os.listdir(channel), os.access(channel + "/a.csv", os.W_OK)]
        print("RECORD", json.dumps([*seen, socket.gethostname(), os.environ["SM_MODEL_DIR"]]))
    """
    write_files(tmp_path, {"bin/t.py": script, "a.csv": ""})
    paths = "--source-dir", ".", "--channel", "test=a.csv"
    run = LocalRun(tmp_path, "bin/t.py", *paths, "--", "--lr", "-1", "--name=a b").wait()
    arguments = ["bin/t.py", "--lr", "-1", "--name", "a b"]
    seen = json.loads(re.search("RECORD (.*)", run.text)[1])
    assert seen == [arguments, ["bin"], ["a.csv"], False, "algo-1", "/opt/ml/model"]


@pytest.mark.parametrize("entry", ["t.py", "run.sh"], ids=["by us", "by the script"])
def test_installs_are_for_the_hosts_alone(tmp_path, user, entry):
    setup = "import setuptools; setuptools.setup(name='only_here', py_modules=['only_here'], package_dir={'': 'lib'})"
    files = {"t.py": "import only_here", "lib/only_here.py": "print('imported')", "setup.py": setup}
    write_files(tmp_path / "code", {**files, "run.sh": "pip install -q . && python t.py"})
    before = sorted((tmp_path / "code").rglob("*"))
    run = LocalRun(tmp_path, f"code/{entry}", "--hosts", 2, user=user).wait()
    assert (run.status, run.text.count("imported")) == (0, 2), run.text
    assert subprocess.run(
        [sys.executable, "-c", "import only_here"], capture_output=True
    ).returncode
    assert sorted((tmp_path / "code").rglob("*")) == before


def test_one_hosts_failure_stops_the_others(tmp_path, user):
    script = "import os, time\ntime.sleep(200 * (os.environ['SM_CURRENT_HOST'] == 'algo-1'))\nraise SystemExit(9)"
    write_files(tmp_path, {"t.py": script})
    run = LocalRun(tmp_path, "t.py", "--hosts", 2, user=user).wait()
    assert run.status == 9
    assert "The job failed: algo-2: t.py exited with status 9" in run.text
    assert re.search("algo-2 +failed, status 9", run.text)


def test_in_a_terminal_hosts_have_colours_and_ctrl_c_is_a_stop(tmp_path, user):
    write_files(tmp_path, {"t.py": SAVER})
    keyboard, terminal = os.openpty()
    attach = {"preexec_fn": lambda: os.close(os.open(os.ttyname(0), os.O_RDWR))}
    streams = {"stdin": terminal, "stdout": terminal}
    run = LocalRun(tmp_path, "t.py", "--hosts", 2, user=user, **streams, **attach)
    os.close(terminal)
    run.out = Output(os.fdopen(os.dup(keyboard)))
    run.wait_for("underway", 2)
    os.write(keyboard, b"\x1c")
    run.wait_for("Stack of process", 2)
    os.write(keyboard, b"\x03")
    run.wait()
    os.close(keyboard)
    assert "\x1b[33malgo-2 |\x1b[0m underway" in run.text
    assert "The job was stopped cleanly" in run.text
    assert run.status == 0


@pytest.mark.parametrize("distribution", ["mpi", "leader"])
def test_nothing_is_left_even_after_sigkill(tmp_path, user, distribution):
    script = (
        "import subprocess; subprocess.Popen(['sleep', '200'], start_new_session=True); " + SAVER
    )
    write_files(tmp_path, {"t.py": script})
    run = LocalRun(tmp_path, "t.py", "--hosts", 2, "--distribution", distribution, user=user)
    run.wait_for("underway", 1 + (distribution == "mpi"))
    family = psutil.Process(run.process.pid).children(recursive=True)
    assert "sleep" in [process.name() for process in family]
    private = {p.cmdline()[-1] for p in family if "trainlaunch.tools.local.keeper" in p.cmdline()}
    run.process.kill()
    run.wait()
    _, alive = psutil.wait_procs(family, PATIENCE)
    # A namespace ends with its last process.
    assert (alive, list(filter(os.path.exists, private))) == ([], [])


@pytest.mark.parametrize(
    "rehearsal", [("--stop-after", 6), ("--kill-host", "algo-2@6")], ids=["stop", "kill"]
)
def test_a_rehearsed_interruption_and_the_run_that_resumes(tmp_path, user, rehearsal):
    """The first run would take ten times the rehearsal's seconds."""
    first = LocalRun(tmp_path, *RESUMABLE, *rehearsal, "--", "--step-seconds", 3, user=user).wait()
    assert "saved {" not in first.text
    if rehearsal[0] == "--kill-host":
        assert first.status == 137
        assert re.search(r"algo-1 +failed.*\nalgo-2 +killed", first.text)
        assert "lost this host" in (first.output / "algo-1/output/failure").read_text()
    else:
        assert "Stopping the job (--stop-after)" in first.text
    steps = re.findall(r"saved step (\d+)", first.text) or ["0"]
    quickly = "--", "--step-seconds", 0
    second = assert_trains_locally(tmp_path, "train_resumable.py", "mpi", *quickly, user=user)
    assert f"starting at step {steps[-1]}" in second.text
    assert (second.output / "earlier/1/algo-2").is_dir()


def test_checkpoints_in_a_folder_of_their_own(tmp_path, user):
    options = *RESUMABLE, "--checkpoints", "kept"
    first = LocalRun(tmp_path, *options, user=user, output="a").wait_for("saved step 1")
    first.process.send_signal(signal.SIGINT)
    assert f"--checkpoints {tmp_path}/kept" in first.wait().text
    last = re.findall(r"saved step (\d+)", first.text)[-1]
    second = LocalRun(tmp_path, *options, "--", "--step-seconds", 0, user=user, output="b").wait()
    assert (second.status, f"starting at step {last}\n" in second.text) == (0, True)


def test_a_restart_and_a_hang(tmp_path, user):
    restart = "--set", "max_restarts=1", "--", "--fail-at", 5, "--step-seconds", 0
    run = assert_trains_locally(tmp_path, "train_resumable.py", "mpi", *restart, user=user)
    assert re.search("starting at step [34]", run.text)
    watched = (
        "--hosts",
        2,
        "--distribution",
        "mpi",
        "--processes-per-host",
        2,
        "--set",
        "hang_timeout=8",
    )
    run = LocalRun(tmp_path, EXAMPLES / "train_stuck.py", *watched, user=user).wait()
    places = "rank 1 on algo-1 in download_dataset (train_stuck.py:9); 3 ranks in barrier (train_stuck.py:15)"
    assert f"The job failed: algo-1: no output for 8 s (hang_timeout): {places}" in run.text


def test_a_dry_run_shows_every_host_and_leaves_nothing(tmp_path, user):
    write_files(
        tmp_path,
        {"code/t.py": "open('/opt/ml/checkpoints/ran', 'w')", "code/requirements.txt": "absent"},
    )
    options = "--hosts", 2, "--distribution", "direct", "--dry-run", "--json"
    run = LocalRun(tmp_path, "code/t.py", *options, user=user, stderr=subprocess.DEVNULL).wait()
    leader, follower = json.loads(run.text)
    assert (leader["role"], follower["role"]) == ("leader", "follower")
    assert [command["role"] for command in follower["commands"]] == ["step", "task"]
    assert follower["commands"][1]["variables"]["MASTER_PORT"] == str(
        leader["ports"]["MASTER_PORT"]
    )
    assert not run.output.exists()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["none.py"], "The entry point none.py is not in"),
        (["t.py", "--channel", "train"], "must be NAME=PATH"),
        (["t.py", "--channel", "train=none"], "of the channel train does not exist"),
        (["t.py", "--output", "."], "is not empty"),
        (["t.py", "--epochs", "3"], "after a lone --"),
        (["t.py", "--hosts", "0"], "not a whole number"),
        (["t.py", "--set", "hang-timeot=1"], "Did you mean hang_timeout"),
        (["t.py", "--kill-host", "algo-2@1"], "--kill-host names algo-2"),
        (["t.py", "--kill-host", "algo-1"], "is not NAME@SECONDS"),
        (["t.py", "--isolation", "namespaces"], "Use --isolation loopback"),
        (["job.json"], "To replay a job, run: train local --job job.json"),
        (["job"], "job is JSON, not a program"),
        ([], "give a SCRIPT to run, or a --job to replay"),
    ],
)
def test_mistakes(tmp_path, arguments, message):
    write_files(tmp_path, {"t.py": "", "job.json": "{}", "job": '{\n "TrainingJobName": "a"}'})
    run = LocalRun(tmp_path, *arguments, user="confined").wait()
    assert run.status != 0
    assert message in run.text


def test_a_breakpoint_on_one_host(tmp_path, user):
    write_files(
        tmp_path, {"t.py": "answer = 6 * 7\nbreakpoint()\npass", "keys": "p answer + 1000\nc\n"}
    )
    with open(tmp_path / "keys") as keys:
        run = LocalRun(tmp_path, "t.py", user=user, stdin=keys).wait()
    assert (run.status, "1042" in run.text) == (0, True)


def test_only_a_second_ctrl_c_kills_even_during_a_rehearsed_stop(tmp_path, user):
    script = "import signal, time\nsignal.signal(15, lambda *_: print('saving'))\nprint('ready')\ntime.sleep(200)"
    (tmp_path / "code").mkdir()
    (tmp_path / "code/t.py").write_text(script)
    run = LocalRun(tmp_path, "code/t.py", "--stop-on", "^ready", user=user).wait_for("saving")
    run.process.send_signal(signal.SIGINT)
    run.wait_for("Ctrl-C again kills it")
    # One that follows within half a second is taken for the first one's echo.
    time.sleep(0.6)
    run.process.send_signal(signal.SIGINT)
    assert run.wait().status == 137
    assert "The job failed: algo-1 was killed (a second Ctrl-C)" in run.text
    assert "unshare" not in run.text.partition("saving")[2]
