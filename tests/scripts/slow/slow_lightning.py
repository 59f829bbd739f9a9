import os

import lightning
import slow_parts as parts
import torch
from slow_data import Images, loader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def training_step(self, batch):
        parts.forward_pass()
        return self.layer(batch["x"]).square().mean()

    def on_train_batch_end(self, *_):
        parts.track_metrics(self.global_step)

    def validation_step(self, batch):
        parts.score_batch()

    def on_save_checkpoint(self, checkpoint):
        parts.upload_weights()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


torch.set_num_threads(1)
parts.prepare_corpus()
saver = lightning.pytorch.callbacks.ModelCheckpoint(
    "/opt/ml/checkpoints", every_n_train_steps=parts.SAVE_STEPS
)
per_host = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=per_host,
    num_nodes=int(os.environ["WORLD_SIZE"]) // per_host,
    max_epochs=1,
    val_check_interval=min(parts.EVAL_STEPS, 10**4),
    num_sanity_val_steps=0,
    callbacks=[saver],
    logger=False,
)
trainer.fit(Model(), loader(), torch.utils.data.DataLoader(Images(4), 4))
