"""Lightning on two hosts."""

import re

import pytest

from harness import settings
from training import assert_stops_and_resumes, example, start_with_bad_data

DIRECT = settings(distribution="direct")


@pytest.mark.smoke
def test_the_manuals_job_saves_on_a_stop_and_resumes(tmp_path):
    assert_stops_and_resumes(tmp_path, "lightning")


def test_a_data_loader_fails(cluster, tmp_path):
    reason = start_with_bad_data(cluster(example("train_lightning.py"), DIRECT), tmp_path).fails()
    assert reason.startswith("algo-1 rank 1: ValueError: could not convert string 'é"), reason
    assert "in __iter__: batch = shards.load(" in reason, reason


def test_in_a_hang_inside_fit_the_odd_rank_comes_first_with_its_loaders_worker(cluster, tmp_path):
    watch = settings(
        progress_pattern=r"worker \d of", startup_timeout=200, hang_timeout=8, stop_grace=1
    )
    job = cluster(example("train_lightning.py"), {**DIRECT, **watch})
    summary, *lines = start_with_bad_data(job, tmp_path, is_stuck=True).fails().splitlines()
    assert re.fullmatch(
        r"algo-2: no progress for 8 s \(hang_timeout\): "
        r"rank 1 on algo-1 in _try_get_data \(dataloader.py:\d+\), below main \((\S+)\), "
        r"and its data loader's worker in load \(shards.py:\d+\); "
        r"rank 0 on algo-2 in broadcast \(distributed_c10d.py:\d+\), below fit \(\1\)",
        summary,
    ), summary
    assert [line.partition(": ")[2][:12] for line in lines] == ["trainer.fit("] * 2
    stack = job.outputs["algo-1"].text.partition("Stack of rank 1")[2].partition("trainlaunch:")[0]
    assert re.search(r"(?s)A worker process of it:\n.*shards.py:\d+ in load\n", stack), job.logs
