"""The life of one host, from the first step to the verdict."""

from __future__ import annotations

import enum
import itertools
import logging
from functools import partial
from signal import SIGKILL, SIGTERM
from typing import Any, Callable, Sequence

from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import no_model
from trainlaunch.diagnosis.statuses import signal_name
from trainlaunch.host import actions as do
from trainlaunch.host import events as on
from trainlaunch.host.actions import SCRIPTS, Purpose, Reactor
from trainlaunch.host.attempt import Attempt, Child, Host
from trainlaunch.host.engine import Engine
from trainlaunch.host.progress import Inspecting, Silence
from trainlaunch.host.pythons import Pythons
from trainlaunch.host.start import Starting
from trainlaunch.host.stop import Stopping
from trainlaunch.host.teardown import Teardown
from trainlaunch.inject import control
from trainlaunch.model import events, serial
from trainlaunch.model.facts import ChildReport, Exit
from trainlaunch.model.outcome import Doubt, Failure, Kind, Outcome

# A job must not succeed for want of time to look into a crash, unless that look itself is stuck.
_CHECK_SECONDS = 20
_REMINDER_SECONDS = 30


class Phase(enum.Enum):
    """Where a host is in one attempt."""

    #: The code is staged, the services come up, and the host waits until all the others are ready.
    STARTING = enum.auto()
    #: From the start of the tasks until the verdict. A stop is played out in this phase.
    RUNNING = enum.auto()
    #: The verdict or a restart is known, and the children are being ended.
    ENDING = enum.auto()
    #: What they left behind is being killed, and their last output passed on.
    CLEANING = enum.auto()
    FINISHED = enum.auto()


class HostPolicy:
    """Takes the events of ``host.events``, and the messages that the link delivers."""

    def __init__(self, host: Host) -> None:
        self.phase = Phase.STARTING
        #: The one place where a host knows that it is stopping.
        self.stop_signal: int | None = None
        self._host = host
        self._reactor = Reactor()
        self._ids = itertools.count(1)
        self._conclusion: Outcome | m.Restart | None = None
        self._link_failure: Failure | None = None
        self._new_attempt(0)
        self._rules: dict[type, Callable[[Any], None]] = {
            on.Begin: lambda _: self._start(),
            on.Tick: self._tick,
            on.StopSignalled: self._stop,
            on.StacksSignalled: lambda _: self._reactor.send(m.StacksRequested()),
            on.Exited: self._exited,
            on.ServiceReady: lambda event: self._starting.service_ready(event.child),
            on.Received: self._received,
            on.Disconnected: self._disconnected,
            on.Reply: lambda event: self._reactor.reply(event.request, event.result),
            on.Errored: self._errored,
            on.LineMatched: self._line_matched,
            m.LeaderKey: lambda message: self._starting.leader_key(message.key),
            m.LeaderReady: lambda _: self._starting.leader_ready(),
            m.AllCleared: lambda _: self._starting.prepare(),
            m.Start: self._run,
            m.Stop: self._stop,
            m.AllSaved: self._all_saved,
            m.AllRanksLeft: self._all_ranks_left,
            m.LeaderDone: self._leader_done,
            m.Inspect: self._inspect,
            m.Note: lambda message: self._reactor.log(logging.WARNING, message.text),
            m.Restart: self._conclude,
            m.Verdict: lambda verdict: self._conclude(verdict.outcome),
            m.LinkLost: self._link_lost,
        }

    @property
    def next_deadline(self) -> float:
        """When a Tick is due at the latest."""
        return self._reactor.next_deadline

    def handle(self, event: object, now: float) -> list[do.Action]:
        if type(event) not in self._rules:
            raise TypeError(f"no rule for {event!r}")
        self._reactor.now = now
        if self.phase is not Phase.FINISHED:
            self._rules[type(event)](event)
            self._reactor.run_due_timers()
            self._advance()
        return self._reactor.take_actions()

    def _new_attempt(self, number: int) -> None:
        self._attempt = Attempt(number, self._host, self._reactor, self._ids)
        self._starting = Starting(self._attempt, self._reactor)
        self._pythons = Pythons(self._attempt, self._reactor, lambda: bool(self.stop_signal))
        self._inspecting = Inspecting(self._attempt, self._pythons, self._reactor)
        self._engine: Engine | None = None
        self._silence: Silence | None = None
        self._stopping: Stopping | None = None
        self._teardown: Teardown | None = None
        #: Another host's engine can be quicker than the coordinator's word to us.
        self._early_requests: list[on.Received] = []
        self._awaits_engine = False
        #: Whether the host has said that it is done: without a stop, and after one.
        self._said_done: set[bool] = set()
        #: What the job that a training module runs is doing, if it runs one.
        self._inner_activity = ""

    def _start(self) -> None:
        self._attempt.record(events.ActivityBegan, "wait")
        self._remind(self._reactor.now)
        if not self._attempt.number:
            self._starting.prepare()

    def _run(self, start: m.Start) -> None:
        attempt, plan = self._attempt, self._attempt.plan
        if self.phase is not Phase.STARTING or self.stop_signal:
            return
        self.phase = Phase.RUNNING
        attempt.record(events.ActivityBegan, "run")
        if plan.ssh and plan.ssh.port and self._host.is_leader:
            self._reactor.do(do.ConfigureSsh(start.members))
        # Whole lines matter only where several processes share the log.
        tag = "" if plan.services or plan.ranks or len(plan.tasks) > 1 else None
        for command in plan.tasks:
            attempt.spawn(command, Purpose.TASK, tag)
        if plan.ranks:
            self._engine = Engine(plan.ranks, attempt, self._reactor)
            self._engine.start()
            self._awaits_engine = not (plan.ranks.engine or self._host.is_leader)
        self._silence = Silence(self._host, self._reactor)
        self._remind(self._reactor.now)
        for request in self._early_requests:
            self._received(request)

    def _tick(self, tick: on.Tick) -> None:
        if self._silence and self.phase is Phase.RUNNING:
            # An engine's start-up is no hang, and nor is an install.
            if self._ranks_missing or self._inner_activity in ("wait", "fetch", "install"):
                self._silence.start_over()
            self._silence.check(tick, script_is_running=bool(self._attempt.running(*SCRIPTS)))

    def _remind(self, began: float) -> None:
        def remind() -> None:
            plan, seconds = self._attempt.plan, self._reactor.now - began
            has_finished = (plan.tasks or plan.ranks) and not self._attempt.running(*SCRIPTS)
            if self.phase is Phase.STARTING:
                self._reactor.do(do.LogWait(seconds, self._starting.awaited()))
            elif self._ranks_missing:
                self._reactor.do(do.LogWait(seconds, "this host's ranks to start"))
            # Inside another job, our reminders would pass for the script's output.
            elif has_finished and not self._host.is_nested:
                self._reactor.do(do.LogWait(seconds, ""))
            self._remind(began)

        self._reactor.after(_REMINDER_SECONDS, "reminder", remind)

    @property
    def _ranks_missing(self) -> bool:
        return bool(self._engine and self._engine.ranks_missing)

    @property
    def _is_active(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.RUNNING)

    def _stop(self, stop: on.StopSignalled | m.Stop) -> None:
        if self.stop_signal:
            if stop.signal == SIGKILL and self._stopping:
                self._stopping.kill()
            return
        self.stop_signal = stop.signal
        self._reactor.send(m.StopRequested(stop.signal))
        if self._is_active and not self._host.is_nested:
            name, grace = signal_name(stop.signal), self._host.settings.stop_grace
            self._reactor.log(
                logging.INFO, f"Stopping on {name}. The script has {grace:g} s to save"
            )

    def _all_saved(self, message: m.AllSaved) -> None:
        if self._stopping and self._is_active:
            self._stopping.all_saved(message.processes)

    def _all_ranks_left(self, _: m.AllRanksLeft) -> None:
        if self._engine and self._is_active:
            self._engine.all_ranks_left()

    def _leader_done(self, _: m.LeaderDone) -> None:
        ranks_run_on = self._ranks_missing or self._attempt.running(Purpose.RANK)
        if self._awaits_engine and ranks_run_on and self._is_active and not self.stop_signal:
            summary = "the engine reported success before this host's ranks had ended"
            self._attempt.fail(
                Failure(self._host.name, summary, doubt=Doubt.ENGINE, kind=Kind.SERVICE)
            )
        self._awaits_engine = False

    def _inspect(self, request: m.Inspect) -> None:
        if self._is_active:
            self._inspecting.inspect(request)

    def _line_matched(self, event: on.LineMatched) -> None:
        # A job inside a training module has seen that line too, and knows its rank.
        if self._is_active and not self._inner_activity:
            self._attempt.note(event.failure)
            self._reactor.send(m.RuleBroken(event.failure))

    def _errored(self, event: on.Errored) -> None:
        if self._is_active:
            self._attempt.fail(event.failure)
        else:
            self._reactor.log(logging.WARNING, event.failure.summary)

    def _exited(self, event: on.Exited) -> None:
        if child := self._attempt.children.get(event.child):
            child.has_printed_traceback = event.has_printed_traceback
            self._attempt.exited(child, event.status)

    def _received(self, event: on.Received) -> None:
        message = event.message
        if isinstance(message, control.RankRequest):
            if self.phase is Phase.STARTING:
                self._early_requests.append(event)
            elif self._engine and self.phase is Phase.RUNNING and not self.stop_signal:
                self._engine.start_rank(event.connection, message)
        elif isinstance(message, control.LoginFailed):
            # A host that has just died refuses logins too, and the link will say so.
            doubt = Doubt.UNEXPLAINED if message.is_explained else Doubt.ENGINE
            failure = Failure(message.host, message.summary, kind=Kind.SERVICE, doubt=doubt)
            self._errored(on.Errored(failure))
        elif isinstance(message, control.ModuleReturned):
            self._module_returned(event.connection, message)
        elif isinstance(message, control.StopDeclined):
            # It may also have got the signal from someone else.
            self._stop(on.StopSignalled(self.stop_signal or SIGTERM))
            if self._stopping and self._is_active:
                self._stopping.start_over(message.pid)
        elif isinstance(message, control.Alive):
            if self._silence:
                self._silence.hear(message)
        elif isinstance(message, control.EventForwarded):
            inner = serial.from_json(events.AnyEvent, message.event)
            if isinstance(inner, events.ActivityBegan):
                self._inner_activity = inner.activity
            self._reactor.do(do.AddEvent(inner.replace(attempt=self._attempt.number)))
        else:
            self._pythons.hear(event.connection, message)

    def _module_returned(self, connection: int, message: control.ModuleReturned) -> None:
        """Its process stays as a service: it may hold a server that the other hosts need."""
        tasks = [child for child in self._attempt.running(Purpose.TASK) if child.pid == message.pid]
        if not (tasks and self._is_active):
            self._reactor.do(do.Answer(connection, 0))
            return
        child = tasks[0]
        child.purpose, child.connection = Purpose.SERVICE, connection
        child.command = child.command.replace(may_finish=True)
        if message.failure:
            self._attempt.fail(serial.from_json(Failure, message.failure))
        if self._stopping:
            self._stopping.release(child)
        if self._host.is_tied:
            stays = "What it left running stays until every host is done"
            self._reactor.log(logging.INFO, f"{child.command.name} has ended. {stays}")

    def _disconnected(self, event: on.Disconnected) -> None:
        self._pythons.disconnected(event.connection, event.crash)
        for child in self._attempt.running(Purpose.RANK):
            if child.connection == event.connection and self._engine:
                child.is_abandoned = True
                if self._is_active and not self.stop_signal:
                    self._engine.rank_abandoned(child)

    def _link_lost(self, lost: m.LinkLost) -> None:
        self._link_failure = lost.failure
        if isinstance(self._conclusion, m.Restart):
            self._conclude(Outcome(lost.failure, bool(self.stop_signal)))
        self._all_saved(m.AllSaved(1))

    def _conclude(self, conclusion: Outcome | m.Restart) -> None:
        """A verdict may also overtake a restart."""
        if isinstance(self._conclusion, Outcome):
            return
        self._conclusion = conclusion
        if self._is_active:
            self.phase = Phase.ENDING
            self._starting.cancel()
            self._reactor.forget_pending()
            self._inspecting.conclude(conclusion.cause)
            self._attempt.record(events.ActivityBegan, "end")
            self._attempt.explaining = 0
            self._teardown = Teardown(self._attempt, self._pythons, self._reactor)

    def _advance(self) -> None:
        """Moves to the next phase if its conditions now hold."""
        attempt = self._attempt
        if self._host.is_loosely_tied and self._starting.is_ready:
            self._run(m.Start())
        if self._is_active:
            if self.stop_signal and not self._stopping:
                self._begin_stopping(self.stop_signal)
            for child in attempt.running(*Purpose):
                self._settle(child)
            self._report_done()
        if self.phase is Phase.RUNNING:
            attempt.note_if_launched()
        if self.phase is Phase.ENDING and self._teardown and self._teardown.is_over():
            self.phase = Phase.CLEANING
            self._reactor.forget_pending()
            attempt.note_late_failures()
        if self.phase is Phase.CLEANING and self._teardown and not attempt.explaining:
            self._teardown = None
            self._clean_up()

    def _clean_up(self) -> None:
        assert self._conclusion
        has_succeeded = self._conclusion.cause is None
        query = do.CleanUp(
            self._conclusion == Outcome(),
            self._attempt.ranks_to_show(self._conclusion.cause),
            self._pythons.record_tolerated(has_succeeded=has_succeeded),
        )
        self._reactor.ask(query, self._cleaned_up)

    def _begin_stopping(self, number: int) -> None:
        self._starting.cancel()
        self._attempt.record(events.ActivityBegan, "stop")
        if self.phase is Phase.STARTING or self._ranks_missing:
            summary = f"stopped by {signal_name(number)} before the script had started"
            self._attempt.fail(
                Failure(self._host.name, summary, exit_code=128 + number, kind=Kind.STOP)
            )
        self._stopping = Stopping(number, self._attempt, self._pythons, self._reactor)
        self._inspecting.before_grace_ends()
        if self._link_failure:
            self._stopping.all_saved(1)

    def _settle(self, child: Child) -> None:
        """Deals with the end of a child: it has exited, or raised and may never exit."""
        given_up = self._pythons.given_up.get(child)
        if (child.exit_status is None and given_up is None) or child.is_being_checked:
            return
        if self._stopping and self._stopping.holds(child):
            return
        status = child.status or given_up or 0
        if self._stopping and child.purpose in SCRIPTS:
            status = self._stopping.status_of(child, status)
        if not (status or child.culprit or child.is_checked) and self._may_hide_a_crash(child):
            child.is_being_checked = True
            self._attempt.examine(child, partial(self._checked, child), seconds=_CHECK_SECONDS)
            return
        child.is_settled, has_failed = True, bool(status or child.culprit)
        if child.purpose is Purpose.STEP and not has_failed:
            self._starting.prepare()
        elif self._stopping and child.purpose is not Purpose.SERVICE:
            # Every proxy is held, and the engine ignored: if it saw an exit, it might kill ranks.
            if has_failed and child.purpose is not Purpose.ENGINE:
                self._stopping.blame(child, status)
        elif self._engine and child.purpose is Purpose.RANK:
            self._engine.rank_ended(child, status)
        elif self._engine and child.purpose is Purpose.ENGINE:
            self._engine.ended(child)
        elif has_failed or (child.purpose is Purpose.SERVICE and not child.command.may_finish):
            self._attempt.blame(child, status=status)
        elif child.purpose is Purpose.SERVICE:
            self._starting.service_ready(child.id)
        elif self._attempt.has_peers:
            self._reactor.send(m.Left(child.command.name, child.command.rank))

    def _may_hide_a_crash(self, child: Child) -> bool:
        has_failures = any(ended.has_failed for ended in child.exits.listed())
        return child.purpose in SCRIPTS and (has_failures or child.has_printed_traceback)

    def _checked(self, child: Child, exits: Sequence[Exit] | None) -> None:
        child.is_being_checked, child.is_checked = False, True
        for ended in exits or ():
            if not child.exits.get(ended.pid):
                # Only the output has told of it.
                self._pythons.tolerate(ended)
            if ended.is_main_work and not self._host.settings.trust_exit_status:
                child.culprit = ChildReport(pid=ended.pid)

    def _report_done(self) -> None:
        attempt, engine = self._attempt, self._engine
        if attempt.explaining:
            return
        is_saving = self._stopping and (self._stopping.is_waiting or attempt.running(*SCRIPTS))
        if self._link_failure and not is_saving:
            cause = min([*attempt.failures, self._link_failure], key=lambda failure: failure.doubt)
            self._conclude(Outcome(cause, bool(self.stop_signal)))
            return
        if self._stopping:
            ranks = (len(engine.ranks), engine.world_size) if engine else (0, 0)
            done, is_done = m.Done(True, *ranks), not is_saving
        else:
            is_busy = attempt.running(*SCRIPTS, Purpose.ENGINE) or self._awaits_engine
            is_done = self.phase is Phase.RUNNING and not (is_busy or attempt.has_failed)
            done = m.Done(False)
        if is_done and done.stopping not in self._said_done:
            self._said_done.add(done.stopping)
            if self._host.settings.fail_pattern:
                # The script's very last line may be the one that fails it.
                self._reactor.ask(do.CatchUp(), lambda _: self._look_for_model(done))
            else:
                self._look_for_model(done)

    def _look_for_model(self, done: m.Done) -> None:
        if self._host.expects_model and not done.stopping:
            self._reactor.ask(
                do.HasModel(), lambda has: self._say(done.replace(may_have_model=has))
            )
        else:
            self._say(done)

    def _say(self, done: m.Done) -> None:
        self._reactor.send(done)
        # Another host's script may be waiting for what this one has left running to go away.
        if self._host.is_loosely_tied and not done.stopping:
            if not done.may_have_model:
                self._reactor.log(logging.WARNING, f"The script {no_model(self._host.name)}")
            self._conclude(Outcome())

    def _cleaned_up(self, _: None) -> None:
        conclusion = self._conclusion
        assert conclusion
        self._attempt.record(events.AttemptEnded, conclusion.cause)
        if isinstance(conclusion, Outcome):
            self.phase = Phase.FINISHED
            self._reactor.do(do.Finish(conclusion))
            return
        self.phase, self._conclusion = Phase.STARTING, None
        self._new_attempt(conclusion.number)
        self._reactor.log(
            logging.WARNING,
            f"Restart {conclusion.number} of {self._host.settings.max_restarts}, "
            f"after: {conclusion.cause.reason}",
        )
        # A new service must not meet an old one on another host, so all wait for AllCleared.
        self._reactor.send(m.Cleared())
        self._start()
