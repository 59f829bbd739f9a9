"""Scripts with no distribution that start their own ranks, with the frameworks' own launchers."""

import pytest

from harness import SCRIPTS, TRAIN, settings

TRAINER = {"torch_trainer.py": SCRIPTS / "torch_trainer.py"}
PLACE = "rank=$([ $SM_CURRENT_HOST = algo-1 ] && echo 0 || echo 1)\n"
LAUNCHERS = {
    "torchrun": "torchrun --nnodes 2 --node-rank $rank --master-addr algo-1 --master-port 7000",
    "accelerate": "accelerate launch --multi_gpu --num_machines 2 --num_processes 2 "
    "--machine_rank $rank --main_process_ip algo-1 --main_process_port 7000",
}


def on_two_hosts(cluster, launcher, given, trainer=TRAINER):
    script = f'{PLACE}{LAUNCHERS[launcher]} {next(iter(trainer))} "$@"'
    return cluster({"launch.sh": script, **trainer, **TRAINER}, given).start()


@pytest.mark.parametrize(
    "launcher", ["torchrun", pytest.param("accelerate", marks=pytest.mark.smoke)]
)
def test_both_hosts_give_the_culprits_error(cluster, launcher):
    job = on_two_hosts(cluster, launcher, {"then": "raise"})
    assert job.fails().startswith("algo-2 rank 1: ValueError: the loss is not a number")
    assert "distribution" not in job.logs


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_stop_on_one_host_saves_both(cluster, launcher):
    job = on_two_hosts(cluster, launcher, {})
    job.wait_for("underway")
    job.stop("algo-2")
    job.succeeds()
    saved = [
        path.read_text() for host in job.names for path in job.path(host, "checkpoints").iterdir()
    ]
    assert saved == ["1", "1"]


def test_both_hosts_restart_together(cluster):
    script = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1 and os.environ["SM_RESTART_COUNT"] == "0": raise KeyError("once")
        dist.barrier()
        print("RECORD", os.environ["SM_RESTART_COUNT"], flush=True)
        os._exit(0)
    """
    job = on_two_hosts(cluster, "torchrun", settings(max_restarts=1), {"t.py": script})
    assert job.succeeds().records() == [1, 1]


TORCHRUN = "torchrun --nproc-per-node 2 --local-addr 127.0.0.1 --master-port 7000 t.py"


def test_a_ranks_monitor_that_raises_and_does_not_exit_is_left_alone(cluster):
    script = """
        import subprocess, time
        monitor = subprocess.Popen(["python", "monitor.py"])
        time.sleep(8)
        assert monitor.poll() is None
    """
    monitor = "import threading, time; threading.Thread(target=time.sleep, args=[200]).start(); 1/0"
    files = {"run.sh": TORCHRUN, "t.py": script, "monitor.py": monitor}
    cluster(files, settings(stop_grace=0), hosts=1).start().succeeds()


def test_a_driver_that_ignores_torchruns_status_hides_no_crash(cluster):
    driver = f"import subprocess\nrun = subprocess.Popen({TORCHRUN.split()})\nrun.wait()"
    script = (
        "import os, time; time.sleep(200 * (os.environ['RANK'] == '0')); raise KeyError('label')"
    )
    reason = cluster({"main.py": driver, "t.py": script}, hosts=1).start().fails()
    assert reason.startswith("algo-1 rank 1: KeyError: 'label'"), reason


def test_a_stop_arrives_after_many_children_have_failed_in_a_large_code_folder(cluster):
    script = """
        import os, signal, subprocess, sys
        signal.signal(15, lambda *_: os.write(1, b"saved\\n") and sys.exit())
        for n in range(15_000): os.mkdir(f"{os.environ['RANK']}-{n}")
        for n in range(400): subprocess.run(["python", "-c", f"import absent_{n}"], stderr=subprocess.DEVNULL)
        print("underway")
        while True: signal.pause()
    """
    job = cluster({"run.sh": TORCHRUN, "t.py": script}, hosts=1).start()
    job.wait_for("underway", 2)
    job.stop("algo-1")
    assert job.succeeds().count("saved\n") == 2
    crashes = job.report("algo-1")["tolerated_crashes"]
    assert (len(crashes), sum(crash["count"] for crash in crashes)) == (101, 800)


FABRIC = """
    import os, signal, sys, time, lightning, torch
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    stops = []
    signal.signal(15, lambda *_: stops.append(1))
    print("underway")
    if "--fail" in sys.argv and fabric.global_rank: raise KeyError("label")
    while not fabric.all_reduce(torch.tensor(float(len(stops))), reduce_op="min"): time.sleep(0.05)
    open(f"/opt/ml/checkpoints/{fabric.global_rank}", "w").write(str(len(stops)))
    fabric.barrier()
    os._exit(0)
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def test_both_ranks_of_lightning_fabric_save(cluster):
    job = cluster({"t.py": FABRIC}, {}, LOOPBACK, hosts=1).start()
    job.wait_for("underway", 2)
    job.stop("algo-1")
    job.succeeds()
    assert [path.read_text() for path in job.path("algo-1", "checkpoints").iterdir()] == ["1", "1"]


def test_the_rank_that_lightning_has_started_is_blamed(cluster):
    reason = cluster({"t.py": FABRIC}, {"fail": 1}, LOOPBACK, hosts=1).start().fails()
    assert reason.startswith("algo-1 rank 1: KeyError: 'label'"), reason


def test_a_rank_is_killed_for_memory_under_the_deepspeed_command(limited, solo):
    script = "import os, time\nhoard = b'x' * (int(os.environ['RANK']) * 4 << 30)\ntime.sleep(200)"
    command = "deepspeed --num_accelerators 2 --master_addr 127.0.0.1 t.py"
    job = solo({"run.sh": command, "t.py": script})
    job.run({"DS_ACCELERATOR": "cpu"}, [*limited("memory", 1500 << 20), TRAIN])
    cause = "algo-1 rank 1: t.py ran out of memory: the kernel killed it (SIGKILL)"
    assert (job.status, job.failure[: len(cause)]) == (137, cause), job.err.text
