"""Opens this host's end of the link."""

from __future__ import annotations

from typing import Callable, Sequence

from trainlaunch.cluster.link import Link, Tie
from trainlaunch.cluster.messages import Message
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError


def join(
    env: Environment, hosts: Sequence[str], port: int, deliver: Callable[[Message], None]
) -> Link:
    secret, job = _secret(env) if hosts[1:] else "", env.job_name or ""
    tie = Tie(hosts, env.current_host, port, env.settings, job, secret, env.network)
    link: Link
    if env.current_host == hosts[0]:
        from trainlaunch.cluster.leader import Leader

        link = Leader(tie, deliver)
    else:
        from trainlaunch.cluster.follower import Follower

        link = Follower(tie, deliver)
    link.start()
    return link


def _secret(env: Environment) -> str:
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
