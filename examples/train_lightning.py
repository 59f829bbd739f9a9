"""Lightning's Trainer. Use --distribution torch_distributed.

The script knows nothing of checkpoints: --set autosave=true saves on a stop, and resumes.
"""

import argparse
import os

import lightning
import shards
import torch


class Batches(torch.utils.data.IterableDataset):
    """Every batch is all of this rank's rows."""

    def __init__(self, rank, workers):
        self.rank, self.workers = rank, workers

    def __iter__(self):
        batch = shards.load(self.rank, self.workers)
        while True:
            yield batch


class Line(lightning.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.learning_rate = learning_rate
        self.weights = torch.nn.Parameter(torch.zeros(shards.FEATURES))

    def train_dataloader(self):
        batches = Batches(self.global_rank, self.trainer.world_size)
        return torch.utils.data.DataLoader(batches, batch_size=None, num_workers=1)

    def training_step(self, batch):
        x, y, rows = batch
        # Lightning averages the gradients, and we want their sum.
        loss = ((x @ self.weights - y) ** 2).sum() * self.trainer.world_size / (2 * rows)
        if self.global_step % 10 == 0:
            self.print(f"step={self.global_step} loss={loss:.4f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=shards.STEPS)
    parser.add_argument("--learning-rate", type=float, default=shards.LEARNING_RATE)
    options = parser.parse_args()
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        max_steps=options.steps,
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    line = Line(options.learning_rate)
    trainer.fit(line)
    if trainer.is_global_zero:
        shards.save(line.weights.tolist(), trainer.world_size)


if __name__ == "__main__":
    main()
