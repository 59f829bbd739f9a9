"""Finds out which MPI is installed."""

from __future__ import annotations

import glob
import re

from trainlaunch.cluster.ssh import missing_for_ssh
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, apt_line, missing_program
from trainlaunch.runners.base import Facts, Readiness
from trainlaunch.runners.remote import probe_remote
from trainlaunch.system.programs import probe

_PACKAGES = "openmpi-bin openssh-server"
_NAMES = {"openmpi4": "Open MPI 4", "openmpi5": "Open MPI 5", "mpich": "MPICH"}


def probe_mpi(env: Environment) -> Facts:
    facts = probe_remote(env, "mpirun", "smddprun", "smddpmprun")
    if "mpirun" not in facts.programs:
        raise missing_program("mpirun", _PACKAGES)
    mpirun = facts.programs["mpirun"]
    # Open MPI 5 refuses root even this.
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    version = probe([mpirun, "--version"], {**env.variables, **as_root}, env.settings.probe_timeout)
    return facts.replace(
        mpi=_dialect(mpirun, version or ""), has_fabric=bool(glob.glob("/sys/class/infiniband/*"))
    )


def check_mpi(env: Environment) -> Readiness:
    missing = missing_for_ssh(env.variables)
    try:
        facts = probe_mpi(env)
    except LaunchError:
        return Readiness([apt_line("openmpi-bin"), *missing])
    remarks = _NAMES[facts.mpi]
    if not facts.hostname_library:
        remarks += "; if hosts share a hostname, install trainlaunch with gcc present"
    return Readiness(missing, remarks)


def _dialect(mpirun: str, version: str) -> str:
    if match := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", version):
        return "openmpi5" if int(match[1]) >= 5 else "openmpi4"
    if "HYDRA" in version:
        return "mpich"
    answer = version.strip().splitlines()[0] if version.strip() else "nothing"
    raise LaunchError(
        f"{mpirun} is neither Open MPI nor MPICH: --version gave {answer}. Add this line to the "
        f"Dockerfile: {apt_line(_PACKAGES)}"
    )
