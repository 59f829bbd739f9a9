"""Trains until it is stopped, and then needs its worker in order to save. A second run finishes.

With the argument `fail`, the last rank raises once all are underway. With `forever`, no run finishes.
"""

import multiprocessing
import os
import sys
import time

import trainlaunch


def serve(connection):
    while True:
        connection.send(connection.recv() + 1)


def say(text):
    print(f"{text}\n", end="", flush=True)


def main(mode="stop", start_method="fork"):
    rank = int(os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", 0))
    size = int(os.environ.get("WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
    path = os.path.join(os.environ["SM_CHECKPOINT_DIR"], f"rank-{rank}")
    if os.path.exists(path) and mode != "forever":
        with open(path) as file:
            return say(f"rank {rank} resumes from step {file.read()}")
    near, far = multiprocessing.Pipe()
    context = multiprocessing.get_context(start_method)
    context.Process(target=serve, args=[far], daemon=True).start()
    far.close()
    step = 0
    while not trainlaunch.should_stop():
        near.send(step)
        if (step := near.recv()) == 1:
            say(f"rank {rank} is underway")
        if mode == "fail" and rank == size - 1 and step == 5:
            raise ValueError("the loss is not a number")
        time.sleep(0.05)
    # Long enough for a signal that has gone to the worker to have ended it.
    time.sleep(0.3)
    near.send(step)
    near.recv()
    with open(path, "w") as file:
        file.write(str(step))
    say(f"rank {rank} has saved")


if __name__ == "__main__":
    main(*sys.argv[1:])
