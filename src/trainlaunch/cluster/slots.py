"""Checks that the hosts' plans agree on how many processes each host has."""

from __future__ import annotations

import collections
from typing import Mapping

from trainlaunch.cluster.messages import Ready
from trainlaunch.model.outcome import Failure


def odd_host(hosts: Mapping[str, Ready]) -> Failure | None:
    """Where no count is commoner, the lower is the odd one: a probe that fails counts nothing."""
    counts = collections.Counter(r.slots for r in hosts.values() if r.slots is not None)
    if len(counts) < 2:
        return None
    usual = max(counts, key=lambda slots: (counts[slots], slots))
    other = next(host for host in hosts if hosts[host].slots == usual)
    odd = next(host for host in hosts if hosts[host].slots not in (None, usual))
    return Failure(
        odd,
        f"this host has found {hosts[odd].gpus} GPUs and would run {hosts[odd].slots} processes, "
        f"but {other} has found {hosts[other].gpus} and would run {usual}",
        "If nvidia-smi failed here, this host's log says so. If the hosts really differ, set the "
        "number of processes per host.",
    )
