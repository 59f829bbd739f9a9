"""The sequence of a job: join, stage, plan, supervise, and again after a restart."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import signal
from typing import Callable, Sequence

from trainlaunch.cluster.joining import join
from trainlaunch.cluster.link import Link
from trainlaunch.cluster.messages import Cleared, Inspect, Message, Restart, Stop
from trainlaunch.cluster.names import Resolver
from trainlaunch.diagnosis.masking import Masker
from trainlaunch.host.loop import Decided
from trainlaunch.host.supervisor import Supervisor
from trainlaunch.job import timing
from trainlaunch.job.starting import start_together
from trainlaunch.job.timing import clock
from trainlaunch.model.entry_point import EntryPoint
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.plan import Command, Plan
from trainlaunch.runners.base import Runner
from trainlaunch.runners.registry import choose_runner
from trainlaunch.staging import entry_points, steps
from trainlaunch.standalone import ROOT_VARIABLE
from trainlaunch.system import signals

log = logging.getLogger("trainlaunch")

_LONGEST_LOGGED = 4000


class Job:
    """One run of the user's program on this host.

    It works in any thread, forks no init, sets no signal handler and writes no result file.
    """

    #: How the last job in this process ended.
    _latest: Outcome | None = None

    def __init__(self, env: Environment, runner: Runner | None = None) -> None:
        self.runner = runner or choose_runner(env)
        self.env = _without_others_duties(env)
        self._mask = masker(env)
        self._stop_signal: int | None = None
        self._events: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._link: Link | None = None
        self._phase = "run"
        #: Where the code can be looked at, if that is not where it will run.
        self._code_copy: str | None = None

    def plan(self) -> Plan:
        """What ``run`` would start. Code that is not there yet is read from a temporary copy."""
        return self._preview()[1]

    def run(self) -> Outcome:
        """Returns when the job has ended on every tied host, and none of its processes is left."""
        return self._run(sweep=True)

    def stop(self, signal: int = signal.SIGTERM) -> None:
        """Stop the job on every tied host. Safe in any thread, and in a signal handler."""
        self._stop_signal = int(signal)
        self._events.put(Stop(int(signal)))

    def _run(self, prepare: Callable[[], None] = lambda: None, *, sweep: bool) -> Outcome:
        """``prepare`` may fail every tied host. Under an init, there is no need to ``sweep``."""
        self._events = queue.SimpleQueue()
        try:
            # Join first, so that a failed fetch or install reaches every host.
            link = self._link = join(self.env, self._tied_hosts(), self._link_port(), self._deliver)
        except LaunchError as error:
            return Outcome(Failure(self.env.current_host, str(error)))
        last: Supervisor | None = None
        with signals.forwarded_to(self._signalled):
            try:
                last = self._attempt(link, prepare, None, sweep=sweep)
                while last.restart:
                    last = self._attempt(link, self._forget_failure, last.restart, sweep=sweep)
            finally:
                clock.begin(None)
                link.close(lambda: bool(self._stop_signal) or not last)
        assert last.verdict
        Job._latest = last.verdict
        for warning in self.runner.review(self.env) if last.verdict.succeeded else ():
            log.warning("%s", warning)
        return last.verdict

    def _attempt(
        self, link: Link, prepare: Callable[[], None], restart: Restart | None, *, sweep: bool
    ) -> Supervisor:
        """Each has a supervisor of its own, so nothing from an earlier one can reach it."""
        restarts = restart.number if restart else 0
        port = link.tie.port if link.tie.hosts[1:] else None
        supervisor = Supervisor(self.env, self._mask, self._events, link.send, port, restarts)
        with contextlib.ExitStack() as stack:
            cleanup = stack.enter_context(contextlib.ExitStack())
            stack.callback(supervisor.close, sweep=sweep, hurry=lambda: bool(self._stop_signal))
            if self._stop_signal:
                self.stop(self._stop_signal)
            try:
                if restart:
                    link.send(Cleared())
                prepare()
                if restart:
                    self._await_others(restart, supervisor, link)
                else:
                    self._stage_and_resolve(supervisor, cleanup)
                self._launch(supervisor, link, cleanup)
                supervisor.supervise(link.waiting_for)
            except Decided:
                pass
            except Exception as error:
                self._report(error, supervisor)
        return supervisor

    def _deliver(self, message: Message) -> None:
        events = self._events
        if isinstance(message, Restart):
            # Whatever follows is for the next attempt.
            self._events = queue.SimpleQueue()
        events.put(message)

    def _signalled(self, number: int) -> None:
        if number != signals.INSPECT:
            self.stop(number)
        elif self._link:
            self._link.send(Inspect())

    def _stage_and_resolve(self, supervisor: Supervisor, cleanup: contextlib.ExitStack) -> None:
        resolver = Resolver(self._hosts_to_resolve(), self.env.settings.join_timeout)
        cleanup.callback(resolver.cancel)
        cleanup.callback(lambda: steps.tidy(self.env.code_dir) if self._phase == "fetch" else None)
        self._stage(supervisor)
        clock.begin(timing.WAITING)
        supervisor.call(resolver.wait, resolver.waiting_for)

    def _forget_failure(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self.env.output_dir, "failure"))

    def _await_others(self, restart: Restart, supervisor: Supervisor, link: Link) -> None:
        """A new service must not meet an old one on another host."""
        limit = self.env.settings.max_restarts
        log.warning("Restart %d of %d, after: %s", restart.number, limit, restart.cause.reason)
        clock.begin(timing.WAITING)
        supervisor.wait_until(lambda: supervisor.cleared, link.waiting_for)

    def _launch(self, supervisor: Supervisor, link: Link, cleanup: contextlib.ExitStack) -> None:
        plan = supervisor.call(self._plan)
        for line in str(plan).splitlines():
            line = self._mask(line)
            log.info("%s%s", line[:_LONGEST_LOGGED], " ..." * (len(line) > _LONGEST_LOGGED))
        start_together(self.env, plan, supervisor, link, cleanup)
        clock.begin(timing.RUNNING)
        self._started(supervisor.start_tasks())

    def _report(self, error: Exception, supervisor: Supervisor) -> None:
        """Tell every host, and wait for the verdict."""
        if isinstance(error, (LaunchError, OSError)):
            supervisor.fail(str(error), phase=self._phase)
        else:
            import traceback

            frames = traceback.format_tb(error.__traceback__)[-3:]
            supervisor.fail(f"{type(error).__name__}: {error}", "".join(frames), phase=self._phase)
        supervisor.await_verdict()

    def _tied_hosts(self) -> Sequence[str]:
        hosts = tuple(self.runner.tied_hosts(self.env))
        if not hosts and self.env.settings.hang_timeout and not self.env.distributions:
            # One host's silence is no hang while another prints.
            hosts = self.env.hosts
        return hosts if self.env.current_host in hosts else (self.env.current_host,)

    # The steps below are where `train` and the compatibility layer differ from a library call.

    def _link_port(self) -> int:
        return self.env.port_on(self._tied_hosts()[0], self.env.settings.link_port)

    def _hosts_to_resolve(self) -> Sequence[str]:
        env = self.env
        local = env.option("skip_name_lookup").text().lower() == "true"
        return () if local or not env.hosts[1:] else [env.address_of(host) for host in env.hosts]

    def _stage(self, supervisor: Supervisor) -> None:
        env = self.env
        self._phase = "fetch"
        clock.begin(timing.FETCHING)
        name = entry_points.check_name(env.program, env.code_dir)
        os.makedirs(env.code_dir, exist_ok=True)
        if fetch := steps.fetch_step(env, name):
            supervisor.run_step(fetch, "fetch")
        kind = entry_points.kind_of(name, env.code_dir)
        self._check_entry_point()
        clock.begin(timing.INSTALLING)
        for phase, install in steps.install_steps(env, kind, env.code_dir).items():
            supervisor.run_step(install, phase)
        self._phase = "run"

    def _preview(self) -> tuple[list[Command], Plan]:
        """The staging steps and the Plan."""
        import tempfile

        from trainlaunch.staging.fetch import fetch

        env = self.env
        name = entry_points.check_name(env.program, env.code_dir)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_code_copy", None)
            if fetching := steps.fetch_step(env, name):
                self._code_copy = stack.enter_context(tempfile.TemporaryDirectory())
                fetch(env.submit_directory, self._code_copy, env.region)
            code = self._code_copy or env.code_dir
            installs = steps.install_steps(
                env, entry_points.kind_of(name, code), env.code_dir, code
            )
            staging = [*filter(None, [fetching]), *installs.values()]
            self._check_entry_point()
            try:
                return staging, self._plan()
            except LaunchError as error:
                if not installs:
                    raise
                log.warning("There is no plan, unless the installs mend this: %s", error)
                return staging, Plan()

    def _check_entry_point(self) -> None:
        """A misspelt name should not wait for pip."""
        self._entry_point(self.env)

    def _plan(self) -> Plan:
        env = self.runner.amend(self.env)
        plan = self.runner.plan(env, self._entry_point(env), self.runner.probe(env))
        if not (plan.tasks or plan.ranks or self.runner.tied_hosts(env)[1:]):
            raise LaunchError(f"{type(self.runner).__name__} planned no task. Give its Plan one.")
        return plan

    def _entry_point(self, env: Environment) -> EntryPoint:
        name = entry_points.check_name(env.program, env.code_dir)
        code = self._code_copy or env.code_dir
        kind = entry_points.kind_of(name, code)
        launch = entry_points.launch_arguments(name, kind, code)
        variables = env.platform.script_variables(env)
        arguments = tuple(env.platform.script_arguments(env))
        return EntryPoint(name, kind, env.code_dir, launch, arguments, variables, env.variables)

    def _started(self, pid: int | None) -> None:
        """Called once the tasks are running."""


def _without_others_duties(env: Environment) -> Environment:
    """Switches off the watching and restarting that are not this job's to do on this host."""
    settings = env.settings
    if ROOT_VARIABLE in env.variables:
        # The job around this one sees all the hosts.
        settings = settings.replace(hang_timeout=0, quiet_notice=0, max_restarts=0)
    elif env.distributions and env.current_host not in env.distribution_hosts:
        # It may well wait in silence for the hosts that train.
        settings = settings.replace(hang_timeout=0)
    return env if settings is env.settings else env.replace(settings=settings)


def masker(env: Environment) -> Masker:
    return Masker(
        env.variables, env.hyperparameters, env.framework_parameters, env.hyperparameters_as_typed
    )
