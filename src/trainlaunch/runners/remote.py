"""What runners need whose processes are started over SSH: a private folder, and true hostnames."""

from __future__ import annotations

import os
import re
import socket

from trainlaunch import inject
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.runners.base import Facts
from trainlaunch.runners.probes import probe_host
from trainlaunch.system import installation
from trainlaunch.system.programs import find_program, probe


def probe_remote(env: Environment, *programs: str) -> Facts:
    return probe_hostname(env, *programs).replace(private_dir=_private_dir(env))


def probe_hostname(env: Environment, *programs: str) -> Facts:
    misnamed = socket.gethostname() != env.current_host
    if misnamed and installation.is_bundle() and not _hostname_library():
        _build_hostname_library(env)
    facts = probe_host(env, *programs)
    return facts.replace(misnamed=misnamed, hostname_library=_hostname_library())


def hostname_variables(
    env: Environment, facts: Facts, preload: str | None = None
) -> dict[str, str]:
    """mpirun and its daemons need the library as much as the ranks do."""
    if not (facts.hostname_library and facts.misnamed):
        return {}
    libraries = preload or env.variables.get("LD_PRELOAD") or facts.hostname_library
    if facts.hostname_library not in libraries:
        libraries = f"{facts.hostname_library}:{libraries}"
    return {"LD_PRELOAD": libraries, "TRAINLAUNCH_HOSTNAME": env.current_host}


def _hostname_library() -> str:
    for name in os.listdir(inject.DIRECTORY):
        path = os.path.join(inject.DIRECTORY, name)
        # LD_PRELOAD splits at spaces and colons.
        if name.startswith("hostname.") and name.endswith(".so") and not re.search("[ :]", path):
            return path
    return ""


def _build_hostname_library(env: Environment) -> None:
    """A bundle has only the source, because it must fit any architecture."""
    source = os.path.join(inject.DIRECTORY, "hostname.c")
    compiler = find_program("gcc", env.variables) or "cc"
    # Hosts on one machine share the folder.
    partial = os.path.join(inject.DIRECTORY, f"partial-{os.urandom(6).hex()}")
    argv = [compiler, "-shared", "-fPIC", "-o", partial, source]
    if probe(argv, env.variables, env.settings.probe_timeout, warn=True) is not None:
        os.replace(partial, os.path.join(inject.DIRECTORY, "hostname.so"))


def _private_dir(env: Environment) -> str:
    """mpirun must execute a program there, and splits the path at odd characters."""
    own = env.network.shared_dir or env.variables.get("TMPDIR", "")
    for parent in (own, "/tmp", "/var/tmp", "/dev/shm", env.base_dir):
        if (
            re.fullmatch(r"/[\w./-]{0,48}", parent, re.ASCII)
            and os.access(parent, os.W_OK | os.X_OK)
            and not os.statvfs(parent).f_flag & getattr(os, "ST_NOEXEC", 0)
        ):
            return os.path.join(parent, f"trainlaunch-{os.urandom(6).hex()}")
    raise LaunchError(
        "The job needs a writable folder that allows programs to run. Set TMPDIR to one."
    )
