"""From the Environment to a Plan: stages the code, and has the runner plan.

The dry run prints the same steps and the same Plan that a real run is given.
"""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass
from typing import Callable, Iterator, Sequence

from trainlaunch.cluster.names import Resolver
from trainlaunch.cluster.rendezvous import foreseen
from trainlaunch.host.variables import restart_count
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Failure
from trainlaunch.model.plan import Command, EntryPoint, Plan, Step
from trainlaunch.model.platform import TrainingModule
from trainlaunch.model.record import Record
from trainlaunch.platforms.registry import platform_of
from trainlaunch.runners import flight_recorder
from trainlaunch.runners.base import Runner
from trainlaunch.staging import entry_points, steps
from trainlaunch.system.hardware import GpuWatch
from trainlaunch.system.programs import installed

log = logging.getLogger("trainlaunch")


def staged_entry_point(env: Environment, code: str) -> EntryPoint:
    """The user's program. ``code`` is where it is now, which in a dry run is a temporary copy."""
    env = platform_of(env).with_script_inputs(env)
    name, kind = _name_and_kind(env, code)
    if command := env.options.command.text():
        launch: Sequence[str] = ("/bin/bash", "-e", "-c", command)
    elif env.conventions.runs_in_place:
        kind, launch = entry_points.find_in_place(name, code, env.variables)
    else:
        if kind == "package" and not env.conventions.runs_packages and name.endswith(".py"):
            kind = "script"
        launch = entry_points.launch_arguments(name, kind, code)
    arguments = tuple(env.arguments)
    return EntryPoint(
        name, kind, env.code_dir, launch, arguments, env.script_variables, env.variables
    )


def _name_and_kind(env: Environment, code: str) -> tuple[str, str]:
    if env.options.command.text():
        return "the command", "executable"
    if env.conventions.runs_in_place:
        is_package = env.settings.install_package and entry_points.is_package(code)
        return str(env.program), "package" if is_package else "script"
    name = entry_points.check_name(env.program, env.code_dir, env.options.program.key)
    return name, entry_points.kind_of(name, code)


@dataclass(frozen=True)
class Parts(Record):
    """Where ``train``, a training module and the compatibility layer differ from a library call."""

    #: Whether to fetch the code and install what it needs.
    stage: bool = True
    entry_point: Callable[[Environment, str], EntryPoint] = staged_entry_point
    #: Called first, after joining the other hosts, so that its error reaches them all.
    set_up: Callable[[], None] = lambda: None
    expects_model: bool = True
    #: Whether hosts with no distribution share failures, stops and restarts.
    ties_loosely: bool = False
    #: The function that the entry point calls. It waits for the hosts' names by itself.
    training_module: TrainingModule | None = None
    #: The process that adopts our orphans, and kills them when we exit.
    init: int | None = None
    #: Takes the platform's signal, and gives that stop's grace unless it is ``stop_grace``.
    grace_of: Callable[[int], float | None] | None = None


def make_plan(
    env: Environment, runner: Runner, parts: Parts, code: str, *, is_restart: bool = False
) -> Plan:
    """Has the runner plan the staged code, and adds the key and the server for any SSH."""
    env = platform_of(env).with_tuning(runner.amend(env))
    entry = parts.entry_point(env, code)
    recorder = flight_recorder.defaults(env, installed("torch").get("torch"))
    variables = {**recorder, **env.tuning.image, **entry.env}
    entry = entry.replace(env=variables, omitted=env.tuning.omitted)
    plan = runner.plan(env, entry, runner.probe(env).replace(is_restart=is_restart))
    if not (plan.tasks or plan.ranks or len(runner.tied_hosts(env)) > 1):
        raise LaunchError(f"{type(runner).__name__} planned no task. Give its Plan one.")
    if not (plan.ssh and plan.ssh.port):
        return plan
    from trainlaunch.cluster.ssh import JobSsh

    ssh = JobSsh(plan.ssh, env)
    # A script's own launcher may log in to the leader too.
    servers = [ssh.server_command()] if plan.ssh.session or not env.is_leader else []
    return plan.replace(steps=[*plan.steps, ssh.key_command()], services=[*plan.services, *servers])


def preview(env: Environment, runner: Runner, parts: Parts) -> tuple[list[Command], Plan]:
    """The staging steps and the Plan. Code that is not there yet is read from a temporary copy."""
    if env.network.rendezvous:
        env = foreseen(env)
    if not parts.stage:
        return [], make_plan(env, runner, parts, env.code_dir)
    with contextlib.ExitStack() as stack:
        code, fetching = env.code_dir, _fetch_step(env)
        if fetching:
            import tempfile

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
    is_bare_command = env.options.command.text() and not env.options.source.text()
    if is_bare_command or env.conventions.runs_in_place:
        return None
    return steps.fetch_step(env, _name_and_kind(env, env.code_dir)[0])


def _install_steps(env: Environment, parts: Parts, code: str) -> list[Step]:
    kind = _name_and_kind(env, code)[1]
    # What runs in place may be a program that the requirements bring.
    if parts.entry_point is staged_entry_point and not env.conventions.runs_in_place:
        # A misspelt name should not wait for pip.
        staged_entry_point(env, code)
    installs = steps.install_steps(env, kind, env.code_dir, code)
    return [Step(command, phase) for phase, command in installs.items()]


class Planner:
    """Stages the code and plans. Each ``advance`` runs in a thread, and may outlast the attempt."""

    def __init__(
        self,
        env: Environment,
        runner: Runner,
        parts: Parts,
        restarts: int,
        gpus: GpuWatch,
        mask: Callable[[str], str],
        meet: Callable[[], Environment] | None = None,
    ) -> None:
        """``meet`` waits for the other hosts of a rendezvous, and gives the job as it then is."""
        self.env, self._host, self._meet = env, env.current_host, meet
        self._runner, self._parts = runner, parts
        self._restarts, self._gpus, self._mask = restarts, gpus, mask
        #: The part of the job that an error now belongs to.
        self._phase = "run"
        self._resolver: Resolver | None = None
        self._sequence = self._steps_and_plan()

    def advance(self) -> Step | Plan | Failure:
        try:
            return next(self._sequence)
        except BaseException as error:
            failure = Failure.from_error(self._host, error, self._mask)
            return failure.replace(phase=self._phase)

    def waiting_for(self) -> str:
        return self._resolver.waiting_for() if self._resolver else ""

    def close(self) -> None:
        if self._resolver:
            self._resolver.cancel()
        if self._phase == "fetch":
            steps.tidy(self.env.code_dir)

    def _steps_and_plan(self) -> Iterator[Step | Plan]:
        # First, because the last attempt's hosts may still be saving into the same folders.
        env = self.env = self._meet() if self._meet else self.env
        if self._restarts:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(env.conventions.failure_file)
            self._gpus.wait_until_free()
        else:
            if env.settings.max_restarts and env.devices.gpus:
                self._gpus.note_start()
            self._parts.set_up()
            limit, remedy = env.settings.join_timeout, env.conventions.name_service
            self._resolver = Resolver(self._names_to_resolve(), limit, remedy)
            if self._parts.stage:
                yield from self._stage()
            self._resolver.wait()
        is_restart = bool(restart_count(env, self._restarts))
        yield make_plan(env, self._runner, self._parts, env.code_dir, is_restart=is_restart)

    def _names_to_resolve(self) -> list[str]:
        env = self.env
        if len(env.hosts) == 1 or self._parts.training_module or not env.network.awaits_names:
            return []
        return list(filter(None, map(env.network.known_address, env.hosts)))

    def _stage(self) -> Iterator[Step]:
        env = self.env
        if not env.conventions.runs_in_place:
            self._phase = "fetch"
            os.makedirs(env.code_dir, exist_ok=True)
        fetching = _fetch_step(env)
        if fetching:
            yield Step(fetching, "fetch")
        yield from _install_steps(env, self._parts, env.code_dir)
        self._phase = "run"
