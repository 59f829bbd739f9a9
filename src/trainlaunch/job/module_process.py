"""The process in which a training module's function runs.

Usage: module_process MODULE:FUNCTION LOG_LEVEL
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import signal
import sys
import threading
from typing import NoReturn

from trainlaunch.inject import JOB_VARIABLE, control
from trainlaunch.job import job
from trainlaunch.model import serial
from trainlaunch.model.environment import CONTAINERS
from trainlaunch.model.events import ActivityBegan, AttemptEnded, Event
from trainlaunch.model.outcome import Failure
from trainlaunch.system import signals
from trainlaunch.system.spawning import raise_file_limit


class _InnerJobs:
    """Follows the jobs that the function runs, and passes their events on to the launcher."""

    def __init__(self, launcher: str, *, is_aws: bool) -> None:
        self.latest: AttemptEnded | None = None
        self._launcher, self._is_aws = launcher, is_aws

    def observe(self, event: Event) -> None:
        if isinstance(event, AttemptEnded):
            self.latest = event
        # To the job around them, their end is only more running.
        is_end = isinstance(event, ActivityBegan) and event.activity == "end"
        if not (is_end or isinstance(event, AttemptEnded)):
            with contextlib.suppress(OSError):
                control.tell(self._launcher, control.EventForwarded(serial.to_json(event)))

    def stop_between_jobs(self, number: int) -> None:
        # Once their script has ended, AWS's containers only wait for the other hosts.
        if not (self._is_aws and self.latest):
            # The launcher looks again, and now stops the function's own processes first.
            signal.signal(number, signal.SIG_DFL)
            control.tell(self._launcher, control.StopDeclined(os.getpid()))


def _call(target: str, log_level: str) -> None:
    module_name, _, function = target.partition(":")
    launcher, is_aws = os.environ[JOB_VARIABLE], module_name.partition(".")[0] in CONTAINERS
    inner = _InnerJobs(launcher, is_aws=is_aws)
    job.observers.append(inner.observe)
    signals.install(inner.stop_between_jobs)
    raise_file_limit()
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
            _wait_for_release(launcher, failure)
        _exit_soon(1)
        raise
    # AWS's PyTorch container swallows some failures of the script.
    _wait_for_release(launcher, inner.latest.cause if is_aws and inner.latest else None)


def _failure_behind(error: BaseException | None) -> Failure | None:
    """The failure of a job that the function ran, if that is what the error says."""
    failure = getattr(error, "failure", None)
    if isinstance(failure, Failure):
        return failure
    # Containers re-raise an error as a new one of the same class.
    context = error and (error.__cause__ or error.__context__)
    return _failure_behind(context) if context and type(context) is type(error) else None


def _wait_for_release(launcher: str, failure: Failure | None) -> NoReturn:
    """TensorFlow's container has its parameter server in this process."""
    _flush()
    with contextlib.suppress(OSError), contextlib.closing(control.connect(launcher)) as connection:
        connection.sendall(control.ModuleReturned(os.getpid(), serial.to_json(failure)).encode())
        connection.recv(1)
    _exit(failure.exit_code if failure else 0)


def _exit_soon(status: int) -> None:
    timer = threading.Timer(1, _exit, [status])
    timer.name, timer.daemon = "exit", True
    timer.start()


def _exit(status: int) -> NoReturn:
    """Containers leave servers running, and the interpreter would wait for them for ever."""
    _flush()
    os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


if __name__ == "__main__":
    _call(*sys.argv[1:])
