"""From a crash on 4 hosts, until every rank of the next attempt has printed its first line."""

import re
from functools import partial

from timing import LEADER, medians, report, started_job
from harness import TRAIN, settings

HOSTS = 4
SCRIPT = """
    import os, time
    if os.path.exists("/opt/ml/began"):
        print(f"again at {time.time()}", flush=True)
        time.sleep(600)
    open("/opt/ml/began", "w")
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 2:
        time.sleep(1)
        print(f"failing at {time.time()}", flush=True)
        raise ValueError
    dist.barrier()
"""


def measure(command, given=None):
    with started_job(
        {"t.py": SCRIPT}, given, HOSTS, command, {"GLOO_SOCKET_IFNAME": "eth0"}
    ) as job:
        job.wait_for("again at")
        logs = "".join(output.text for output in job.outputs.values())
    again = map(float, re.findall(r"again at\D*([\d.]+)", logs))
    return max(again) - float(re.search(r"failing at\D*([\d.]+)", logs)[1])


def torchrun(backend, host):
    options = f"--nnodes {HOSTS} --max-restarts 3 --monitor-interval 0.1 --local-addr {host}"
    if backend == "c10d":
        options += f" --rdzv-backend c10d --rdzv-endpoint {LEADER}:7777 --rdzv-id job"
        options += f" --rdzv-conf is_host={int(host == LEADER)}"
    else:
        rank = {"algo-2": 0, "algo-1": 1}.get(host, int(host[-1]) - 1)
        options += f" --master-addr {LEADER} --master-port 7777 --node-rank {rank}"
    return ["torchrun", *options.split(), "t.py"]


def ours(distribution):
    given = settings(distribution=distribution, max_restarts=1)
    return partial(measure, lambda host: [TRAIN], given)


if __name__ == "__main__":
    contenders = {
        "trainlaunch": ours("torch_distributed"),
        "trainlaunch with direct": ours("direct"),
        "torchrun, c10d": partial(measure, partial(torchrun, "c10d")),
        "torchrun, static": partial(measure, partial(torchrun, "static")),
    }
    report(f"A restart on {HOSTS} hosts", medians(contenders, 3))
