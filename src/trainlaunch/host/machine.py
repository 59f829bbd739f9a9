"""The machine that does what the life cycle decides.

It decides nothing itself. Whatever may take long goes to a thread, so that a stop never waits.
"""

from __future__ import annotations

import logging
import os
import signal
from functools import partial
from typing import TYPE_CHECKING, Callable, Mapping, Protocol, Sequence, TypeVar

from trainlaunch.checkpoints import is_in_use
from trainlaunch.cluster.messages import Profile
from trainlaunch.host.children import Children
from trainlaunch.host.interface import Inquiry, OutputTimes, Planned, Pulse, Trainee, Watched
from trainlaunch.host.lifecycle import Lifecycle
from trainlaunch.host.reading import OutputReader
from trainlaunch.host.sampler import Sampler
from trainlaunch.inject import procfs
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.system.spawning import run_beside

if TYPE_CHECKING:
    from trainlaunch.checkpoints.keeper import CheckpointKeeper
    from trainlaunch.checkpoints.writes import SaveWatch
    from trainlaunch.cluster.link import CoordinatorLine, Deliver
    from trainlaunch.cluster.messages import Inspect, Invitation, Member, ToCoordinator
    from trainlaunch.diagnosis.stacks import Inspection
    from trainlaunch.host.attempt import Child, Host
    from trainlaunch.host.loop import Loop
    from trainlaunch.host.pythons import Python
    from trainlaunch.host.variables import Variables
    from trainlaunch.inject.control import LaunchRequested
    from trainlaunch.model.environment import Environment
    from trainlaunch.model.events import Event
    from trainlaunch.model.facts import Exit, Process
    from trainlaunch.model.plan import Command, Step
    from trainlaunch.system.spawning import Inheritance

log = logging.getLogger("trainlaunch")

T = TypeVar("T")

# Python runs signal handlers only in the main thread, and only once that wakes.
_TICK_SECONDS, _STOPPING_TICK_SECONDS = 1, 0.5
# Only polling can tell when a process that is not our child has ended.
_POLL_SECONDS = 0.02


class Preparation(Protocol):
    """One attempt's way from the Environment to a Plan. See ``job/preparation.py``."""

    variables: Variables

    def advance(self) -> Step | Planned | Failure: ...

    def waiting_for(self) -> str: ...

    def authorize(self, leader_key: str) -> None: ...

    def configure_ssh(self, members: Sequence[Member]) -> None: ...

    def close(self) -> None: ...


class RealMachine:
    """The ``Machine`` of a real host. ``interface.py`` says what each method is for."""

    def __init__(
        self,
        env: Environment,
        host: Host,
        loop: Loop,
        *,
        join: Callable[[Deliver], CoordinatorLine],
        prepare: Callable[[int], Preparation],
        on_event: Callable[[Event], None],
        checkpoints: CheckpointKeeper | None = None,
        init: int | None = None,
        sampler: Sampler | None = None,
        inheritance: Inheritance | None = None,
    ) -> None:
        """``prepare`` takes the attempt's number. ``init`` is the process that adopts orphans."""
        self.env, self.loop, self.mask = env, loop, host.mask
        self.lifecycle: Lifecycle = Lifecycle(host, self)
        self.sampler: Sampler = sampler or Sampler(env, self._tasks)
        self.record = on_event
        self.attempt = 0
        #: The machines of a training module's launches, and what makes one from its request.
        self.launches: list[RealMachine] = []
        self.make_launch: Callable[[bytes, list[int]], RealMachine] | None = None
        #: Called once the life cycle has finished.
        self.on_finished: Callable[[Outcome], None] = lambda _: None
        self._prepare, self._init, self._inheritance = prepare, init, inheritance
        self._checkpoints = checkpoints
        self._preparation: Preparation | None = None
        self._current: Children | None = None
        #: For each open ``await_exit``: the processes that are left, and the statuses so far.
        self._waits: dict[Callable[..., None], tuple[set[int], dict[int, int]]] = {}
        self._is_stopping = False
        self._reader = OutputReader()
        self._is_launch = host.is_launch
        self.link = join(partial(self.post, self.lifecycle.on_message))

    def post(self, happen: Callable[..., None], *arguments: object) -> None:
        """Has the loop call a method of the life cycle. Safe in any thread or signal handler."""

        def call() -> None:
            was_running = not self.lifecycle.outcome
            self.lifecycle.step(self.loop.now(), happen, *arguments)
            if was_running and self.lifecycle.outcome:
                self.on_finished(self.lifecycle.outcome)

        self.loop.calls.put(call)

    @property
    def tick_seconds(self) -> float:
        if self._waits:
            return _POLL_SECONDS
        return _STOPPING_TICK_SECONDS if self._is_stopping else _TICK_SECONDS

    def tick(self) -> OutputTimes:
        """Looks at the awaited processes, and at the output of the script wherever that runs."""
        self._poll_waits()
        everyone = self._all_children()
        relays = [relay for children in everyone for relay in children.script_relays()]
        if self._is_stopping:
            for relay in relays:
                # A log that nobody reads must not keep the script from saving.
                relay.make_room()
        # The job's own machine reads the output of its launches too.
        if not self._is_launch and (step := self._reader.look(relays, self.loop.epoch)):
            self.sampler.course.note_step(step)
        return OutputTimes(
            self.loop.epoch + max((relay.last_output for relay in relays), default=0),
            self.loop.epoch + max((children.last_progress for children in everyone), default=0),
            any(relay.is_blocked for relay in relays),
            self._reader.repeated,
            self.loop.epoch + self._reader.last_news,
        )

    def close(self) -> None:
        """Leaves nothing behind, even if the loop has ended with an error."""
        self.sampler.close()
        for machine in (*self.launches, self):
            machine._clean_up(is_patient=False)

    # Words.

    def send(self, message: ToCoordinator) -> None:
        self.link.send(message)

    def log(self, level: int, text: str) -> None:
        log.log(level, "%s", self.mask(text))

    def log_wait(self, seconds: float, awaited: str) -> None:
        preparing = self._preparation.waiting_for() if self._preparation else ""
        awaited = awaited or preparing or self.link.waiting_for()
        log.info("Waiting for %s (%d s so far)", awaited, seconds)

    def log_silence(self, notice: str) -> None:
        surveyors = [children.surveyor for children in self._all_children()]

        def measure() -> None:
            from trainlaunch.system.processes import usage

            cores, memory = usage([process for one in surveyors for process in one.marked()])
            log.info(
                "%s. The job's processes here use %d%% of a core and %d MB of memory",
                *(notice, 100 * cores, memory / 1e6),
            )

        run_beside("usage", measure)

    def log_slow_exit(self, python: Python, seconds: float) -> None:
        assert python.ended and python.finished
        children, watched, name = self._children, python.watched, python.ended.name
        verb = "failed" if python.has_failed else "finished"
        has_threads = python.finished.has_threads and not python.is_exiting

        def explain() -> None:
            from trainlaunch.diagnosis.stacks import why_not_exited

            found = children.surveyor.stacks([watched])
            why = why_not_exited(found[0] if found else None, has_threads=has_threads)
            log.warning("%s has %s, but has not exited after %d s: %s", name, verb, seconds, why)

        run_beside("exit", explain)

    # Starting.

    def invite(self) -> Invitation | Failure | None:
        try:
            return self._checkpoints.invite() if self._checkpoints else None
        except OSError as error:
            return self._not_shared(error)

    def share(self, invitation: Invitation, then: Callable[[Failure | bool], None]) -> None:
        def share() -> Failure | bool:
            assert self._checkpoints
            self._checkpoints.share(invitation)
            return True

        self._beside("share", share, then, self._not_shared)

    def _not_shared(self, error: BaseException) -> Failure:
        failure = self._failure(error)
        summary = f"the checkpoints could not be shared: {failure.summary}"
        return failure.replace(summary=summary, phase="share")

    def prepare(self, attempt: int, then: Callable[[Step | Planned | Failure], None]) -> None:
        if not self._preparation:
            self.attempt, self._preparation = attempt, self._prepare(attempt)
            if not self._is_launch:
                self.sampler.begin_attempt(attempt)
            try:
                self._current = Children(self, self._preparation.variables, self._inheritance)
            except Exception as error:
                self.post(then, self._failure(error))
                return
        preparation, children = self._preparation, self._children

        def advance() -> Step | Planned | Failure:
            result = preparation.advance()
            if isinstance(result, Planned):
                children.plan = result.plan
            return result

        self._beside("prepare", advance, then, self._failure)

    def authorize_key(self, leader_key: str) -> Failure | None:
        assert self._preparation
        return self._attempted(partial(self._preparation.authorize, leader_key))

    def configure_ssh(self, members: Sequence[Member]) -> Failure | None:
        assert self._preparation
        return self._attempted(partial(self._preparation.configure_ssh, members))

    def spawn(self, child: Child) -> int | Failure:
        return self._attempted(partial(self._children.spawn, child), child.phase)

    def open_launch(self, connection: int, request: LaunchRequested) -> Lifecycle | None:
        descriptors = self._current.control.take_descriptors(connection) if self._current else []
        if not (self.make_launch and descriptors):
            # The caller hears that, and runs its plan by itself.
            for descriptor in descriptors:
                os.close(descriptor)
            return None
        launch = self._attempted(partial(self.make_launch, request.pickled, descriptors))
        if isinstance(launch, Failure):
            self.post(self.lifecycle.on_failure, launch)
            return None
        self.launches.append(launch)
        return launch.lifecycle

    def answer(self, connection: int, status: int) -> None:
        if self._current:
            self._current.control.answer(connection, bytes([status]))

    # Stopping.

    def survey(
        self, pythons: Sequence[Watched], signal: int, then: Callable[[Sequence[Process]], None]
    ) -> None:
        surveyor = self._children.surveyor

        def roots(error: BaseException) -> Sequence[Process]:
            # A stop must arrive even if the processes cannot be looked at.
            log.warning("The job's processes could not be listed: %r", error)
            return surveyor.roots()

        self._beside("survey", partial(surveyor.survey, pythons, signal), then, roots)

    def hold_counters(self, connections: Sequence[int]) -> Mapping[int, int]:
        return self._children.control.hold_counters(connections)

    def set_last_call(self, connection: int, number: int) -> None:
        self._children.control.set_last_call(connection, number)

    def signal(self, pids: frozenset[int], number: int) -> None:
        self._is_stopping |= number != signal.SIGKILL
        self._children.surveyor.signal(pids, number)

    def await_exit(self, pids: frozenset[int], then: Callable[[Mapping[int, int]], None]) -> None:
        self._waits[then] = set(pids), {}
        self._poll_waits()

    def _poll_waits(self) -> None:
        """Checks on the awaited processes. It takes no thread: the script may have them all."""
        for then, (left, statuses) in list(self._waits.items()):
            for pid in self._children.surveyor.ended(left):
                left.remove(pid)
                if (status := procfs.exit_status(pid)) is not None:
                    statuses[pid] = status
            if not left:
                del self._waits[then]
                self._children.control.catch_up()
                self.post(then, statuses)

    # Looking into a failure. An error here only makes the reason plainer.

    def examine(self, inquiry: Inquiry, then: Callable[[Sequence[Exit] | None], None]) -> None:
        def nothing(error: BaseException) -> None:
            log.debug("A failure could not be looked into", exc_info=error)

        self._beside("examine", partial(self._children.examine, inquiry), then, nothing)

    def take_stacks(self, request: Inspect, then: Callable[[Inspection], None]) -> None:
        from trainlaunch.diagnosis.stacks import Inspection, inspection_of

        asked = self._watched(with_failed=not request.after_failure)

        def take() -> Inspection:
            from trainlaunch.host.evidence import read_line

            found = []
            for children, pythons in asked:
                found += children.surveyor.stacks(
                    pythons,
                    is_urgent=request.is_urgent,
                    may_interrupt=request.may_interrupt,
                    with_mute=not (request.may_interrupt or request.after_failure),
                )
            return inspection_of(found, read_line, self.mask)

        def nothing(error: BaseException) -> Inspection:
            log.debug("The stacks could not be taken", exc_info=error)
            return Inspection()

        self._beside("stacks", take, then, nothing)

    def _watched(self, *, with_failed: bool) -> list[tuple[Children, list[Watched]]]:
        return [
            (one._current, one.lifecycle.watched(with_failed=with_failed))
            for one in (self, *self.launches)
            if one._current
        ]

    # Following a job that runs. An error here only costs a finding.

    def take_pulse(self, then: Callable[[Pulse | None], None]) -> None:
        asked = [(own.control, pythons) for own, pythons in self._watched(with_failed=True)]

        def take() -> Pulse | None:
            from trainlaunch.host.pulse import take_pulse

            return take_pulse(asked)

        self._beside("pulse", take, then, lambda _: None)

    def profile(self, trainees: Sequence[Trainee], then: Callable[[Profile], None]) -> None:
        children, course = self._children, self.sampler.course

        def take() -> Profile:
            ranks = children.profiler.take(trainees)
            course.note_profiles(ranks, self.loop.now())
            return Profile(tuple(ranks), children.profiler.room(ranks), course.take_steps())

        def nothing(error: BaseException) -> Profile:
            log.debug("The samples could not be taken", exc_info=error)
            return Profile()

        self._beside("profile", take, then, nothing)

    # Ending.

    def find_write(self, then: Callable[[str], None]) -> None:
        def find() -> str:
            has_files = is_in_use(self.env.checkpoint_dir) or is_in_use(self.env.model_dir)
            return self._save_watch().under_way() if has_files else ""

        self._beside("find-write", find, then, lambda _: "")

    def await_write(self, path: str, then: Callable[[bool], None]) -> None:
        children = self._current

        def wait() -> bool:
            self._save_watch().wait(path, is_cancelled=lambda: self._current is not children)
            return True

        self._beside("await-write", wait, then, lambda _: True)

    def _save_watch(self) -> SaveWatch:
        from trainlaunch.checkpoints.writes import SaveWatch

        processes = [one for children in self._all_children() for one in children.surveyor.marked()]
        return SaveWatch(processes, (self.env.checkpoint_dir, self.env.model_dir))

    def catch_up(self, then: Callable[[None], None]) -> None:
        if self._current:
            self._beside("catch-up", self._current.catch_up, then, lambda _: None)
        else:
            self.post(then, None)

    def has_model(self) -> bool:
        return any(files for _, _, files in os.walk(self.env.model_dir, followlinks=True))

    def terminate(self, child: int) -> None:
        if process := self._children.processes.get(child):
            process.signal(signal.SIGTERM)

    def kill(self, child: int) -> None:
        if process := self._children.processes.get(child):
            process.kill()

    def clean_up(
        self,
        then: Callable[[None], None],
        *,
        is_patient: bool,
        failed_ranks: frozenset[int],
        warnings: Sequence[str],
    ) -> None:
        def cleaned(_: None) -> None:
            self._current = self._preparation = None
            then(None)

        self._waits = {}
        work = partial(self._clean_up, is_patient, failed_ranks, warnings)
        self._beside("clean-up", work, cleaned, lambda _: None)

    def _clean_up(
        self,
        is_patient: bool,
        failed_ranks: frozenset[int] = frozenset(),
        warnings: Sequence[str] = (),
    ) -> None:
        children, preparation = self._current, self._preparation
        try:
            if children:
                children.clean_up(self._init, is_patient=is_patient, failed_ranks=failed_ranks)
            for warning in warnings:
                self.log(logging.WARNING, warning)
        except Exception as error:
            log.warning("Cleaning up failed: %s", self._failure(error).summary)
        finally:
            if preparation:
                preparation.close()

    @property
    def _children(self) -> Children:
        assert self._current
        return self._current

    def _all_children(self) -> list[Children]:
        return list(filter(None, (one._current for one in (self, *self.launches))))

    def _tasks(self) -> dict[int, Command]:
        return {pid: task for one in self._all_children() for pid, task in one.tasks().items()}

    def _beside(
        self,
        name: str,
        work: Callable[[], T],
        then: Callable[[T], None],
        on_error: Callable[[BaseException], T],
    ) -> None:
        def run() -> None:
            try:
                result = work()
            except BaseException as error:
                result = on_error(error)
            self.post(then, result)

        run_beside(name, run)

    def _attempted(self, work: Callable[[], T], phase: str = "run") -> T | Failure:
        try:
            return work()
        except Exception as error:
            return self._failure(error).replace(phase=phase)

    def _failure(self, error: BaseException) -> Failure:
        return Failure.from_error(self.env.current_host, error, self.mask)
