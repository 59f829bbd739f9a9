"""Opens this host's end of the link."""

from __future__ import annotations

import logging
from typing import Sequence

from trainlaunch.cluster.follower import Follower
from trainlaunch.cluster.leader import Leader
from trainlaunch.cluster.link import Deliver, Link, Tie
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError

log = logging.getLogger("trainlaunch")


def join(
    env: Environment, hosts: Sequence[str], port: int, deliver: Deliver, *, is_loose: bool = False
) -> Link:
    tie = Tie(
        hosts, env.current_host, port, env.settings, env.job_name or "", "", env.network, is_loose
    )
    try:
        tie = tie.replace(secret=job_secret(env) if len(hosts) > 1 else "")
        link = Leader(tie, deliver) if env.current_host == hosts[0] else Follower(tie, deliver)
    except LaunchError as error:
        if not is_loose:
            raise
        log.info("This host goes on without the others. %s", error)
        link = Leader(tie.replace(hosts=[env.current_host]), deliver)
    link.start()
    return link


def job_secret(env: Environment) -> str:
    """What all hosts know and strangers do not; empty if the job has none."""
    path = env.settings.secret_file
    if not path:
        return env.settings.secret
    try:
        with open(path, errors="surrogateescape") as file:
            secret = file.read().strip()
    except OSError as error:
        raise LaunchError(f"Cannot read the secret_file {path}: {error.strerror}.") from error
    if not secret:
        raise LaunchError(f"The secret_file {path} is empty. Put the job's secret in it.")
    return secret
