"""Ray Train with a worker on each host, and a checkpoint on a stop. Use --distribution ray."""

import argparse
import os

import ray
import ray.train.torch
import shards
import torch
import torch.distributed as dist

import trainlaunch


def train(config):
    rank, workers = dist.get_rank(), dist.get_world_size()
    x, y, rows = shards.load(rank, workers)
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    path = os.path.join(os.environ["SM_CHECKPOINT_DIR"], "state.pt")
    done, weights = torch.load(path) if os.path.exists(path) else (0, torch.zeros(shards.FEATURES))
    for step in range(done, config["steps"]):
        errors = x @ weights - y
        gradient = x.T @ errors / rows
        dist.all_reduce(gradient)
        weights -= config["learning_rate"] * gradient
        if rank == 0 and step % 10 == 0:
            print(f"step={step} loss={(errors**2).mean() / 2:.4f}")
        if trainlaunch.should_stop():
            if rank == 0:
                torch.save((step + 1, weights), path)
                print(f"stopping at step {step + 1}")
            return
    if rank == 0:
        shards.save(weights.tolist(), workers)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=shards.STEPS)
    parser.add_argument("--learning-rate", type=float, default=shards.LEARNING_RATE)
    options = parser.parse_args()
    ray.init()
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config=vars(options),
        scaling_config=ray.train.ScalingConfig(
            num_workers=len(ray.nodes()), placement_strategy="SPREAD"
        ),
        run_config=ray.train.RunConfig(storage_path=os.environ["SM_OUTPUT_DATA_DIR"]),
    ).fit()


if __name__ == "__main__":
    main()
