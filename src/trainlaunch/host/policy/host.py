"""The life of one host, from the first step to the verdict."""

from __future__ import annotations

import enum
import itertools
import logging
from signal import SIGKILL, SIGTERM
from typing import Any, Callable

from trainlaunch.cluster import messages as m
from trainlaunch.diagnosis.statuses import signal_name
from trainlaunch.host.policy import actions as do
from trainlaunch.host.policy import events as on
from trainlaunch.host.policy.actions import Role
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.host.policy.attempt import SCRIPT_ROLES, Attempt, Child, Host
from trainlaunch.host.policy.ending import Ending
from trainlaunch.host.policy.engine import Engine
from trainlaunch.host.policy.finishing import Finishing
from trainlaunch.host.policy.inspecting import Inspecting
from trainlaunch.host.policy.pythons import Pythons
from trainlaunch.host.policy.silence import Silence
from trainlaunch.host.policy.starting import Starting
from trainlaunch.host.policy.stopping import Stopping
from trainlaunch.model import events, serial
from trainlaunch.model.outcome import CIRCUMSTANCE, ENGINE, Failure, Outcome
from trainlaunch.standalone import control

_REMINDER_SECONDS = 30


class Phase(enum.Enum):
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
    """Takes the events of ``policy.events``, and the messages that the link delivers."""

    def __init__(self, host: Host) -> None:
        self.phase = Phase.STARTING
        #: The one place where a host knows that it is stopping.
        self.stop_signal: int | None = None
        self._host = host
        self._agenda = Agenda()
        self._ids = itertools.count(1)
        self._conclusion: Outcome | m.Restart | None = None
        self._link_failure: Failure | None = None
        self._new_attempt(0)
        self._rules: dict[type, Callable[[Any], None]] = {
            on.Begin: lambda _: self._start(),
            on.Tick: self._tick,
            on.StopSignalled: self._stop,
            on.StacksSignalled: lambda _: self._agenda.send(m.StacksRequested()),
            on.Exited: self._exited,
            on.ServiceReady: lambda event: self._starting.service_ready(event.child),
            on.Received: self._received,
            on.Disconnected: self._disconnected,
            on.Reply: lambda event: self._agenda.reply(event.request, event.result),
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
            m.Note: lambda message: self._agenda.log(logging.WARNING, message.text),
            m.Restart: self._conclude,
            m.Verdict: lambda verdict: self._conclude(verdict.outcome),
            m.LinkLost: self._link_lost,
        }

    @property
    def next_deadline(self) -> float:
        """When a Tick is due at the latest."""
        return self._agenda.next_deadline

    def handle(self, event: object, now: float) -> list[do.Action]:
        if type(event) not in self._rules:
            raise TypeError(f"no rule for {event!r}")
        self._agenda.now = now
        if self.phase is not Phase.FINISHED:
            self._rules[type(event)](event)
            self._agenda.run_due_timers()
            self._advance()
        return self._agenda.take_actions()

    def _new_attempt(self, number: int) -> None:
        self._attempt = Attempt(number, self._host, self._agenda, self._ids)
        self._starting = Starting(self._attempt, self._agenda)
        self._pythons = Pythons(self._attempt, self._agenda, lambda: bool(self.stop_signal))
        self._inspecting = Inspecting(self._attempt, self._pythons, self._agenda)
        self._engine: Engine | None = None
        self._silence: Silence | None = None
        self._stopping: Stopping | None = None
        self._ending: Ending | None = None
        #: Another host's engine can be quicker than the coordinator's word to us.
        self._early_requests: list[on.Received] = []
        self._awaits_engine = False
        self._finishing = Finishing(self._attempt, self._agenda)
        #: What the job that a training module runs is doing, if it runs one.
        self._inner_activity = ""

    def _start(self) -> None:
        self._attempt.record(events.ActivityBegan, "wait")
        self._remind(self._agenda.now)
        if not self._attempt.number:
            self._starting.prepare()

    def _run(self, start: m.Start) -> None:
        attempt, plan = self._attempt, self._attempt.plan
        if self.phase is not Phase.STARTING or self.stop_signal:
            return
        self.phase = Phase.RUNNING
        attempt.record(events.ActivityBegan, "run")
        if plan.ssh and plan.ssh.port and self._host.is_leader:
            self._agenda.do(do.ConfigureSsh(start.members))
        # Whole lines matter only where several processes share the log.
        tag = "" if plan.services or plan.ranks or len(plan.tasks) > 1 else None
        for command in plan.tasks:
            attempt.spawn(command, Role.TASK, tag)
        if plan.ranks:
            self._engine = Engine(plan.ranks, attempt, self._agenda)
            self._engine.start()
            self._awaits_engine = not (plan.ranks.engine or self._host.is_leader)
        self._silence = Silence(self._host, self._agenda)
        self._remind(self._agenda.now)
        for request in self._early_requests:
            self._received(request)

    def _tick(self, tick: on.Tick) -> None:
        if self._silence and self.phase is Phase.RUNNING:
            # An engine's start-up is no hang, and nor is an install.
            if self._ranks_missing or self._inner_activity in ("wait", "fetch", "install"):
                self._silence.start_over()
            self._silence.check(tick, script_is_running=bool(self._attempt.running(*SCRIPT_ROLES)))

    def _remind(self, began: float) -> None:
        def remind() -> None:
            plan, seconds = self._attempt.plan, self._agenda.now - began
            has_finished = (plan.tasks or plan.ranks) and not self._attempt.running(*SCRIPT_ROLES)
            if self.phase is Phase.STARTING:
                self._agenda.do(do.LogWait(seconds, self._starting.awaited()))
            elif self._ranks_missing:
                self._agenda.do(do.LogWait(seconds, "this host's ranks to start"))
            # Inside another job, our reminders would pass for the script's output.
            elif has_finished and not self._host.is_nested:
                self._agenda.do(do.LogWait(seconds, ""))
            self._remind(began)

        self._agenda.after(_REMINDER_SECONDS, "reminder", remind)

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
        self._agenda.send(m.StopRequested(stop.signal))
        if self._is_active and not self._host.is_nested:
            name, grace = signal_name(stop.signal), self._host.settings.stop_grace
            self._agenda.log(
                logging.INFO, f"Stopping on {name}. The script has {grace:g} s to save"
            )

    def _all_saved(self, message: m.AllSaved) -> None:
        if self._stopping and self._is_active:
            self._stopping.all_saved(message.processes)

    def _all_ranks_left(self, _: m.AllRanksLeft) -> None:
        if self._engine and self._is_active:
            self._engine.all_ranks_left()

    def _leader_done(self, _: m.LeaderDone) -> None:
        ranks_run_on = self._ranks_missing or self._attempt.running(Role.RANK)
        if self._awaits_engine and ranks_run_on and self._is_active and not self.stop_signal:
            summary = "the engine reported success before this host's ranks had ended"
            self._attempt.fail(Failure(self._host.name, summary, doubt=ENGINE))
        self._awaits_engine = False

    def _inspect(self, request: m.Inspect) -> None:
        if self._is_active:
            self._inspecting.inspect(request)

    def _line_matched(self, event: on.LineMatched) -> None:
        # A job inside a training module has seen that line too, and knows its rank.
        if self._is_active and not self._inner_activity:
            self._attempt.note(event.failure)
            self._agenda.send(m.RuleBroken(event.failure))

    def _errored(self, event: on.Errored) -> None:
        if self._is_active:
            self._attempt.fail(event.failure)
        else:
            self._agenda.log(logging.WARNING, event.failure.summary)

    def _exited(self, event: on.Exited) -> None:
        if child := self._attempt.children.get(event.child):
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
            doubt = CIRCUMSTANCE if message.is_explained else ENGINE
            self._errored(on.Errored(Failure(message.host, message.summary, doubt=doubt)))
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
            self._agenda.do(do.AddEvent(inner.replace(attempt=self._attempt.number)))
        else:
            self._pythons.hear(event.connection, message)

    def _module_returned(self, connection: int, message: control.ModuleReturned) -> None:
        """Its process stays as a service: it may hold a server that the other hosts need."""
        tasks = [child for child in self._attempt.running(Role.TASK) if child.pid == message.pid]
        if not (tasks and self._is_active):
            self._agenda.do(do.Answer(connection, 0))
            return
        child = tasks[0]
        child.role, child.connection = Role.SERVICE, connection
        child.command = child.command.replace(may_finish=True)
        if message.failure:
            self._attempt.fail(serial.from_json(Failure, message.failure))
        if self._stopping:
            self._stopping.release(child)
        if self._host.is_tied:
            stays = "What it left running stays until every host is done"
            self._agenda.log(logging.INFO, f"{child.command.name} has ended. {stays}")

    def _disconnected(self, event: on.Disconnected) -> None:
        self._pythons.disconnected(event.connection)
        for child in self._attempt.running(Role.RANK):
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
        self._conclusion = conclusion
        if self._is_active:
            self.phase = Phase.ENDING
            self._starting.cancel()
            self._agenda.forget_pending()
            self._inspecting.conclude(conclusion.cause)
            self._attempt.record(events.ActivityBegan, "end")
            for child in self._attempt.children.values() if conclusion == Outcome() else ():
                self._agenda.do(do.LogSwallowed(child.id, child.raised))
            self._ending = Ending(self._attempt, self._pythons, self._agenda)

    def _advance(self) -> None:
        """Draws the conclusions from whatever has changed."""
        if self._is_active:
            if self.stop_signal and not self._stopping:
                self._begin_stopping(self.stop_signal)
            for child in self._attempt.running(*Role):
                self._settle(child)
            self._report_done()
        if self.phase is Phase.RUNNING:
            self._attempt.note_if_launched()
        if self.phase is Phase.ENDING and self._ending and self._ending.is_over():
            self.phase = Phase.CLEANING
            self._agenda.forget_pending()
            self._attempt.note_late_failures()
            ranks = self._attempt.ranks_to_show(
                self._conclusion.cause if self._conclusion else None
            )
            self._agenda.ask(do.CleanUp(self._conclusion == Outcome(), ranks), self._cleaned_up)

    def _begin_stopping(self, number: int) -> None:
        self._starting.cancel()
        self._attempt.record(events.ActivityBegan, "stop")
        if self.phase is Phase.STARTING or self._ranks_missing:
            summary = f"stopped by {signal_name(number)} before the script had started"
            self._attempt.fail(Failure(self._host.name, summary, exit_code=128 + number))
        self._stopping = Stopping(number, self._attempt, self._pythons, self._agenda)
        self._inspecting.before_grace_ends()
        if self._link_failure:
            self._stopping.all_saved(1)

    def _settle(self, child: Child) -> None:
        """Deals with the end of a child: it has exited, or raised and may never exit."""
        given_up = self._pythons.given_up.get(child)
        if child.exit_status is None and given_up is None:
            return
        if self._stopping and self._stopping.holds(child):
            return
        child.is_settled = True
        status = child.status or given_up or 0
        if child.role is Role.STEP and not status:
            self._starting.prepare()
        elif self._stopping and child.role is not Role.SERVICE:
            # Every proxy is held, and the engine ignored: if it saw an exit, it might kill ranks.
            if status and child.role is not Role.ENGINE:
                self._stopping.blame(child, status)
        elif self._engine and child.role is Role.RANK:
            self._engine.rank_ended(child, status)
        elif self._engine and child.role is Role.ENGINE:
            self._engine.ended(child)
        elif status or (child.role is Role.SERVICE and not child.command.may_finish):
            self._attempt.blame(child, status=status)
        elif child.role is Role.SERVICE:
            self._starting.service_ready(child.id)
        elif self._attempt.has_peers:
            self._agenda.send(m.Left(child.command.name, child.command.rank))

    def _report_done(self) -> None:
        attempt, engine = self._attempt, self._engine
        if attempt.explaining:
            return
        is_saving = self._stopping and (self._stopping.is_waiting or attempt.running(*SCRIPT_ROLES))
        if self._link_failure and not is_saving:
            cause = min([*attempt.failures, self._link_failure], key=lambda failure: failure.doubt)
            self._conclude(Outcome(cause, bool(self.stop_signal)))
            return
        if self._stopping:
            ranks = (len(engine.ranks), engine.world_size) if engine else (0, 0)
            done, is_done = m.Done(True, *ranks), not is_saving
        else:
            is_busy = attempt.running(*SCRIPT_ROLES, Role.ENGINE) or self._awaits_engine
            is_done = self.phase is Phase.RUNNING and not (is_busy or attempt.has_failed)
            done = m.Done(False)
        if is_done:
            self._finishing.say(done)

    def _cleaned_up(self, _: None) -> None:
        conclusion = self._conclusion
        assert conclusion
        self._attempt.record(events.AttemptEnded, conclusion.cause)
        if isinstance(conclusion, Outcome):
            self.phase = Phase.FINISHED
            self._agenda.do(do.Finish(conclusion))
            return
        self.phase, self._conclusion = Phase.STARTING, None
        self._new_attempt(conclusion.number)
        self._agenda.log(
            logging.WARNING,
            f"Restart {conclusion.number} of {self._host.settings.max_restarts}, "
            f"after: {conclusion.cause.reason}",
        )
        # A new service must not meet an old one on another host, so all wait for AllCleared.
        self._agenda.send(m.Cleared())
        self._start()
