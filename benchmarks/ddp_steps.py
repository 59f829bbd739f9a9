"""Steps a second of a DDP job with data loaders, with the log's rules on, against no launcher."""

import re
import statistics
import sys
from functools import partial

from timing import LEADER, started_job
from harness import TRAIN
from relay import RULES

ROUNDS = 9
SCRIPT = """
    import os, time, torch
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    layers = [torch.nn.Linear(512, 512) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    data = torch.utils.data.TensorDataset(torch.randn(300, 512, 512))
    for step, (batch,) in enumerate(torch.utils.data.DataLoader(data, num_workers=2)):
        if step == 20:
            began = time.monotonic()
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss={loss.item():.4f}", flush=True)
    print("rate", (step + 1 - 20) / (time.monotonic() - began), flush=True)
"""


def rate(command):
    with started_job({"t.py": SCRIPT}, RULES, 2, command, {"GLOO_SOCKET_IFNAME": "eth0"}) as job:
        job.wait_for("rate ")
        return float(re.search(r"rate ([\d.]+)", job.outputs[LEADER].text)[1])


def by_hand(host):
    variables = f"RANK={int(host != LEADER)} WORLD_SIZE=2 MASTER_ADDR={LEADER} MASTER_PORT=7777"
    return ["env", *variables.split(), sys.executable, "t.py"]


if __name__ == "__main__":
    ways = {
        "trainlaunch": partial(rate, lambda host: [TRAIN]),
        "no launcher": partial(rate, by_hand),
    }
    rates = {name: [] for name in ways}
    for number in range(ROUNDS):
        for name in sorted(ways, reverse=number % 2 == 1):
            rates[name].append(ways[name]())
    for name, values in rates.items():
        spread = f"{min(values):.2f} to {max(values):.2f}"
        print(f"DDP, {name}: {statistics.median(values):.2f} steps/s ({spread})")
    ours, floor = map(statistics.median, rates.values())
    print(f"DDP, trainlaunch against no launcher: {100 * (ours / floor - 1):+.1f}%")
