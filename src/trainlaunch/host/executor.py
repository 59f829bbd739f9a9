"""Carries out the policy's actions. Whatever may take long goes to a thread."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import traceback
from typing import Any, Callable, Protocol, Sequence

from trainlaunch.cluster.link import Link
from trainlaunch.cluster.messages import Member
from trainlaunch.diagnosis import stacks
from trainlaunch.host.children import Children
from trainlaunch.host.policy import actions as do
from trainlaunch.host.policy.events import Errored, Reply, Tick
from trainlaunch.host.sampler import Sampler
from trainlaunch.host.variables import Variables
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.events import Event
from trainlaunch.model.outcome import Failure
from trainlaunch.standalone import ROOT_VARIABLE, control
from trainlaunch.system import processes

log = logging.getLogger("trainlaunch")


class Preparation(Protocol):
    """One attempt's way from the Environment to a Plan."""

    variables: Variables
    #: The part of the job that an error now belongs to.
    phase: str

    def advance(self) -> do.Step | do.Planned: ...

    def waiting_for(self) -> str: ...

    def authorize(self, leader_key: str) -> None: ...

    def configure_ssh(self, members: Sequence[Member]) -> None: ...

    def close(self) -> None: ...


class Executor:
    def __init__(
        self,
        env: Environment,
        link: Link,
        *,
        prepare: Callable[[int], Preparation],
        post: Callable[[object], None],
        mask: Callable[[str], str],
        on_event: Callable[[Event], None],
        init: int | None,
    ) -> None:
        """``prepare`` takes the attempt's number. ``init`` is the process that adopts orphans."""
        self._env, self._link, self._prepare, self._post = env, link, prepare, post
        self._mask, self._init = mask, init
        self._preparation: Preparation | None = None
        self._current: Children | None = None
        self.sampler = Sampler(env, self._tasks)
        self._now = 0.0
        self._is_stopping = False
        self._actions: dict[type, Callable[[Any], object]] = {
            do.Send: lambda action: link.send(action.message),
            do.TellOuterJob: self._tell_outer_job,
            do.Signal: self._signal,
            do.Terminate: lambda action: self._tell_child(action.child, lambda c: c.signal(15)),
            do.Kill: lambda action: self._tell_child(action.child, lambda c: c.kill()),
            do.Answer: lambda a: self._children.control.answer(a.connection, bytes([a.status])),
            do.AuthorizeKey: lambda action: self._prepared.authorize(action.key),
            do.ConfigureSsh: lambda action: self._prepared.configure_ssh(action.members),
            do.Log: lambda action: log.log(action.level, "%s", mask(action.text)),
            do.LogWait: self._log_wait,
            do.LogSilence: lambda action: _in_thread("usage", lambda: self._log_silence(action)),
            do.LogSlowExit: lambda action: _in_thread("exit", lambda: self._log_slow_exit(action)),
            do.LogSwallowed: lambda action: self._children.warn_of_swallowed(action),
            do.AddEvent: lambda action: on_event(action.event),
        }
        self._quick_queries: dict[type, Callable[[Any], object]] = {
            do.HasModel: lambda _: any(
                files for _, _, files in os.walk(env.model_dir, followlinks=True)
            ),
            do.Spawn: lambda order: self._children.spawn(order),
            do.Explain: lambda query: self._children.explain(query, self._now),
        }
        self._slow_queries: dict[type, Callable[[Any], object]] = {
            do.Prepare: self._advance,
            do.Survey: lambda query: self._children.surveyor.survey(query.pythons, query.signal),
            do.TakeStacks: self._take_stacks,
            do.AwaitExit: lambda query: processes.wait_until_gone(self._known(query.pids)),
            do.CatchUp: lambda _: self._children.catch_up(),
            do.CleanUp: self.clean_up,
        }

    def perform(self, action: do.Action, now: float) -> list[object]:
        """Returns the events that follow at once. Others are posted."""
        self._now = now
        try:
            if not isinstance(action, do.Request):
                self._actions[type(action)](action)
                return []
            query = action.query
            if type(query) in self._quick_queries:
                return [Reply(action.id, self._answer(query))]
            if isinstance(query, do.Prepare) and not self._preparation:
                self._preparation = self._prepare(query.attempt)
                variables = self._preparation.variables
                self._current = Children(self._env, variables, self._mask, self._post, self.sampler)
            _in_thread(type(query).__name__, lambda: self._reply_later(action))
            return []
        except Exception as error:
            return [Errored(self._failure(error))]

    def tick(self, epoch: float) -> Tick:
        """``epoch`` is added to times on the clock of ``time.monotonic``."""
        children = self._current
        if not children:
            return Tick()
        relays = children.script_relays()
        for relay in relays if self._is_stopping else ():
            # A log that nobody reads must not keep the script from saving.
            relay.make_room()
        return Tick(
            epoch + max((relay.last_output for relay in relays), default=0),
            epoch + children.last_progress,
            any(relay.is_blocked for relay in relays),
        )

    def close(self) -> None:
        self.sampler.close()
        self.clean_up(do.CleanUp(patient=False))

    def clean_up(self, query: do.CleanUp) -> None:
        children, preparation = self._current, self._preparation
        try:
            if children:
                children.clean_up(query, self._init)
        except Exception as error:
            log.warning("Cleaning up failed: %s", self._failure(error).summary)
        finally:
            self._current = self._preparation = None
            if preparation:
                preparation.close()

    @property
    def _children(self) -> Children:
        assert self._current
        return self._current

    @property
    def _prepared(self) -> Preparation:
        assert self._preparation
        return self._preparation

    def _reply_later(self, request: do.Request) -> None:
        attempt = self._current
        try:
            self._post(Reply(request.id, self._slow_queries[type(request.query)](request.query)))
        except BaseException as error:
            if attempt is self._current:
                self._post(Errored(self._failure(error)))

    def _advance(self, _: do.Prepare) -> do.Step | do.Planned:
        children, result = self._children, self._prepared.advance()
        if isinstance(result, do.Planned):
            children.plan = result.plan
        return result

    def _answer(self, query: object) -> object:
        """The policy counts on a reply to these, and each may be a Failure."""
        try:
            return self._quick_queries[type(query)](query)
        except Exception as error:
            return self._failure(error)

    def _tell_child(self, child: int, tell: Callable[[Any], None]) -> None:
        if self._current and child in self._current.processes:
            tell(self._current.processes[child])

    def _tell_outer_job(self, action: do.TellOuterJob) -> None:
        with contextlib.suppress(OSError):
            control.tell(self._env.variables[ROOT_VARIABLE], action.message)

    def _known(self, pids: frozenset[int]) -> list[Any]:
        return [self._children.surveyor.known[pid] for pid in pids]

    def _signal(self, action: do.Signal) -> None:
        self._is_stopping = True
        processes.send_signal(processes.parents_first(self._known(action.pids)), action.signal)

    def _tasks(self) -> dict[int, str]:
        children = self._current
        return children.tasks() if children else {}

    def _take_stacks(self, query: do.TakeStacks) -> stacks.Inspection:
        children = self._current
        found = (
            children.surveyor.stacks(query.pythons, is_urgent=query.is_urgent) if children else []
        )
        return stacks.inspection_of(found, self._mask)

    def _log_wait(self, action: do.LogWait) -> None:
        preparing = self._preparation.waiting_for() if self._preparation else ""
        awaited = action.awaited or preparing or self._link.waiting_for()
        log.info("Waiting for %s (%d s so far)", awaited, action.seconds)

    def _log_slow_exit(self, action: do.LogSlowExit) -> None:
        found = self._current.surveyor.stacks([action.python]) if self._current else []
        log.warning(
            "%s has finished, but has not exited after %d s: %s",
            *(action.name, action.seconds, stacks.why_not_exited(found[0] if found else None)),
        )

    def _log_silence(self, action: do.LogSilence) -> None:
        if children := self._current:
            cores, memory = processes.usage(processes.marked(children.variables.address))
            log.info(
                "No output for %d s. The job's processes here use %d%% of a core and %d MB of "
                "memory",
                *(action.seconds, 100 * cores, memory / 1e6),
            )

    def _failure(self, error: BaseException) -> Failure:
        summary, details = str(error), ""
        if not isinstance(error, (LaunchError, OSError)):
            summary = f"{type(error).__name__}: {error}"
            details = "".join(traceback.format_tb(error.__traceback__)[-3:])
        phase = self._preparation.phase if self._preparation else "run"
        return Failure(
            self._env.current_host, self._mask(summary), self._mask(details), phase=phase
        )


def _in_thread(name: str, work: Callable[[], None]) -> None:
    threading.Thread(target=work, name=name, daemon=True).start()
