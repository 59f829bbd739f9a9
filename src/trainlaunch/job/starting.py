"""Brings up this host's services and SSH, and waits until every tied host has done so."""

from __future__ import annotations

import contextlib
import os
import socket

from trainlaunch.cluster.link import Link
from trainlaunch.cluster.messages import Offer, Ready
from trainlaunch.host.supervisor import Supervisor
from trainlaunch.model.environment import Environment
from trainlaunch.model.plan import Plan
from trainlaunch.standalone import SESSION_VARIABLE, STACKS_VARIABLE


def start_together(
    env: Environment, plan: Plan, supervisor: Supervisor, link: Link, cleanup: contextlib.ExitStack
) -> None:
    if plan.ssh:
        os.mkdir(plan.ssh.directory, 0o700)
        cleanup.callback(_remove_tree, plan.ssh.directory)
    if plan.ssh and plan.ssh.port:
        _with_ssh(env, plan, supervisor, link)
    else:
        _await_start(plan, Ready(), supervisor, link)


def _with_ssh(env: Environment, plan: Plan, supervisor: Supervisor, link: Link) -> None:
    from trainlaunch.cluster.ssh import JobSsh

    assert plan.ssh
    variables = {**supervisor.variables, **(plan.ranks.engine_env if plan.ranks else {})}
    if session := plan.ssh.session:
        marks = dict.fromkeys((SESSION_VARIABLE, STACKS_VARIABLE), "1")
        variables = supervisor.overflow.fit({**variables, **session.env, **marks}, session.argv)
    ssh = JobSsh(plan.ssh, variables, env.network)
    ready = Ready(socket.gethostname(), supervisor.call(ssh.create_key))
    leads = env.current_host == link.tie.hosts[0]
    if leads:
        link.send(Offer(ready.host_key))
    # A script's own launcher may log in to the leader too.
    if session or not leads:
        supervisor.wait_until(lambda: supervisor.offer, link.waiting_for)
        assert supervisor.offer
        plan = plan.replace(services=[*plan.services, ssh.server(supervisor.offer.key)])
    _await_start(plan, ready, supervisor, link)
    if leads:
        assert supervisor.start
        ports = {host: env.port_on(host, env.settings.ssh_port) for host in link.tie.hosts}
        ssh.write_client(supervisor.start.members, ports, env.settings.peer_timeout or 60)


def _await_start(plan: Plan, ready: Ready, supervisor: Supervisor, link: Link) -> None:
    supervisor.start_services(plan)
    link.send(ready)
    supervisor.wait_until(lambda: supervisor.start is not None, link.waiting_for)


def _remove_tree(directory: str) -> None:
    import shutil

    shutil.rmtree(directory, ignore_errors=True)
