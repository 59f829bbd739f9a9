"""Hugging Face's Trainer teaches a tiny GPT-2 the text of the shards, and saves on a stop.

Use --distribution torch_distributed. Every field of TrainingArguments is a hyperparameter.
"""

import os
import pathlib
import signal

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

LENGTH = 24


class Rows(torch.utils.data.Dataset):
    """Each row of the channel's files, with its characters as tokens."""

    def __init__(self, folder):
        paths = sorted(pathlib.Path(folder).glob("*.csv"))
        self.rows = [row for path in paths for row in path.read_bytes().splitlines()]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        text = self.rows[index].decode("ascii").ljust(LENGTH)[:LENGTH]
        tokens = torch.tensor([ord(character) for character in text])
        labels = tokens.clone()
        # Nothing predicts the first token, and -100 keeps it out of the mean.
        labels[0] = -100
        return {"input_ids": tokens, "labels": labels}


class SaveOnStop(transformers.TrainerCallback):
    """The signal reaches the ranks at different moments, so they agree on a step to end at."""

    def __init__(self):
        self.is_signalled = self.has_stopped = False
        signal.signal(signal.SIGTERM, self.note_signal)

    def note_signal(self, *_):
        self.is_signalled = True

    def on_step_end(self, args, state, control, **_):
        votes = torch.tensor(int(self.is_signalled), device=args.device)
        if args.world_size > 1:
            torch.distributed.all_reduce(votes)
        if votes:
            self.has_stopped = control.should_save = control.should_training_stop = True


def main():
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parser.set_defaults(
        output_dir=os.environ["SM_CHECKPOINT_DIR"],
        # Without this, Trainer takes no notice of the other ranks on hosts that have no GPU.
        use_cpu=not torch.cuda.is_available(),
        max_steps=20,
        per_device_train_batch_size=32,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        dataloader_num_workers=1,
        dataloader_persistent_workers=True,
        logging_steps=10,
    )
    (args,) = parser.parse_args_into_dataclasses()
    transformers.set_seed(args.seed)
    config = transformers.GPT2Config(
        vocab_size=128,
        n_positions=LENGTH,
        n_embd=8,
        n_layer=1,
        n_head=1,
        bos_token_id=0,
        eos_token_id=0,
    )
    config.update({"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0})
    stop = SaveOnStop()
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        args,
        train_dataset=Rows(os.environ["SM_CHANNEL_TRAIN"]),
        callbacks=[stop],
    )
    checkpoint = get_last_checkpoint(args.output_dir)
    print(f"worker {args.process_index} of {args.world_size} starts from {checkpoint}")
    trainer.train(resume_from_checkpoint=checkpoint)
    if not stop.has_stopped:
        trainer.save_model(os.environ["SM_MODEL_DIR"])
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
