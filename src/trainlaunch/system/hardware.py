"""What nvidia-smi says of the GPUs, and the container's cgroup of its memory and CPUs."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import time
from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence

from trainlaunch.model.errors import LaunchError
from trainlaunch.system.programs import find_program, probe

log = logging.getLogger("trainlaunch")

_QUERY = (
    "nvidia-smi",
    "--query-gpu=utilization.gpu,memory.used,ecc.errors.uncorrected.volatile.total",
    "--format=csv,noheader,nounits",
)
# Before each try.
_PAUSES = (0, 0.1, 0.4)
# Less than any CUDA context takes.
_SLACK = 100 << 20


@dataclass(frozen=True)
class Gpu:
    """One reading of one GPU. A value is None where the GPU does not report it."""

    percent: int | None
    #: Bytes in use.
    memory: int | None
    memory_errors: int | None


def count_gpus(variables: Mapping[str, str], timeout: float) -> int:
    listing = _ask(("nvidia-smi", "--list-gpus"), variables, timeout)
    if listing is None and find_program("nvidia-smi", variables):
        log.warning("So this host counts as having no GPU")
    return sum(line.startswith("GPU ") for line in (listing or "").splitlines())


def visible_gpus(listed: str, count: int) -> tuple[str, ...]:
    """The entries of a CUDA_VISIBLE_DEVICES that CUDA would use, on a host with that many GPUs."""
    visible: list[str] = []
    for entry in map(str.strip, listed.split(",")):
        exists = int(entry) < count if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))
        if not (count and exists):
            break
        if entry in visible:
            return ()
        visible.append(entry)
    return tuple(visible)


def read_gpus(variables: Mapping[str, str], timeout: float, ids: Sequence[str] = ()) -> list[Gpu]:
    """Reads those GPUs, or else all. The list is empty if nvidia-smi gives no answer."""
    return _parse(probe(_query(ids), variables, timeout))


def _query(ids: Sequence[str]) -> Sequence[str]:
    return (*_QUERY, f"--id={','.join(ids)}") if ids else _QUERY


def _ask(argv: Sequence[str], variables: Mapping[str, str], timeout: float) -> str | None:
    """For an answer that decides something. A busy driver can fail or delay any one call."""
    for pause in _PAUSES if find_program(argv[0], variables) else ():
        time.sleep(pause)
        if (answer := probe(argv, variables, timeout, warn=True)) is not None:
            return answer
    return None


def _parse(listing: str | None) -> list[Gpu]:
    gpus = []
    for line in (listing or "").splitlines():
        values = [int(word) if word.strip().isdecimal() else None for word in line.split(",")]
        if len(values) == 3:
            percent, mebibytes, errors = values
            gpus.append(Gpu(percent, mebibytes and mebibytes << 20, errors))
    return gpus


class GpuWatch:
    """Compares the GPUs before a restart with how they were at the start."""

    def __init__(
        self, variables: Mapping[str, str], timeout: float, ids: Sequence[str] = ()
    ) -> None:
        self._variables, self._timeout, self._query = variables, timeout, _query(ids)
        self._at_start: list[Gpu] = []

    def note_start(self) -> None:
        self._at_start = _parse(_ask(self._query, self._variables, self._timeout))

    def wait_until_free(self) -> None:
        """The driver frees a killed process's memory late. Raises LaunchError for a broken GPU."""
        deadline, has_said = time.monotonic() + self._timeout, False
        while self._at_start and (held := ", ".join(self._held())):
            if time.monotonic() >= deadline:
                log.warning(
                    "The memory of GPU %s is still in use after %g s (probe_timeout). Restarting",
                    *(held, self._timeout),
                )
                return
            if not has_said:
                has_said = True
                log.info("Waiting for the memory of GPU %s to be freed", held)
            time.sleep(0.2)

    def _held(self) -> list[str]:
        gpus = _parse(_ask(self._query, self._variables, self._timeout))
        _check_health(self._at_start, gpus)
        return [
            str(index)
            for index, (old, new) in enumerate(zip(self._at_start, gpus))
            if (new.memory or 0) > (old.memory or 0) + _SLACK
        ]


def _check_health(at_start: Sequence[Gpu], gpus: Sequence[Gpu]) -> None:
    faults = [
        f"GPU {index} has had an uncorrectable memory error"
        for index, (old, new) in enumerate(zip(at_start, gpus))
        if (new.memory_errors or 0) > (old.memory_errors or 0)
    ]
    if len(gpus) < len(at_start):
        faults = [f"nvidia-smi now finds {len(gpus)} of this host's {len(at_start)} GPUs"]
    if faults:
        raise LaunchError(f"{faults[0]}. No restart can mend a hardware fault.")


def oom_kills(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """How many processes the kernel has killed in our cgroup; 0 when that cannot be read."""
    for text in _cgroup_files(root, membership, "memory.oom_control", "memory.events"):
        if match := re.search(r"^oom_kill (\d+)", text, re.MULTILINE):
            return int(match[1])
    return 0


def memory_limit(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """The bytes that this container may use."""
    texts = _cgroup_files(root, membership, "memory.limit_in_bytes", "memory.max")
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(text) for text in texts if text.strip().isdecimal())])


def usable_cpus(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """How many CPUs this process may keep busy, by its affinity and its cgroup's quota."""
    quotas = _cgroup_files(root, membership, "cpu.cfs_quota_us", "cpu.max")
    periods = _cgroup_files(root, membership, "cpu.cfs_period_us", "cpu.max")
    # Version 2 has both numbers in one file.
    pairs = ((quota.split()[0], period.split()[-1]) for quota, period in zip(quotas, periods))
    shares = [math.ceil(int(quota) / int(period)) for quota, period in pairs if quota.isdecimal()]
    return min([len(os.sched_getaffinity(0)), *shares])


def _cgroup_files(root: str, membership: str, version_1: str, version_2: str) -> Iterator[str]:
    candidates, controller = [], version_1.partition(".")[0]
    with contextlib.suppress(OSError), open(membership) as file:
        for line in file:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            # In a container the cgroup itself is usually mounted at the root.
            for folder in (path, ""):
                if controller in controllers.split(","):
                    candidates.append(f"{root}/{controller}{folder}/{version_1}")
                elif not controllers:
                    candidates.append(f"{root}{folder}/{version_2}")
    for candidate in candidates:
        with contextlib.suppress(OSError), open(candidate) as file:
            yield file.read()
