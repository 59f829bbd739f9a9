"""The name of one attempt at a job. It marks the processes, and is the local socket's address."""

from __future__ import annotations

import os

from trainlaunch.model.environment import Environment
from trainlaunch.standalone import JOB_VARIABLE, ROOT_VARIABLE


def job_name(env: Environment, link_port: int | None, restarts: int) -> str:
    # The same on every tied host, because horovodrun gives the leader's variables to all ranks.
    suffix = f"{link_port}-{restarts}" if link_port else os.urandom(12).hex()
    return env.network.socket_address(f"trainlaunch-{suffix}", env.current_host)


def inherited_variables(env: Environment, job: str, restarts: int) -> dict[str, str]:
    """What every child gets."""
    outermost = ROOT_VARIABLE not in env.variables
    own = {ROOT_VARIABLE: job, "SM_RESTART_COUNT": str(restarts)} if outermost else {}
    return {"PYTHONUNBUFFERED": "1", **env.variables, **own, JOB_VARIABLE: job}
