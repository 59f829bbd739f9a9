"""Hugging Face's Trainer teaches a tiny GPT-2 the text of the shards.

Use --distribution torch_distributed. Every field of TrainingArguments is a hyperparameter. The
script knows nothing of stops or of resuming: --set autosave=true adds both.
"""

import os
import pathlib

import torch
import transformers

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
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        args,
        train_dataset=Rows(os.environ["SM_CHANNEL_TRAIN"]),
    )
    trainer.train()
    trainer.save_model(os.environ["SM_MODEL_DIR"])
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
