"""The loop around the policy, and the executor that carries its actions out.

The loop decides nothing. Whatever may take long goes to a thread, so that a stop never waits.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import queue
import signal
import time
import traceback
from functools import partial
from typing import Any, Callable, Protocol, Sequence

import psutil

from trainlaunch.cluster.link import Link
from trainlaunch.cluster.messages import Member
from trainlaunch.diagnosis import stacks
from trainlaunch.host import actions as do
from trainlaunch.host.children import Children
from trainlaunch.host.events import Begin, Errored, Reply, Tick
from trainlaunch.host.lifecycle import HostPolicy
from trainlaunch.host.sampler import Sampler
from trainlaunch.host.variables import Variables
from trainlaunch.inject import ROOT_VARIABLE, control, procfs
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.events import Event
from trainlaunch.model.facts import Exit, Process
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.plan import Command
from trainlaunch.system import processes
from trainlaunch.system.threads import run_beside

log = logging.getLogger("trainlaunch")

# Python runs signal handlers only in the main thread, and only once that wakes.
_TICK_SECONDS = 0.5
# Only polling can tell when a process that is not our child has ended.
_POLL_SECONDS = 0.02


class Performer(Protocol):
    """What the loop needs of an executor."""

    @property
    def tick_seconds(self) -> float: ...

    def perform(self, action: do.Action) -> list[object]: ...

    def tick(self, epoch: float) -> Tick: ...


class Events(Protocol):
    """The queue that the loop reads."""

    def get(self, *, timeout: float) -> object: ...


def run_host(
    policy: HostPolicy,
    events: Events,
    executor: Performer,
    clock: Callable[[], float] = time.monotonic,
) -> Outcome:
    # The policy's time reads as the time of day, but never jumps.
    epoch = time.time() - clock()
    due: collections.deque[object] = collections.deque([Begin()])
    while True:
        while due:
            now = epoch + clock()
            for action in policy.handle(due.popleft(), now):
                if isinstance(action, do.Finish):
                    return action.outcome
                due += executor.perform(action)
        patience = min(executor.tick_seconds, policy.next_deadline - epoch - clock())
        with contextlib.suppress(queue.Empty):
            due.append(events.get(timeout=max(0, patience)))
        # First, so that no event is judged on stale news of the output.
        due.appendleft(executor.tick(epoch))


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
    """Does to this machine what the policy asks, and reports back in events."""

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
        #: For each open AwaitExit: the processes that are left, and the statuses so far.
        self._waits: dict[int, tuple[list[psutil.Process], dict[int, int]]] = {}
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
            do.LogSilence: lambda action: run_beside("usage", partial(self._log_silence, action)),
            do.LogSlowExit: lambda action: run_beside("exit", partial(self._log_slow_exit, action)),
            do.AddEvent: lambda action: on_event(action.event),
        }
        self._quick_queries: dict[type, Callable[[Any], object]] = {
            do.HasModel: lambda _: any(
                files for _, _, files in os.walk(env.model_dir, followlinks=True)
            ),
            do.Spawn: lambda order: self._children.spawn(order),
        }
        self._slow_queries: dict[type, Callable[[Any], object]] = {
            do.Prepare: self._advance,
            do.Survey: self._survey,
            do.Examine: self._examine,
            do.TakeStacks: self._take_stacks,
            do.CatchUp: lambda _: self._children.catch_up(),
            do.CleanUp: self.clean_up,
        }

    def perform(self, action: do.Action) -> list[object]:
        """Returns the events that follow at once. Others are posted."""
        try:
            if not isinstance(action, do.Request):
                self._actions[type(action)](action)
                return []
            query = action.query
            if type(query) in self._quick_queries:
                return [Reply(action.id, self._answer(query))]
            if isinstance(query, do.AwaitExit):
                self._waits[action.id] = self._known(query.pids), {}
                self._poll_waits()
                return []
            if isinstance(query, do.Prepare) and not self._preparation:
                self._preparation = self._prepare(query.attempt)
                variables = self._preparation.variables
                self._current = Children(self._env, variables, self._mask, self._post, self.sampler)
            run_beside(type(query).__name__, lambda: self._reply_later(action))
            return []
        except Exception as error:
            return [Errored(self._failure(error))]

    @property
    def tick_seconds(self) -> float:
        return _POLL_SECONDS if self._waits else _TICK_SECONDS

    def tick(self, epoch: float) -> Tick:
        """``epoch`` is added to times on the clock of ``time.monotonic``."""
        children = self._current
        if not children:
            return Tick()
        self._poll_waits()
        relays = children.script_relays()
        if self._is_stopping:
            for relay in relays:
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
        self._waits = {}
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

    def _survey(self, query: do.Survey) -> list[Process]:
        """A stop must arrive even if the processes cannot be looked at."""
        surveyor = self._children.surveyor
        try:
            return surveyor.survey(query.pythons, query.signal)
        except Exception as error:
            log.warning("The job's processes could not be listed: %r", error)
            return surveyor.roots()

    def _examine(self, query: do.Examine) -> list[Exit] | None:
        try:
            return self._children.examine(query)
        except Exception:
            log.debug("A failure could not be looked into", exc_info=True)
            return None

    def _poll_waits(self) -> None:
        """This takes no thread, because the script may have used them all up."""
        waits = self._waits
        for request, (left, statuses) in list(waits.items()):
            for process in [process for process in left if not processes.is_alive(process)]:
                left.remove(process)
                if (status := procfs.exit_status(process.pid)) is not None:
                    statuses[process.pid] = status
            if not left:
                del waits[request]
                self._children.control.catch_up()
                self._post(Reply(request, statuses))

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

    def _known(self, pids: frozenset[int]) -> list[psutil.Process]:
        return [self._children.surveyor.known[pid] for pid in pids]

    def _signal(self, action: do.Signal) -> None:
        self._is_stopping |= action.signal != signal.SIGKILL
        processes.send_signal(processes.parents_first(self._known(action.pids)), action.signal)

    def _tasks(self) -> dict[int, Command]:
        children = self._current
        return children.tasks() if children else {}

    def _take_stacks(self, query: do.TakeStacks) -> stacks.Inspection:
        try:
            from trainlaunch.host.evidence import read_line

            found = self._children.surveyor.stacks(
                query.pythons, is_urgent=query.is_urgent, may_interrupt=query.may_interrupt
            )
            return stacks.inspection_of(found, read_line, self._mask)
        except Exception:
            log.debug("The stacks could not be taken", exc_info=True)
            return stacks.Inspection()

    def _log_wait(self, action: do.LogWait) -> None:
        preparing = self._preparation.waiting_for() if self._preparation else ""
        awaited = action.awaited or preparing or self._link.waiting_for()
        log.info("Waiting for %s (%d s so far)", awaited, action.seconds)

    def _log_slow_exit(self, action: do.LogSlowExit) -> None:
        found = self._current.surveyor.stacks([action.python]) if self._current else []
        log.warning(
            "%s has %s, but has not exited after %d s: %s",
            *(action.name, "failed" if action.has_failed else "finished", action.seconds),
            stacks.why_not_exited(
                found[0] if found else None,
                has_threads=action.has_threads and not action.python.is_exiting,
            ),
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
