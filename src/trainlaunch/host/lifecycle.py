"""The life of one host, from the first step to the verdict. Pure: no I/O and no clock.

    STARTING → RUNNING → ENDING → CLEANING → FINISHED
        ↘         ↓     ↗            ↘
          STOPPING                     STARTING, after a restart

The file reads in that order. ``_advance`` makes every move that no message makes.
"""

from __future__ import annotations

import enum
import itertools
import logging
from functools import partial
from signal import SIGKILL
from typing import Callable, Sequence

from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import no_model
from trainlaunch.diagnosis.wording import without_restart
from trainlaunch.host.agreement import Agreement
from trainlaunch.host.attempt import Attempt, Child, Host
from trainlaunch.host.engine import Engine
from trainlaunch.host.interface import (
    SCRIPTS,
    Machine,
    OutputTimes,
    Purpose,
    Schedule,
    Trainee,
    Watched,
)
from trainlaunch.host.launches import Launches
from trainlaunch.host.progress import Inspecting, Profiling, Silence
from trainlaunch.host.pythons import Pythons
from trainlaunch.host.start import Starting
from trainlaunch.host.stop import Stopping
from trainlaunch.host.teardown import Teardown
from trainlaunch.host.writes import Writes
from trainlaunch.inject import control
from trainlaunch.model import events
from trainlaunch.model.facts import ChildReport, Exit
from trainlaunch.model.outcome import Doubt, Failure, Kind, Outcome, signal_name

# A job must not succeed for want of time to look into a crash, unless that look itself is stuck.
_CHECK_SECONDS = 20
_REMINDER_SECONDS = 30


class Phase(enum.Enum):
    """Where a host is in one attempt."""

    #: The code is staged, the services come up, and the host waits until all the others are ready.
    STARTING = enum.auto()
    #: The tasks run, or the host waits for the others' to end.
    RUNNING = enum.auto()
    #: The tasks have been asked to save and exit.
    STOPPING = enum.auto()
    #: The verdict or a restart is known, and the children are being ended.
    ENDING = enum.auto()
    #: What they left behind is being killed, and their last output passed on.
    CLEANING = enum.auto()
    FINISHED = enum.auto()


class Lifecycle:
    """Decides all that one host does. The machine calls each ``on_`` method through ``step``."""

    def __init__(self, host: Host, machine: Machine) -> None:
        self.phase = Phase.STARTING
        #: Set once a stop has been asked for, in any phase.
        self.stop_signal: int | None = None
        self.stop_terms = m.StopTerms()
        #: Set in the phase FINISHED.
        self.outcome: Outcome | None = None
        self._host, self._machine = host, machine
        self._schedule = Schedule()
        self._ids = itertools.count(1)
        self._conclusion: Outcome | m.Restart | None = None
        self._link_failure: Failure | None = None
        #: What the restart that is under way is to mend.
        self._restart_cause: Failure | None = None
        self._new_attempt(0)

    @property
    def next_deadline(self) -> float:
        """When the next step is due at the latest."""
        return self._schedule.next_deadline

    @property
    def has_concluded(self) -> bool:
        return not self._is_active

    @property
    def is_before_script(self) -> bool:
        """Whether the script has yet to start here, so that silence means nothing."""
        return self.phase is Phase.STARTING or self._ranks_missing or self._launches.are_starting

    def watched(self, *, with_failed: bool) -> list[Watched]:
        """The Pythons whose stacks tell where the job is."""
        pythons = self._pythons.watched(with_failed=with_failed)
        waiting = self._launches.waiting_module()
        return [python for python in pythons if not (waiting and python.process.pid == waiting.pid)]

    def step(self, now: float, happen: Callable[..., None], *arguments: object) -> None:
        """Lets one thing happen at that time, and then all that follows from it."""
        if self.phase is not Phase.FINISHED:
            self._schedule.now = now
            happen(*arguments)
            self._schedule.run_due_timers()
            self._advance()

    def _advance(self) -> None:
        """Moves to the next phase if its conditions now hold."""
        attempt = self._attempt
        if self.phase in (Phase.STARTING, Phase.RUNNING) and self.stop_signal:
            self._begin_stopping(self.stop_signal)
        if self.phase is Phase.STARTING and self._host.is_loosely_tied and self._starting.is_ready:
            self._run(m.Start())
        if self._is_active:
            for child in attempt.running(*Purpose):
                self._settle(child)
            self._report_done()
        if self.phase is Phase.ENDING and self._teardown.is_over() and not self._launches.running():
            self.phase = Phase.CLEANING
            self._schedule.clear()
            attempt.note_late_failures()
        if self.phase is Phase.CLEANING and not (attempt.explaining or self._is_cleaning_up):
            self._clean_up()

    @property
    def _is_active(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.RUNNING, Phase.STOPPING)

    @property
    def _ranks_missing(self) -> bool:
        return bool(self._engine and self._engine.ranks_missing)

    # What the host hears, in any phase.

    def on_message(self, message: m.ToHosts | m.LinkLost) -> None:
        """Hears the coordinator."""
        if isinstance(message, m.LeaderKey):
            self._starting.leader_key(message.key)
        elif isinstance(message, m.LeaderReady):
            self._starting.leader_ready(message.token)
        elif isinstance(message, m.AllCleared):
            self._starting.restart(message.invitation)
        elif isinstance(message, m.Start):
            self._run(message)
        elif isinstance(message, m.AllRanksEndedWell):
            if self._engine and self._is_active:
                self._engine.all_ranks_left()
        elif isinstance(message, m.LeaderDone):
            self._leader_done()
        elif isinstance(message, m.Inspect):
            if self._is_active:
                self._inspecting.inspect(message)
        elif isinstance(message, m.Note):
            self._machine.log(logging.WARNING, message.text)
        elif isinstance(message, m.Remark):
            self._profiling.hear(message)
        elif isinstance(message, m.Stop):
            self._agreement.may_save = message.may_save or bool(self.stop_signal)
            self.on_stop(message.signal, message.terms)
        elif isinstance(message, m.StopAt):
            if self._is_active:
                self._agreement.stop_at(message.groups)
        elif isinstance(message, m.AllSaved):
            self._all_saved(message)
        elif isinstance(message, m.FinishWrites):
            if self._is_active:
                self._writes.finish()
        elif isinstance(message, m.Restart):
            self.conclude(message)
        elif isinstance(message, m.Verdict):
            self.conclude(message.outcome)
        elif isinstance(message, m.LinkLost):
            self._link_lost(message.failure)
        else:
            raise TypeError(f"no rule for {message!r}")

    def on_control_message(self, connection: int, message: control.Message) -> None:
        """Hears one of the job's processes."""
        if isinstance(message, control.RankRequest):
            if self.phase is Phase.STARTING:
                self._early_requests.append((connection, message))
            elif self._engine and self.phase is Phase.RUNNING:
                self._engine.start_rank(connection, message)
        elif isinstance(message, control.LoginFailed):
            # A host that has just died refuses logins too, and the link will say so.
            doubt = Doubt.UNEXPLAINED if message.is_explained else Doubt.ENGINE
            self.on_failure(Failure(message.host, message.summary, kind=Kind.SERVICE, doubt=doubt))
        elif isinstance(message, control.LaunchRequested):
            if self._is_active:
                self._launches.open(connection, message, self.stop_signal)
        elif isinstance(message, control.LaunchStopped):
            self._launches.stop_one(connection, message.signal)
        elif isinstance(message, control.ModuleReturned):
            module = self._launches.module_returned(connection, message, is_active=self._is_active)
            if module and self._stopping:
                self._stopping.release(module)
        elif isinstance(message, control.CounterShared):
            if self._is_active:
                self._agreement.join(connection, message)
        elif isinstance(message, control.Resumed):
            self._attempt.record(events.CheckpointResumed, message.path)
        elif isinstance(message, control.Autosaved):
            if self._stopping and self._is_active:
                self._stopping.autosaved(message)
            self._machine.answer(connection, 0)
        else:
            self._pythons.hear(connection, message)

    def on_disconnected(self, connection: int, crash: str = "") -> None:
        """``crash`` is what faulthandler has written on that connection, if a Python crashed."""
        self._pythons.disconnected(connection, crash)
        self._launches.caller_gone(connection)
        self._agreement.leave(connection)
        for child in self._attempt.running(Purpose.RANK):
            if child.connection == connection and self._engine:
                child.is_abandoned = True
                if self.phase is Phase.RUNNING:
                    self._engine.rank_abandoned(child)

    def on_exited(self, child_id: int, status: int, has_printed_traceback: bool = False) -> None:
        """``status`` is negative for a signal. ``_settle`` draws the consequences."""
        if child := self._attempt.children.get(child_id):
            child.has_printed_traceback = has_printed_traceback
            self._attempt.exited(child, status)

    def on_failure(self, failure: Failure) -> None:
        """Takes a failure that is not the end of a child."""
        if self._is_active:
            self._attempt.fail(failure)
        else:
            self._machine.log(logging.WARNING, failure.summary)

    def on_stacks_wanted(self) -> None:
        self._machine.send(m.StacksRequested())

    # STARTING. ``start.py`` runs the steps and the services.

    def _new_attempt(self, number: int) -> None:
        self._attempt = Attempt(number, self._host, self._machine, self._schedule, self._ids)
        self._pythons = Pythons(self._attempt, lambda: bool(self.stop_signal))
        self._launches = Launches(self._attempt)
        self._inspecting = Inspecting(self._attempt)
        # The parts, in the order of their phases.
        self._starting = Starting(self._attempt)
        self._engine: Engine | None = None
        self._silence = Silence(self._attempt)
        self._profiling = Profiling(self._attempt, self._trainees)
        self._agreement = Agreement(self._attempt)
        self._stopping: Stopping | None = None
        self._writes = Writes(self._attempt)
        self._teardown = Teardown(self._attempt, self._pythons)
        #: Another host's engine can be quicker than the coordinator's word to us.
        self._early_requests: list[tuple[int, control.RankRequest]] = []
        self._awaits_engine = self._has_said_done = self._is_cleaning_up = False

    def on_begin(self) -> None:
        self._attempt.record(events.ActivityBegan, "wait")
        self._remind(self._schedule.now)
        if not (self._attempt.number or self._host.shares_at_start):
            self._starting.prepare()
            return
        # A new service must not meet an old one on another host, so all wait for AllCleared.
        invitation = self._machine.invite()
        self._machine.send(m.Cleared(None if isinstance(invitation, Failure) else invitation))
        if isinstance(invitation, Failure):
            self._attempt.fail(invitation)

    def on_service_ready(self, child_id: int) -> None:
        self._starting.service_ready(child_id)

    def _remind(self, began: float) -> None:
        """Says in the log, now and then, what the host is waiting for."""

        def remind() -> None:
            plan, seconds = self._attempt.plan, self._schedule.now - began
            if self.phase is Phase.STARTING:
                self._machine.log_wait(seconds, self._starting.awaited())
            elif self._ranks_missing:
                self._machine.log_wait(seconds, "this host's ranks to start")
            elif (plan.tasks or plan.ranks) and not self._attempt.running(*SCRIPTS):
                self._machine.log_wait(seconds, "")
            self._remind(began)

        self._schedule.after(_REMINDER_SECONDS, "reminder", remind)

    # RUNNING. ``engine.py`` starts an engine's ranks, and ``pythons.py`` hears the watchers.

    def _run(self, start: m.Start) -> None:
        attempt, plan = self._attempt, self._attempt.plan
        if self.phase is not Phase.STARTING:
            return
        self.phase, self._restart_cause = Phase.RUNNING, None
        attempt.record(events.ActivityBegan, "run")
        logs_in = plan.ssh and plan.ssh.port and self._host.is_leader
        if logs_in and (failure := self._machine.configure_ssh(start.members)):
            attempt.fail(failure)
            return
        # Whole lines matter only where several processes share the log.
        tag = "" if plan.services or plan.ranks or len(plan.tasks) > 1 else None
        for command in plan.tasks:
            attempt.spawn(command, Purpose.TASK, tag)
        if plan.ranks:
            self._engine = Engine(plan.ranks, attempt)
            self._engine.start()
            self._awaits_engine = not (plan.ranks.engine or self._host.is_leader)
        if all(child.pid for child in attempt.children.values()):
            attempt.record(events.TasksStarted)
        self._silence = Silence(attempt)
        self._remind(self._schedule.now)
        for connection, request in self._early_requests:
            self.on_control_message(connection, request)

    def on_tick(self, output: OutputTimes) -> None:
        """Time has passed."""
        if self.phase is Phase.RUNNING:
            if self.is_before_script:
                self._silence.start_over()
            self._silence.check(output)
            self._profiling.check()

    def _trainees(self) -> Sequence[Trainee]:
        # A training module's launch profiles its own.
        return () if self._launches.running() else self._pythons.trainees()

    def on_line_matched(self, failure: Failure) -> None:
        """A line of the script's matches ``fail_pattern``."""
        if self._is_active:
            self._attempt.note(failure)
            self._machine.send(m.RuleBroken(failure))

    def _leader_done(self) -> None:
        ranks_run_on = self._ranks_missing or self._attempt.running(Purpose.RANK)
        if self._awaits_engine and ranks_run_on and self.phase is Phase.RUNNING:
            summary = "the engine reported success before this host's ranks had ended"
            self._attempt.fail(
                Failure(self._host.name, summary, doubt=Doubt.ENGINE, kind=Kind.SERVICE)
            )
        self._awaits_engine = False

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
            self._machine.send(m.EndedWell(child.command.name, child.command.rank))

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
        """Tells the coordinator once no task is left here. After a stop it says so again."""
        attempt, engine = self._attempt, self._engine
        if attempt.explaining:
            return
        is_saving = self._stopping and (
            self._stopping.is_waiting or attempt.running(*SCRIPTS) or self._launches.running()
        )
        if self._link_failure and not is_saving:
            if self.phase is Phase.RUNNING and not self._writes.are_over:
                self._writes.finish()
            else:
                self._conclude_alone([*attempt.failures, self._link_failure])
            return
        if self.phase is Phase.STOPPING:
            ranks = (len(engine.ranks), engine.world_size) if engine else (0, 0)
            done, is_done = m.Done(True, *ranks), not is_saving
        else:
            is_busy = attempt.running(*SCRIPTS, Purpose.ENGINE) or self._awaits_engine
            is_done = self.phase is Phase.RUNNING and not (is_busy or attempt.has_failed)
            done = m.Done(False)
        if is_done and not self._has_said_done:
            self._has_said_done = True
            if self._host.settings.fail_pattern:
                # The script's very last line may be the one that fails it.
                self._machine.catch_up(self._schedule.awaiting(lambda _: self._say_done(done)))
            else:
                self._say_done(done)

    def _say_done(self, done: m.Done) -> None:
        if self._host.expects_model and not done.stopping:
            done = done.replace(may_have_model=self._machine.has_model())
        self._machine.send(done)
        # Another host's script may be waiting for what this one has left running to go away.
        if self._host.is_loosely_tied and not done.stopping:
            if not done.may_have_model:
                self._machine.log(logging.WARNING, f"The script {no_model(self._host.name)}")
            self.conclude(Outcome())

    # STOPPING. ``stop.py`` signals and awaits the savers, and ``agreement.py`` picks their step.

    def on_stop(self, signal: int, terms: m.StopTerms | None = None) -> None:
        """Takes a stop, from this host's signal or from the coordinator."""
        if self.stop_signal:
            if signal == SIGKILL and self._stopping:
                self._stopping.kill()
            return
        self.stop_signal, self.stop_terms = signal, terms or self.stop_terms
        self._machine.send(m.StopRequested(signal, self.stop_terms))
        if self._is_active and not self._host.is_launch:
            name = signal_name(self.stop_terms.origin or signal)
            self._machine.log(logging.INFO, f"Stopping on {name}")

    def _begin_stopping(self, signal: int) -> None:
        attempt = self._attempt
        has_started = self.phase is Phase.RUNNING and not self._ranks_missing
        self.phase, self._has_said_done = Phase.STOPPING, False
        self._starting.cancel()
        attempt.grace = self.stop_terms.grace_or(attempt.grace)
        attempt.record(events.ActivityBegan, "stop")
        if not has_started:
            summary = f"stopped by {signal_name(signal)} before the script had started"
            attempt.fail(Failure(self._host.name, summary, exit_code=128 + signal, kind=Kind.STOP))
        # What a function that has returned has left running may serve those who now save.
        if module := self._launches.waiting_module():
            self._launches.stop_all(signal)
        self._schedule.after(attempt.grace, "launches", partial(self._launches.stop_all, SIGKILL))
        self._stopping = Stopping(
            signal, attempt, self._pythons, self._agreement, module, self.stop_terms.origin
        )
        self._inspecting.before_grace_ends()
        if self._link_failure:
            self._all_saved(m.AllSaved(1))

    def _all_saved(self, saved: m.AllSaved) -> None:
        if self._stopping and self.stop_signal and self._is_active:
            self._stopping.all_saved(saved)
            self._launches.stop_all(self.stop_signal)

    # ENDING. ``writes.py`` has let a save finish, and ``teardown.py`` ends the children.

    def _link_lost(self, failure: Failure) -> None:
        """No verdict will come, so the host gives its own once its script has saved."""
        self._link_failure = failure
        if isinstance(self._conclusion, m.Restart):
            self._conclude_alone([failure])
        if self._is_active:
            self._agreement.go_alone()
        self._all_saved(m.AllSaved(1))

    def _conclude_alone(self, failures: Sequence[Failure]) -> None:
        cause = min(failures, key=lambda failure: failure.doubt)
        if self._restart_cause:
            cause = without_restart(self._restart_cause, cause)
        self.conclude(Outcome(cause, bool(self.stop_signal)))

    def conclude(self, conclusion: Outcome | m.Restart) -> None:
        """Ends the attempt. A verdict may also overtake a restart."""
        if isinstance(self._conclusion, Outcome):
            return
        self._conclusion = conclusion
        if isinstance(conclusion, m.Restart):
            self._restart_cause = conclusion.cause
        if self._is_active:
            self.phase = Phase.ENDING
            self._starting.cancel()
            self._schedule.clear()
            self._inspecting.conclude(conclusion.cause)
            self._attempt.record(events.ActivityBegan, "end")
            self._attempt.explaining = 0
            self._launches.end_all(conclusion.cause)
            self._teardown.begin()

    # CLEANING, and then FINISHED or the next attempt.

    def _clean_up(self) -> None:
        assert self._conclusion
        cause, self._is_cleaning_up = self._conclusion.cause, True
        self._machine.clean_up(
            self._schedule.awaiting(self._cleaned_up),
            is_patient=self._conclusion == Outcome(),
            failed_ranks=self._attempt.ranks_to_show(cause),
            warnings=self._pythons.record_tolerated(has_succeeded=cause is None),
        )

    def _cleaned_up(self, _: None) -> None:
        conclusion = self._conclusion
        assert conclusion
        self._attempt.record(events.AttemptEnded, conclusion.cause)
        if isinstance(conclusion, Outcome):
            self.phase, self.outcome = Phase.FINISHED, conclusion
            return
        self.phase, self._conclusion = Phase.STARTING, None
        self._new_attempt(conclusion.number)
        self._machine.log(
            logging.WARNING,
            f"Restart {conclusion.number} of {self._host.settings.max_restarts}, "
            f"after: {conclusion.cause.reason}",
        )
        self.on_begin()
