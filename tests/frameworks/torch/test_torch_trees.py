"""PyTorch behind the wrappers and launchers that people really use."""

import re

import pytest

from harness import SCRIPTS

TRAINER = {"torch_trainer.py": SCRIPTS / "torch_trainer.py"}
DIRECT = {"sagemaker_launcher_distribution": "direct"}
PYTHON = 'python torch_trainer.py "$@"'
TORCHRUN = (
    'torchrun --nproc-per-node 2 --local-addr 127.0.0.1 --master-port 7000 torch_trainer.py "$@"'
)
ACROSS_HOSTS = (
    "exec torchrun --nnodes 2 --node-rank $NODE_RANK --master-addr $MASTER_ADDR "
    '--master-port $MASTER_PORT torch_trainer.py "$@"'
)
STUB = "import subprocess, sys; subprocess.run([sys.executable, 'torch_trainer.py', *sys.argv[1:]], check=True)"


def started(cluster, entry, given, hosts=1):
    files = {"run.sh": entry, "stub.py": STUB, **TRAINER}
    return cluster(files, given, {"GLOO_SOCKET_IFNAME": "eth0"}, hosts).start()


@pytest.mark.parametrize(
    "entry, given, ranks",
    [
        (f"exec {PYTHON}", {}, 1),
        (f"{PYTHON} | perl -pe '$|=1'", {}, 1),
        ('exec python stub.py "$@"', {}, 1),
        (f"exec {PYTHON}", {"spawn": 2}, 2),
        (f"exec {PYTHON}", {"spawn": 2, "then": "save-from-import"}, 2),
        (f"exec {TORCHRUN}", {"seconds": 33}, 2),
    ],
    ids=["exec", "no exec", "stub", "mp.spawn", "mp.spawn, handler on import", "torchrun"],
)
def test_a_stop_reaches_every_rank_once_and_spares_its_loader(cluster, entry, given, ranks):
    job = started(cluster, entry, given)
    job.wait_for("underway", ranks)
    job.stop("algo-1")
    job.succeeds()
    assert [path.read_text() for path in job.path("algo-1", "checkpoints").iterdir()] == [
        "1"
    ] * ranks


@pytest.mark.parametrize("entry, ranks", [(PYTHON, 1), (TORCHRUN, 2)], ids=["alone", "torchrun"])
def test_with_no_handler_but_pytorchs_own_the_job_ends_with_143(cluster, entry, ranks):
    job = started(cluster, f"exec {entry}", {"then": "nothing"})
    job.wait_for("underway", ranks)
    job.stop("algo-1")
    assert job.wait() == {"algo-1": 143}, job.logs
    assert job.fails().startswith("algo-1: run.sh was stopped by SIGTERM before it finished")


@pytest.mark.parametrize(
    "entry, given, cause, frame",
    [
        (PYTHON, {"then": "bad-sample"}, "algo-1: KeyError: 'no such label'", "in read_sample"),
        (
            PYTHON,
            {"then": "raise", "spawn": 2},
            "algo-1 rank 1: ValueError: the loss is not",
            "in step",
        ),
        (
            PYTHON,
            {"then": "bad-sample", "spawn": 2},
            "algo-1 rank 1: KeyError: 'no such",
            "in read_sample",
        ),
        (TORCHRUN, {"then": "raise"}, "algo-1 rank 1: ValueError: the loss is not", "in step"),
        (
            TORCHRUN,
            {"then": "segfault"},
            "algo-1 rank 1: torch_trainer.py was killed by SIGSEGV in step",
            "in step",
        ),
    ],
    ids=["loader", "mp.spawn", "a loader under mp.spawn", "torchrun", "a segfault under torchrun"],
)
def test_the_reason_is_the_innermost_error_with_the_users_frame(
    cluster, entry, given, cause, frame
):
    reason = started(cluster, entry, given).fails()
    assert reason.startswith(cause), reason
    assert (frame in reason, "^^" in reason) == (True, False), reason


def test_under_mp_spawn_a_victim_that_exits_first_does_not_win(cluster):
    script = """
        import os, time, torch.multiprocessing as mp
        def work(rank):
            if rank:
                mp.util.Finalize(None, time.sleep, [200], exitpriority=0)
                raise KeyError("the real cause")
            while not any(name.startswith("pytorch-errorfile") for name in os.listdir(os.environ["TMPDIR"])):
                time.sleep(0.05)
            raise RuntimeError("Connection closed by peer")
        if __name__ == "__main__":
            import multiprocessing.util
            mp.util = multiprocessing.util
            mp.start_processes(work, nprocs=2, start_method="fork")
    """
    assert (
        cluster({"t.py": script}, hosts=1)
        .start()
        .fails()
        .startswith("algo-1 rank 1: KeyError: 'the real")
    )


def test_torchrun_in_a_shell_on_each_host_blames_the_culprit(cluster):
    reason = started(cluster, ACROSS_HOSTS, {**DIRECT, "then": "raise"}, hosts=2).fails()
    assert reason.startswith("algo-1 rank 1: ValueError: the loss is not a number"), reason


def test_a_rank_that_exits_0_early_is_named(cluster):
    reason = cluster(TRAINER, {**DIRECT, "then": "leave"}).start().fails()
    assert reason.startswith(
        "algo-1 rank 1: torch_trainer.py exited with status 0 while the others"
    )


@pytest.mark.parametrize("own", [False, True], ids=["ours", "the script's"])
def test_after_torchruns_restart_the_last_attempt_gives_the_cause(cluster, own):
    script = "import os\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': raise ValueError\nos.abort()"
    files = {"run.sh": "torchrun --max-restarts 1 --master-port 7000 t.py"} if own else {}
    given = {
        "sagemaker_torch_distributed_enabled": not own,
        "sagemaker_launcher_torchrun_options": "--max-restarts 1",
    }
    reason = cluster({**files, "t.py": script}, given, hosts=1).start().fails()
    assert reason.startswith("algo-1 rank 0: ")
    assert "was killed by SIGABRT in <module> (t.py:3)" in reason.splitlines()[0], reason


TORCH = {
    "sagemaker_launcher_distribution": "torch_distributed",
    "sagemaker_launcher_rank_tags": True,
}


@pytest.mark.parametrize(
    "entry, given, hosts",
    [
        (f"exec {PYTHON}", TORCH, 2),
        (ACROSS_HOSTS, DIRECT, 2),
        (f"exec {PYTHON}", {"spawn": 2}, 1),
    ],
    ids=["torchrun", "the script's torchrun", "mp.spawn"],
)
def test_a_collective_that_times_out_names_the_stuck_rank(cluster, entry, given, hosts):
    job = started(cluster, entry, {**given, "then": "stuck"}, hosts)
    reason = job.fails()
    assert "Timed out" in reason.splitlines()[0], reason
    assert "\nAt that moment, rank 1 on algo-1 was in read_from_nfs (torch_trainer.py:" in reason
    assert "Stack of rank 1" in job.outputs["algo-1"].text
    assert ("[rank 0] " in job.logs) == (given is TORCH)


def test_a_stuck_loaders_worker_is_shown_under_its_rank(cluster):
    job = cluster(TRAINER, {**DIRECT, "then": "stuck-loader"}).start()
    assert re.search(
        r"rank 1 on algo-1 was in train .*, and its data loader's worker in read_from_nfs",
        job.fails(),
    )
    (group,) = job.report("algo-1")["attempts"][0]["stacks"][0]["groups"]
    assert group["members"] == ["rank 1"]
    assert re.search(r"A worker process of it:\n.* in _worker_loop\n", group["stack"]), group
    assert group["stack"] in job.outputs["algo-1"].text
