"""A job as ``train`` runs it: reported in the log, in the platform's results and by the status."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import time
from functools import partial
from pathlib import Path

from trainlaunch import platforms
from trainlaunch.diagnosis import report
from trainlaunch.diagnosis.masking import Masker
from trainlaunch.diagnosis.statuses import signal_name
from trainlaunch.host.output import own_folder
from trainlaunch.job import training_module
from trainlaunch.job.job import Job, masker
from trainlaunch.job.narration import (
    Advice,
    closing_line,
    distribution_name,
    opening_line,
    unused_settings,
)
from trainlaunch.job.preparation import Parts
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.events import Event
from trainlaunch.model.outcome import Failure, Kind, Outcome
from trainlaunch.model.platform import Results
from trainlaunch.runners.base import Runner
from trainlaunch.system import installation, signals
from trainlaunch.system.logs import BackgroundLog
from trainlaunch.system.memory import memory_limit
from trainlaunch.system.spawning import raise_file_limit

log = logging.getLogger("trainlaunch")


def run_and_report(runner: Runner | None = None, *, init: int | None = None) -> int:
    """Returns the exit status, which is 0 only once the success has been recorded."""
    writer = BackgroundLog()
    writer.mask = Masker(os.environ)
    platform = platforms.for_train(os.environ)
    host, results = platform.host_name(os.environ), platform.results(os.environ)
    timeline: list[Event] = []
    job: Job | None = None
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(writer.finish)
        afterwards.callback(
            lambda: log.info("%s", closing_line(timeline, job.samples if job else ()))
        )
        try:
            raise_file_limit()
            env = platform.load(dict(os.environ))
            writer.mask = masker(env)
            # To `logging`, 0 would mean the root logger's level.
            log.setLevel(max(1, env.log_level))
            log.info("%s", opening_line(env, runner))
            for line in unused_settings(env):
                log.warning("%s", line)
            for problem in filter(None, (installation.problem(), *platform.warnings(env))):
                log.warning("%s", problem)
            job = job_for(
                env, runner, Parts(set_up=partial(_set_up, env, results, afterwards), init=init)
            )
            advice = Advice(env, runner)
            job.observers += [timeline.append, advice.observe]
            outcome = job.run()
            advice.give()
            if outcome.succeeded:
                results.write_success()
        except Exception as error:
            log.debug("The launcher has failed", exc_info=True)
            is_for_users = isinstance(error, LaunchError)
            text = str(error) if is_for_users else f"{type(error).__name__}: {error}"
            outcome = Outcome(Failure(host, writer.mask(text)))
        if outcome.cause:
            log.error("%s", outcome.cause.reason)
            results.write_failure(outcome.cause, host, writer.mask)
        else:
            log.info("The job succeeded%s", " after a stop" if outcome.stopped else "")
        if job and job.env.settings.report:
            outcome = outcome.replace(events=tuple(timeline))
            _write_report(job, outcome, distribution_name(job.env, runner))
    return outcome.exit_code


def job_for(env: Environment, runner: Runner | None, parts: Parts) -> Job:
    parts = dataclasses.replace(parts, ties_loosely=not runner)
    if not runner and training_module.is_wanted(env):
        return training_module.module_job(env, parts)
    return Job(env, runner, parts=parts)


def report_killed_launcher(number: int) -> None:
    kind = Kind.STOP if number in signals.SIGNALS else Kind.LAUNCH
    if kind is Kind.STOP:
        summary = f"stopped by {signal_name(number)} before the script had started"
    else:
        summary = f"the launcher was killed by {signal_name(number)}"
    platform = platforms.detect(os.environ)
    host = platform.host_name(os.environ)
    platform.results(os.environ).write_failure(Failure(host, summary, kind=kind), host, str)


def _set_up(env: Environment, results: Results, afterwards: contextlib.ExitStack) -> None:
    results.prepare()
    for directory in (env.model_dir, env.output_data_dir):
        # A job that needs neither may run on a read-only root.
        with contextlib.suppress(OSError):
            os.makedirs(directory, exist_ok=True)
    if destination := env.option("intermediate_destination").text():
        from trainlaunch.sync import start_sync

        if sync := start_sync(env.output_dir, destination, env.job_name, env.region):
            finish = partial(
                sync.finish,
                stopped_at=signals.stopped_at,
                seconds_until_kill=env.platform.seconds_until_kill,
            )
            afterwards.callback(lambda: finish(succeeded=results.succeeded))


def _write_report(job: Job, outcome: Outcome, distribution: str) -> None:
    """Nothing here may change the outcome."""
    env = job.env
    path = os.path.join(own_folder(env), f"{env.current_host}.json")
    try:
        built = report.build_report(
            env,
            outcome,
            job.samples,
            distribution=distribution,
            memory_limit=memory_limit(),
            now=time.time(),
        )
        text = report.encode(built, job.mask)
        os.makedirs(own_folder(env), exist_ok=True)
        Path(f"{path}.part").write_text(text)
        os.replace(f"{path}.part", path)
    except Exception as error:
        log.warning("The report could not be written to %s: %s", path, error)
        with contextlib.suppress(OSError):
            os.unlink(f"{path}.part")
