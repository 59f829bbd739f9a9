"""The sequence of a job: join the other hosts, run the host's policy, and review the result."""

from __future__ import annotations

import logging
import queue
import signal
from typing import Callable, Sequence

from trainlaunch.cluster.joining import join
from trainlaunch.diagnosis.masking import Masker
from trainlaunch.host.attempt import Host
from trainlaunch.host.events import StacksSignalled, StopSignalled
from trainlaunch.host.lifecycle import HostPolicy
from trainlaunch.host.variables import Variables
from trainlaunch.inject import ROOT_VARIABLE
from trainlaunch.job.preparation import AttemptPreparation, Parts, preview
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.events import Event, failures_in
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.plan import Plan
from trainlaunch.model.samples import Sample
from trainlaunch.runners.base import DistributedRunner, ProcessRunner, Runner
from trainlaunch.runners.registry import choose_runner, takes_part
from trainlaunch.system import signals
from trainlaunch.system.gpus import GpuWatch

log = logging.getLogger("trainlaunch")

#: Called with every event of every job in this process.
observers: list[Callable[[Event], None]] = []


class Job:
    """One run of the user's program on this host.

    It works in any thread, forks no init, sets no signal handler and writes no result file.
    """

    def __init__(
        self, env: Environment, runner: Runner | None = None, *, parts: Parts | None = None
    ) -> None:
        self.runner = _runner_for(env, runner)
        self.env = _without_others_duties(env)
        self.parts = parts or Parts()
        self.mask = masker(env)
        #: Called with each event of this job, in the thread that runs it.
        self.observers: list[Callable[[Event], None]] = []
        self._events: list[Event] = []
        self._gpus = GpuWatch(env.variables, env.settings.probe_timeout)
        #: Of the last run, for the report.
        self.samples: Sequence[Sample] = ()
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()

    @property
    def tied_hosts(self) -> Sequence[str]:
        """The leader first. A host that is tied to no other leads itself."""
        hosts = tuple(self.runner.tied_hosts(self.env))
        settings = self.env.settings
        is_watched = settings.hang_timeout or settings.startup_timeout or settings.fail_pattern
        if not (hosts or self.env.distributions) and (is_watched or settings.require_model):
            # One host's silence is no hang while another prints, and any may save the model.
            hosts = self.env.hosts
        return hosts if self.env.current_host in hosts else (self.env.current_host,)

    @property
    def is_loosely_tied(self) -> bool:
        """Whether it shares failures, stops and restarts with hosts that it does not wait for."""
        env = self.env
        is_wanted = self.parts.ties_loosely and env.settings.tie_hosts and not env.distributions
        return is_wanted and len(env.hosts) > 1 and len(self.tied_hosts) == 1

    @property
    def linked_hosts(self) -> Sequence[str]:
        """The hosts that it is tied to in either way, the leader first."""
        if not self.is_loosely_tied:
            return self.tied_hosts
        return sorted(self.env.hosts, key=lambda host: host != self.env.leader)

    @property
    def link_port(self) -> int:
        usual = self.env.settings.link_port + self.parts.link_port_offset
        return self.env.port_on(self.linked_hosts[0], usual)

    def plan(self) -> Plan:
        """What ``run`` would start. Code that is not there yet is read from a temporary copy."""
        return preview(self.env, self.runner, self.parts)[1]

    def run(self) -> Outcome:
        """Returns when the job has ended on every tied host, and none of its processes is left."""
        self._events = []
        try:
            outcome = self._join_and_run()
        finally:
            # What came too late for this run is not for the next.
            self._queue = queue.SimpleQueue()
        if outcome.succeeded:
            for warning in self.runner.review(self.env):
                log.warning("%s", warning)
        failures = tuple(failure for _, failure in failures_in(self._events))
        if outcome.cause and not failures:
            failures = (outcome.cause,)
        return outcome.replace(failures=failures, events=tuple(self._events))

    def stop(self, signal: int = signal.SIGTERM) -> None:
        """Stop the job on every tied host. Safe in any thread, and in a signal handler."""
        self._queue.put(StopSignalled(int(signal)))

    def _join_and_run(self) -> Outcome:
        # It needs psutil, which a script that only imports us should not pay for.
        from trainlaunch.host.machine import Executor, run_host

        env, hosts = self.env, self.tied_hosts
        try:
            # Join first, so that a failed fetch or install reaches every host.
            link = join(
                env,
                self.linked_hosts,
                self.link_port,
                self._queue.put,
                is_loose=self.is_loosely_tied,
            )
        except LaunchError as error:
            return Outcome(Failure(env.current_host, str(error)))
        is_nested = ROOT_VARIABLE in env.variables
        host = Host(
            env.current_host,
            env.settings,
            is_leader=env.current_host == hosts[0],
            is_tied=len(hosts) > 1,
            is_loosely_tied=self.is_loosely_tied,
            is_only_host=len(env.hosts) == 1,
            is_nested=is_nested,
            expects_model=self.parts.expects_model and env.leader in hosts and not is_nested,
            extra_grace=self.parts.extra_grace,
            mask=self.mask,
        )
        policy = HostPolicy(host)
        executor = Executor(
            env,
            link,
            prepare=self._prepare,
            post=self._queue.put,
            mask=self.mask,
            on_event=self._announce,
            init=self.parts.init,
        )
        outcome = None
        with signals.forwarded_to(self._signalled):
            try:
                outcome = run_host(policy, self._queue, executor)
            finally:
                executor.close()
                self.samples = executor.sampler.samples
                link.close(lambda: not outcome or bool(policy.stop_signal or signals.stopped_at()))
        return outcome

    def _prepare(self, restarts: int) -> AttemptPreparation:
        port = self.link_port if len(self.tied_hosts) > 1 else None
        variables = Variables(self.env, port, restarts)
        return AttemptPreparation(
            self.env, self.runner, self.parts, variables, self.mask, self._gpus
        )

    def _announce(self, event: Event) -> None:
        self._events.append(event)
        for observe in (*self.observers, *observers):
            observe(event)

    def _signalled(self, number: int) -> None:
        self._queue.put(StacksSignalled() if number == signals.INSPECT else StopSignalled(number))


def _runner_for(env: Environment, given: Runner | None) -> Runner:
    if isinstance(given, DistributedRunner) and env.distribution_groups:
        # For its complaints about the groups.
        takes_part(env)
        if env.current_host not in env.distribution_hosts:
            return ProcessRunner()
    return given or choose_runner(env)


def _without_others_duties(env: Environment) -> Environment:
    """Switches off the watching and restarting that are not this job's to do on this host."""
    settings = env.settings
    if ROOT_VARIABLE in env.variables:
        # The job around this one sees all the hosts.
        settings = settings.replace(
            hang_timeout=0, startup_timeout=0, quiet_notice=0, max_restarts=0, require_model=False
        )
    elif env.distributions and env.current_host not in env.distribution_hosts:
        # It may well wait in silence for the hosts that train.
        settings = settings.replace(hang_timeout=0, startup_timeout=0)
    return env.replace(settings=settings)


def masker(env: Environment) -> Masker:
    return Masker(
        env.variables, env.hyperparameters, env.framework_parameters, env.hyperparameters_as_typed
    )
