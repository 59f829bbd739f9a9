"""Reads what Linux says of a process. The launcher and the watcher both do so through this."""

import os
from posix import close, read
from posix import open as open_path

from . import LAUNCH_VARIABLES, RANK_VARIABLES, SESSION_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Mapping

_MOST_ANCESTORS, _MOST_WORDS, _LONGEST_WORD, _LONGEST_CODE = 24, 40, 200, 16384
_SIGINT, _SIGQUIT, _SIGTERM, _SIGCHLD = 2, 3, 15, 17
# For each of two signals, the one by which ``shield.c`` says that only it catches that.
_MARKERS, _LAST_SIGNAL = {_SIGTERM: 63, _SIGINT: 62}, 64


def describe(pid: int) -> "dict[str, Any] | None":
    """Gives fields for a ``model.facts.Process``, or None if /proc has no such process."""
    status = _status(pid)
    if not status:
        return None
    entries = _text(f"/proc/{pid}/environ").split("\0")
    variables = dict(entry.partition("=")[::2] for entry in entries)
    caught, blocked, ignored = (_signals(status, name) for name in ("SigCgt", "SigBlk", "SigIgn"))
    # A program that catches every signal there is means nothing by it.
    markers = () if _LAST_SIGNAL in caught else caught
    # The C library's system() does exactly this for as long as it waits.
    is_in_system = _SIGCHLD in blocked and _SIGINT in ignored and _SIGQUIT in ignored
    return {
        "pid": pid,
        "parent": int(status["PPid"]),
        "name": status["Name"],
        "executable": os.path.basename(_link(f"/proc/{pid}/exe")),
        "argv": _shortened(_text(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")),
        "directory": _link(f"/proc/{pid}/cwd"),
        "numbers": rank_numbers(variables),
        "rank": given_rank(variables, or_local=True),
        "caught": tuple(n for n in caught if n < 32 and _MARKERS.get(n) not in markers),
        "blocked": tuple(number for number in blocked if number < 32),
        "waits_for_child": is_in_system or _text(f"/proc/{pid}/wchan") == "do_wait",
        # A shell has the commands that it starts with & ignore SIGQUIT.
        "in_background": _SIGQUIT in ignored and not is_in_system,
        "over_ssh": SESSION_VARIABLE in variables,
    }


def lineage(launcher: int) -> "list[dict[str, Any]]":
    """Describes this process, and then its ancestors below the launcher."""
    found: list[dict[str, Any]] = []
    pid = os.getpid()
    while pid not in (0, 1, launcher) and len(found) < _MOST_ANCESTORS and (one := describe(pid)):
        found.append(one)
        pid = one["parent"]
    return found or [{"pid": os.getpid(), "parent": os.getppid(), "name": "python"}]


def given_rank(variables: "Mapping[str, str]", *, or_local: bool = False) -> "int | None":
    rank = next(filter(None, map(variables.get, RANK_VARIABLES)), "")
    if or_local and not rank and variables.get("NODE_RANK") == "0":
        # Lightning gives its ranks only these two.
        rank = variables.get("LOCAL_RANK", "")
    return int(rank) if rank.isdecimal() else None


def rank_numbers(variables: "Mapping[str, str]") -> str:
    """All that the variables say of which rank a process is, in a form that can be compared."""
    names = "RANK", "LOCAL_RANK", *LAUNCH_VARIABLES
    return " ".join(f"{name}={variables[name]}" for name in names if variables.get(name))


def age() -> float:
    """The seconds since this process started."""
    try:
        ticks = int(_text("/proc/self/stat").rpartition(")")[2].split()[19])
        return max(0, float(_text("/proc/uptime").split()[0]) - ticks / os.sysconf("SC_CLK_TCK"))
    except (IndexError, ValueError):
        return 0


def exit_status(pid: int) -> "int | None":
    """The status of a process that has ended, for as long as its parent has not collected it."""
    fields = _text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(fields) < 50 or fields[0] != "Z":
        return None
    status = int(fields[49])
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def sandbox() -> str:
    """A text that changes when a seccomp filter is put on this process."""
    status = _status(os.getpid())
    return ",".join(status.get(name, "") for name in ("NoNewPrivs", "Seccomp", "Seccomp_filters"))


def address_space_limit() -> float:
    """RLIMIT_AS, in bytes."""
    words = _text("/proc/self/limits").partition("Max address space")[2].split()
    return int(words[0]) if words and words[0].isdecimal() else float("inf")


def _status(pid: int) -> "dict[str, str]":
    lines = _text(f"/proc/{pid}/status").split("\n")
    return dict(line.partition(":\t")[::2] for line in lines if line)


def _signals(status: "Mapping[str, str]", name: str) -> "tuple[int, ...]":
    mask = int(status.get(name, "0"), 16)
    return tuple(number for number in range(1, _LAST_SIGNAL + 1) if mask >> (number - 1) & 1)


def _shortened(argv: "list[str]") -> "tuple[str, ...]":
    """Hyperparameters can be long. Only the code that follows ``-c`` is worth its length."""
    return tuple(
        word[: _LONGEST_CODE if before[:1] == "-" and before[-1:] == "c" else _LONGEST_WORD]
        for before, word in zip(["", *argv], argv[:_MOST_WORDS])
    )


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _text(path: str) -> str:
    """Reads a file.

    Empty if it cannot be read. The program may have replaced ``open`` and ``os.read``.
    """
    try:
        descriptor = open_path(path, os.O_RDONLY)
        try:
            return os.fsdecode(read(descriptor, 1 << 21))
        finally:
            close(descriptor)
    except OSError:
        return ""
