"""A training module: a container's own function, called in place of our own staging and plan.

The function runs in a process of its own, as a task like any other. So whatever it does, the job
keeps its stop handling, its exit status and its failure reason. When it calls ``entry_point.run``,
the launcher runs the script for it: see ``launch_requests.py``.

This file is also that process. Usage: training_module MODULE:FUNCTION LOG_LEVEL
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import signal
import sys
import threading
import traceback
from typing import NoReturn

from trainlaunch.inject import JOB_VARIABLE, MODULE_VARIABLE, control
from trainlaunch.job.job import Job
from trainlaunch.job.launch_requests import own_streams
from trainlaunch.job.planning import Parts
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Failure
from trainlaunch.model.plan import EntryPoint
from trainlaunch.model.record import to_json
from trainlaunch.runners.base import DistributedRunner, ProcessRunner, WrappingRunner


class _TiedRunner(DistributedRunner, WrappingRunner):
    """Runs the function once on each host that trains."""


def module_job(env: Environment, parts: Parts) -> Job:
    """The job whose one task calls ``env.training_module``."""
    own = parts.replace(stage=False, entry_point=_entry_point, training_module=env.training_module)
    # The function's own lines are no rank's. Its launches read these settings for themselves.
    env = env.replace(settings=env.settings.replace(rank_tags=False, log_ranks=()))
    return Job(env, _TiedRunner() if env.takes_part() else ProcessRunner(), parts=own)


def _entry_point(env: Environment, code: str) -> EntryPoint:
    assert env.training_module
    option, variables = env.training_module.target, env.training_module.variables
    target = option.text()
    if not all(target.partition(":")):
        raise LaunchError(f"{option.key} is {target!r}. Write it as module:function.")
    launch = (sys.executable, "-m", __name__, target, str(env.log_level))
    return EntryPoint(target, "module", os.getcwd(), launch, (), variables, env.variables)


def _call(target: str, log_level: str) -> None:
    module_name, _, function = target.partition(":")
    launcher = os.environ[JOB_VARIABLE]
    os.environ[MODULE_VARIABLE] = own_streams()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.argv[:] = ["train"]
    try:
        module = importlib.import_module(module_name)
        # Containers count on the launcher to give their loggers somewhere to write.
        logging.basicConfig(format="%(name)s: %(message)s", level=int(log_level))
        for chatty in ("boto3", "botocore", "s3transfer"):
            logging.getLogger(chatty).setLevel(max(int(log_level), logging.WARNING))
        getattr(module, function)()
    except SystemExit as request:
        if request.code not in (None, 0):
            _exit_soon(request.code & 255 or 1 if isinstance(request.code, int) else 1)
            raise
    except BaseException as error:
        if failure := _failure_behind(error):
            if error.__cause__:
                # What the function has added to it belongs in the log.
                traceback.print_exc()
            _wait_for_release(launcher, failure)
        _exit_soon(1)
        raise
    _wait_for_release(launcher, None)


def _failure_behind(error: BaseException | None) -> Failure | None:
    """The failure of a job that the function ran, if that is what the error says."""
    failure = getattr(error, "failure", None)
    if isinstance(failure, Failure):
        return failure
    if error and error.__cause__:
        return _failure_behind(error.__cause__)
    # Containers re-raise an error as a new one of the same class.
    context = error and error.__context__
    return _failure_behind(context) if context and type(context) is type(error) else None


def _wait_for_release(launcher: str, failure: Failure | None) -> NoReturn:
    """Reports the function's end, and stays: TensorFlow's container has its server here."""
    _flush()
    with contextlib.suppress(OSError), contextlib.closing(control.connect(launcher)) as connection:
        connection.sendall(control.ModuleReturned(os.getpid(), to_json(failure)).encode())
        connection.recv(1)
    _exit(failure.exit_code if failure else 0)


def _exit_soon(status: int) -> None:
    timer = threading.Timer(1, _exit, [status])
    timer.name, timer.daemon = "exit", True
    timer.start()


def _exit(status: int) -> NoReturn:
    """Exits at once, because the interpreter would wait for ever for a container's servers."""
    _flush()
    os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


if __name__ == "__main__":
    _call(*sys.argv[1:])
