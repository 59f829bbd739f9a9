"""From the Environment to a Plan: stage the code, plan, and set up SSH.

The dry run prints the same steps and the same Plan that a real run is given.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import socket
import tempfile
import threading
from dataclasses import dataclass
from typing import Callable, Iterator, Sequence

from trainlaunch.cluster.messages import Member, Ready
from trainlaunch.cluster.names import Resolver
from trainlaunch.cluster.ssh import JobSsh
from trainlaunch.host.actions import Planned, Step
from trainlaunch.host.variables import Variables
from trainlaunch.model.entry_point import EntryPoint
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.plan import Command, Plan
from trainlaunch.runners.base import Runner
from trainlaunch.staging import entry_points, steps
from trainlaunch.system.gpus import GpuWatch

log = logging.getLogger("trainlaunch")

_LONGEST_LOGGED = 4000


def staged_entry_point(env: Environment, code: str) -> EntryPoint:
    """``code`` is where it can be looked at, which in a dry run is not where it would run."""
    platform = env.platform
    name, kind = _name_and_kind(env, code)
    if command := env.option("command").text():
        launch: Sequence[str] = ("/bin/bash", "-e", "-c", command)
    else:
        if kind == "package" and not platform.runs_packages and name.endswith(".py"):
            kind = "script"
        launch = entry_points.launch_arguments(name, kind, code)
    arguments, variables = tuple(platform.script_arguments(env)), platform.script_variables(env)
    entry = EntryPoint(name, kind, env.code_dir, launch, arguments, variables, env.variables)
    return entry.replace(omitted=platform.omitted_defaults)


def _name_and_kind(env: Environment, code: str) -> tuple[str, str]:
    if env.option("command").text():
        return "the command", "executable"
    name = entry_points.check_name(env.program, env.code_dir, env.option("program").key)
    return name, entry_points.kind_of(name, code)


@dataclass(frozen=True)
class Parts:
    """Where ``train``, a training module and the compatibility layer differ from a library call."""

    #: Whether to fetch the code and install what it needs.
    stage: bool = True
    resolve_hosts: bool = True
    entry_point: Callable[[Environment, str], EntryPoint] = staged_entry_point
    #: Called first, after joining the other hosts, so that its error reaches them all.
    set_up: Callable[[], None] = lambda: None
    expects_model: bool = True
    #: Whether hosts with no distribution share failures, stops and restarts.
    ties_loosely: bool = False
    link_port_offset: int = 0
    extra_grace: float = 0
    #: The process that adopts our orphans, and kills them when we exit.
    init: int | None = None


def make_plan(
    env: Environment, runner: Runner, parts: Parts, code: str, *, is_restart: bool = False
) -> Plan:
    env = runner.amend(env)
    entry = parts.entry_point(env, code)
    entry = entry.replace(env={**env.platform.image_variables(env), **entry.env})
    plan = runner.plan(env, entry, runner.probe(env).replace(is_restart=is_restart))
    if not (plan.tasks or plan.ranks or len(runner.tied_hosts(env)) > 1):
        raise LaunchError(f"{type(runner).__name__} planned no task. Give its Plan one.")
    if not (plan.ssh and plan.ssh.port):
        return plan
    ssh = JobSsh(plan.ssh, env.variables, env.network)
    # A script's own launcher may log in to the leader too.
    servers = [ssh.server_command()] if plan.ssh.session or not env.is_leader else []
    return plan.replace(steps=[*plan.steps, ssh.key_command()], services=[*plan.services, *servers])


def preview(env: Environment, runner: Runner, parts: Parts) -> tuple[list[Command], Plan]:
    """The staging steps and the Plan. Code that is not there yet is read from a temporary copy."""
    if not parts.stage:
        return [], make_plan(env, runner, parts, env.code_dir)
    with contextlib.ExitStack() as stack:
        code, fetching = env.code_dir, _fetch_step(env)
        if fetching:
            from trainlaunch.staging.fetch import fetch

            code = stack.enter_context(tempfile.TemporaryDirectory())
            fetch(env.submit_directory, code, env.region)
        installs = [step.command for step in _install_steps(env, parts, code)]
        commands = [fetching, *installs] if fetching else installs
        try:
            return commands, make_plan(env, runner, parts, code)
        except LaunchError as error:
            if not installs:
                raise
            log.warning("There is no plan, unless the installs mend this: %s", error)
            return commands, Plan()


def _fetch_step(env: Environment) -> Command | None:
    if env.option("command").text() and not env.option("source").text():
        return None
    return steps.fetch_step(env, _name_and_kind(env, env.code_dir)[0])


def _install_steps(env: Environment, parts: Parts, code: str) -> list[Step]:
    kind = _name_and_kind(env, code)[1]
    if parts.entry_point is staged_entry_point:
        # A misspelt name should not wait for pip.
        staged_entry_point(env, code)
    installs = steps.install_steps(env, kind, env.code_dir, code)
    return [Step(command, phase) for phase, command in installs.items()]


class AttemptPreparation:
    """Each ``advance`` runs in a thread, and may outlast the attempt."""

    def __init__(
        self,
        env: Environment,
        runner: Runner,
        parts: Parts,
        variables: Variables,
        mask: Callable[[str], str],
        gpus: GpuWatch,
    ) -> None:
        self._gpus = gpus
        self.variables = variables
        self.phase = "run"
        self._env, self._runner, self._parts, self._mask = env, runner, parts, mask
        self._sequence = self._prepare()
        self._resolver: Resolver | None = None
        self._ssh: JobSsh | None = None
        self._private_dir = ""
        self._lock = threading.Lock()
        self._is_closed = False

    def advance(self) -> Step | Planned:
        return next(self._sequence)

    def waiting_for(self) -> str:
        return self._resolver.waiting_for() if self._resolver else ""

    def authorize(self, leader_key: str) -> None:
        assert self._ssh
        self._ssh.authorize(leader_key)

    def configure_ssh(self, members: Sequence[Member]) -> None:
        assert self._ssh
        env = self._env
        ports = {member.host: env.port_on(member.host, env.settings.ssh_port) for member in members}
        self._ssh.write_client(members, ports, env.settings.peer_timeout or 60)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._resolver:
            self._resolver.cancel()
        if self.phase == "fetch":
            steps.tidy(self._env.code_dir)
        if self._private_dir:
            shutil.rmtree(self._private_dir, ignore_errors=True)

    def _prepare(self) -> Iterator[Step | Planned]:
        env = self._env
        if self.variables.restarts:
            env.platform.results(env.variables).forget_failure()
            self._gpus.wait_until_free()
        else:
            if env.settings.max_restarts and env.devices.gpus:
                self._gpus.note_start()
            self._parts.set_up()
            self._resolver = Resolver(self._names_to_resolve(), env.settings.join_timeout)
            if self._parts.stage:
                yield from self._stage()
            self._resolver.wait()
        # Inside a training module, it is the job around this one that restarts.
        is_restart = self.variables.inherited.get("SM_RESTART_COUNT", "0") != "0"
        plan = make_plan(env, self._runner, self._parts, env.code_dir, is_restart=is_restart)
        self._log_plan(plan)
        if plan.ssh:
            self._set_up_ssh(plan)
        yield from (Step(command, "set-up") for command in plan.steps)
        host_key = self._ssh.public_key() if self._ssh else ""
        yield Planned(plan, Ready(socket.gethostname(), host_key, plan.slots, env.devices.gpus))

    def _log_plan(self, plan: Plan) -> None:
        for line in map(self._mask, str(plan).splitlines()):
            # mpirun's options fill a screen.
            is_long = line.startswith("engine mpirun:")
            level = logging.DEBUG if is_long or self.variables.restarts else logging.INFO
            shown = line if len(line) <= _LONGEST_LOGGED else f"{line[:_LONGEST_LOGGED]} ..."
            log.log(level, "%s", shown)

    def _names_to_resolve(self) -> list[str]:
        env = self._env
        is_skipped = env.option("skip_name_lookup").text().lower() == "true"
        if is_skipped or len(env.hosts) == 1 or not self._parts.resolve_hosts:
            return []
        return [env.address_of(host) for host in env.hosts]

    def _stage(self) -> Iterator[Step]:
        env = self._env
        self.phase = "fetch"
        fetching = _fetch_step(env)
        os.makedirs(env.code_dir, exist_ok=True)
        if fetching:
            yield Step(fetching, "fetch")
        yield from _install_steps(env, self._parts, env.code_dir)
        self.phase = "run"

    def _set_up_ssh(self, plan: Plan) -> None:
        assert plan.ssh
        with self._lock:
            if self._is_closed:
                raise LaunchError("The job has ended.")
            os.mkdir(plan.ssh.directory, 0o700)
            self._private_dir = plan.ssh.directory
            if plan.ssh.port:
                self._ssh = JobSsh(plan.ssh, self._env.variables, self._env.network)
                self._ssh.write_server(self.variables.for_login(plan))
