import pytest

pytest.register_assert_rewrite("slurm")

from slurm import SLURM, SlurmCluster  # noqa: E402


@pytest.fixture
def slurm(request, tmp_path, program, root):
    """A cluster that shares tmp_path. An indirect parameter is a dict of its options."""
    program(SLURM / "usr/sbin/slurmctld-wlm")
    with SlurmCluster(tmp_path, **getattr(request, "param", {})) as cluster:
        yield cluster
        # pytest shows this only for a test that has failed.
        print(cluster.logs)
