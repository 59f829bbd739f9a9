"""Gives a job a secret with no setting, on hosts that know one user as the same.

The leader draws the secret, and shows each caller a *voucher* for it. Only the job's own user can
redeem one, and can tell that the same user has issued it. A voucher is a MUNGE credential where
that runs, as on most Slurm nodes, and else the name of a private file in a shared folder.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from typing import Sequence

from trainlaunch.model.errors import LaunchError, setting_key

_MUNGE_SECONDS = 10
_FILE_NAME = r"\.secret-[0-9a-f]{16}"
_REMEDY = f"or set the variable {setting_key('secret').upper()} on every host"


class Voucher:
    """The leader's secret for one job, and the text that stands for it."""

    def __init__(self, job: str, folder: str) -> None:
        self.secret = os.urandom(32).hex()
        self._path = ""
        content = f"{self.secret} {job}"
        # A time to live of -1 is the longest that the daemon allows.
        sealed = _run(["munge", f"--restrict-uid={os.geteuid()}", "--ttl=-1"], content)
        self.text = sealed.strip() or self._write(folder, content)

    def withdraw(self) -> None:
        """Removes the file, if there is one."""
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def _write(self, folder: str, content: str) -> str:
        name = f".secret-{os.urandom(8).hex()}"
        self._path = os.path.join(folder, name)
        try:
            os.makedirs(folder, exist_ok=True)
            with open(
                os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w"
            ) as file:
                is_private = _is_private(file.fileno())
                file.write(content if is_private else "")
        except OSError as error:
            problem = error.strerror
        else:
            if is_private:
                return name
            problem = "its file system lets other users read"
        self.withdraw()
        raise LaunchError(
            f"MUNGE does not work here, and {folder} cannot keep the job's secret: {problem}. "
            f"Choose another folder with --output, {_REMEDY}."
        )


def redeem(voucher: str, job: str, folder: str) -> str:
    """The secret for which a voucher stands. Raises LaunchError if it is not this job's."""
    if re.fullmatch(_FILE_NAME, voucher):
        content = _read(os.path.join(folder, voucher))
        problem = f"this host does not share {folder} with it. Give a shared folder as --output"
    else:
        header, _, content = _run(["unmunge", "--numeric", "--keys=UID"], voucher).partition("\n\n")
        content = content if header.split() == ["UID:", str(os.geteuid())] else ""
        problem = "unmunge does not accept it on this host. Check munged and the clocks"
    secret, _, owner = content.partition(" ")
    if owner != job:
        raise LaunchError(f"the leader's proof is of no use: {problem}, {_REMEDY}")
    return secret


def _read(path: str) -> str:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError, ValueError), open(os.open(path, flags)) as file:
        return file.read(4096) if _is_private(file.fileno()) else ""
    return ""


def _is_private(descriptor: int) -> bool:
    found = os.fstat(descriptor)
    return found.st_uid == os.geteuid() and not found.st_mode & 0o077


def _run(argv: Sequence[str], given: str) -> str:
    """A program's output, which is empty if the program is missing or fails."""
    try:
        return subprocess.run(
            argv, input=given, capture_output=True, text=True, timeout=_MUNGE_SECONDS, check=True
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""
