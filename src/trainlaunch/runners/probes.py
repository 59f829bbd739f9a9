"""What several runners find out here: its programs, its hostname and a private folder."""

from __future__ import annotations

import os
import re
import socket

from trainlaunch import inject
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.runners.base import Facts, has_interface
from trainlaunch.system.packages import pip_line
from trainlaunch.system.programs import find_program, is_bundle, is_installed, probe

# For the keys, the variables and the session files of mpirun.
_ROOM = 1 << 20


def probe_host(env: Environment, *programs: str) -> Facts:
    found = {name: find_program(name, env.variables) for name in programs}
    return Facts(
        programs={name: path for name, path in found.items() if path},
        has_interface=has_interface(env),
    )


def leader_address(env: Environment) -> str:
    """The leader's IP address. A lone host's name need not resolve."""
    if len(env.distribution_hosts) == 1:
        return "127.0.0.1"
    try:
        return socket.gethostbyname(env.address_of(env.leader))
    except OSError as error:
        raise LaunchError(f"The leader, {env.leader}, does not resolve: {error}") from error


def is_one_machine(env: Environment) -> bool:
    return len(env.distribution_hosts) == 1 or bool(env.network.shared_address)


def missing_package(package: str) -> list[str]:
    """The Dockerfile line that installs it, if that is needed."""
    return [] if is_installed(package) else [pip_line(package)]


def endpoint(env: Environment, host: str, usual_port: int) -> str:
    return f"{env.address_of(host)}:{env.port_on(host, usual_port)}"


def probe_remote(env: Environment, *programs: str) -> Facts:
    return probe_hostname(env, *programs).replace(private_dir=_private_dir(env))


def probe_hostname(env: Environment, *programs: str) -> Facts:
    misnamed = socket.gethostname() != env.current_host
    if misnamed and is_bundle() and not preloadable("hostname"):
        _build_hostname_library(env)
    facts = probe_host(env, *programs)
    return facts.replace(misnamed=misnamed, hostname_library=preloadable("hostname"))


def hostname_variables(
    env: Environment, facts: Facts, preload: str | None = None
) -> dict[str, str]:
    """The variables that correct the hostname. mpirun needs them as much as its ranks do."""
    if not (facts.hostname_library and facts.misnamed):
        return {}
    libraries = preload or env.variables.get("LD_PRELOAD") or facts.hostname_library
    if facts.hostname_library not in libraries:
        libraries = f"{facts.hostname_library}:{libraries}"
    return {"LD_PRELOAD": libraries, "TRAINLAUNCH_HOSTNAME": env.current_host}


def preloadable(library: str) -> str:
    """The path of one of the libraries in ``inject/``. Empty if it has not been built."""
    for name in os.listdir(inject.DIRECTORY):
        path = os.path.join(inject.DIRECTORY, name)
        # LD_PRELOAD splits at spaces and colons.
        if name.startswith(f"{library}.") and name.endswith(".so") and not re.search("[ :]", path):
            return path
    return ""


def _build_hostname_library(env: Environment) -> None:
    """Compiles the library, of which a bundle has only the source to fit any architecture."""
    source = os.path.join(inject.DIRECTORY, "hostname.c")
    compiler = find_program("gcc", env.variables) or "cc"
    # Hosts on one machine share the folder.
    partial = os.path.join(inject.DIRECTORY, f"partial-{os.urandom(6).hex()}")
    argv = [compiler, "-shared", "-fPIC", "-o", partial, source]
    if probe(argv, env.variables, env.settings.probe_timeout, warn=True) is not None:
        os.replace(partial, os.path.join(inject.DIRECTORY, "hostname.so"))


def _private_dir(env: Environment) -> str:
    """A path for the job's folder. mpirun runs a program there, and splits odd paths."""
    own = env.network.shared_dir or env.variables.get("TMPDIR", "")
    for parent in (own, "/tmp", "/var/tmp", "/dev/shm", env.base_dir):
        if (
            re.fullmatch(r"/[\w./-]{0,48}", parent, re.ASCII)
            and os.access(parent, os.W_OK | os.X_OK)
            and not (disk := os.statvfs(parent)).f_flag & getattr(os, "ST_NOEXEC", 0)
            and (disk.f_bavail * disk.f_frsize >= _ROOM or not disk.f_blocks)
        ):
            return os.path.join(parent, f"trainlaunch-{os.urandom(6).hex()}")
    raise LaunchError(
        "The job needs a writable folder that has room and lets programs run. Set TMPDIR to one."
    )
