"""DeepSpeed's ZeRO stage 2, with a checkpoint on a stop. Use --distribution torch_distributed."""

import argparse
import os

import deepspeed
import shards
import torch
import torch.distributed as dist

import trainlaunch


class Batches(torch.utils.data.IterableDataset):
    """Every batch is all of this rank's rows."""

    def __init__(self, rank, workers):
        self.rank, self.workers = rank, workers

    def __iter__(self):
        batch = shards.load(self.rank, self.workers)
        while True:
            yield batch


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=shards.STEPS)
    parser.add_argument("--learning-rate", type=float, default=shards.LEARNING_RATE)
    options, checkpoints = parser.parse_args(), os.environ["SM_CHECKPOINT_DIR"]

    # On CPUs, DeepSpeed would first compile a library that only speeds up jobs on one host.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    line = torch.nn.Linear(shards.FEATURES, 1, bias=False)
    torch.nn.init.zeros_(line.weight)
    engine, *_ = deepspeed.initialize(
        model=line,
        optimizer=torch.optim.SGD(line.parameters(), lr=options.learning_rate),
        config={
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
            "zero_allow_untested_optimizer": True,
        },
    )
    rank, workers = dist.get_rank(), dist.get_world_size()
    engine.load_checkpoint(checkpoints)
    print(f"starting at step {engine.global_steps}")
    batches = iter(torch.utils.data.DataLoader(Batches(rank, workers), None, num_workers=1))
    while engine.global_steps < options.steps:
        x, y, rows = next(batches)
        errors = engine(x.to(engine.device))[:, 0] - y.to(engine.device)
        # DeepSpeed averages the gradients, and we want their sum.
        loss = (errors**2).sum() * workers / (2 * rows)
        if rank == 0 and engine.global_steps % 10 == 0:
            print(f"step={engine.global_steps} loss={loss:.4f}")
        engine.backward(loss)
        engine.step()
        if trainlaunch.should_stop():
            # Each rank writes its own part of the optimizer's state.
            engine.save_checkpoint(checkpoints)
            print(f"stopping at step {engine.global_steps}")
            break
    else:
        if rank == 0:
            shards.save(line.weight[0].tolist(), workers)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
