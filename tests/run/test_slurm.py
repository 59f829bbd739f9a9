"""`train run` on a real Slurm with two nodes. The jobs that need PyTorch are beside its tests."""

import re
import shlex
import signal

import pytest

from harness import EXAMPLES, TRAIN, mpi_variables, poll, write_files
from running import DATA, LOOP, assert_model, records, saved_steps
from slurm import USER

SRUN = "srun", "--nodes=2", "--ntasks-per-node=1"
DIRECT = "--distribution", "direct"
MPI_JOB = EXAMPLES / "train_mpi.py", "--distribution", "mpi", *DATA
NO_MUNGE = {"bin/munge": "#!/bin/sh\nexit 1"}


def submit(slurm, *words, options=(), srun="srun", **how):
    """A batch script as most people write it: a shell that waits for srun."""
    line = shlex.join(["train", "run", *map(str, words)])
    return slurm.sbatch(f"{srun} {line}", "--nodes=2", "--ntasks-per-node=1", *options, **how)


def srun(slurm, *words, options=(), **how):
    client = slurm.start(*SRUN, *options, "train", "run", *words, **how)
    return client.wait(), client.output.text


def assert_saved(slurm, job, checkpoints, ranks=2):
    job.output.wait_for("has saved", ranks)
    steps = saved_steps(slurm.directory / checkpoints)
    assert steps == [steps[0]] * ranks, job.output.text


def assert_nothing_is_left(slurm):
    def left():
        return [process for node in slurm.nodes for process in slurm.processes(node)]

    poll(lambda: not left(), lambda: f"left: {left()}")


def test_mpi_trains_on_every_shard_with_no_setting(slurm, mpi):
    words = *MPI_JOB, "--processes-per-host", 2, "--output", "out"
    status, log = srun(slurm, *words, variables=mpi, user=USER)
    assert status == 0, log
    assert_model(slurm.directory / "out", 4)
    assert_nothing_is_left(slurm)


def test_a_scripts_own_mpirun_stays_inside_the_step(slurm):
    line = f'mpirun --hostfile "$SM_HOSTFILE" python {EXAMPLES}/train_mpi.py'
    status, log = srun(
        slurm, "--command", line, "--distribution", "leader", *DATA, "--output", "out"
    )
    assert status == 0, log
    assert_model(slurm.directory / "out", 2)


def test_a_rank_sees_the_nodes_and_its_cpus_and_none_of_the_tasks_numbers(slurm):
    script = """
        import json, os, trainlaunch
        env = trainlaunch.Environment.load()
        names = "SM_HOSTS", "SM_NUM_CPUS", "SLURM_PROCID", "SLURM_NTASKS", "NCCL_IB_DISABLE"
        print("RECORD", json.dumps([env.current_host, env.platform, *map(os.environ.get, names)]))
    """
    write_files(slurm.directory, {"t.py": script})
    status, log = srun(slurm, "t.py", *DIRECT, options=["--cpus-per-task=1"])
    assert status == 0, log
    rest = ["slurm", '["node1","node2"]', "1", None, None, None]
    assert sorted(records(log)) == [["node1", *rest], ["node2", *rest]]


@pytest.mark.parametrize(
    ("distribution", "start_method"), [("direct", "fork"), ("direct", "spawn"), ("mpi", "fork")]
)
def test_a_cancelled_job_saves_with_the_help_of_its_workers(slurm, distribution, start_method):
    shape = "--distribution", distribution, "--processes-per-host", 2
    job = submit(slurm, LOOP, *shape, "--checkpoints", "ckpt", "--", "stop", start_method)
    job.output.wait_for("underway", 4)
    slurm.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    assert_saved(slurm, job, "ckpt", 4)
    # KillWait is 8 s.
    assert "has 5 s to save" in job.output.text
    assert job.output.text.count("Exit status: 143") == 2
    assert job.show()["Restarts"] == "0"
    assert_nothing_is_left(slurm)


def test_wrappers_and_filters_outlive_the_checkpoint(slurm):
    line = f"set -o pipefail; timeout 500 python {LOOP} | tee log-$RANK"
    job = submit(slurm, "--command", line, *DIRECT, "--checkpoints", "ckpt")
    job.output.wait_for("underway", 2)
    slurm.run("scancel", job.id)
    job.wait()
    assert_saved(slurm, job, "ckpt")
    assert "rank 1 has saved" in (slurm.directory / "log-1").read_text()


def test_a_script_that_does_not_save_is_ended_at_once(slurm):
    job = submit(slurm, "--command", "echo underway; sleep 200; echo went on", *DIRECT)
    job.output.wait_for("underway\n", 2)
    slurm.run("scancel", job.id)
    job.wait()
    assert job.output.text.count("does not handle the stop") == 2, job.output.text
    assert "went on\n" not in job.output.text


@pytest.mark.parametrize(
    "slurm", [{"grace_time": 0}, {"grace_time": 60}], indirect=True, ids=["at once", "with grace"]
)
def test_a_preempted_job_saves_and_resumes(slurm, request):
    job = submit(slurm, LOOP, *DIRECT)
    job.output.wait_for("underway", 2)
    slurm.sbatch("true", "--partition=urgent", "--nodes=2", "--exclusive")
    assert job.wait() == "COMPLETED", job.output.text
    assert job.output.text.count("resumes from step") == 2
    grace = int(re.search(r"has (\d+) s to save", job.output.text)[1])
    assert (30 < grace < 70) == ("with grace" in request.node.name)


def test_the_time_limit_and_the_warning_before_it(slurm):
    """Both in one test, because Slurm looks at its clock only twice a minute."""
    limited = submit(slurm, LOOP, *DIRECT, "--checkpoints", "ckpt", options=["--time=1"])
    warned = submit(slurm, LOOP, *DIRECT, options=["--time=2", "--signal=USR1@100"])
    assert warned.wait() == "COMPLETED", warned.output.text
    assert warned.output.text.count("resumes from step") == 2
    assert int(re.search(r"has (\d+) s to save", warned.output.text)[1]) > 30
    assert limited.wait() == "TIMEOUT"
    assert_saved(slurm, limited, "ckpt")


@pytest.mark.parametrize("name", ["USR2", "28"])
def test_requeues_are_bounded(slurm, name):
    words = LOOP, *DIRECT, "--set", "max_requeues=1", "--", "forever"
    job = submit(slurm, *words, options=["--comment=my sweep"])
    for run in (1, 2):
        job.output.wait_for("underway", 2 * run)
        slurm.run("scancel", f"--signal={name}", job.id)
        job.output.wait_for("has saved", 2 * run)
    assert job.wait() == "FAILED"
    assert "not requeued: it has been 1 time (max_requeues)" in job.output.text
    assert job.show()["Comment"].startswith("my sweep | trainlaunch: stopped by SIG")


def test_a_job_that_is_cancelled_while_it_saves_is_not_requeued(slurm):
    line = "trap 'echo saving; until [ -e go ]; do sleep 0.05; done; exit' TERM; echo underway; sleep 200 & wait"
    job = submit(slurm, "--command", line.replace("sleep 200", "tail -f /dev/null"), *DIRECT)
    job.output.wait_for("underway\n", 2)
    slurm.run("scancel", "--signal=USR1", job.id)
    job.output.wait_for("saving\n", 2)
    slurm.run("scancel", job.id)
    (slurm.directory / "go").touch()
    assert job.wait() == "CANCELLED"
    assert job.show()["Restarts"] == "0"


def test_a_warning_to_one_task_of_an_array_touches_no_other(slurm):
    job = submit(slurm, LOOP, *DIRECT, options=["--array=0-1", "--output=log-%a"])
    logs = [slurm.directory / f"log-{task}" for task in (0, 1)]

    def wait_for(log, text):
        poll(lambda: log.exists() and log.read_text().count(text) == 2, lambda: f"no {text!r}")

    for log in logs:
        wait_for(log, "underway")
    # The last task has the array's own id.
    slurm.run("scancel", "--signal=USR1", f"{job.id}_1")
    wait_for(logs[1], "resumes from step")
    assert "Stopping" not in logs[0].read_text()
    assert "Comment" not in slurm.run("scontrol", "show", "job", f"{job.id}_0")


@pytest.mark.parametrize("slow", [0, 1])
def test_a_requeue_waits_for_a_slower_step(slurm, slow):
    script = """
        import os, signal, sys, time
        def save(*_):
            while sys.argv[1] == "slow" and not os.path.exists("go"):
                time.sleep(0.05)
            sys.exit(print("has saved"))
        if "SLURM_RESTART_COUNT" not in os.environ:
            # The usual way on Slurm, with no handler for SIGTERM.
            signal.signal(signal.SIGUSR1, save)
            print("underway", flush=True)
            open("first", "w").close()
            time.sleep(200)
    """
    write_files(slurm.directory, {"t.py": script})
    first, second = (
        f"srun --overlap train run t.py --distribution direct -- {'slow' if n == slow else 'quick'}"
        for n in (0, 1)
    )
    text = f"{first} &\nuntil [ -e first ]; do sleep 0.05; done\n{second}\nwait"
    job = slurm.sbatch(text, "--nodes=2", "--ntasks-per-node=1")
    job.output.wait_for("underway", 4)
    slurm.run("scancel", "--signal=USR1", job.id)
    # The quick step ends if the later one will requeue, and else waits.
    job.output.wait_for(*(["Exit status: 138", 2] if slow else ["Waiting for the job's other"]))
    assert (job.state, job.show()["Restarts"]) == ("RUNNING", "0")
    (slurm.directory / "go").touch()
    assert job.wait() == "COMPLETED"
    assert (job.show()["Restarts"], job.output.text.count("has saved")) == ("1", 4), job.output.text


def test_a_second_step_does_not_resume_from_the_first_by_mistake(slurm):
    line = "srun train run --distribution direct --command 'touch $SM_CHECKPOINT_DIR/state'"
    job = slurm.sbatch(f"{line} && {line} --env SEED=2 && SEED=3 {line}", "--nodes=2")
    assert job.wait() == "FAILED"
    assert job.output.text.count("The job succeeded") == 4
    assert "An earlier run has left checkpoints" in job.show()["Comment"]


def test_mpi_in_a_step_with_no_variables(slurm):
    job = slurm.start(*SRUN, "--export=NONE", TRAIN, "run", *MPI_JOB, "--output", "out")
    assert job.wait() == 0, job.output.text


def test_sighup_is_logged_and_harms_no_process(slurm):
    job = submit(slurm, LOOP, *DIRECT, "--checkpoints", "ckpt")
    job.output.wait_for("underway", 2)
    slurm.run("scancel", "--signal=HUP", job.id)
    job.output.wait_for("Ignoring SIGHUP", 2)
    slurm.run("scancel", "--signal=TERM", job.id)
    assert job.wait() == "FAILED"
    assert job.show()["ExitCode"] == "143:0"
    assert_saved(slurm, job, "ckpt")


def test_a_ranks_failure_ends_the_job_with_its_cause_in_the_comment(slurm):
    job = submit(slurm, LOOP, *DIRECT, "--", "fail", user=USER)
    assert job.wait() == "FAILED"
    shown = job.show()
    assert shown["ExitCode"] == "1:0"
    assert shown["Comment"].startswith("trainlaunch: node2 rank 1: ValueError: the loss is not")
    assert_nothing_is_left(slurm)


def test_the_next_node_speaks_for_a_lost_leader(slurm):
    job = submit(slurm, LOOP, *DIRECT)
    job.output.wait_for("underway", 2)
    # The rest of the node's job dies with the task.
    (task,) = (
        p
        for p in slurm.processes("node1")
        if p.parent().name() == "slurmstepd" and p.name() == "train"
    )
    task.send_signal(signal.SIGKILL)
    assert job.wait() == "FAILED"
    assert job.show()["Comment"].startswith("trainlaunch: node1: lost this host")
    assert "node2: task 1: Exited with exit code 175" in job.output.text


def test_two_jobs_at_once_and_one_is_cancelled(slurm):
    (slurm.directory / "train-output").mkdir()
    (slurm.directory / "train-output").chmod(0o777)
    jobs = [submit(slurm, LOOP, "--distribution", "mpi", user=user) for user in (USER, None)]
    for job in jobs:
        job.output.wait_for("underway", 2)
    slurm.run("scancel", jobs[0].id)
    jobs[0].wait()
    status, log = srun(slurm, *MPI_JOB, "--output", "out")
    assert status == 0, log
    assert_model(slurm.directory / "out", 2)
    assert "Stopping" not in jobs[1].output.text
    slurm.run("scancel", jobs[1].id)
    for job in jobs:
        (folder,) = slurm.directory.glob(f"train-output/{job.id}-loop-*")
        assert_saved(slurm, job, folder / "checkpoints")


def test_without_munge_a_private_file_holds_the_secret(slurm):
    write_files(slurm.directory, NO_MUNGE)
    path = f"{slurm.directory}/bin:{mpi_variables('mpich')['PATH']}"
    variables = {**mpi_variables("mpich"), "PATH": path}
    status, log = srun(slurm, *MPI_JOB, "--output", "out", variables=variables)
    assert status == 0, log
    assert not list(slurm.directory.glob("out/.secret*"))
    status, log = srun(slurm, *MPI_JOB, "--output", "/tmp/own", variables=variables)
    assert status == 1, log
    assert "node2: this host cannot prove that it is the job's" in log
    assert "node2: the leader's proof is of no use: this host does not share /tmp/own" in log


def test_another_users_launcher_cannot_join(slurm):
    """It says that it is the job's second task, and calls before that does."""
    second = 'if [ $SLURM_NODEID = 1 ]; then env > variables; until [ -e go ]; do sleep 0.05; done; fi; exec "$@"'
    job = submit(slurm, *MPI_JOB, "--output", "out", srun=f"srun sh -c {shlex.quote(second)} -")
    job.output.wait_for("it leads")
    file = slurm.directory / "variables"
    poll(lambda: file.exists() and file.stat().st_size, lambda: "the second task has not started")
    stolen = dict(re.findall(r"(?m)^(SLURM\w+)=(.*)", file.read_text()))
    other = slurm.start("train", "run", *MPI_JOB, variables=stolen, user=USER, host="node2")
    assert other.wait() == 1
    assert "unmunge does not accept it" in other.output.text
    (slurm.directory / "go").touch()
    assert job.wait() == "COMPLETED", job.output.text
    assert_model(slurm.directory / "out", 2)


def test_half_the_signs_are_refused(slurm):
    job = submit(slurm, "true", srun="")
    assert job.wait() == "FAILED"
    assert "Put `srun --ntasks-per-node=1` before it" in job.show()["Comment"]
    status, log = srun(slurm, "true", *DIRECT, options=["--ntasks-per-node=2"])
    assert status == 1
    assert "srun has started 4 tasks on 2 nodes" in log


def test_a_shell_above_train_is_warned_of(slurm):
    status = slurm.start(*SRUN, "sh", "-c", "train run true --distribution none; true")
    assert status.wait() == 0
    assert "sh stands between srun and train" in status.output.text
    assert "stands between" not in srun(slurm, "true", *DIRECT)[1]


def test_without_the_shield_a_script_that_is_quick_to_end_is_still_requeued(slurm):
    script = """
        import os, signal, time
        if not os.environ.get("SLURM_RESTART_COUNT"):
            signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
            print("underway", flush=True)
            time.sleep(200)
    """
    write_files(slurm.directory, {"t.py": script})
    job = submit(slurm, "t.py", *DIRECT, "--set", "watch=false")
    job.output.wait_for("underway", 2)
    slurm.run("scancel", "--signal=USR1", job.id)
    assert job.wait() == "COMPLETED"
    assert job.show()["Restarts"] == "1", job.output.text
    assert "Slurm's signals will reach every process" in job.output.text
