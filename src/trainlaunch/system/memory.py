"""The memory that this container may use, and evidence that it ran out. SIGKILL alone is none."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator


def oom_kills(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """How many processes the kernel has killed in our cgroup; 0 when that cannot be read."""
    for text in _cgroup_files(root, membership, "memory.oom_control", "memory.events"):
        if match := re.search(r"^oom_kill (\d+)", text, re.MULTILINE):
            return int(match[1])
    return 0


def memory_limit(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """In bytes."""
    texts = _cgroup_files(root, membership, "memory.limit_in_bytes", "memory.max")
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(text) for text in texts if text.strip().isdecimal())])


def _cgroup_files(root: str, membership: str, version_1: str, version_2: str) -> Iterator[str]:
    candidates = []
    with contextlib.suppress(OSError), open(membership) as file:
        for line in file:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            # In a container the cgroup itself is usually mounted at the root.
            for folder in (path, ""):
                if "memory" in controllers.split(","):
                    candidates.append(f"{root}/memory{folder}/{version_1}")
                elif not controllers:
                    candidates.append(f"{root}{folder}/{version_2}")
    for candidate in candidates:
        with contextlib.suppress(OSError), open(candidate) as file:
            yield file.read()
