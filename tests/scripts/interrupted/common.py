"""What the scripts here share. They are ordinary: only the plain loops know of trainlaunch.

All have dropout and shuffled data, so that only an exact resume gives the same weights.
"""

import os
import time

import torch

STEPS = int(os.environ.get("STEPS", 30))
SAVE_STEPS = int(os.environ.get("SAVE_STEPS", 4))
CHECKPOINTS = os.environ["SM_CHECKPOINT_DIR"]


def step_done(step):
    time.sleep(float(os.environ.get("STEP_SECONDS", 0.05)))
    print(f"did step {step}.\n", end="", flush=True)


def save_weights(tensors):
    weights = torch.cat([tensor.detach().flatten()[:100] for tensor in tensors])
    with open(os.path.join(os.environ["SM_MODEL_DIR"], "weights.json"), "w") as file:
        file.write(str(weights.tolist()))


def network():
    """Large enough that a save takes some milliseconds."""
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Linear(8, 700), nn.Dropout(0.1), nn.Linear(700, 700), nn.Tanh(), nn.Linear(700, 1)
    return nn.Sequential(*layers)


def loss_at(model, step, rank):
    """For the plain loops, whose random numbers depend on the step alone."""
    torch.manual_seed(1000 * step + rank)
    x = torch.randn(4, 8)
    return ((model(x)[:, 0] - x.sum(1)) ** 2).mean()
