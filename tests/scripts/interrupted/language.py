"""A tiny language model, its data and its arguments, for Trainer and for TRL."""

import os

import common
import torch
import transformers


def model():
    transformers.set_seed(0)
    shape = {"vocab_size": 4000, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    )


def rows():
    return torch.randint(1, 50, (44, 8), generator=torch.Generator().manual_seed(0)).tolist()


ARGUMENTS = {
    "output_dir": os.environ.get("OUTPUT_DIR", common.CHECKPOINTS),
    "use_cpu": True,
    "max_steps": common.STEPS,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "save_strategy": "steps" if common.SAVE_STEPS else "no",
    "save_steps": common.SAVE_STEPS or 1,
    "save_total_limit": 2,
    "disable_tqdm": True,
    "report_to": [],
}


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        common.step_done(state.global_step)


def finish(trainer):
    if trainer.is_world_process_zero():
        common.save_weights(p for p in trainer.model.parameters() if p.requires_grad)
    trainer.accelerator.end_training()
