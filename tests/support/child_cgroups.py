"""Usage: child_cgroups.py COMMAND...

Runs a command in new cgroups below our own until stdin ends, and then removes them.
It is a process of its own so that they are removed after a test that was killed, too.
The command must end, with all that it started, when its own stdin does.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

_SECONDS_TO_EMPTY = 60
# Arguments: the cgroups, then --, then a command.
_JOIN = """
set -e
while [ "$1" != -- ]; do echo $$ > "$1/cgroup.procs"; shift; done
shift
exec "$@"
"""


class Hierarchy(NamedTuple):
    mount_point: Path
    kind: str
    options: str
    #: The folder of this process's cgroup.
    own: Path


def hierarchies():
    """Those that are mounted below /sys/fs/cgroup."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = dict(line.split(":", 2)[1:] for line in lines)
    found = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount_point, kind, options = *fields[3:5], fields[-3], fields[-1]
        if kind in ("cgroup", "cgroup2") and mount_point.startswith("/sys/fs/cgroup"):
            # Version 2 is listed with no controllers.
            key = next((key for key in own if key.split(",")[0] in options.split(",")), "")
            folder = Path(mount_point, os.path.relpath(own[key], root))
            found[mount_point] = Hierarchy(Path(mount_point), kind, key, folder)
    return list(found.values())


def make(group):
    group.mkdir()
    # A new cpuset of version 1 has no processors, and so takes no process.
    for name in ("cpuset.cpus", "cpuset.mems"):
        if (group / "tasks").exists() and (group / name).exists():
            (group / name).write_text((group.parent / name).read_text())


def remove(groups):
    """Also removes those below them, as soon as their processes have ended."""
    deadline = time.monotonic() + _SECONDS_TO_EMPTY
    while any(group.exists() for group in groups):
        if time.monotonic() > deadline:
            sys.exit(f"Still in use: {[str(group) for group in groups if group.exists()]}")
        for group in groups:
            for folder, _, files in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):
                    # runc freezes a container to signal it, and what is frozen cannot die.
                    if "freezer.state" in files:
                        Path(folder, "freezer.state").write_text("THAWED")
                    os.rmdir(folder)
        time.sleep(0.02)


def main(command):
    name = f"trainlaunch-test-{os.getpid()}-{os.urandom(4).hex()}"
    groups = [hierarchy.own / name for hierarchy in hierarchies()]
    try:
        for group in groups:
            make(group)
        argv = ["sh", "-c", _JOIN, "join", *map(str, groups), "--", *command]
        child = subprocess.Popen(argv, stdin=subprocess.PIPE)
        with child.stdin:
            # The reader of stdout learns from its end that the command has ended.
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            sys.stdin.read()
    finally:
        remove(groups)
    child.wait()


if __name__ == "__main__":
    main(sys.argv[1:])
