"""Saves a checkpoint at each step, and resumes from it. Use --distribution mpi.

Try it with --stop-after 3 or --kill-host algo-2@3, or with --set max_restarts=1 -- --fail-at 5.
"""

import argparse
import os
import time

import numpy as np
import shards
from mpi4py import MPI

import trainlaunch

parser = argparse.ArgumentParser()
parser.add_argument("--fail-at", type=int, help="a step at which the first attempt fails")
parser.add_argument("--step-seconds", type=float, default=0.25)
options, world = parser.parse_args(), MPI.COMM_WORLD

path = os.path.join(trainlaunch.Environment.load().checkpoint_dir, "state.npy")
# Only rank 0 saves. At a start or a restart, every host has its file.
done, *weights = np.load(path) if os.path.exists(path) else np.zeros(1 + shards.FEATURES)
x, y, rows = shards.load(world.rank, world.size, "float64")
print(f"starting at step {done:.0f}")
for step in range(int(done) + 1, shards.STEPS + 1):
    if step == options.fail_at and world.rank == 1 and os.environ["SM_RESTART_COUNT"] == "0":
        raise RuntimeError("a passing fault")
    weights -= shards.LEARNING_RATE * world.allreduce(x.T @ (x @ weights - y)) / rows
    time.sleep(options.step_seconds)
    if world.rank == 0:
        # A rename is atomic, so a kill cannot leave half a checkpoint.
        np.save(f"{path}.new.npy", [step, *weights])
        os.replace(f"{path}.new.npy", path)
        print(f"saved step {step}")
    if trainlaunch.should_stop():
        break
else:
    if world.rank == 0:
        shards.save(weights, world.size)
