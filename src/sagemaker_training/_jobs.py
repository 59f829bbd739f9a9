"""Runs a core Job for a caller who expects a process and the original's exceptions."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from typing import Any, Callable, Mapping, Sequence

from sagemaker_training import environment, errors
from trainlaunch.job.job import Job
from trainlaunch.job.planning import Parts
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.events import Event, ProcessStarted, TasksStarted
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.plan import Command, EntryPoint
from trainlaunch.platforms.sagemaker import toolkit as _toolkit
from trainlaunch.runners.base import ProcessRunner, Runner


def load(
    variables: Mapping[str, str] | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    resources: Mapping[str, Any] | None = None,
) -> _toolkit.SageMakerEnvironment:
    """The job as the files give it, with the caller's changes."""
    return _toolkit.load(
        {**os.environ, environment.BASE_PATH_ENV: environment.base_dir, **(variables or {})},
        resource_config={**environment.read_resource_config(), **(resources or {})},
        hyperparameters=environment._encode(
            {**environment.read_hyperparameters(), **(hyperparameters or {})}
        ),
    )


class JobProcess:
    """A job with the face of ``subprocess.Popen``.

    It runs in a thread of its own, so that an exception raised by the caller's signal handler
    reaches the caller and is not taken for the job's failure.
    """

    stdin = stdout = stderr = None

    def __init__(
        self, env: Environment, runner: Runner, describe: Callable[[], EntryPoint], *, stage: bool
    ) -> None:
        """``describe`` is called once the code is there."""
        self._describe = describe
        self._job = Job(
            env,
            runner,
            parts=Parts(stage=stage, entry_point=self._entry_point, expects_model=False),
        )
        self._job.observers.append(self._observe)
        self.args: Sequence[str] = ()
        self.pid: int | None = None
        self.returncode: int | None = None
        self.launched = False
        self.outcome = Outcome(Failure(env.current_host, "the launcher failed; see its traceback"))
        self._settled = threading.Event()
        self._ended = threading.Event()

    def begin(self, *, wait: bool) -> Failure | None:
        """Returns when the program has started, or with ``wait``, when it has ended."""
        sys.stdout.flush()
        threading.Thread(target=self._work, name="job", daemon=False).start()
        try:
            (self._ended if wait else self._settled).wait()
        except BaseException:
            self.kill()
            self._ended.wait()
            raise
        return self.outcome.cause if wait or not self.launched else None

    def as_error(
        self, failure: Failure, error_class: Callable[..., errors.ClientError]
    ) -> errors.ClientError:
        install_errors = {
            "requirements": errors._requirements_error(environment.code_dir),
            "package": errors.InstallModuleError,
        }
        command = (
            "pip install"
            if failure.phase in install_errors
            else self._job.mask(" ".join(self.args))
        )
        if failure.phase == "fetch":
            error = errors.ClientError(failure.reason)
        else:
            error = install_errors.get(failure.phase, error_class)(
                command, failure.exit_code, failure.reason
            )
        error.failure = failure
        return error

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return self.outcome.exit_code

    def communicate(self, input: None = None, timeout: float | None = None) -> tuple[None, None]:
        self.wait(timeout)
        return None, None

    def send_signal(self, sig: int) -> None:
        if sig in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
            self._job.stop(sig)
        elif self.pid and self.returncode is None:
            os.kill(self.pid, sig)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def check(self, error_class: Callable[..., errors.ClientError]) -> JobProcess:
        if failure := self.begin(wait=True):
            raise self.as_error(failure, error_class)
        return self

    def _entry_point(self, env: Environment, code: str) -> EntryPoint:
        try:
            entry = self._describe()
        except errors.ClientError as error:
            raise LaunchError(str(error)) from error
        self.args = (*entry.launch, *entry.args)
        return entry

    def _observe(self, event: Event) -> None:
        if isinstance(event, ProcessStarted) and event.role in ("task", "engine"):
            self.pid = self.pid or event.pid
        elif isinstance(event, TasksStarted):
            self.launched = True
            self._settled.set()

    def _work(self) -> None:
        try:
            self.outcome = self._job.run()
        finally:
            self.returncode = self.outcome.exit_code
            self._ended.set()
            self._settled.set()


def command_job(command: Command, variables: Mapping[str, str] | None = None) -> JobProcess:
    """Any one command, with or without a job in ``/opt/ml``."""
    host = os.environ.get("CURRENT_HOST") or "localhost"
    env = _toolkit.load(
        dict(os.environ if variables is None else variables),
        resource_config={"current_host": host, "hosts": [host]},
        input_data_config={},
        hyperparameters={},
    )
    entry = EntryPoint(command.name, "executable", command.cwd or "", command.argv, env=command.env)
    return JobProcess(env, ProcessRunner(), lambda: entry, stage=False)
