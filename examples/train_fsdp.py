"""FSDP, with sharded checkpoints, also on a stop. Use --distribution torch_distributed."""

import argparse
import os
import pathlib

import shards
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import trainlaunch


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=shards.STEPS)
    parser.add_argument("--learning-rate", type=float, default=shards.LEARNING_RATE)
    options, checkpoints = parser.parse_args(), pathlib.Path(os.environ["SM_CHECKPOINT_DIR"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = dist.init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    rank, workers = dist.get_rank(), dist.get_world_size()
    line = torch.nn.Linear(shards.FEATURES, 1, bias=False, device=device)
    torch.nn.init.zeros_(line.weight)
    fully_shard(line, mesh=mesh)
    optimizer = torch.optim.SGD(line.parameters(), lr=options.learning_rate)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(line, optimizer)))

    # The launcher has set aside any newer one that is incomplete.
    done = max((int(path.name[5:]) for path in checkpoints.glob("step-*")), default=0)
    if done:
        dcp.load(saved := state(), checkpoint_id=checkpoints / f"step-{done}")
        set_state_dict(
            line, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    x, y, rows = shards.load(rank, workers)
    x, y = torch.tensor(x, device=device), torch.tensor(y, device=device)
    for step in range(done, options.steps):
        # FSDP averages the gradients, and we want their sum.
        loss = ((line(x)[:, 0] - y) ** 2).sum() * workers / (2 * rows)
        if rank == 0 and step % 10 == 0:
            print(f"step={step} loss={loss:.4f}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        is_stopping = trainlaunch.should_stop()
        if is_stopping or step % 1000 == 999:
            dcp.save(state(), checkpoint_id=checkpoints / f"step-{step + 1}")
        if is_stopping:
            print(f"stopping at step {step + 1}")
            break
    else:
        weights = line.weight.full_tensor()[0].tolist()
        if rank == 0:
            shards.save(weights, workers)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
