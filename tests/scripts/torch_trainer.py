"""A PyTorch trainer with a data loader, alone or as one of several ranks."""

import argparse
import ctypes
import datetime
import os
import signal
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

parser = argparse.ArgumentParser()
parser.add_argument("--then", default="save")
parser.add_argument("--spawn", type=int, default=0)
parser.add_argument("--seconds", type=float, default=1)
options = parser.parse_known_args()[0]
stops = []


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield self.read_sample()

    def read_sample(self):
        if options.then == "bad-sample" and is_culprit():
            raise KeyError("no such label")
        if options.then == "stuck-loader" and is_culprit():
            read_from_nfs()
        return 1


def read_from_nfs():
    time.sleep(200)


def is_culprit():
    return int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))


def note_stop(*_):
    stops.append(1)


def step(batch, group):
    if is_culprit() and options.then == "raise":
        raise ValueError("the loss is not a number")
    if is_culprit() and options.then == "segfault":
        ctypes.string_at(0)
    if is_culprit() and options.then == "leave":
        raise SystemExit
    if is_culprit() and options.then == "stuck":
        read_from_nfs()
    # Every rank must save at the same step.
    stopping = torch.tensor(len(stops))
    if dist.is_initialized():
        dist.all_reduce(stopping, dist.ReduceOp.MIN, group)
    return stopping.item()


def train(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(options.spawn))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="7000", GLOO_SOCKET_IFNAME="lo")
    if options.then == "save":
        signal.signal(signal.SIGTERM, note_stop)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    group = None
    if options.then.startswith("stuck"):
        # The ranks may have come up far apart.
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=4))
    loader = torch.utils.data.DataLoader(Samples(), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    step(next(batches), group)
    print("underway")
    try:
        while not step(next(batches), group):
            time.sleep(0.05)
    finally:
        print("leaving the loop")
    time.sleep(options.seconds)
    next(batches)
    with open(f"/opt/ml/checkpoints/rank-{os.environ.get('RANK', 0)}", "w") as file:
        file.write(str(len(stops)))
    # gloo's threads now and then abort an interpreter that is shutting down.
    os._exit(0)


if options.then == "save-from-import":
    signal.signal(signal.SIGTERM, note_stop)
if __name__ == "__main__":
    mp.spawn(train, nprocs=options.spawn) if options.spawn else train()
