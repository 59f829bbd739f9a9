"""Evidence of running out of memory. SIGKILL alone is none."""

from __future__ import annotations

import contextlib
import re


def oom_kills(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """How many processes the kernel has killed in our cgroup; 0 when that cannot be read."""
    candidates = []
    with contextlib.suppress(OSError), open(membership) as file:
        for line in file:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            # In a container the cgroup itself is usually mounted at the root.
            for folder in (path, ""):
                if "memory" in controllers.split(","):
                    candidates.append(f"{root}/memory{folder}/memory.oom_control")
                elif not controllers:
                    candidates.append(f"{root}{folder}/memory.events")
    for candidate in candidates:
        with contextlib.suppress(OSError), open(candidate) as file:
            if match := re.search(r"^oom_kill (\d+)", file.read(), re.MULTILINE):
                return int(match[1])
    return 0
