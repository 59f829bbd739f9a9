"""Ranks that meet in a real framework's collective, and then do as they are told."""

import argparse
import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time

parser = argparse.ArgumentParser()
parser.add_argument("--engine", default="mpi")
parser.add_argument("--then", default="finish")
parser.add_argument("--culprit", help="a host; its highest rank commits the fault")
parser.add_argument("--seconds", type=float, default=200)
options = parser.parse_known_args()[0]
host = os.environ["SM_CURRENT_HOST"]


def mpi():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    hosts = world.allgather(host)
    last_here = host not in hosts[world.rank + 1 :]
    return world.rank, last_here, lambda value: world.allreduce(value)


def sockets():
    """A star around rank 0, for the distributions that bring no library."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank == 0:
        server = socket.create_server(("", 9000))
        peers = [server.accept()[0] for _ in range(size - 1)]
    else:
        for _ in range(10_000):
            peers = [socket.socket()]
            if not peers[0].connect_ex((os.environ["MASTER_ADDR"], 9000)):
                break
            time.sleep(0.02)

    def receive(peer):
        if not (data := peer.recv(1)):
            raise ConnectionError("Connection closed by peer")
        return data[0]

    def total(own):
        value = own if rank else own + sum(map(receive, peers))
        for peer in peers:
            peer.sendall(bytes([value]))
        return receive(peers[0]) if rank else value

    return rank, int(os.environ["LOCAL_RANK"]) + 1 == int(os.environ["LOCAL_WORLD_SIZE"]), total


def mxnet():
    import mxnet as mx

    store, value = mx.kv.create("dist_sync"), mx.nd.zeros(1)
    store.init(0, value)

    def total(own):
        store.push(0, mx.nd.array([own]))
        store.pull(0, out=value)
        return value.asscalar()

    return store.rank, True, total


def torch():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")

    def total(own):
        value = torch.tensor(own)
        dist.all_reduce(value)
        return value.item()

    last_here = int(os.environ["LOCAL_RANK"]) + 1 == int(os.environ["LOCAL_WORLD_SIZE"])
    return dist.get_rank(), last_here, total


def mirrored():
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def total(own):
        return float(strategy.reduce("sum", strategy.run(lambda: tf.constant(float(own))), None))

    return strategy.cluster_resolver.task_id, True, total


def servers():
    """TensorFlow's parameter servers, in either layout: touch a variable on each."""
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    config = json.loads(os.environ["TF_CONFIG"])
    role, index = config["task"]["type"], config["task"]["index"]
    filters = tf.ConfigProto(device_filters=["/job:ps", f"/job:{role}/task:{index}"])
    server = tf.distribute.Server(config["cluster"], role, index, config=filters)
    touches = []
    for task in range(len(config["cluster"]["ps"])):
        with tf.device(f"/job:ps/task:{task}"):
            touches.append(tf.Variable(0).initializer)
    session = tf.Session(server.target, config=filters)
    return index + (role == "worker"), True, lambda own: (session.run(touches), own, server)[1]


def save_and_exit(*_):
    # Each takes a different time, and all take longer than the second that mpirun would allow.
    time.sleep(options.seconds * (1 + rank / 2))
    if options.engine == "servers":
        # A real checkpoint reads from every server.
        total(0)
    open(f"/opt/ml/checkpoints/rank-{rank}", "w").close()
    (os._exit if options.then == "save-abruptly" else sys.exit)(0)


def chatter():
    """However slowly the framework loads, that is not the hang."""
    while not met.wait(0.5):
        print("loading")


def download_dataset():
    time.sleep(200)


def raise_on_request(*_):
    raise ValueError("asked to fail")


if options.then == "raise-once":
    options.then = "raise" if os.environ["SM_RESTART_COUNT"] == "0" else "finish"
signal.signal(signal.SIGUSR1, raise_on_request)
met = threading.Event()
if options.then == "hang":
    threading.Thread(target=chatter, daemon=True).start()
rank, last_here, total = globals()[options.engine]()
total(1)
met.set()
if options.then.startswith("save"):
    signal.signal(signal.SIGTERM, save_and_exit)
print("underway\n", end="", flush=True)

if options.then.startswith("save"):
    for _ in range(2000):
        time.sleep(0.1)
elif host == options.culprit and last_here:
    if options.then == "raise":
        raise ValueError("the loss is not a number")
    if options.then == "hang":
        download_dataset()
    if options.then == "exit":
        print("giving up", file=sys.stderr)
        sys.exit(3)
    if options.then == "segfault":
        ctypes.string_at(0)
    if options.then == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if options.then == "abort":
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(5)
    if options.then == "vanish":
        os._exit(0)
elif options.then != "finish":
    # Until the time is up, or a test makes this file on any host.
    deadline = time.monotonic() + options.seconds
    while not total(int(time.monotonic() > deadline or os.path.exists("/opt/ml/enough"))):
        time.sleep(0.02)
# In one write: a launcher that does not tag lines would mix the ranks' halves.
print("finished\n", end="")
if options.engine == "torch":
    # gloo's threads now and then abort an interpreter that is shutting down.
    os._exit(0)
