"""Tags the lines of a rank that the script's own launcher has started.

The rank's output goes through ``tag_filter.py``, and from there to where it went before.
"""

import os
import stat

from . import JOB_VARIABLE, RANK_VARIABLES, SHELLS, TAG_FILTER, TAG_VARIABLE, procfs


def start_if_new_rank() -> None:
    rank = procfs.given_rank(os.environ)
    if rank is None or os.environ[TAG_VARIABLE] == str(rank):
        return
    os.environ[TAG_VARIABLE] = str(rank)
    if _is_captured():
        return
    import fcntl

    pipes = [os.pipe(), os.pipe()]
    # Above the numbers that they are given in the filter.
    readers = [fcntl.fcntl(reader, fcntl.F_DUPFD_CLOEXEC, 10) for reader, _ in pipes]
    actions = [(os.POSIX_SPAWN_DUP2, reader, 3 + n) for n, reader in enumerate(readers)]
    # Through a shell, so that it is no child for which the program might wait.
    program = [*TAG_FILTER, str(rank)]
    command = ["sh", "-c", '"$@" <&3 3<&- &', "sh", *program]
    variables = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    os.waitpid(os.posix_spawn("/bin/sh", command, variables, file_actions=actions), 0)
    for target, (_, writer) in enumerate(pipes, 1):
        os.dup2(writer, target)
    for descriptor in (*readers, *pipes[0], *pipes[1]):
        os.close(descriptor)


def _is_captured() -> bool:
    """Whether the output is data, as in ``$(python helper.py)``, ``> file`` or ``check_output``."""
    pid, job = os.getppid(), f"{JOB_VARIABLE}={os.environ[JOB_VARIABLE]}"
    try:
        if stat.S_ISREG(os.fstat(1).st_mode):
            return True
        while True:
            with open(f"/proc/{pid}/environ", errors="replace") as file:
                entries = file.read().split("\0")
            if job not in entries:
                return False
            program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
            differs = not os.path.samestat(os.stat(f"/proc/{pid}/fd/1"), os.fstat(1))
            # What a process exports after its start does not show in /proc.
            has_rank = any(entry.partition("=")[0] in RANK_VARIABLES for entry in entries)
            if not (has_rank or program in SHELLS):
                # This is the launcher. MPI's read their ranks' output only to pass it on.
                return differs and program.startswith("python")
            if differs:
                return True
            with open(f"/proc/{pid}/stat", errors="replace") as file:
                pid = int(file.read().rpartition(")")[2].split()[1])
    except OSError:
        return False
