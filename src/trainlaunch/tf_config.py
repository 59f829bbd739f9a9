"""Builds ``TF_CONFIG``. Every function is pure, and takes ``Environment.distribution_hosts``."""

from __future__ import annotations

import json
from typing import Dict, List, Sequence

__all__ = [
    "COORDINATED_WORKER_PORT",
    "MIRRORED_PORT",
    "PS_PORT",
    "WORKER_PORT",
    "build",
    "chief_cluster",
    "master_cluster",
    "mirrored_cluster",
    "tasks_of",
]

MIRRORED_PORT = 8890
WORKER_PORT = 2222
PS_PORT = 2223
# The chief shares its host with a worker.
COORDINATED_WORKER_PORT = 2224

Cluster = Dict[str, List[str]]


def mirrored_cluster(hosts: Sequence[str]) -> Cluster:
    """The cluster for MultiWorkerMirroredStrategy: a worker on every host."""
    return {"worker": _addresses(hosts, MIRRORED_PORT)}


def master_cluster(hosts: Sequence[str]) -> Cluster:
    """Estimator's cluster: the master on the first host, workers on the others, a ps on each."""
    cluster = {"master": _addresses(hosts[:1], WORKER_PORT), "ps": _addresses(hosts, PS_PORT)}
    if hosts[1:]:
        cluster["worker"] = _addresses(hosts[1:], WORKER_PORT)
    return cluster


def chief_cluster(hosts: Sequence[str]) -> Cluster:
    """ParameterServerStrategy's cluster: the chief first, and a worker and a ps on each host."""
    return {
        "chief": _addresses(hosts[:1], WORKER_PORT),
        "ps": _addresses(hosts, PS_PORT),
        "worker": _addresses(hosts, COORDINATED_WORKER_PORT),
    }


def tasks_of(cluster: Cluster, host: str) -> dict[str, int]:
    """The index of each type of task that the host has."""
    return {
        task_type: index
        for task_type, addresses in cluster.items()
        for index, address in enumerate(addresses)
        if address.rpartition(":")[0] == host
    }


def build(cluster: Cluster, task_type: str, index: int) -> str:
    """The value of ``TF_CONFIG`` for one task."""
    if not 0 <= index < len(cluster.get(task_type, ())):
        raise ValueError(f"the cluster has no {task_type} task with index {index}")
    task = {"index": index, "type": task_type}
    return json.dumps({"cluster": cluster, "environment": "cloud", "task": task})


def _addresses(hosts: Sequence[str], port: int) -> list[str]:
    if isinstance(hosts, str) or not hosts:
        raise ValueError("hosts must be a non-empty list of host names")
    return [f"{host}:{port}" for host in hosts]
