import os

import pytest

from kubernetes_cluster import KubernetesCluster
from kubernetes_node import PROGRAMS


@pytest.fixture(scope="session")
def kubernetes_cluster(tmp_path_factory):
    missing = [str(path) for path in PROGRAMS if not path.exists()]
    if os.geteuid() != 0:
        missing.append("root")
    if missing:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"Kubernetes needs {', '.join(missing)}; see scripts/install-kubernetes")
    with KubernetesCluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def kubernetes(kubernetes_cluster):
    """A namespace of the test's own, with its own folder `shared`."""
    with kubernetes_cluster.namespace() as namespace:
        yield namespace
