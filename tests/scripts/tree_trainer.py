"""The program or the rank of trees.py, which tells it by variables what to do."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import mpi4py.run  # noqa: F401  A framework, which brings the watcher.

rank, event, stops = os.environ.get("RANK", "0"), os.environ["EVENT"], []


def load(parent, ready):
    """Like PyTorch's, it has a handler that is set in C, and ends when its parent has."""
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGTERM, libc._exit)
    ready.release()
    while os.getppid() == parent:
        time.sleep(0.05)


context, loaders = multiprocessing.get_context("fork"), []
for _ in range(int(os.environ["LOADERS"])):
    # Unlike an Event's set, its release does not wait for a rank that has been killed.
    ready = context.Semaphore(0)
    loaders.append(context.Process(target=load, args=[os.getpid(), ready], daemon=True))
    loaders[-1].start()
    ready.acquire()
for _ in range(int(os.environ["PROBES"])):
    subprocess.run([sys.executable, "-c", "import absent"])
if os.environ["SAVES"] == "1":
    signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
os.write(1, b"underway\n")

if event == "stop":
    while not stops:
        time.sleep(0.02)
    time.sleep(0.7)
    with open(f"{os.environ['SM_MODEL_DIR']}/saved{rank}", "w") as file:
        file.write(f"{len(stops)} {sum(loader.is_alive() for loader in loaders)}")
elif rank != os.environ["CULPRIT"]:
    os.read(0, 1)
    if event != "nothing":
        raise RuntimeError("Connection closed by peer")
elif event == "segfault":
    ctypes.string_at(0)
elif event != "nothing":
    if event == "raise and stick":
        threading.Thread(target=time.sleep, args=[200]).start()
    raise KeyError("the culprit")
