"""A throw-away Python for each local host, so that the job's pip leaves the user's alone."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import site
import sys
import sysconfig
import venv
from typing import Mapping

# The second form is what pip and uv write where the path is long or has a space.
_INTERPRETER = rb"""#!(?:/bin/sh\n'''exec' ["']?(/.+?)["']? "\$0"|(/\S+)\n)"""


def layered_python(directory: str) -> str:
    """A virtual environment that sees this one's packages but installs into itself."""
    venv.create(directory, symlinks=True)
    python = os.path.join(directory, "bin", "python")
    parents = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        parents.insert(0, site.getusersitepackages())
    (version,) = os.listdir(os.path.join(directory, "lib"))
    with open(os.path.join(directory, "lib", version, "site-packages", "parent.pth"), "w") as file:
        file.writelines(f"import site; site.addsitedir({parent!a})\n" for parent in parents)
    # The system cannot start an interpreter whose path is long or has a space.
    is_usable = len(os.fsencode(python)) < 120 and len(python.split()) == 1
    first_line = b"#!%s\n" % os.fsencode(python if is_usable else "/usr/bin/env python")
    for name, body in _console_scripts().items():
        with open(os.path.join(directory, "bin", name), "wb") as script:
            script.write(first_line + body)
        os.chmod(script.name, 0o755)
    for name in ("pip", "pip3"):
        with open(os.path.join(directory, "bin", name), "w") as file:
            file.write(f'#!/bin/sh\nexec {shlex.quote(python)} -m pip "$@"\n')
        os.chmod(file.name, 0o755)
    return python


def variables_for(python: str, more: Mapping[str, str] | None = None) -> dict[str, str]:
    """Ours and ``more``, so that ``python`` and ``pip`` in a shell script are the layered ones."""
    # We may be running inside a job ourselves.
    own = {n: v for n, v in os.environ.items() if not n.startswith("TRAINLAUNCH_")}
    own.update(more or {})
    folder = os.path.dirname(python)
    path = os.pathsep.join([folder, os.path.dirname(sys.executable), *os.get_exec_path(own)])
    return {**own, "PATH": path, "VIRTUAL_ENV": os.path.dirname(folder)}


@functools.lru_cache(maxsize=None)
def _console_scripts() -> dict[str, bytes]:
    """Commands such as torchrun, whose first line ties them to this Python, without that line."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    if sys.base_prefix != sys.prefix and any(p.startswith(sys.base_prefix) for p in site.PREFIXES):
        folders.insert(0, os.path.join(sys.base_prefix, "bin"))
    if site.ENABLE_USER_SITE:
        folders.append(os.path.join(site.getuserbase(), "bin"))
    homes, scripts = set(map(os.path.realpath, folders)), {}
    for entry in (e for folder in folders if os.path.isdir(folder) for e in os.scandir(folder)):
        with contextlib.suppress(OSError), open(entry.path, "rb") as file:
            named = re.match(_INTERPRETER, start := file.read(4096))
            python = os.fsdecode(named[named.lastindex or 0]) if named else ""
            is_ours = os.path.realpath(os.path.dirname(python)) in homes
            if is_ours and os.path.samefile(python, sys.executable):
                scripts[entry.name] = start.partition(b"\n")[2] + file.read()
    return scripts
