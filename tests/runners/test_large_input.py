"""The largest job that SageMaker accepts. The frameworks' runners have this test too."""

import pytest

from training import assert_large_input_runs


@pytest.mark.parametrize("letter", ["x", "語", "\U0001f600"])
def test_plain(cluster, letter):
    assert_large_input_runs(cluster, {}, 2, letter=letter)


def test_mpi(cluster, mpi):
    assert_large_input_runs(cluster, {"sagemaker_mpi_enabled": True}, 2, mpi, "語")
