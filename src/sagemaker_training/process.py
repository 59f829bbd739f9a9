"""Runs the entry point, or any command."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Iterator, Mapping, Sequence

from sagemaker_training import _jobs, environment, errors, params
from trainlaunch.model import plan as _entry
from trainlaunch.model.environment import Environment as _Environment
from trainlaunch.model.errors import LaunchError as _LaunchError
from trainlaunch.model.hyperparameters import to_variable as _to_variable
from trainlaunch.model.outcome import Failure as _Failure
from trainlaunch.model.plan import Command as _Command
from trainlaunch.platforms.registry import choose_runner as _choose_runner
from trainlaunch.platforms.sagemaker import arguments as _arguments
from trainlaunch.platforms.sagemaker import variables as _exports
from trainlaunch.platforms.sagemaker.toolkit import SWITCHES as _SWITCHES
from trainlaunch.runners import base as _base
from trainlaunch.staging import entry_points as _entry_points

DEFAULT_ERROR_CLASS = errors.ExecuteUserScriptError


@contextlib.contextmanager
def _as_client_error() -> Iterator[None]:
    try:
        yield
    except _LaunchError as error:
        raise errors.ClientError(str(error)) from error


def python_executable() -> str:
    return sys.executable


def validate_entry_point(user_entry_point: str) -> str:
    with _as_client_error():
        return _entry_points.check_name(user_entry_point, environment.code_dir)


def create(
    cmd: Sequence[str],
    error_classes: Any,
    processes_per_host: int,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    capture_error: bool = False,
    **kwargs: Any,
) -> tuple[int, list[str], _jobs.JobProcess]:
    """Runs to the end. Returns the status, ``["", why it failed]`` and the process."""
    job = _command_job(cmd, cwd, env, kwargs)
    failure = job.begin(wait=True)
    if failure and not job.launched:
        raise job.as_error(failure, DEFAULT_ERROR_CLASS)
    return job.wait(), ["", failure.reason if failure else ""], job


def check_error(
    cmd: Sequence[str],
    error_classes: Any,
    processes_per_host: int,
    cwd: str | None = None,
    capture_error: bool = True,
    **kwargs: Any,
) -> _jobs.JobProcess:
    offered = error_classes if isinstance(error_classes, (list, tuple)) else [error_classes]
    usable = (
        c for c in offered if isinstance(c, type) and issubclass(c, errors._CalledProcessError)
    )
    job = _command_job(cmd, cwd, kwargs.pop("env", None), kwargs)
    return job.check(next(usable, DEFAULT_ERROR_CLASS))


def _command_job(
    cmd: Sequence[str], cwd: str | None, env: Mapping[str, str] | None, rest: Mapping[str, Any]
) -> _jobs.JobProcess:
    if rest:
        raise TypeError(f"{', '.join(rest)} is not supported here. Use subprocess for that.")
    command = _Command(os.path.basename(cmd[0]), cmd, cwd=cwd or environment.code_dir)
    return _jobs.command_job(command, env)


class ProcessRunner:
    """Runs the entry point once on this host.

    A subclass may override ``run``, or the four private methods that follow it.
    """

    #: Where ``entry_point.run`` wants the code fetched from.
    _source: str | None = None
    #: Hyperparameters that ``runner.get`` was told to replace.
    _extra_opts: Mapping[str, Any] = {}

    def __init__(
        self,
        user_entry_point: str,
        args: Sequence[str],
        env_vars: Mapping[str, str],
        processes_per_host: int,
    ) -> None:
        self._user_entry_point = user_entry_point
        self._args = args
        self._env_vars = env_vars
        self._processes_per_host = processes_per_host

    def run(self, wait: bool = True, capture_error: bool = False) -> _jobs.JobProcess:
        """The cause of a failure is always captured."""
        variables = {**(self._env_vars or {}), "SAGEMAKER_PROGRAM": self._user_entry_point or ""}
        changes = {**self._extra_opts, **self._hyperparameters()}
        if self._source:
            changes["sagemaker_submit_directory"] = self._source
        with _as_client_error():
            env = _jobs.load(variables, changes, self._resources())
            # Containers know only the switches, and otherwise ask for a plain process.
            is_ours = env.settings.distribution not in (None, *_SWITCHES, "none")
            runner = _choose_runner(env) if is_ours else self._core_runner()
        job = _jobs.JobProcess(env, runner, lambda: self._entry(env), stage=bool(self._source))
        failure = job.begin(wait=wait)
        self._tear_down()
        if failure:
            raise self._error(job, failure)
        return job

    def _setup(self) -> None:
        """Called when the code is staged."""

    def _tear_down(self) -> None:
        """Called before ``run`` returns or raises."""

    def _python_command(self) -> list[str]:
        return [python_executable()]

    def _create_command(self) -> list[str]:
        """The command of one process. Under MPI or torchrun, that of each rank."""
        name, directory = validate_entry_point(self._user_entry_point), environment.code_dir
        with _as_client_error():
            launch = list(
                _entry_points.launch_arguments(
                    name, _entry_points.kind_of(name, directory), directory
                )
            )
        if launch[0] == sys.executable:
            launch[:1] = self._python_command()
        return [*launch, *map(str, self._args or ())]

    def _error(self, job: _jobs.JobProcess, failure: _Failure) -> Exception:
        return job.as_error(failure, DEFAULT_ERROR_CLASS)

    def _core_runner(self) -> _base.Runner:
        return _base.ProcessRunner()

    def _hyperparameters(self) -> dict[str, Any]:
        return {params.MPI_PROCESSES_PER_HOST: self._processes_per_host}

    def _resources(self) -> dict[str, Any]:
        return {}

    def _entry(self, env: _Environment) -> _entry.EntryPoint:
        self._setup()
        command, arguments = self._create_command(), [str(word) for word in self._args or ()]
        split = len(command) - len(arguments)
        if split < 1 or command[split:] != arguments:
            split = len(command)
        name = (
            validate_entry_point(self._user_entry_point) if self._user_entry_point else command[0]
        )
        is_python = command[0] == sys.executable
        kind = _entry_points.kind_of(name, env.code_dir) if is_python else "executable"
        # _setup may have set variables.
        changed = {
            key: value for key, value in os.environ.items() if env.variables.get(key) != value
        }
        variables = {**changed, **(self._env_vars or {}), **_exports.python_path(env)}
        styled = _restyled(command[split:], env)
        if "SM_USER_ARGS" in variables and styled != command[split:]:
            variables["SM_USER_ARGS"] = _to_variable(styled)
        return _entry.EntryPoint(
            name, kind, env.code_dir, command[:split], styled, variables, env.variables
        )


def _restyled(arguments: Sequence[str], env: _Environment) -> list[str]:
    """Puts a container's arguments into the job's style.

    Containers know one style, so take their pairs apart again. They may have changed a value.
    """
    typed, settings = env.hyperparameters_as_typed, env.settings
    names = {_arguments.to_arguments({name: ""})[0]: name for name in typed}
    if len(arguments) % 2 == 0 and all(option in names for option in arguments[::2]):
        values = {names[option]: text for option, text in zip(arguments[::2], arguments[1::2])}
        for name, text in values.items():
            if _arguments.to_arguments({name: typed[name]})[1] == text:
                values[name] = typed[name]
        styled = _arguments.for_script(values, settings)
        # Otherwise they keep the order in which they were given.
        if settings.arg_style != "pairs" or settings.arg_hyphens or settings.drop_args:
            return styled
    return [*arguments, *settings.args]


def _cluster(master_hostname: str, hosts: Sequence[str], **more: Any) -> dict[str, Any]:
    """Changes to the resource file that make the core tie exactly these hosts."""
    ordered = [master_hostname, *(host for host in hosts if host != master_hostname)]
    return {"hosts": ordered, "instance_groups": [], **more}
