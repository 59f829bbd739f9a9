"""Runs the job for ``train``, and reports it in the log, the result files and the exit status."""

from __future__ import annotations

import contextlib
import logging
import os
from functools import partial

from trainlaunch import __version__
from trainlaunch.diagnosis.masking import Masker
from trainlaunch.diagnosis.reasons import signal_name
from trainlaunch.job.job import Job, masker
from trainlaunch.job.timing import clock
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.platforms import config_files
from trainlaunch.platforms.result_files import ResultFiles
from trainlaunch.runners.base import Runner
from trainlaunch.system import installation, signals
from trainlaunch.system.logs import BackgroundLog

log = logging.getLogger("trainlaunch")


def run_and_report(runner: Runner | None = None, *, under_init: bool = False) -> int:
    """Returns the exit status, which is 0 only once the success file is written."""
    writer = BackgroundLog()
    writer.mask = Masker(os.environ)
    host, files = _host_name(), _result_files()
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(writer.finish)
        afterwards.callback(log.info, "%s", clock)
        try:
            env = Environment.load()
            writer.mask = masker(env)
            log.setLevel(max(1, env.log_level))
            log.info("Version %s on %s, one of %d", __version__, host, len(env.hosts))
            if problem := installation.problem():
                log.warning("%s", problem)
            prepare = partial(_prepare, env, files, afterwards)
            outcome = job_for(env, runner)._run(prepare, sweep=not under_init)
            if outcome.succeeded:
                files.write_success()
        except Exception as error:
            import traceback

            log.debug("%s", traceback.format_exc())
            text = (
                str(error) if isinstance(error, LaunchError) else f"{type(error).__name__}: {error}"
            )
            outcome = Outcome(Failure(host, writer.mask(text)))
        if outcome.cause:
            log.error("%s", outcome.cause.reason)
            # Outside a job there is no folder to report in, and we must not make one.
            if os.path.isdir(config_files.base_directory(os.environ)):
                files.write_failure(outcome.cause, host, writer.mask)
        else:
            log.info("The job succeeded%s", " after a stop" if outcome.stopped else "")
    return outcome.exit_code


def job_for(env: Environment, runner: Runner | None) -> Job:
    if env.training_module and not runner:
        from trainlaunch.job.training_module import ModuleJob, is_built_in

        if not is_built_in(env.training_module):
            return ModuleJob(env)
    return Job(env, runner)


def _prepare(env: Environment, files: ResultFiles, afterwards: contextlib.ExitStack) -> None:
    files.prepare()
    for directory in (env.model_dir, env.output_data_dir):
        # A job that needs neither may run on a read-only root.
        with contextlib.suppress(OSError):
            os.makedirs(directory, exist_ok=True)
    if destination := env.option("intermediate_destination").text():
        from trainlaunch.sync import start_sync

        if sync := start_sync(env.output_dir, str(destination), env.job_name, env.region):
            finish = partial(sync.finish, stopped_at=signals.first_received_at)
            afterwards.callback(lambda: finish(succeeded=files.succeeded))


def report_killed_launcher(number: int) -> None:
    if number in signals.SIGNALS:
        summary = f"stopped by {signal_name(number)} before the script had started"
    else:
        summary = f"the launcher was killed by {signal_name(number)}"
    host = _host_name()
    _result_files().write_failure(Failure(host, summary), host)


def _result_files() -> ResultFiles:
    return ResultFiles(os.path.join(config_files.base_directory(os.environ), "output"))


def _host_name() -> str:
    """Even a job whose Environment cannot be loaded should say where it failed."""
    try:
        base_dir = config_files.base_directory(os.environ)
        return str(config_files.read_resources(base_dir, os.environ)["current_host"])
    except (LaunchError, KeyError):
        return os.uname().nodename
