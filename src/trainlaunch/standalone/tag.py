"""Tags the lines of a rank that the script's own launcher has started.

The rank's output goes through a small process, and from there to where it went before.
"""

import os
import select
import signal
import stat
import sys

SHELLS = ("ash", "bash", "dash", "ksh", "sh", "zsh")
_LONGEST_LINE = 1 << 20


def start(rank: int, rank_variables: "tuple[str, ...]", job: str) -> None:
    """``job`` is the NAME=VALUE that every process of this job has in its environment."""
    if _is_captured(rank_variables, job):
        return
    import fcntl

    pipes = [os.pipe(), os.pipe()]
    # Above the numbers that they are given in the filter.
    readers = [fcntl.fcntl(reader, fcntl.F_DUPFD_CLOEXEC, 10) for reader, _ in pipes]
    actions = [(os.POSIX_SPAWN_DUP2, reader, 3 + n) for n, reader in enumerate(readers)]
    # Through a shell, so that it is no child for which the program might wait.
    command = ["sh", "-c", '"$@" <&3 3<&- &', "sh", sys.executable, "-I", "-S", __file__, str(rank)]
    variables = {name: value for name, value in os.environ.items() if name not in rank_variables}
    os.waitpid(os.posix_spawn("/bin/sh", command, variables, file_actions=actions), 0)
    for target, (_, writer) in enumerate(pipes, 1):
        os.dup2(writer, target)
    for descriptor in (*readers, *pipes[0], *pipes[1]):
        os.close(descriptor)


def _is_captured(rank_variables: "tuple[str, ...]", job: str) -> bool:
    """As in ``$(python helper.py)``, ``> file`` or ``check_output``, where the output is data."""
    pid = os.getppid()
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
            has_rank = any(entry.partition("=")[0] in rank_variables for entry in entries)
            if not (has_rank or program in SHELLS):
                # This is the launcher. MPI's read their ranks' output only to pass it on.
                return differs and program.startswith("python")
            if differs:
                return True
            with open(f"/proc/{pid}/stat", errors="replace") as file:
                pid = int(file.read().rpartition(")")[2].split()[1])
    except OSError:
        return False


def _copy(tag: bytes) -> None:
    # It must outlast the rank's checkpoint, and ends when the rank does.
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    targets, partial = {0: 1, 4: 2}, {0: b"", 4: b""}
    while targets:
        for source in select.select(list(targets), [], [])[0]:
            data, target = os.read(source, 1 << 16), targets[source]
            lines = (partial[source] + data).splitlines(keepends=True)
            partial[source] = b""
            if lines and not lines[-1].endswith((b"\n", b"\r")):
                if data and len(lines[-1]) < _LONGEST_LINE:
                    partial[source] = lines.pop()
                else:
                    lines[-1] += b"\n"
            _write(target, [tag + line for line in lines if line != b"\r"])
            if not data:
                del targets[source]


def _write(target: int, lines: "list[bytes]") -> None:
    """In pieces that a pipe keeps apart from those of the other ranks."""
    pieces = [b""]
    for line in lines:
        if len(pieces[-1]) + len(line) > select.PIPE_BUF:
            pieces.append(b"")
        pieces[-1] += line
    for piece in pieces:
        while piece:
            select.select([], [target], [])
            piece = piece[os.write(target, piece) :]


if __name__ == "__main__":
    _copy(f"[rank {sys.argv[1]}] ".encode())
