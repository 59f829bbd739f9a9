"""The script that sshd runs for each login. sshd drops the container's variables."""

from __future__ import annotations

import re
import shlex
from typing import Mapping

from trainlaunch.diagnosis.masking import looks_secret

_START = (
    'set -- "${SSH_ORIGINAL_COMMAND:-exec /bin/sh}"',
    "unset SSH_CLIENT SSH_CONNECTION SSH_ORIGINAL_COMMAND HOME USER LOGNAME MAIL SHELL",
)
# bash, which may be /bin/sh, refuses to set these.
_READ_ONLY = ("BASHOPTS", "EUID", "PPID", "SHELLOPTS", "UID")


def for_daemons(variables: Mapping[str, str]) -> list[str]:
    """Ranks get their variables from the launcher, so secrets can stay off the disk."""
    needed = {n: v for n, v in variables.items() if not (looks_secret(n) or n.startswith("SM_"))}
    return [*_START, *_exports(needed), 'exec /bin/sh -c "$1"']


def for_the_script(variables: Mapping[str, str], directory: str, shell: str) -> list[str]:
    """The login's command is the user's own, and needs all that the script has."""
    run = f'cd {shlex.quote(directory)} && exec {shlex.quote(shell)} -c "$1"'
    return [*_START, *_exports(variables), run]


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [
        f"export {name}={shlex.quote(value)}"
        for name, value in variables.items()
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and name not in _READ_ONLY
    ]
