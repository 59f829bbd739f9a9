"""Trains until the score has got worse three times, and keeps the best weights, on its own disk."""

import os

import common
import torch


def with_trainer():
    import language
    import transformers

    class Evaluating(transformers.TrainerCallback):
        def on_prediction_step(self, args, state, control, **_):
            common.step_done(1000 + state.global_step)

    rows = [{"input_ids": row, "labels": row} for row in language.rows()]
    best = {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 4}
    trainer = transformers.Trainer(
        language.model(),
        # The loss falls, so the first is the "best".
        transformers.TrainingArguments(
            **language.ARGUMENTS, **best, load_best_model_at_end=True, greater_is_better=True
        ),
        train_dataset=rows,
        eval_dataset=rows,
        callbacks=[language.Progress(), Evaluating(), transformers.EarlyStoppingCallback(3)],
    )
    trainer.train()
    language.finish(trainer)


def with_lightning():
    import lightning
    from lightning.pytorch import callbacks
    from with_lightning import Model

    class Scored(Model):
        def validation_step(self, x):
            self.log("worse", float(self.global_step))

    model, rows = Scored(), torch.utils.data.DataLoader(torch.randn(16, 8), 4, shuffle=True)
    best = callbacks.ModelCheckpoint(monitor="worse")
    both = [best, callbacks.EarlyStopping("worse", patience=3)]
    lightning.Trainer(max_epochs=9, callbacks=both, enable_progress_bar=False).fit(
        model, rows, rows
    )
    common.save_weights(torch.load(best.best_model_path)["state_dict"].values())


globals()[f"with_{os.environ['FRAMEWORK']}"]()
