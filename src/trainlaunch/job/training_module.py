"""SAGEMAKER_TRAINING_MODULE: a container's own function, called in place of our launch.

The function runs in a process of its own, as a task like any other. So whatever it does, the job
keeps its stop handling, its exit status and its failure reason. This module is that process too.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import threading
import time
from typing import NoReturn, Sequence

from trainlaunch.cluster.link import Link
from trainlaunch.host.supervisor import Supervisor
from trainlaunch.job.job import Job
from trainlaunch.job.timing import clock
from trainlaunch.model.environment import CONTAINERS, Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Failure
from trainlaunch.model.plan import Command, Plan
from trainlaunch.runners.base import DistributedRunner, ProcessRunner
from trainlaunch.runners.registry import takes_part
from trainlaunch.standalone import JOB_VARIABLE
from trainlaunch.standalone.watch import call_launcher, tell_launcher
from trainlaunch.system import signals
from trainlaunch.system.programs import is_installed

# A job that the function runs has the same stop_grace, and knows the better reason.
_OVERTIME_SECONDS = 2


def is_built_in(target: str) -> bool:
    package = target.split(".")[0]
    return package in CONTAINERS and not is_installed(package)


class ModuleJob(Job):
    def __init__(self, env: Environment) -> None:
        super().__init__(env, DistributedRunner() if takes_part(env) else ProcessRunner())

    def _plan(self) -> Plan:
        target = str(self.env.training_module)
        if not all(target.partition(":")):
            raise LaunchError(
                f"SAGEMAKER_TRAINING_MODULE is {target!r}. Write it as module:function."
            )
        argv = (sys.executable, "-m", __name__, target, str(self.env.log_level))
        # With the counts at hand, the function's own Environment need not probe again.
        devices = self.env.devices
        counts = {"SM_NUM_GPUS": str(devices.gpus), "SM_NUM_NEURONS": str(devices.neurons)}
        return Plan(
            tasks=[Command(target, argv, {**self.env.platform.job_variables(self.env), **counts})]
        )

    def _launch(self, supervisor: Supervisor, link: Link, cleanup: contextlib.ExitStack) -> None:
        supervisor.overtime = _OVERTIME_SECONDS
        super()._launch(supervisor, link, cleanup)

    def _preview(self) -> tuple[list[Command], Plan]:
        return [], self._plan()

    def _stage(self, supervisor: Supervisor) -> None:
        """The function stages the code itself."""

    def _hosts_to_resolve(self) -> Sequence[str]:
        return ()

    def _link_port(self) -> int:
        # A job that the function starts has a link of its own.
        return super()._link_port() + 1


def _call(target: str, log_level: str) -> None:
    module_name, _, function = target.partition(":")
    is_aws = module_name.split(".")[0] in CONTAINERS
    # Once their script has ended, AWS's containers only wait for the other hosts.
    signals.install(lambda number: None if is_aws and Job._latest else _stop_own_work(number))
    import logging

    launcher = os.environ[JOB_VARIABLE]
    sys.argv[:] = ["train"]
    try:
        module = importlib.import_module(module_name)
        # Containers count on the launcher to give their loggers somewhere to write.
        logging.basicConfig(format="%(name)s: %(message)s", level=int(log_level))
        for chatty in ("boto3", "botocore", "s3transfer"):
            logging.getLogger(chatty).setLevel(max(int(log_level), logging.WARNING))
        try:
            getattr(module, function)()
        finally:
            with contextlib.suppress(OSError):
                tell_launcher(launcher, {"type": "spent", "spent": clock.spent})
    except SystemExit as request:
        if request.code not in (None, 0):
            _exit_soon(request.code & 255 or 1 if isinstance(request.code, int) else 1)
            raise
    except BaseException as error:
        if failure := _failure_behind(error):
            _retire(launcher, failure)
        _exit_soon(1)
        raise
    # AWS's PyTorch container swallows some failures of the script.
    _retire(launcher, Job._latest.cause if is_aws and Job._latest else None)


def _stop_own_work(number: int) -> None:
    """The function is not in a job of ours. What it has started itself gets the stop first."""
    from trainlaunch.system import processes

    def end_after_them() -> None:
        processes.wait_until_gone(started)
        # The function may now return or raise by itself.
        time.sleep(1 if started else 0)
        os.kill(os.getpid(), number)

    started = [
        process
        for process in processes.descendants(os.getpid())
        if not processes.is_filter(process)
    ]
    processes.send_signal(started, number)
    signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=end_after_them, daemon=True).start()


def _failure_behind(error: BaseException | None) -> Failure | None:
    """The failure of a job that the function ran, if that is what the error says."""
    failure = getattr(error, "failure", None)
    if isinstance(failure, Failure):
        return failure
    # Containers re-raise an error as a new one of the same class.
    context = error and (error.__cause__ or error.__context__)
    return _failure_behind(context) if context and type(context) is type(error) else None


def _retire(launcher: str, failure: Failure | None) -> NoReturn:
    """Stay until we are let go: TensorFlow's container has its parameter server in this process."""
    _flush()
    request: dict[str, object] = {"pid": os.getpid(), "failure": failure and vars(failure)}
    with contextlib.suppress(OSError):
        connection = call_launcher(launcher, {"type": "retired", **request})
        connection.setblocking(True)
        connection.recv(1)
    _exit(failure.exit_code if failure else 0)


def _exit_soon(status: int) -> None:
    timer = threading.Timer(1, _exit, [status])
    timer.daemon = True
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
