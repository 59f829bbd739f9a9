"""The sequence of a job: join the other hosts, run the host's life cycle, and review the result."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
from functools import partial
from typing import TYPE_CHECKING, Callable, Mapping, Sequence

from trainlaunch.cluster import rendezvous
from trainlaunch.diagnosis.masking import masker
from trainlaunch.host.variables import Variables
from trainlaunch.inject import JOB_VARIABLE, MODULE_VARIABLE
from trainlaunch.job.planning import Parts, Planner, preview
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.events import Event, failures_in
from trainlaunch.model.outcome import Failure, Outcome, signal_name
from trainlaunch.model.plan import Plan
from trainlaunch.model.samples import Sample
from trainlaunch.platforms.registry import choose_runner
from trainlaunch.runners.base import DistributedRunner, ProcessRunner, Runner
from trainlaunch.system import signals
from trainlaunch.system.hardware import GpuWatch
from trainlaunch.system.spawning import run_beside

if TYPE_CHECKING:
    from trainlaunch.checkpoints.keeper import CheckpointKeeper
    from trainlaunch.cluster.link import Link
    from trainlaunch.host.machine import RealMachine
    from trainlaunch.host.sampler import Sampler
    from trainlaunch.job.preparation import AttemptPreparation
    from trainlaunch.model.course import Course

log = logging.getLogger("trainlaunch")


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
        self._sampler: Sampler | None = None
        self._events: list[Event] = []
        self._gpus = GpuWatch(env.variables, env.settings.probe_timeout, env.devices.gpu_ids)
        #: Takes a stop's signal. Until the run has begun, it only keeps it.
        self._early_stops: list[int] = []
        self._take_stop: Callable[[int], None] = self._early_stops.append
        self._link: Link | None = None
        if env.network.rendezvous and len(self.tied_hosts) > 1:
            rendezvous.check_secret(self.env, hands_out_keys=self.runner.hands_out_keys(self.env))

    @property
    def samples(self) -> Sequence[Sample]:
        """Of the latest run, so far. Any thread may ask."""
        return self._sampler.samples if self._sampler else ()

    @property
    def courses(self) -> Mapping[int, Course]:
        """How each attempt of the latest run has come on."""
        return dict(self._sampler.courses) if self._sampler else {}

    @property
    def tied_hosts(self) -> Sequence[str]:
        """The hosts that start and fail together, leader first. A lone host leads itself."""
        hosts = tuple(self.runner.tied_hosts(self.env))
        settings = self.env.settings
        is_watched = settings.hang_timeout or settings.startup_timeout or settings.fail_pattern
        if not (hosts or self.env.distributions) and (is_watched or settings.require_model):
            # One host's silence is no hang while another prints, and any may save the model.
            hosts = self.env.hosts
        if not hosts and self.env.network.rendezvous and settings.tie_hosts:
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
        return self.env.port_on(self.linked_hosts[0], self.env.settings.link_port)

    def plan(self) -> Plan:
        """What ``run`` would start. Code that is not there yet is read from a temporary copy."""
        return preview(self.env, self.runner, self.parts)[1]

    def run(self) -> Outcome:
        """Returns when the job has ended on every tied host, and none of its processes is left."""
        self._events = []
        try:
            with signals.forwarded_to(self._signalled):
                outcome = self._have_launcher_run() or self._run_here()
        finally:
            # What came too late for this run is not for the next.
            self._early_stops.clear()
            self._take_stop = self._early_stops.append
        if outcome.succeeded:
            for warning in self.runner.review(self.env):
                log.warning("%s", warning)
        failures = tuple(failure for _, failure in failures_in(self._events))
        if outcome.cause and not failures:
            failures = (outcome.cause,)
        return outcome.replace(failures=failures, events=tuple(self._events))

    def stop(self, signal: int = signal.SIGTERM) -> None:
        """Stop the job on every tied host. Safe in any thread, and in a signal handler."""
        self._take_stop(int(signal))

    def _run_here(self) -> Outcome:
        # A script or a training module that only imports us should not pay for this.
        from trainlaunch.checkpoints.keeper import CheckpointKeeper
        from trainlaunch.cluster.claims import Claims
        from trainlaunch.cluster.link import Link, join
        from trainlaunch.host.attempt import Host
        from trainlaunch.host.loop import Loop
        from trainlaunch.host.machine import RealMachine

        env, hosts = self.env, self.tied_hosts
        wants_model = self.parts.expects_model and (
            env.conventions.expects_model or env.settings.require_model
        )
        host = Host(
            env.current_host,
            env.settings,
            env.conventions,
            is_leader=env.current_host == hosts[0],
            is_tied=len(hosts) > 1,
            is_loosely_tied=self.is_loosely_tied,
            is_only_host=len(env.hosts) == 1,
            expects_model=bool(wants_model and env.leader in hosts and not _is_inside(env)),
            shares_at_start=len(hosts) > 1 and env.network.shares_at_start(env.settings),
            training_module=self.parts.training_module,
            mask=self.mask,
        )
        checkpoints = CheckpointKeeper(
            env, self.linked_hosts, all_wait=len(hosts) == len(env.hosts)
        )
        claims = Claims()
        try:
            shift = rendezvous.claim(claims, env, self.runner.ports, is_tied=host.is_tied)
            # It joins first, so that a failed fetch or install reaches every host.
            machine = RealMachine(
                env,
                host,
                Loop(),
                join=partial(
                    join,
                    env,
                    self.linked_hosts,
                    self.link_port,
                    is_loose=self.is_loosely_tied,
                    port_shift=shift,
                ),
                prepare=partial(self._prepare, checkpoints),
                checkpoints=checkpoints,
                on_event=self._announce,
                init=self.parts.init,
            )
        except LaunchError as error:
            claims.close()
            return Outcome(Failure(env.current_host, str(error)))
        lifecycle, link = machine.lifecycle, machine.link
        assert isinstance(link, Link)
        self._link, self._sampler = link, machine.sampler
        if self.parts.training_module:
            from trainlaunch.job.launch_maker import LaunchMaker

            machine.make_launch = LaunchMaker(machine, link).make
        self._pass_stops_to(partial(machine.post, self._begin_stop, machine))
        try:
            with signals.forwarded_to(partial(_other_signal, machine)):
                outcome = machine.loop.run(machine)
            return outcome.replace(stop_origin=lifecycle.stop_terms.origin)
        finally:
            machine.close()
            claims.close()
            checkpoints.close()
            link.close(
                lambda: bool(not lifecycle.outcome or lifecycle.stop_signal or signals.stopped_at())
            )

    def _begin_stop(self, machine: RealMachine, origin: int) -> None:
        """Gives the life cycle a stop, once the platform has said how long it may take."""
        from trainlaunch.cluster.messages import StopTerms

        lifecycle, grace_of = machine.lifecycle, self.parts.grace_of
        number = _for_the_script(origin)
        if not grace_of or lifecycle.stop_signal:
            lifecycle.on_stop(number, StopTerms(origin))
            return

        def ask_first() -> None:
            grace = None
            try:
                grace = grace_of(origin)
            finally:
                machine.post(lifecycle.on_stop, number, StopTerms(origin, grace))

        run_beside("grace", ask_first)

    def _have_launcher_run(self) -> Outcome | None:
        """Has the launcher run the job, if this is a training module's process. Else gives None."""
        if MODULE_VARIABLE not in os.environ or self.parts.training_module:
            return None
        from trainlaunch.job.launch_requests import Caller

        with contextlib.suppress(OSError):
            caller = Caller(self.env, self.tied_hosts)
            self._pass_stops_to(lambda origin: caller.stop(_for_the_script(origin)))
            return caller.run(self._planner(0), self._announce)
        return None

    def _prepare(self, checkpoints: CheckpointKeeper, restarts: int) -> AttemptPreparation:
        from trainlaunch.job.preparation import AttemptPreparation

        # The same on every tied host, because horovodrun gives the leader's variables to all ranks.
        job = rendezvous.short_id(self.env) if self.env.network.rendezvous else self.link_port
        name = f"{job}-{restarts}" if len(self.tied_hosts) > 1 else None
        variables = Variables(self.env, name, restarts)
        planner = self._planner(restarts)
        return AttemptPreparation(planner, variables, self.mask, checkpoints)

    def _planner(self, restarts: int) -> Planner:
        env, link = self.env, self._link
        meet = partial(rendezvous.meet, env, link) if link and env.network.rendezvous else None
        return Planner(env, self.runner, self.parts, restarts, self._gpus, self.mask, meet)

    def _announce(self, event: Event) -> None:
        self._events.append(event)
        for observe in self.observers:
            observe(event)

    def _pass_stops_to(self, take: Callable[[int], None]) -> None:
        self._take_stop = take
        for number in self._early_stops:
            take(number)

    def _signalled(self, number: int) -> None:
        if signals.is_stop(number):
            self.stop(number)


def _for_the_script(origin: int) -> int:
    """The signal that the script gets for one that has stopped the job."""
    return origin if origin in (signal.SIGINT, signal.SIGKILL) else int(signal.SIGTERM)


def _other_signal(machine: RealMachine, number: int) -> None:
    if number == signals.INSPECT:
        machine.post(machine.lifecycle.on_stacks_wanted)
    elif not signals.is_stop(number):
        text = f"Ignoring {signal_name(number)}, which is no stop on this platform"
        machine.post(machine.log, logging.WARNING, text)


def _runner_for(env: Environment, given: Runner | None) -> Runner:
    if isinstance(given, DistributedRunner) and env.distribution_groups:
        # For its complaints about the groups.
        env.takes_part()
        if env.current_host not in env.distribution_hosts:
            return ProcessRunner()
    return given or choose_runner(env)


def _is_inside(env: Environment) -> bool:
    """Whether a process of a running job has made this one."""
    return JOB_VARIABLE in env.variables


def _without_others_duties(env: Environment) -> Environment:
    """Switches off the watching and restarting that are not this job's to do on this host."""
    settings = env.settings
    if _is_inside(env):
        settings = settings.without_watching()
        if env.network.rendezvous and env.network.roster:
            # The job around this one has that name, those ports, and the tie.
            inner = env.network.rendezvous.replace(job_id=f"in {env.network.rendezvous.job_id}")
            env = env.replace(network=env.network.replace(rendezvous=inner, roster=None))
            settings = settings.replace(tie_hosts=False)
    elif env.distributions and env.current_host not in env.distribution_hosts:
        # It may well wait in silence for the hosts that train.
        settings = settings.replace(hang_timeout=0, startup_timeout=0)
    return env.replace(settings=settings)
