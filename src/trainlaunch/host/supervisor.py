"""Runs a Plan on this host: hears its processes, the coordinator and the clock."""

from __future__ import annotations

import logging
import queue
import signal
import sys
import time
from functools import partial
from typing import Any, Callable, NamedTuple

from trainlaunch.cluster.messages import (
    Cleared,
    Failed,
    Inspect,
    Message,
    Note,
    Offer,
    Restart,
    Saved,
    Stacks,
    Start,
    Stop,
    Verdict,
)
from trainlaunch.diagnosis.reasons import Raised, signal_name
from trainlaunch.host import identity, shutdown
from trainlaunch.host.children import Crew, Exited
from trainlaunch.host.control_socket import Call, Gate, HungUp
from trainlaunch.host.loop import EventLoop
from trainlaunch.host.policy import Charge, Role
from trainlaunch.host.silence import Silence
from trainlaunch.job.timing import clock
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.plan import Command, Plan
from trainlaunch.standalone import ROOT_VARIABLE

log = logging.getLogger("trainlaunch")

# A Python that has raised, and has reason to wait at its exit, is stuck after this long.
_STUCK_SECONDS = 2
# For the script's own launcher to notice that its ranks have ended.
_WIND_DOWN_SECONDS = 5


class _Stuck(NamedTuple):
    child: int
    raised: Raised


class Supervisor(EventLoop):
    def __init__(
        self,
        env: Environment,
        mask: Callable[[str], str],
        events: queue.SimpleQueue[object],
        send: Callable[[Message], None],
        link_port: int | None,
        restarts: int,
    ) -> None:
        """``events`` brings the coordinator's messages. A host that is not tied has no port."""
        super().__init__(events)
        self.job = identity.job_name(env, link_port, restarts)
        self.variables = identity.inherited_variables(env, self.job, restarts)
        self.send = send
        self.cleared = False
        #: With this, the verdict holds only for this attempt.
        self.restart: Restart | None = None
        self.offer: Offer | None = None
        self.start: Start | None = None
        #: Added to ``stop_grace``.
        self.overtime = 0.0
        self._env, self._mask = env, mask
        self._nested = ROOT_VARIABLE in env.variables
        self._silence = Silence(env.settings, self.job, mask)
        self._crew = Crew(
            env,
            self.variables,
            tied=bool(link_port),
            mask=mask,
            send=send,
            post=self.post,
            on_output=self._silence.heard,
        )
        self._decisions = self._crew.decisions
        self.overflow = self._crew.overflow
        self._grace_ends = float("inf")
        self._gate = Gate(self.job, self.post)

    def supervise(self, others: Callable[[], str]) -> None:
        """Handle events until the verdict. ``others`` says what the other hosts are doing."""
        decisions, limit = self._decisions, self._env.settings.join_timeout
        deadline = time.monotonic() + limit
        self.wait_until(
            lambda: not decisions.ranks_missing or time.monotonic() > deadline,
            lambda: "this host's ranks to start",
        )
        if decisions.ranks_missing:
            raise LaunchError(
                f"its ranks were not started within {limit:g} s (join_timeout). Check that the "
                "security group admits its own members on all ports."
            )
        # Inside another job, our reminders would pass for the script's output and hide a hang.
        self.wait_until(
            bool, lambda: "" if self._nested or self._crew.script_is_running else others()
        )

    def run_step(self, command: Command, phase: str) -> None:
        log.info("%s", command.name[0].upper() + command.name[1:])
        step = self._crew.start(command, Role.STEP, phase=phase)
        self.wait_until(
            lambda: not self._decisions.running(Role.STEP) and not step.status,
            lambda: command.name,
        )

    def start_services(self, plan: Plan) -> None:
        self._crew.plan = plan
        if plan.ssh and plan.ssh.session:
            from trainlaunch.host.guests import Guests

            self._crew.guests = Guests(self._env, self.job, self._mask, self.send)
        for command in plan.services:
            role = Role.FINITE_SERVICE if command.may_finish else Role.SERVICE
            child = self._crew.start(command, role, tag=f"[{command.name}] ").child
            limit = self._env.settings.join_timeout
            waiting = partial(child.ready.wait, limit), partial(str, f"{command.name} to be ready")
            if command.ready_text and not self.call(*waiting):
                raise LaunchError(f"{command.name} was not ready after {limit:g} s (join_timeout)")

    def start_tasks(self) -> int | None:
        """Returns the first task's process id."""
        if self._decisions.stop_signal:
            return None
        self._silence.heard()
        started = self._crew.start_tasks()
        return started[0].child.process.pid if started else None

    def fail(self, summary: str, details: str = "", **fields: Any) -> None:
        self._crew.fail(self._env.current_host, summary, details, **fields)

    def close(self, *, sweep: bool, hurry: Callable[[], bool] = lambda: True) -> None:
        """Only a job that ended well by itself, and is in no hurry, waits long for its log."""
        shutdown.end_children(self._crew.children)
        self._gate.close()
        self._cancel(*self._timers)
        # An init sweeps only at the very end, and only Linux has one that adopts orphans.
        if sweep or self.restart or sys.platform != "linux":
            from trainlaunch.system import processes

            processes.sweep(self.job)
        self.overflow.close()
        shutdown.finish_output(self._crew.children, lambda: self.verdict != Outcome() or hurry())

    def _tick(self, now: float) -> float:
        if now >= self._grace_ends:
            self._grace_ends = float("inf")
            self._crew.act(self._decisions.grace_expired())
        self._check_silence()
        return self._grace_ends - now

    def _handle(self, event: object) -> None:
        if isinstance(event, Exited):
            # sys.exit(256) is a failure that the system reports as 0.
            self._crew.ended(event.child, event.status or self._crew.children[event.child].status)
        elif isinstance(event, _Stuck):
            self._crew.children[event.child].raised = event.raised
            self._crew.ended(event.child, event.raised.status)
        elif isinstance(event, Call):
            self._answer(event)
        elif isinstance(event, HungUp):
            self._silence.remove_python(event.call)
            self._cancel(event.call.connection)
            self._crew.hung_up(event.call)
        else:
            self._hear(event)

    def _hear(self, event: object) -> None:
        if isinstance(event, Stop):
            self._stop(event.signal)
        elif isinstance(event, Offer):
            self.offer = event
        elif isinstance(event, Start):
            self.start = event
        elif isinstance(event, Inspect):
            self._silence.inspect(self.post)
        elif isinstance(event, (Failed, Stacks)):
            self._check_silence()
            self.send(event)
        elif isinstance(event, Saved) and (spared := self._crew.spared):
            stop = self._crew.children[spared.child].child.ask_to_stop
            self._after(_WIND_DOWN_SECONDS * bool(event.ranks), event, stop, spared.signal)
        elif isinstance(event, Note):
            log.warning("%s", event.text)
        elif isinstance(event, Cleared):
            self.cleared = True
        elif isinstance(event, Restart):
            self.restart, self.verdict = event, Outcome(event.cause)
        elif isinstance(event, Verdict):
            self.verdict = event.outcome
            if event.outcome.succeeded and self._decisions.running(Role.RANK):
                summary = "the engine reported success while ranks were still running here"
                self.verdict = Outcome(Failure(self._env.current_host, summary))

    def _check_silence(self) -> None:
        if self._decisions.ranks_missing:
            # An engine's start-up is no hang, and join_timeout bounds it.
            self._silence.heard()
        if change := self._silence.check(running=self._crew.script_is_running):
            self.send(change)

    def _stop(self, number: int) -> None:
        if not self._decisions.stop_signal:
            grace = self._env.settings.stop_grace
            if not self._nested:
                log.info("Stopping on %s. The script has %g s to save", signal_name(number), grace)
            self._grace_ends = time.monotonic() + grace + self.overtime
            if self._crew.guests:
                self._crew.guests.stop(number, self._silence.ranks())
            self._crew.act(self._decisions.stop(number))
        elif number == signal.SIGKILL:
            self._grace_ends = 0

    def _answer(self, call: Call) -> None:
        request = call.request
        if request.get("type") == "rank":
            self._crew.start_rank(call)
            return
        if request.get("type") == "python":
            self._silence.add_python(call)
            if self._crew.guests:
                self._crew.guests.started(request["rank"])
            return
        if request.get("type") == "spent":
            for activity, seconds in request["spent"].items():
                clock.reassign(activity, seconds)
        elif request.get("type") == "failed":
            self._crew.fail(**request["failure"])
        elif request.get("type") == "retired":
            self._silence.forget(request["pid"])
            self._crew.retire(call)
            return
        elif request.get("type") == "raised" and request["child"].isdecimal():
            self._raised(int(request["child"]), call)
        elif request.get("type") == "raised" and self._crew.guests:
            raised = Raised(request["status"], request["summary"], request["frames"])
            failure = self._crew.guests.raised(request["child"].rpartition(" ")[2], raised)
            if request["waits_for_peers"] and not self._decisions.stop_signal:
                self._unless_it_exits(call, _STUCK_SECONDS, Failed(failure))
        call.answer()

    def _raised(self, key: int, call: Call) -> None:
        """The caller stays connected until it has exited."""
        crew, report = self._crew, call.request
        tracked = crew.children[key]
        # Behind a shell it is for the shell to judge, provided that the Python does exit.
        final = report["pid"] == tracked.child.process.pid
        raised = Raised(report["status"], report["summary"], report["frames"], final)
        tracked.raised = raised
        if final:
            tracked.status = raised.status
        if self._decisions.stop_signal:
            # Its exit handlers may be what saves the checkpoint, so it keeps its time.
            if final:
                crew.blame(key, Charge.ENDED)
        elif final and crew.has_peers and not (crew.plan.ranks and crew.plan.ranks.restarts):
            crew.ended(key, raised.status)
        else:
            hopeless = report["waits_for_peers"] or (report["threads"] and crew.has_peers)
            patience = _STUCK_SECONDS + (0 if hopeless else self._env.settings.stop_grace)
            self._unless_it_exits(call, patience, _Stuck(key, raised))

    def _unless_it_exits(self, call: Call, seconds: float, event: object) -> None:
        self._after(seconds, call.connection, self.post, event)
