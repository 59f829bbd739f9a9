"""A job as ``train`` runs it: reported in the log, in the platform's results and by the status."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
from functools import partial
from typing import TYPE_CHECKING

from trainlaunch.diagnosis.masking import Masker, masker
from trainlaunch.job.job import Job
from trainlaunch.job.narration import (
    Advice,
    closing_line,
    distribution_name,
    findings_to_repeat,
    opening_line,
    unused_settings,
)
from trainlaunch.job.planning import Parts
from trainlaunch.job.reporter import Reporter, Warnings
from trainlaunch.model.environment import Environment
from trainlaunch.model.events import Event
from trainlaunch.model.outcome import Failure, Kind, Outcome, signal_name
from trainlaunch.platforms.base import Platform
from trainlaunch.platforms.registry import detect
from trainlaunch.runners.base import Runner
from trainlaunch.system import signals
from trainlaunch.system.logs import BackgroundLog
from trainlaunch.system.spawning import raise_file_limit

if TYPE_CHECKING:
    from trainlaunch.sync.handle import Sync

log = logging.getLogger("trainlaunch")

# If the platform has not ended the container by then, the stop was not its own.
_LONGEST_STAY = 600
_STAYING = (
    "The result is recorded. `train` stays until the container is ended, because {}. "
    "A second signal ends it now"
)


def run_and_report(runner: Runner | None = None, *, init: int | None = None) -> int:
    """Returns the exit status, which is 0 only once the success has been recorded."""
    writer = BackgroundLog()
    writer.mask = Masker(os.environ)
    platform = detect(os.environ, is_launcher=True)
    if init:
        signals.install_all(platform.stop_signals)
    host = platform.host_name()
    timeline: list[Event] = []
    job: Job | None = None
    reporter: Reporter | None = None
    log.addHandler(warnings := Warnings())
    syncs: list[Sync] = []
    try:
        raise_file_limit()
        env = platform.load()
        writer.mask = masker(env)
        # To `logging`, 0 would mean the root logger's level.
        log.setLevel(max(1, env.log_level))
        log.info("%s", opening_line(env, runner))
        for warning in (*unused_settings(env), *platform.warnings(env)):
            log.warning("%s", warning)
        parts = Parts(set_up=partial(_set_up, env, platform, syncs), init=init)
        job = job_for(env, runner, parts.replace(grace_of=platform.grace_finder(env)))
        advice = Advice(env, runner)
        job.observers += [timeline.append, advice.observe]
        if job.env.settings.report:
            reporter = Reporter(job, distribution_name(env, runner), timeline, warnings)
            job.observers.append(reporter.observe)
            reporter.start()
        outcome = job.run()
        advice.give()
        for finding in findings_to_repeat(timeline, env.current_host):
            log.info("%s", finding)
        if outcome.succeeded:
            status = platform.finish(outcome, host, writer.mask)
    except Exception as error:
        log.debug("The launcher has failed", exc_info=True)
        outcome = Outcome(Failure.from_error(host, error, writer.mask))
    try:
        if outcome.cause:
            log.error("%s", outcome.cause.reason)
            status = platform.finish(outcome, host, writer.mask)
        elif status:
            log.info("The job was stopped, and its script has ended well. Exit status: %d", status)
        else:
            log.info("The job succeeded%s", " after a stop" if outcome.stopped else "")
        if reporter:
            reporter.finish(outcome)
        for sync in syncs:
            sync.finish(
                succeeded=outcome.succeeded,
                stopped_at=signals.stopped_at,
                seconds_until_kill=env.conventions.seconds_until_kill,
            )
        log.info("%s", closing_line(timeline, job.samples if job else ()))
        is_stopped = outcome.was_interrupted and not signals.was_interrupted_by_hand()
        if is_stopped and (reason := platform.reason_to_stay()):
            log.info("%s", _STAYING.format(reason))
            signals.await_second_stop(_LONGEST_STAY)
    finally:
        log.removeHandler(warnings)
        writer.finish()
    return status


def job_for(env: Environment, runner: Runner | None, parts: Parts) -> Job:
    """The job of the user's script, or of the image's training module."""
    parts = parts.replace(ties_loosely=not runner)
    if env.training_module and not runner:
        from trainlaunch.job.training_module import module_job

        return module_job(env, parts)
    return Job(env, runner, parts=parts)


def report_killed_launcher(number: int) -> int:
    """Records, in init, that a signal has killed the launcher. Gives the exit status."""
    platform = detect(os.environ, is_launcher=True)
    kind = Kind.STOP if number in platform.stop_signals else Kind.LAUNCH
    if kind is Kind.STOP:
        summary = f"stopped by {signal_name(number)} before the script had started"
    else:
        summary = f"the launcher was killed by {signal_name(number)}"
    host = platform.host_name()
    failure = Failure(host, summary, exit_code=128 + number, kind=kind)
    status = platform.finish(
        Outcome(failure, stopped=kind is Kind.STOP, stop_origin=number), host, str
    )
    if number == signal.SIGTERM and (reason := platform.reason_to_stay()):
        os.write(2, f"trainlaunch: {_STAYING.format(reason)}\n".encode())
        # Init keeps its signals blocked.
        signal.sigtimedwait(platform.stop_signals, _LONGEST_STAY)
    return status


def _set_up(env: Environment, platform: Platform, syncs: list[Sync]) -> None:
    platform.prepare(env)
    for directory in (env.model_dir, env.output_data_dir):
        # A job that needs neither may run on a read-only root.
        with contextlib.suppress(OSError):
            os.makedirs(directory, exist_ok=True)
    if destination := env.intermediate_destination:
        from trainlaunch.sync.handle import start_sync

        if sync := start_sync(env.output_dir, destination, env.job_name, env.region):
            syncs.append(sync)
