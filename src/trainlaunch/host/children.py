"""This host's children: starts them, and carries out the decisions about them."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple

from trainlaunch.cluster.messages import Done, Failed, Message, Stop
from trainlaunch.diagnosis.reasons import exit_code, explain, signal_name
from trainlaunch.host import policy, ranks
from trainlaunch.host.child import Child
from trainlaunch.host.control_socket import Call
from trainlaunch.host.policy import Charge, Decisions, Role
from trainlaunch.host.tracked import Tracked
from trainlaunch.host.variables import Overflow
from trainlaunch.model.environment import Environment
from trainlaunch.model.outcome import Failure
from trainlaunch.model.plan import Command, Plan

log = logging.getLogger("trainlaunch")

if TYPE_CHECKING:
    from trainlaunch.host.guests import Guests


class Exited(NamedTuple):
    child: int
    status: int


class Crew:
    """A child's key is its place in ``children``."""

    def __init__(
        self,
        env: Environment,
        variables: Mapping[str, str],
        *,
        tied: bool,
        mask: Callable[[str], str],
        send: Callable[[Message], None],
        post: Callable[[Exited], None],
        on_output: Callable[[], None],
    ) -> None:
        self.plan = Plan()
        self.children: list[Tracked] = []
        self.decisions = Decisions()
        self.overflow = Overflow()
        self.guests: Guests | None = None
        #: The script's stop, held back until its own launcher's ranks have saved.
        self.spared: policy.Signal | None = None
        self._env, self._variables, self._tied = env, variables, tied
        self._mask, self._send, self._post, self._on_output = mask, send, post, on_output
        self._early_calls: list[Call] | None = []
        self._restarted: Failure | None = None

    @property
    def has_peers(self) -> bool:
        return self._tied or bool(self.plan.ranks or self.plan.services or self.plan.tasks[1:])

    @property
    def script_is_running(self) -> bool:
        return bool(self.decisions.running(Role.TASK, Role.RANK))

    def start(
        self,
        command: Command,
        role: Role,
        *,
        tag: str | None = None,
        phase: str = "run",
        proxy: Call | None = None,
    ) -> Tracked:
        key = len(self.children)
        watched = role not in (Role.STEP, Role.ENGINE)
        child = Child(
            command,
            self.overflow.fit({**self._variables, **command.env}, command.argv),
            lambda status: self._post(Exited(key, status)),
            tag=tag,
            watch_as=str(key) if watched else None,
            pass_fds=proxy.descriptors if proxy else (),
            on_output=self._on_output if role in (Role.TASK, Role.RANK) else None,
        )
        self.children.append(Tracked(child, role, phase, proxy=proxy))
        self.decisions.started(key, role)
        return self.children[-1]

    def start_tasks(self) -> list[Tracked]:
        plan = self.plan
        # Whole lines matter only where several processes share the log.
        tag = "" if plan.services or plan.ranks or len(plan.tasks) > 1 else None
        started = [self.start(command, Role.TASK, tag=tag) for command in plan.tasks]
        if plan.ranks and plan.ranks.engine:
            started.append(self.start(plan.ranks.engine, Role.ENGINE, tag=""))
        self.act(self.decisions.launched(plan.ranks))
        # Another host's engine can be quicker than the coordinator's word to us.
        early, self._early_calls = self._early_calls or [], None
        for call in early:
            self.start_rank(call)
        return started

    def start_rank(self, call: Call) -> None:
        planned = self.plan.ranks
        if self._early_calls is not None:
            self._early_calls.append(call)
            return
        try:
            if planned and not self.decisions.stop_signal:
                proxy_env = call.request["env"]
                rank = int(proxy_env[planned.rank_variable])
                command = ranks.rank_command(planned, self._variables, proxy_env, call.descriptors)
                tag = planned.tag.format(host=self._env.current_host, rank=rank, stream="{stream}")
                world_size = int(proxy_env[planned.world_size_variable])
                with ranks.bound_to(call.request["cpus"]):
                    self.start(command.replace(rank=rank), Role.RANK, tag=tag, proxy=call)
                self.decisions.ranked(len(self.children) - 1, rank, world_size)
        finally:
            for descriptor in call.descriptors:
                os.close(descriptor)

    def ended(self, key: int, status: int) -> None:
        self.children[key].status = status
        self.act(self.decisions.ended(key, status))

    def hung_up(self, call: Call) -> None:
        for key, tracked in enumerate(self.children):
            if tracked.proxy is call:
                tracked.abandoned = True
                self.act(self.decisions.abandoned(key))

    def retire(self, call: Call) -> None:
        """A training module's function is over. Its process waits for our answer."""
        failure = call.request["failure"]
        if failure:
            self.fail(**failure)
        for key, tracked in enumerate(self.children):
            if tracked.child.process.pid == call.request["pid"]:
                tracked.retirement = call
                if self._tied:
                    stays = "%s has ended. What it left running stays until every host is done"
                    log.info(stays, tracked.child.command.name)
                self.act(self.decisions.retired(key, failed=bool(failure)))
                return
        call.answer()

    def fail(self, host: str, summary: str, details: str = "", **fields: Any) -> None:
        self._send(Failed(Failure(host, self._mask(summary), self._mask(details), **fields)))

    def blame(self, key: int, charge: Charge) -> None:
        self._send(Failed(self._explain(self.children[key], charge)))

    def act(self, actions: policy.Actions) -> None:
        for action in actions:
            if isinstance(action, Done) and action.stopping and self.guests:
                self.guests.when_saved(action)
            elif isinstance(action, (Stop, Done)):
                self._send(action)
            elif isinstance(action, policy.BlameStop):
                summary = f"stopped by {signal_name(action.signal)} before the script had started"
                self.fail(self._env.current_host, summary, exit_code=128 + action.signal)
            elif isinstance(action, policy.Blame):
                self.blame(action.child, action.charge)
            elif isinstance(action, policy.Signal):
                child = self.children[action.child].child
                if self.guests and not self.guests.may_hear(child, action.signal):
                    self.spared = action
                else:
                    child.ask_to_stop(action.signal)
            elif isinstance(action, policy.Kill):
                self.children[action.child].child.kill()
            else:
                self._release(self.children[action.child], action.status)

    def _release(self, tracked: Tracked, status: int) -> None:
        if status:
            failure = self._explain(tracked, Charge.ENDED)
            log.warning("The engine may restart after this failure: %s", failure.reason)
            if not self._restarted or failure.doubt <= self._restarted.doubt:
                self._restarted = failure
        if tracked.proxy:
            tracked.proxy.answer(exit_code(status))

    def _explain(self, tracked: Tracked, charge: Charge) -> Failure:
        if tracked.role is Role.ENGINE and self._restarted:
            return self._restarted
        if charge is Charge.OVERDUE and tracked.raised and tracked.raised.final:
            # That it then never exited is a consequence.
            charge = Charge.ENDED
        env, stop_signal = self._env, self.decisions.stop_signal
        evidence = tracked.evidence(charge, env, stop_signal, has_peers=self.has_peers)
        return explain(env.current_host, evidence, self._mask, env.devices.gpus)
