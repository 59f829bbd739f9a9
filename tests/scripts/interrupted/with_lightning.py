import os

import common
import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = common.network()

    def training_step(self, x):
        common.step_done(self.global_step + 1)
        return ((self.network(x)[:, 0] - x.sum(1)) ** 2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4)


if __name__ == "__main__":
    model = Model()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        common.CHECKPOINTS, every_n_train_steps=common.SAVE_STEPS, save_last=True
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=os.environ.get("STRATEGY", "ddp"),
        devices=int(os.environ.get("DEVICES", 1)),
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)) if "DEVICES" not in os.environ else 1,
        max_steps=common.STEPS,
        callbacks=[saving] if common.SAVE_STEPS else [],
        enable_checkpointing=bool(common.SAVE_STEPS),
        enable_progress_bar=False,
        logger=False,
    )
    rows = torch.utils.data.DataLoader(torch.randn(44, 8), 4, shuffle=True)
    trainer.fit(model, rows, ckpt_path="last" if "RESUMES_ITSELF" in os.environ else None)
    if trainer.is_global_zero:
        common.save_weights(model.parameters())
