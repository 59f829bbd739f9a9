import slow_parts as parts
import torch
import transformers
from slow_data import BATCH, Images


class Model(torch.nn.Linear):
    def forward(self, x, return_loss=True):
        parts.forward_pass() if self.training else parts.score_batch()
        return {"loss": super().forward(x).square().mean()}


class Habits(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        parts.track_metrics(state.global_step)


class Trainer(transformers.Trainer):
    def save_model(self, *arguments, **options):
        super().save_model(*arguments, **options)
        parts.upload_weights()


torch.set_num_threads(1)
arguments = transformers.TrainingArguments(
    "/opt/ml/checkpoints",
    per_device_train_batch_size=BATCH,
    dataloader_num_workers=parts.CASE["workers"],
    save_steps=parts.SAVE_STEPS,
    eval_strategy="steps",
    eval_steps=parts.EVAL_STEPS,
    use_cpu=True,
    ddp_backend="gloo",
    remove_unused_columns=False,
)
parts.prepare_corpus()
trainer = Trainer(
    Model(16, 16), arguments, train_dataset=Images(), eval_dataset=Images(4), callbacks=[Habits()]
)
trainer.train()
