"""What the watchers say: turns it into exits, and deals with a Python that fails and cannot exit.

Only the entry point, or a rank of the job's own collective, can end the job from here. Another
rank, or a program whose failure its wrappers are sure to pass on, is killed alone, and its parent
judges. Anything else is left alone.
"""

from __future__ import annotations

import collections
import logging
from dataclasses import dataclass
from functools import partial
from signal import SIGKILL, SIGTERM
from typing import Any, Callable, Mapping, Sequence

from trainlaunch.cluster.messages import EndedWell, RankDying, Retried, Suspected
from trainlaunch.diagnosis.cause import LAUNCHER_SECONDS
from trainlaunch.diagnosis.tracebacks import frames_of, parse_crash
from trainlaunch.diagnosis.wording import one_line, word_alone
from trainlaunch.host.attempt import Attempt, Child
from trainlaunch.host.interface import SCRIPTS, Purpose, Trainee, Watched
from trainlaunch.host.table import ProcessTable
from trainlaunch.inject import control
from trainlaunch.model.events import CrashTolerated, RanksSeen
from trainlaunch.model.facts import ChildReport, Error, Exit, Handling, Process, Role
from trainlaunch.model.outcome import Failure

#: A Python that has raised, and has reason to wait at its exit, is stuck after this long.
STUCK_SECONDS = 2
#: For a ``sys.excepthook`` that sends the error somewhere.
EXCEPTHOOK_SECONDS = 10
#: A script that has ended and not exited gets a line in the log after this long.
SLOW_EXIT_SECONDS = 10
# Of the ranks that one launcher has started, only the first to fail can be the cause.
_MOST_SUSPECTS = 8
# Further kinds of crash are only counted.
_MOST_TOLERATED = 100
_LONGEST_DELAY = 30


@dataclass(eq=False)
class Python:
    """A Python whose watcher is connected."""

    connection: int
    child: Child
    started: control.PythonStarted
    #: Itself, and then its ancestors up to the launcher's child.
    lineage: tuple[Process, ...]
    began: float
    finished: control.PythonFinished | None = None
    ended: Exit | None = None
    #: When ``sys.excepthook`` returned.
    printed_at: float | None = None
    is_exiting: bool = False

    @property
    def process(self) -> Process:
        return self.lineage[0]

    @property
    def is_root(self) -> bool:
        return self.process.pid == self.child.pid

    @property
    def has_failed(self) -> bool:
        return bool(self.ended and self.ended.has_failed)

    @property
    def was_cut_short(self) -> bool:
        """Of one that has gone: whether its program had succeeded, but not its way out."""
        has_succeeded = bool(self.finished and not self.finished.status)
        return has_succeeded and self.started.is_from_start and not self.is_exiting

    @property
    def waits_for_peers(self) -> bool:
        """Whether it has joined a collective that at its exit waits for all the other ranks."""
        return self.process.collective in ("mpi", "kvstore")

    @property
    def seat(self) -> Process | None:
        return self.child.family.table(self.lineage).seat(self.process)

    def update(self, **fields: Any) -> None:
        self.lineage = self.process.replace(**fields), *self.lineage[1:]
        self.child.lineages[self.process.pid] = self.lineage

    @property
    def watched(self) -> Watched:
        return Watched(self.connection, self.process, self.started, self.is_exiting)


class Pythons:
    """The watched Pythons of one attempt."""

    def __init__(self, attempt: Attempt, is_stopping: Callable[[], bool]) -> None:
        self._attempt = attempt
        self._machine, self._schedule = attempt.machine, attempt.schedule
        self._is_stopping = is_stopping
        self._live: dict[int, Python] = {}
        #: Tasks that have raised and cannot be relied on to exit, with the status that they mean.
        self.given_up: dict[Child, int] = {}
        #: Of the script's own launcher, since it last started its ranks: the process id of each
        #: rank's seat that has ended, how many were suspected, and the first to have failed.
        self._ended_seats: dict[int | None, int] = {}
        self._suspects = 0
        self._first_failure: Failure | None = None
        self._crashes: collections.Counter[_Crash] = collections.Counter()
        self._has_remarked = self._has_seen_ranks = False

    def watched(self, *, with_failed: bool = True) -> list[Watched]:
        """Snapshots of them all, but for a training module that has returned."""
        return [
            python.watched
            for python in self._live.values()
            if not (python.is_root and python.child.has_returned)
            and (with_failed or not python.has_failed)
        ]

    def trainees(self) -> list[Trainee]:
        """The Pythons that may be training, and can say where."""
        found: dict[int, Trainee] = {}
        families = {child: child.family for child in {one.child for one in self._live.values()}}
        for python in self._live.values():
            if python.finished or not python.started.answers:
                continue
            table, process = families[python.child].table(python.lineage), python.process
            above = next((found[p.pid] for p in python.lineage[1:] if p.pid in found), None)
            role = table.role(process)
            if above and role is Role.WORKER:
                above.workers.append(python.watched)
            elif role in (Role.RANK, Role.PROGRAM) or (
                process.trains and role is not Role.LAUNCHER
            ):
                found[process.pid] = Trainee(python.watched, table.rank_of(process), [])
        return list(found.values())

    def failing(self, child: Child) -> list[Python]:
        """The ranks and programs in a child that have raised, and have not exited yet."""
        return [
            python
            for python in self._live.values()
            if python.child is child
            and python.has_failed
            and python.ended
            and (python.is_root or python.ended.role not in (Role.HELPER, Role.WORKER))
        ]

    def hear(self, connection: int, message: control.Message) -> None:
        python = self._live.get(connection)
        if isinstance(message, control.PythonStarted):
            self._started(connection, message)
        elif not python:
            pass  # It belongs to no child of this attempt.
        elif isinstance(message, control.FrameworkLoaded):
            python.update(trains=True)
        elif isinstance(message, control.PythonFinished):
            self._finished(python, message)
        elif isinstance(message, control.TracebackPrinted):
            python.printed_at = self._schedule.now
        elif isinstance(message, control.PythonExiting):
            python.is_exiting = True
            if python.has_failed and not python.is_root:
                self._look_soon(python)
        else:
            raise TypeError(f"no rule for {message!r}")

    def disconnected(self, connection: int, crash: str) -> None:
        python, now = self._live.pop(connection, None), self._schedule.now
        self._schedule.cancel(("stuck", connection))
        if crash:
            self._machine.log(logging.WARNING, crash.rstrip())
        if not python:
            return
        child = python.child
        if not python.ended and (crash or not (python.is_root or self._is_stopping())):
            number, frames = parse_crash(crash)
            self._ended(python, self._exit(python, number and -number).replace(crash_frames=frames))
        elif self._is_stopping() and python.was_cut_short:
            # A thread or an exit handler may have been saving, so its 0 vouches for nothing.
            child.exits.forget(python.process.pid)
        elif ended := child.exits.get(python.process.pid):
            # Its parent learns of it only now. But a rank's peers have noticed long before.
            lag = LAUNCHER_SECONDS / 2 if ended.role is Role.RANK else 0
            child.exits.put(ended.replace(time=max(ended.time, now - lag)))
        if seat := python.seat:
            self._ended_seats[seat.rank] = seat.pid
        child.lineages.pop(python.process.pid, None)

    def tolerate(self, ended: Exit) -> None:
        """Counts a crash for the report."""
        crash = _Crash.of(ended)
        is_full = crash not in self._crashes and len(self._crashes) >= _MOST_TOLERATED
        self._crashes[_Crash("other Pythons", None, "other errors") if is_full else crash] += 1

    def record_tolerated(self, *, has_succeeded: bool) -> list[str]:
        """Records the crashes that have not failed the attempt, and gives warnings of them."""
        attempt = self._attempt
        if not has_succeeded:
            for child in attempt.children.values():
                for ended in child.exits.listed():
                    is_victim = ended.rank is not None and ended.role is not Role.HELPER
                    if ended.pid in attempt.blamed or (is_victim and not ended.is_overcome):
                        self._crashes -= collections.Counter([_Crash.of(ended)])
        for crash, count in self._crashes.items():
            summary = attempt.host.mask(crash.summary)[:300]
            attempt.record(CrashTolerated, crash.name, crash.rank, summary, count)
        if not (has_succeeded and self._crashes):
            return []
        first, total = next(iter(self._crashes)), sum(self._crashes.values())
        more = f". The report lists all {total} crashes" if total > 1 else ""
        return [f"The script exited 0, but {first.name} had failed: {first.summary}{more}"]

    def _started(self, connection: int, started: control.PythonStarted) -> None:
        attempt = self._attempt
        named = [
            c for c in attempt.children.values() if f"{c.id}@{attempt.host.name}" == started.child
        ]
        # A login may have another host's variables.
        owners = named or attempt.rank_hosts() or attempt.running(Purpose.TASK)
        if not owners:
            return
        child = owners[0]
        lineage = [self._process(fields).replace(child=child.id) for fields in started.lineage]
        pids = [process.pid for process in lineage]
        lineage = lineage[: pids.index(child.pid) + 1] if child.pid in pids else lineage
        began = self._sent_at(started.time) - started.age
        python = self._live[connection] = Python(connection, child, started, (*lineage,), began)
        # It may have replaced itself, which looks like an end.
        child.exits.forget(python.process.pid)
        child.lineages[python.process.pid] = python.lineage
        seat = python.seat if self._is_surely_ranked(python) else None
        is_spawned = "--multiprocessing-fork" in python.process.argv and python.started.answers
        if (seat or is_spawned) and not self._has_seen_ranks:
            self._has_seen_ranks = True
            attempt.record(RanksSeen)
        if (
            seat
            and seat.rank is not None
            and self._ended_seats.get(seat.rank, seat.pid) != seat.pid
        ):
            self._ranks_started_again(python)

    def _sent_at(self, time: float) -> float:
        """A busy launcher hears of things late. But a watcher's clock may have been set."""
        now = self._schedule.now
        return time if 0 <= now - time < _LONGEST_DELAY else now

    def _process(self, fields: Mapping[str, Any], known: Process | None = None) -> Process:
        process = known.replace(**fields) if known else Process(**fields)
        if process.rank is None and self._attempt.host.is_only_host:
            return process.replace(rank=process.spawn_index)
        return process

    def _is_surely_ranked(self, python: Python) -> bool:
        """A helper may have inherited a number that its parent has only just set for itself."""
        process, started = python.process, python.started
        has_joined = bool(process.collective) or process.spawn_index is not None
        return (
            started.is_from_start or has_joined or (python.process.trains and not python.finished)
        )

    def _ranks_started_again(self, python: Python) -> None:
        """The script has dealt with the end of its earlier ranks."""
        exits = python.child.exits
        for ended in exits.listed():
            if ended.speaks_for_a_rank and ended.name == python.process.title:
                exits.put(ended.replace(is_overcome=True))
        self._machine.send(Retried(self._first_failure))
        self._ended_seats, self._suspects, self._first_failure = {}, 0, None

    def _finished(self, python: Python, report: control.PythonFinished) -> None:
        python.finished = report
        python.update(**vars(self._process(report.identity, python.process)))
        ended = self._exit(python, report.status).replace(
            errors=tuple(Error(text, frames_of(frames)) for text, frames in report.errors),
            children=tuple(map(self._child_report, report.children)),
            worker_errors=report.worker_errors,
            loaded_paths=report.loaded_paths,
            finished=self._sent_at(report.time),
        )
        self._ended(python, ended)
        if python.process.collective and not self._has_seen_ranks:
            self._has_seen_ranks = True
            self._attempt.record(RanksSeen)
        if self._is_stopping():
            # Its exit handlers may be what saves the checkpoint, so it keeps its time.
            return
        if not report.status:
            self._succeeded(python, ended)
        elif python.is_root:
            self._entry_point_failed(python, report)
        else:
            self._look_soon(python)

    def _child_report(self, fields: Mapping[str, Any]) -> ChildReport:
        known = dict(fields)
        index = known.pop("spawn_index", None)
        is_rank = index is not None and self._attempt.host.is_only_host
        return ChildReport(**known).replace(rank=index) if is_rank else ChildReport(**known)

    def _exit(self, python: Python, status: int | None) -> Exit:
        ended = Exit(
            self._attempt.host.name,
            python.process.title,
            python.process.pid,
            status,
            ancestors=tuple(process.pid for process in python.lineage[1:]),
            began=python.began,
            time=self._schedule.now,
            trains=python.process.trains,
            lineage=python.lineage,
        )
        return python.child.family.placed(ended)

    def _ended(self, python: Python, ended: Exit) -> None:
        python.ended, child = ended, python.child
        if python.is_root:
            child.ended = ended
            return
        if ended.has_failed or ended.role not in (Role.HELPER, Role.WORKER):
            child.exits.put(ended)
        # A pool's worker reports to its pool.
        if ended.has_crashed and not child.command.runs_workers:
            self.tolerate(ended)
        is_suspect = ended.has_failed and ended.speaks_for_a_rank and not child.command.runs_workers
        if is_suspect and self._is_surely_ranked(python) and self._suspects < _MOST_SUSPECTS:
            seat = python.seat
            if seat and ended.status is not None:
                self._machine.send(RankDying())
            if seat or ended.status is not None:
                self._suspects += 1
                self._attempt.examine(child, partial(self._suspect, python))

    def _suspect(self, python: Python, exits: Sequence[Exit] | None) -> None:
        """Tells the coordinator of a rank's failure, which explains whatever fails next."""
        for ended in exits or ():
            if ended.pid == python.process.pid and ended.speaks_for_a_rank:
                if ended.status is not None:
                    failure = word_alone(ended)
                    self._first_failure = self._first_failure or failure
                    self._attempt.note(failure)
                is_hosted = python.child.command.hosts_ranks
                self._machine.send(Suspected(ended.shifted(-self._schedule.now), is_hosted))

    def _succeeded(self, python: Python, ended: Exit) -> None:
        # Its peers may notice before its process has exited.
        child, attempt = python.child, self._attempt
        if python.is_root and child.purpose in SCRIPTS and attempt.has_peers:
            self._machine.send(EndedWell(child.command.name, child.command.rank))
        elif ended.role is Role.RANK and python.process.numbers and python.seat:
            self._machine.send(EndedWell(ended.name, ended.rank))
        if ended.role in (Role.RANK, Role.PROGRAM):
            self._after(python, SLOW_EXIT_SECONDS, self._remark)

    def _entry_point_failed(self, python: Python, report: control.PythonFinished) -> None:
        attempt, child = self._attempt, python.child

        def give_up(_: Python) -> None:
            if not self._is_stopping():
                self.given_up[child] = report.status

        if attempt.has_peers and not (attempt.plan.ranks and attempt.plan.ranks.restarts):
            give_up(python)
        else:
            self._after(python, self._patience(python, has_peers=attempt.has_peers), give_up)

    def _patience(self, python: Python, *, has_peers: bool) -> float:
        """How long a Python that has failed may take to exit."""
        has_peers = has_peers or bool(python.process.collective)
        has_threads = python.finished and python.finished.has_threads
        # After the exit handlers, only a library can be holding it, and most likely for its peers.
        is_hopeless = python.waits_for_peers or (has_peers and (has_threads or python.is_exiting))
        return STUCK_SECONDS + (0 if is_hopeless else self._attempt.host.settings.stop_grace)

    def _after(self, python: Python, seconds: float, then: Callable[[Python], None]) -> None:
        if python.connection in self._live:
            self._schedule.after(seconds, ("stuck", python.connection), partial(then, python))

    def _remark(self, python: Python) -> None:
        """Says why a Python has not exited. Once is enough: under MPI, all wait for the last."""
        child = python.child
        is_script = child.command.hosts_ranks or (child.purpose in SCRIPTS and not child.is_settled)
        if is_script and python.ended and python.finished and not self._has_remarked:
            self._has_remarked = True
            seconds = self._schedule.now - python.ended.time
            self._machine.log_slow_exit(python, seconds)

    def _look_soon(self, python: Python) -> None:
        is_work = python.ended and python.ended.role not in (Role.HELPER, Role.WORKER)
        if is_work and not self._is_stopping():
            self._after(python, STUCK_SECONDS, self._look)

    def _look(self, python: Python) -> None:
        judge = self._schedule.awaiting(partial(self._judge, python))
        self._machine.survey(self.watched(), SIGTERM, judge)

    def _judge(self, python: Python, processes: Sequence[Process]) -> None:
        """Decides on a Python below the entry point that has failed, and has not exited."""
        attempt, child, ended = self._attempt, python.child, python.ended
        own = (process for process in processes if process.child == child.id)
        table = ProcessTable(own, child.pid, child.command.rank)
        process = table.get(python.process.pid)
        if not (process and ended and python.finished) or self._is_stopping():
            return
        role, seat = table.role(process), table.seat(process)
        if role is Role.RANK and python.waits_for_peers and not seat and attempt.has_peers:
            child.culprit = ChildReport(pid=process.pid)
            self.given_up[child] = python.finished.status
            return
        others = {table.rank_of(other) for other in table} - {None, table.rank_of(process)}
        has_peers = attempt.has_peers or (
            bool(seat) and (bool(others) or not attempt.host.is_only_host)
        )
        patience = self._patience(python, has_peers=has_peers)
        if python.finished.awaits_excepthook and python.printed_at is None:
            patience = max(patience, EXCEPTHOOK_SECONDS)
        pids = frozenset(one.pid for one in (process, *table.descendants(process)))
        if (left := ended.time + patience - self._schedule.now) > 0.01:
            self._after(python, left, self._look)
        elif role is Role.RANK:
            self._kill(python, pids)
        elif role is Role.PROGRAM and (seat or child.purpose in SCRIPTS):
            depth = [process, *table.ancestors(process)].index(seat) if seat else None
            attempt.examine(child, partial(self._kill_if_passed_on, python, pids, depth or None))

    def _kill_if_passed_on(
        self, python: Python, pids: frozenset[int], depth: int | None, exits: Sequence[Exit] | None
    ) -> None:
        """``depth`` is the number of wrappers between it and the launcher that has started them."""
        found = (one.handlings[:depth] for one in exits or () if one.pid == python.process.pid)
        if set(next(found, ())) == {Handling.PASSED_ON}:
            self._kill(python, pids)
        else:
            self._after(python, SLOW_EXIT_SECONDS, self._remark)

    def _kill(self, python: Python, pids: frozenset[int]) -> None:
        ended = python.child.exits.get(python.process.pid)
        if ended and python.connection in self._live and not self._is_stopping():
            python.child.exits.put(ended.replace(was_stuck=True))
            text = f"{ended.name} has failed and does not exit, so it is killed: {one_line(ended)}"
            self._machine.log(logging.WARNING, text)
            self._machine.signal(pids, SIGKILL)


@dataclass(frozen=True)
class _Crash:
    """What like crashes have in common."""

    name: str
    rank: int | None
    summary: str

    @classmethod
    def of(cls, ended: Exit) -> _Crash:
        return cls(ended.name, ended.rank, one_line(ended))
