"""DeepSpeed on two hosts, on CPUs."""

import pytest

from harness import settings
from training import assert_stops_and_resumes, example, start_with_bad_data


@pytest.mark.smoke
def test_the_manuals_job_saves_its_shards_on_a_stop_and_resumes(tmp_path):
    assert_stops_and_resumes(tmp_path, "deepspeed")


def test_a_data_loader_fails(cluster, tmp_path):
    job = cluster(example("train_deepspeed.py"), settings(distribution="direct"))
    reason = start_with_bad_data(job, tmp_path).fails()
    assert reason.startswith("algo-1 rank 1: ValueError: could not convert string 'é"), reason
    assert "in __iter__: batch = shards.load(" in reason, reason
