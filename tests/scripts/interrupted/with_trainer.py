import os

import language
import transformers

trainer = transformers.Trainer(
    language.model(),
    transformers.TrainingArguments(**language.ARGUMENTS),
    train_dataset=[{"input_ids": row, "labels": row} for row in language.rows()],
    callbacks=[language.Progress()],
)
last = transformers.trainer_utils.get_last_checkpoint
trainer.train(last(trainer.args.output_dir) if "RESUMES_ITSELF" in os.environ else None)
language.finish(trainer)
