"""Interrupts a small fit at every step, under autosave. Prints the cases whose weights then differ.

One process plays all the jobs, and answers in the launcher's place when a stop is looked for.
"""

import contextlib
import inspect
import itertools
import json
import os
import shutil
import warnings

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

FOLDER = os.environ["SM_CHECKPOINT_DIR"]
EPOCHS, STEPS = {"max_epochs": 3}, {"max_steps": 12}
SAVING = None, {}, {"every_n_train_steps": 3, "save_last": True}
SET_UPS = [
    *({"trainer": t, "saving": s} for t, s in itertools.product((EPOCHS, STEPS), SAVING)),
    *({"trainer": t, "saving": {}, "has_plateau": True} for t in (EPOCHS, STEPS)),
    {"trainer": EPOCHS, "saving": {}, "is_iterable": True},
    {"trainer": EPOCHS, "workers": 1},
    {"trainer": {**EPOCHS, "accumulate_grad_batches": 3}},
    {"trainer": {**EPOCHS, "val_check_interval": 2}, "saving": {}},
]
adapter = inspect.getclosurevars(lightning.Trainer._run_stage).nonlocals["wrapper"].__globals__
autosave = adapter["can_gather"].__globals__


class Launcher:
    def __init__(self, last_call):
        self.calls = itertools.count(1)
        self.is_last_call = lambda: next(self.calls) == last_call
        self.shield = self.tell = lambda *_: None


class Model(lightning.LightningModule):
    def __init__(self, has_plateau, crash_at):
        super().__init__()
        nn = torch.nn
        self.network = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.has_plateau, self.crash_at = has_plateau, crash_at

    def training_step(self, x):
        if self.global_step == self.crash_at:
            raise InterruptedError
        return ((self.network(x)[:, 0] - x.sum(1)) ** 2).mean()

    def validation_step(self, x):
        self.log("worse", float(self.global_step))

    def configure_optimizers(self):
        optimizer, kinds = torch.optim.Adam(self.parameters(), 0.01), torch.optim.lr_scheduler
        if self.has_plateau:
            scheduler = kinds.ReduceLROnPlateau(optimizer, patience=0)
        else:
            scheduler = kinds.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "monitor": "worse"}]


class Shuffled(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows[torch.randperm(len(self.rows))])


def job(trainer, saving=None, has_plateau=False, is_iterable=False, workers=0, stop=0, crash=-1):
    """Gives the weights, or None if it is interrupted."""
    places = autosave["_PLACES"] = autosave["_PLACES"]._replace(attempt=os.urandom(4).hex())
    autosave.update(_RECORDS=autosave["Records"](places), _counter=lambda *_: Launcher(stop))
    lightning.seed_everything(1)
    rows, model = torch.randn(16, 3), Model(has_plateau, crash)
    data = Shuffled(rows) if is_iterable else rows
    loader = torch.utils.data.DataLoader(data, 4, not is_iterable, num_workers=workers)
    with contextlib.suppress(InterruptedError, SystemExit):
        lightning.Trainer(
            callbacks=[] if saving is None else [ModelCheckpoint(FOLDER, **saving)],
            enable_checkpointing=saving is not None,
            enable_model_summary=False,
            enable_progress_bar=False,
            logger=False,
            **trainer,
        ).fit(model, loader, torch.utils.data.DataLoader(rows, 8))
        return torch.cat([parameter.flatten() for parameter in model.parameters()])
    return None


warnings.simplefilter("ignore")
wrong = []
for set_up in SET_UPS:
    shutil.rmtree(FOLDER, ignore_errors=True)
    expected = job(**set_up)
    for kind, step in itertools.product(("stop", "crash"), range(1, 6)):
        shutil.rmtree(FOLDER)
        assert job(**set_up, **{kind: step}) is None
        if not torch.equal(job(**set_up), expected):
            wrong.append([set_up, kind, step])
print(json.dumps(wrong))
