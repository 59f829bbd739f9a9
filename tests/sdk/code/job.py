"""Trains on every shard, under MPI or over plain sockets. The variable THEN asks for more."""

import json
import os
import signal
import socket
import sys
import time
from multiprocessing.connection import Client, Listener

import numpy as np
import shards

host, hosts = os.environ["SM_CURRENT_HOST"], sorted(json.loads(os.environ["SM_HOSTS"]))


def over_mpi():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    assert world.Split_type(MPI.COMM_TYPE_SHARED).size == world.size // len(hosts)
    return world.rank, world.size, world.allreduce


def over_sockets():
    rank = hosts.index(host)
    if rank == 0:
        with Listener(("0.0.0.0", 9000)) as listener:
            peers = [listener.accept() for _ in hosts[1:]]
    else:
        for _ in range(6000):
            try:
                peers = [Client((hosts[0], 9000))]
                break
            except ConnectionRefusedError:
                time.sleep(0.02)

    def total(own):
        if rank:
            peers[0].send(own)
            return peers[0].recv()
        result = own + sum(peer.recv() for peer in peers)
        for peer in peers:
            peer.send(result)
        return result

    return rank, len(hosts), total


def save_and_exit(*_):
    open(f"/opt/ml/checkpoints/rank-{rank}", "w").close()
    os._exit(0)


with open("/proc/1/cmdline") as file:
    first = file.read()
seen = {"argv": sys.argv, "cwd": os.getcwd(), "path": sys.path, "variables": dict(os.environ)}
with open(f"/opt/ml/output/data/seen-{os.getpid()}.json", "w") as file:
    json.dump({**seen, "hostname": socket.gethostname(), "pid_1": first}, file)

then = os.environ.get("THEN")
if then == "leave":
    sys.exit(0)
rank, workers, total = over_mpi() if "OMPI_COMM_WORLD_RANK" in os.environ else over_sockets()
x, y, rows = shards.load(rank, workers, "float64")
weights = np.zeros(shards.FEATURES)
for _ in range(shards.STEPS):
    weights -= shards.LEARNING_RATE * total(x.T @ (x @ weights - y)) / rows
if rank == 0:
    shards.save(weights, workers)
if then == "wait":
    signal.signal(signal.SIGTERM, save_and_exit)
    print("underway", flush=True)
    time.sleep(200)
if then == "raise" and rank == workers - 1:
    raise ValueError("the loss is not a number")
