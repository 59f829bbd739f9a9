"""Real frameworks under the distribution `direct`."""

import pytest

from training import (
    COLLECTIVE,
    DESCENT,
    Y,
    assert_all_saved,
    assert_trained,
    assert_trains_locally,
    example,
)

DIRECT = {"sagemaker_launcher_distribution": "direct", "sagemaker_mpi_num_of_processes_per_host": 2}
EXAMPLES = [
    ("train_ddp.py", DESCENT),
    ("train_accelerate.py", DESCENT),
    ("train_jax.py", DESCENT),
    ("train_xgboost.py", [Y.mean(), len(Y)]),
]


@pytest.mark.smoke
@pytest.mark.parametrize("name, weights", EXAMPLES, ids=[name for name, _ in EXAMPLES])
def test_training_across_hosts(cluster, name, weights):
    assert_trained(cluster(example(name), DIRECT).start(), 4, weights)


@pytest.mark.parametrize("name, weights", EXAMPLES[::3], ids=["torch", "xgboost"])
def test_train_local_on_loopback(tmp_path, name, weights):
    """The manual's commands cover namespaces."""
    assert_trains_locally(tmp_path, name, "direct", weights=weights, user="confined")


def test_a_stop(cluster):
    job = cluster(COLLECTIVE, {**DIRECT, "engine": "torch", "then": "save", "seconds": 1}).start()
    job.wait_for("underway", 2)
    job.stop("algo-1")
    assert_all_saved(job, 4)
