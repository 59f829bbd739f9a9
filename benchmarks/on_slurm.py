"""`train run` beside plain torchrun on a two-node Slurm: the start, a failure, and scancel."""

import re
import tempfile
import time
from functools import partial
from pathlib import Path

from timing import medians, report
from harness import write_files
from slurm import SlurmCluster

ROUNDS = 7
# The same script for all: a handler for SIGTERM, a vote on the step, and a data loader.
SCRIPT = """
    import os, signal, sys, time
    import torch, torch.distributed as dist

    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
    dist.init_process_group("gloo")
    loader = torch.utils.data.DataLoader(range(9999), num_workers=1, multiprocessing_context="fork")
    for step, batch in enumerate(loader):
        dist.all_reduce(votes := torch.tensor(len(stops)))
        if step == 0:
            print(f"first step at {time.time()}\\n", end="", flush=True)
        if step == 20 and sys.argv[1] == "fail" and dist.get_rank() == 1:
            print(f"failing at {time.time()}\\n", end="", flush=True)
            raise ValueError
        if votes or sys.argv[1] == "start":
            break
        time.sleep(0.05)
    # A large checkpoint takes at least this long.
    time.sleep(bool(votes))
    open(f"saved-{dist.get_rank()}", "w")
    dist.barrier()
    os._exit(0)
"""
OURS = "srun train run --distribution torch_distributed t.py"
TORCHRUN = (
    "torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr node1 --monitor-interval 0.1"
)
LINES = {
    "trainlaunch": f"{OURS} -- MODE",
    "trainlaunch with torchrun": f"{OURS} --set torchrun_options=--monitor-interval=0.1 -- MODE",
    "torchrun": f"srun --kill-on-bad-exit sh -c 'exec {TORCHRUN} t.py MODE'",
}


def submit(slurm, line, mode):
    for path in slurm.directory.glob("saved-*"):
        path.unlink()
    script = f"date +'began at %s.%N'\n{line.replace('MODE', mode)}"
    variables = {"GLOO_SOCKET_IFNAME": "eth0"}
    return slurm.sbatch(script, "--nodes=2", "--ntasks-per-node=1", variables=variables)


def moment(job, what):
    return max(map(float, re.findall(rf"{what} at ([\d.]+)", job.output.text)))


def until_first_step(slurm, line):
    job = submit(slurm, line, "start")
    # Asking Slurm again and again would take time from the job.
    while job.output.text.count("first step") < 2 and "rror" not in job.output.text:
        time.sleep(0.2)
    assert job.wait() == "COMPLETED", job.output.text
    return moment(job, "first step") - moment(job, "began")


def until_free(slurm, line):
    job = submit(slurm, line, "fail")
    assert job.wait() in ("FAILED", "CANCELLED"), job.output.text
    return time.time() - moment(job, "failing")


def saves(slurm, line):
    job = submit(slurm, line, "stop")
    job.output.wait_for("first step", 2)
    slurm.run("scancel", job.id)
    job.wait()
    return len(list(slurm.directory.glob("saved-*"))) == 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, SlurmCluster(directory, kill_wait=30) as slurm:
        write_files(Path(directory), {"t.py": SCRIPT})
        for title, measure in {
            "To the first step": until_first_step,
            "From an error until the nodes are free": until_free,
        }.items():
            contenders = {name: partial(measure, slurm, line) for name, line in LINES.items()}
            report(title, medians(contenders, ROUNDS))
        for name, line in LINES.items():
            saved = sum(saves(slurm, line) for _ in range(ROUNDS))
            print(f"Cancelled under {name}: saved in {saved} of {ROUNDS} rounds", flush=True)
