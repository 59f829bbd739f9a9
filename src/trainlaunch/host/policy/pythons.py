"""What the watched Pythons have said, and when one that has raised counts as its task's end."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Callable, Sequence

from trainlaunch.cluster.messages import Left, RankDying, Retried, Suspected, Vanished
from trainlaunch.diagnosis.culprit import likeliest_chain
from trainlaunch.diagnosis.ray_errors import unwrapped_chain
from trainlaunch.diagnosis.tracebacks import Raised
from trainlaunch.host.policy.actions import Explain, Fault, LogSlowExit, Role, Survey, Watched
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.host.policy.attempt import SCRIPT_ROLES, Attempt, Child
from trainlaunch.host.policy.tree import Process, Tree
from trainlaunch.model.outcome import Failure
from trainlaunch.standalone import control

#: A Python that has raised, and has reason to wait at its exit, is stuck after this long.
STUCK_SECONDS = 2
_LOOK_AGAIN_SECONDS = 10
#: A script that has finished and not exited gets a line in the log after this long.
SLOW_EXIT_SECONDS = 10


@dataclass(eq=False)
class Python:
    connection: int
    child: Child
    started: control.PythonStarted
    finished: control.PythonFinished | None = None
    raised: Raised | None = None
    #: When ``sys.excepthook`` returned.
    printed_at: float | None = None
    is_exiting: bool = False

    @property
    def name(self) -> str:
        program = self.started.program
        return self.child.command.name if program.startswith("-") else program.rpartition("/")[2]

    @property
    def is_root(self) -> bool:
        return self.started.pid == self.child.pid

    @property
    def is_guest(self) -> bool:
        """A rank that the script's own launcher has started."""
        started = self.started
        has_own_rank = started.rank not in (None, self.child.command.rank)
        return has_own_rank and not (self.is_root or started.is_fork or started.is_nested)


class Pythons:
    def __init__(self, attempt: Attempt, agenda: Agenda, is_stopping: Callable[[], bool]) -> None:
        self._attempt, self._agenda = attempt, agenda
        self._is_stopping = is_stopping
        self._live: dict[int, Python] = {}
        self._ended_guests: set[int | None] = set()
        self._has_remarked = False
        #: Tasks that have raised and cannot be relied on to exit, with the status that they mean.
        self.given_up: dict[Child, int] = {}

    def watched(self, *, with_failed: bool = True) -> list[Watched]:
        """Leaves out a training module that has returned, whose stack tells nothing."""
        return [
            Watched(python.connection, python.child.id, python.started, python.is_exiting)
            for python in self._live.values()
            if not (python.is_root and python.child.has_returned)
            and (with_failed or not python.raised)
        ]

    def failing(self, child: Child) -> list[Python]:
        return [python for python in self._live.values() if python.child is child and python.raised]

    def has_finished(self, child: Child) -> bool:
        return any(p.child is child and p.is_root and p.finished for p in self._live.values())

    def hear(self, connection: int, message: control.Message) -> None:
        python = self._live.get(connection)
        if isinstance(message, control.PythonStarted):
            self._started(connection, message)
        elif not python:
            pass  # It belongs to no child of this attempt.
        elif isinstance(message, control.PythonFinished):
            python.finished = message
            if message.status:
                self._raised(python, message)
            elif not (python.started.is_nested or python.started.is_fork):
                self._succeeded(python)
        elif isinstance(message, control.TracebackPrinted):
            python.printed_at = self._agenda.now
        elif isinstance(message, control.PythonExiting):
            python.is_exiting = True
        else:
            raise TypeError(f"no rule for {message!r}")

    def disconnected(self, connection: int) -> None:
        python = self._live.pop(connection, None)
        self._agenda.cancel(("stuck", connection))
        if python and self._is_guest_itself(python):
            self._ended_guests.add(python.started.rank)
            if not (python.finished or python.started.program == "-c" or self._is_stopping()):
                self._agenda.send(Vanished(python.name, python.started.rank))

    def _is_guest_itself(self, python: Python) -> bool:
        """A rank's helpers have its number too, but start after it."""
        return python.is_guest and not any(
            other.is_guest
            and other.started.rank == python.started.rank
            and other.connection < python.connection
            for other in self._live.values()
        )

    def _succeeded(self, python: Python) -> None:
        # Its peers may notice before its process has exited.
        if self._is_guest_itself(python):
            self._agenda.send(Left(python.name, python.started.rank))
        elif python.is_root and python.child.role in SCRIPT_ROLES and self._attempt.has_peers:
            self._agenda.send(Left(python.child.command.name, python.child.command.rank))
        remark = partial(self._remark, python)
        self._agenda.after(SLOW_EXIT_SECONDS, ("stuck", python.connection), remark)

    def _started(self, connection: int, started: control.PythonStarted) -> None:
        attempt = self._attempt
        named = [
            c for c in attempt.children.values() if f"{c.id}@{attempt.host.name}" == started.child
        ]
        # A login may have another host's variables, and a job inside ours has its own children.
        owners = named or attempt.rank_hosts() or attempt.running(Role.TASK)
        if not owners:
            return
        python = self._live[connection] = Python(connection, owners[0], started)
        if python.is_guest and started.rank in self._ended_guests:
            # The script has dealt with that rank's end, and is starting its ranks again.
            self._ended_guests.clear()
            python.child.raised = [raised for raised in python.child.raised if raised.rank is None]
            self._agenda.send(Retried())

    def _raised(self, python: Python, report: control.PythonFinished) -> None:
        attempt, child = self._attempt, python.child
        raised = python.raised = Raised(
            report.status,
            likeliest_chain(unwrapped_chain(report.errors), report.sibling_errors),
            is_root=python.is_root,
            rank=python.started.rank if python.is_guest else None,
            program=python.started.program,
            time=self._agenda.now,
        )
        child.raised = [*child.raised[-100:], raised]
        if python.is_guest:
            query = Explain(child.id, Fault.RANK_RAISED, raised.status, [raised], has_peers=True)
            self._agenda.ask(query, self._suspect)
        # mp.spawn's ranks are started with -c, and leave their errors to their parent.
        if python.is_guest or (python.started.program == "-c" and not python.is_root):
            self._agenda.send(RankDying())
        engine_restarts = attempt.plan.ranks and attempt.plan.ranks.restarts
        if self._is_stopping():
            # Its exit handlers may be what saves the checkpoint, so it keeps its time.
            return
        if python.is_root and attempt.has_peers and not engine_restarts:
            self.given_up[child] = raised.status
            return
        has_peers = attempt.has_peers or python.is_guest
        is_hopeless = report.waits_for_peers or (report.has_threads and has_peers)
        patience = STUCK_SECONDS + (0 if is_hopeless else attempt.host.settings.stop_grace)
        self._agenda.after(patience, ("stuck", python.connection), partial(self._look, python))

    def _suspect(self, failure: Failure) -> None:
        self._attempt.note(failure)
        self._agenda.send(Suspected(failure))

    def _remark(self, python: Python) -> None:
        """Once is enough: under MPI, every rank waits for the last."""
        is_script = python.is_guest or (
            python.child.role in SCRIPT_ROLES and not python.child.is_settled
        )
        if is_script and not self._has_remarked:
            self._has_remarked = True
            watched = Watched(python.connection, python.child.id, python.started, python.is_exiting)
            self._agenda.do(LogSlowExit(python.name, watched, SLOW_EXIT_SECONDS))

    def _look(self, python: Python) -> None:
        self._agenda.ask(Survey(self.watched()), partial(self._judge, python))

    def _judge(self, python: Python, processes: Sequence[Process]) -> None:
        """It has raised and not exited. If the task works on without it, the task is to judge."""
        child, raised, pid = python.child, python.raised, python.started.pid
        own = [process for process in processes if process.child == child.id]
        if not raised or self._is_stopping() or all(process.pid != pid for process in own):
            return
        in_background = any(process.in_background for process in own if process.pid == pid)
        holds_up_peers = python.finished and python.finished.waits_for_peers and not in_background
        if python.is_guest and child.role not in SCRIPT_ROLES:
            query = Explain(child.id, Fault.RANK_RAISED, raised.status, [raised], has_peers=True)
            self._attempt.explain(query, self._attempt.fail)
        elif child.role not in SCRIPT_ROLES and not python.is_root:
            pass  # Something that the script runs over SSH, and must judge itself.
        elif (
            python.is_root
            or python.is_guest
            or holds_up_peers
            or Tree(own, child.pid).waits_only_for(pid)
        ):
            self.given_up[child] = raised.status
        else:
            look = partial(self._look, python)
            self._agenda.after(_LOOK_AGAIN_SECONDS, ("stuck", python.connection), look)
