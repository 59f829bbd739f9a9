"""Hugging Face's Trainer on two hosts."""

import re

import pytest

from harness import EXAMPLES, settings
from manual import rehearse
from training import example, start_with_bad_data


def descend_on_all_rows(checkpoint, steps):
    """What one process gets from that checkpoint."""
    import torch
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(checkpoint)
    rows = [row for path in EXAMPLES.glob("data/*.csv") for row in path.read_bytes().splitlines()]
    tokens = torch.tensor([list(row.ljust(24)[:24]) for row in rows])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return model.state_dict()


@pytest.mark.smoke
def test_the_manuals_job_saves_on_a_stop_and_resumes_with_its_bars_thinned(tmp_path):
    from safetensors.torch import load_file

    # Trainer keeps the checkpoint's logging_steps when it resumes.
    endless = "--max_steps", 10**6, "--logging_steps", 1
    run = rehearse("huggingface", tmp_path, "--stop-on", "'loss'", "--", *endless)
    (checkpoint,) = run.output.glob("checkpoints/checkpoint-*")
    assert not list(run.output.glob("model/*"))
    saved, expected = int(checkpoint.name.split("-")[1]), descend_on_all_rows(checkpoint, 12)

    steps = saved + 12
    more = "--max_steps", steps, "--logging_steps", 1
    # An object, which Trainer reads only as JSON.
    more += "--accelerator_config", '{"even_batches": true}'
    run = rehearse("huggingface", tmp_path, "--set", "progress_bar_interval=3600", "--", *more)
    for name, weights in load_file(run.output / "model/model.safetensors").items():
        assert weights.numpy() == pytest.approx(expected[name].numpy(), abs=1e-5), name
    assert f"resumes at step {saved}, from /opt/ml/checkpoints/{checkpoint.name}" in run.text

    lines = [line.partition("| ")[2] for line in run.text.split("\n")]
    shown = [int(found[1]) for line in lines if (found := re.search(rf"\| (\d+)/{steps} \[", line))]
    assert (shown[0], set(shown[1:])) == (0, {steps}), run.text
    assert len(shown) <= 3, run.text
    metrics = [line for line in lines if "'loss'" in line]
    assert len(metrics) == 12, run.text
    assert all(re.fullmatch(r"\{'loss': [^|]*'epoch': '\d+'\}", line) for line in metrics), metrics
    assert "\r" not in run.text


def test_a_data_loader_fails(cluster, tmp_path):
    job = cluster(example("train_huggingface.py"), settings(distribution="direct"))
    reason = start_with_bad_data(job, tmp_path).fails()
    assert reason.startswith("algo-1 rank 1: UnicodeDecodeError: 'ascii' codec can't"), reason
    assert "in __getitem__: text = self.rows[index]" in reason, reason
