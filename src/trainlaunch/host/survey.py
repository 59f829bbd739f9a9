"""Finds the processes below this host's children, by /proc and their watchers; signals them."""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import time
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

import psutil

from trainlaunch.diagnosis.stacks import Stack
from trainlaunch.diagnosis.tracebacks import frames_of, parse_stacks
from trainlaunch.host.control import ControlSocket
from trainlaunch.host.interface import Watched
from trainlaunch.host.table import ProcessTable
from trainlaunch.inject import CHILD_VARIABLE, JOB_VARIABLE, procfs
from trainlaunch.inject.control import PythonState
from trainlaunch.model.facts import NATIVE, UNSEEN, Process, Role, is_users
from trainlaunch.system.processes import is_alive, marked, parents_first, send_signal, sweep

if TYPE_CHECKING:
    from trainlaunch.host.children import ChildProcess

# A stop must not wait long for a Python that is busy in C. /proc then tells enough.
_STATE_SECONDS = 0.5
_STACK_SECONDS, _URGENT_SECONDS = 2, 0.2
_WAITING_FILES = (
    "/subprocess.py",
    "/multiprocessing/popen_fork.py",
    "/accelerate/commands/launch.py",
)
# The fields of a Process that /proc knows better than the watcher's first message.
_CHANGING = ("parent", "name", "directory", "in_background", "waits_for_child")


class Surveyor:
    """Finds and describes one attempt's processes."""

    def __init__(
        self, host: str, address: str, children: Mapping[int, ChildProcess], control: ControlSocket
    ) -> None:
        self._host, self._address = host, address
        self._children, self._control = children, control
        #: Every process found so far. psutil notices if an id goes to another process later.
        self._known: dict[int, psutil.Process] = {}

    def survey(self, pythons: Sequence[Watched], number: int) -> list[Process]:
        """Describes every process, with its handler for that signal."""
        return self._describe_all(pythons, self._ask(pythons, _STATE_SECONDS), number)

    def signal(self, pids: Iterable[int], number: int) -> None:
        """Signals processes that a survey has found, parents first."""
        send_signal(parents_first(self._known[pid] for pid in pids), number)

    def ended(self, pids: Iterable[int]) -> list[int]:
        """Those of the processes that a survey has found which have since ended."""
        return [pid for pid in pids if not is_alive(self._known[pid])]

    def marked(self) -> list[psutil.Process]:
        return marked(self._address)

    def sweep(self, adopter: int | None) -> None:
        sweep(self._address, adopter)

    def roots(self) -> list[Process]:
        """The children alone, for when a survey has failed."""
        found = []
        for key, child in dict(self._children).items():
            with contextlib.suppress(psutil.Error):
                self._known[child.pid] = psutil.Process(child.pid)
                found.append(Process(child.pid, os.getpid(), child.command.name, child=key))
        return found

    def stacks(
        self,
        pythons: Sequence[Watched],
        *,
        is_urgent: bool = False,
        may_interrupt: bool = False,
        with_mute: bool = False,
    ) -> list[Stack]:
        """With ``with_mute``, a Python that does not answer is listed too, with an empty stack."""
        pythons = [python for python in pythons if not python.is_exiting]
        states = self._ask(pythons, _URGENT_SECONDS if is_urgent else _STACK_SECONDS)
        silent = [python for python in pythons if python.process.pid not in states]
        dumps = self._dump_by_signal(silent) if may_interrupt else {}
        processes = [
            process.replace(threads=process.threads or parse_stacks(dumps.get(process.pid, "")))
            for process in self._describe_all(pythons, states, signal.SIGTERM)
        ]
        mute = {python.process.pid for python in silent if with_mute and python.started.answers}
        processes = [p.replace(threads=((),)) if p.pid in mute else p for p in processes]
        found = []
        for key, child in dict(self._children).items():
            own = (process for process in processes if process.child == key)
            table = ProcessTable(own, child.pid, child.command.rank)
            stacks = (_stack(table, p) for p in table if p.pid in mute or any(p.threads[-1:]))
            # A pool's own program, in some bin folder, would pass for the user's code.
            is_pool = child.command.runs_workers
            found += [s for s in stacks if not (is_pool and (s.pid == child.pid or _is_idle(s)))]
        return found

    def _ask(self, pythons: Sequence[Watched], seconds: float) -> dict[int, PythonState]:
        """Asks the Pythons for their state. Gives each answer by its process id."""
        asked = {p.connection: p for p in pythons if p.started.answers and not p.is_exiting}
        answers = self._control.describe(asked, seconds)
        return {asked[connection].process.pid: answers[connection] for connection in answers}

    def _dump_by_signal(self, pythons: Sequence[Watched]) -> dict[int, str]:
        """Gets the stacks of Pythons whose threads cannot get the GIL, and so stand still."""
        if [python for python in pythons if _signal_for_dump(python)]:
            time.sleep(0.2)
        return {p.process.pid: self._control.take_dump(p.connection) for p in pythons}

    def _describe_all(
        self,
        pythons: Sequence[Watched],
        states: Mapping[int, PythonState],
        number: int,
    ) -> list[Process]:
        watched = {python.process.pid: python.process for python in pythons}
        workers = {pid for state in states.values() for pid in state.workers}
        # Our children inherit this, and then none of them can be told to be in the background.
        has_background = not (procfs.describe(os.getpid()) or {}).get("in_background")
        found = []
        for pid, child in self._members(watched.values()).items():
            with contextlib.suppress(psutil.Error):
                seen = Process(**(procfs.describe(pid) or _without_procfs(self._known[pid])))
                process = _with_state(seen, watched.get(pid), states.get(pid), number)
                descriptors = [0, *range(3, 10)] if process.is_shell else [0]
                found.append(
                    process.replace(
                        child=child,
                        is_daemon=process.is_daemon or pid in workers,
                        in_background=process.in_background and has_background,
                        reads=_pipes(pid, descriptors),
                        writes=_pipes(pid, [1, 2]),
                    )
                )
        return found

    def _members(self, pythons: Iterable[Process]) -> dict[int, int]:
        """Maps each process to its child. Orphans are known by their group or their variables."""
        children = dict(self._children)
        owners = {child.pid: key for key, child in children.items() if child.is_running}
        owners.update({python.pid: python.child for python in pythons})
        groups = {child.group: key for key, child in children.items()}
        marks = {f"{key}@{self._host}": key for key in children}
        everyone: dict[int, psutil.Process] = {}
        below: dict[int, list[int]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                process = psutil.Process(pid)
                variables = _variables(process)
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                everyone[pid] = process
                below.setdefault(process.ppid(), []).append(pid)
                is_marked = variables.get(JOB_VARIABLE) == self._address
                mark = variables.get(CHILD_VARIABLE, "") if is_marked else ""
                if pid not in owners and (owner := groups.get(os.getpgid(pid)) or marks.get(mark)):
                    owners[pid] = owner
        pending = list(owners)
        while pending:
            parent = pending.pop()
            for pid in below.get(parent, ()):
                if pid not in owners:
                    owners[pid] = owners[parent]
                    pending.append(pid)
        self._known.update({pid: everyone[pid] for pid in owners if pid in everyone})
        return {pid: child for pid, child in owners.items() if pid in everyone}


def _with_state(
    seen: Process, known: Process | None, state: PythonState | None, number: int
) -> Process:
    """Adds what a watcher has said, at its start or just now, to what /proc says."""
    process = seen
    if known:
        # A process that sets its title has overwritten its arguments and variables.
        now = {name: getattr(seen, name) for name in _CHANGING}
        process = known.replace(**now)
    if state:
        threads = tuple(map(frames_of, state.threads))
        is_waiting = any(
            f.path.endswith(_WAITING_FILES) for main in threads[-1:] for f in main[-3:]
        )
        # Before it has a number in its collective, one may be known from its place in mp.spawn.
        identity = {name: value for name, value in state.identity.items() if value is not None}
        process = process.replace(
            **identity,
            own_signals=tuple(n for n, where in state.handlers.items() if is_users(where)),
            threads=threads,
            waits_for_child=seen.waits_for_child or is_waiting,
        )
    # Every Python catches SIGINT. One that blocks a signal means to wait for it.
    catches = number in seen.caught and not (process.is_python and number == signal.SIGINT)
    handler = state.handlers.get(number, "") if state else ""
    if not handler and (catches or number in seen.blocked):
        handler = UNSEEN if process.is_python and not state else NATIVE
    return process.replace(handler=handler)


def _without_procfs(process: psutil.Process) -> dict[str, Any]:
    """Describes a process on macOS, where ``train local`` may run."""
    variables = _variables(process)
    return {
        "pid": process.pid,
        "parent": process.ppid(),
        "name": process.name(),
        "argv": tuple(process.cmdline()),
        "numbers": procfs.rank_numbers(variables),
        "rank": procfs.given_rank(variables),
    }


def _stack(table: ProcessTable, process: Process) -> Stack:
    role = table.role(process)
    if any(frame.function == "_worker_loop" for frame in process.threads[-1]):
        role = Role.WORKER
    # A fork server only stands between a loader and its workers.
    above = [p for p in table.ancestors(process) if p.threads and "forkserver" not in p.program[1]]
    parent = above[0].pid if above else None
    return Stack(
        process.pid, role, table.rank_of(process), process.directory, process.threads, parent
    )


def _is_idle(stack: Stack) -> bool:
    return stack.rank is None and not stack.is_in_users_code


def _signal_for_dump(python: Watched) -> bool:
    pid, (descriptor, inode) = python.process.pid, python.started.dump_target
    try:
        # The program may have closed that descriptor, and have a file under its number now.
        if os.stat(f"/proc/{pid}/fd/{descriptor}").st_ino != inode:
            return False
        if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            return False
        os.kill(pid, signal.SIGURG)
    except (OSError, psutil.Error):
        return False
    return True


def _variables(process: psutil.Process) -> Mapping[str, str]:
    try:
        return process.environ()
    except (OSError, psutil.AccessDenied):
        return {}


def _pipes(pid: int, descriptors: Iterable[int]) -> frozenset[str]:
    pipes = set()
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            status = os.stat(f"/proc/{pid}/fd/{descriptor}")
            if stat.S_ISFIFO(status.st_mode):
                pipes.add(f"{status.st_dev}:{status.st_ino}")
    return frozenset(pipes)
