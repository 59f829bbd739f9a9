"""Looks at the processes below this host's children, through /proc and through the watcher."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import stat
import time
from typing import Iterable, Mapping, Sequence

import psutil

from trainlaunch.diagnosis.stacks import Stack
from trainlaunch.diagnosis.tracebacks import Frame, parse_stacks
from trainlaunch.host.child import ChildProcess
from trainlaunch.host.control_socket import ControlSocket
from trainlaunch.host.policy.actions import Watched
from trainlaunch.host.policy.tree import NATIVE, Process
from trainlaunch.standalone import CHILD_VARIABLE, JOB_VARIABLE, RANK_VARIABLES, SESSION_VARIABLE
from trainlaunch.standalone.control import PythonState
from trainlaunch.standalone.tag import SHELLS

# A stop must not wait long for a Python that is busy in C. /proc then tells enough.
_STATE_SECONDS = 0.5
_STACK_SECONDS, _URGENT_SECONDS = 2, 0.2


class Surveyor:
    def __init__(
        self, host: str, address: str, children: Mapping[int, ChildProcess], control: ControlSocket
    ) -> None:
        self._host, self._address = host, address
        self._children, self._control = children, control
        #: Every process found so far. psutil notices if an id goes to another process later.
        self.known: dict[int, psutil.Process] = {}

    def survey(self, pythons: Sequence[Watched], number: int) -> list[Process]:
        own = {python.started.pid: python for python in pythons if not python.started.is_nested}
        self._control.describe(
            (p.connection for p in own.values() if not p.is_exiting), _STATE_SECONDS
        )
        found = []
        for pid, child in self.members(own.values()).items():
            with contextlib.suppress(psutil.Error):
                found.append(self._describe(self.known[pid], child, own.get(pid), number))
        return found

    def members(self, pythons: Iterable[Watched] = ()) -> dict[int, int]:
        """Each process's child. Orphans are known by their group, or by their variables."""
        children = dict(self._children)
        owners = {child.pid: key for key, child in children.items() if child.is_running}
        owners.update({python.started.pid: python.child for python in pythons})
        groups = {child.group: key for key, child in children.items()}
        marks = {f"{key}@{self._host}": key for key in children}
        everyone: dict[int, psutil.Process] = {}
        below: dict[int, list[int]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                process = psutil.Process(pid)
                variables = _variables(process)
                # A job inside a training module sees to its own processes.
                is_nested = variables.get(JOB_VARIABLE, self._address) != self._address
                if process.status() == psutil.STATUS_ZOMBIE or (is_nested and pid not in owners):
                    continue
                everyone[pid] = process
                below.setdefault(process.ppid(), []).append(pid)
                mark = variables.get(CHILD_VARIABLE, "") if JOB_VARIABLE in variables else ""
                if pid not in owners and (owner := groups.get(os.getpgid(pid)) or marks.get(mark)):
                    owners[pid] = owner
        pending = list(owners)
        while pending:
            parent = pending.pop()
            for pid in below.get(parent, ()):
                if pid not in owners:
                    owners[pid] = owners[parent]
                    pending.append(pid)
        self.known.update({pid: everyone[pid] for pid in owners if pid in everyone})
        return {pid: child for pid, child in owners.items() if pid in everyone}

    def stacks(self, pythons: Sequence[Watched], *, is_urgent: bool = False) -> list[Stack]:
        pythons = [python for python in pythons if not python.is_exiting]
        seconds = _URGENT_SECONDS if is_urgent else _STACK_SECONDS
        self._control.describe((python.connection for python in pythons), seconds)
        callers = {
            python.connection: self._control.callers.get(python.connection) for python in pythons
        }
        silent = [p for p in pythons if (caller := callers[p.connection]) and not caller.state]
        # A list, so that every one of them is asked.
        if any([_dump_by_signal(python) for python in silent]):  # noqa: C419
            time.sleep(0.2)
        found, pids = [], {python.started.pid for python in pythons}
        for python in pythons:
            caller, started = callers[python.connection], python.started
            state = caller and (caller.state or PythonState(caller.dump, started.rank))
            threads = parse_stacks(state.stacks) if state else []
            if state and threads and threads[-1]:
                is_worker = state.is_worker or any(
                    frame.function == "_worker_loop" for frame in threads[-1]
                )
                stack = Stack(started.pid, state.rank, started.directory, threads)
                if self._is_idle_in_pool(python, stack):
                    continue
                found.append(
                    stack.replace(
                        parent=_python_above(started.pid, pids),
                        is_worker=is_worker,
                        waits_for_child=_waits_for_child(started.pid, threads[-1]),
                    )
                )
        return found

    def _is_idle_in_pool(self, python: Watched, stack: Stack) -> bool:
        child = self._children.get(python.child)
        if not (child and child.command.runs_workers):
            return False
        # The service's own program, in some bin folder, would pass for the user's code.
        return stack.pid == child.pid or (stack.rank is None and not stack.is_in_users_code)

    def _describe(
        self, process: psutil.Process, child: int, python: Watched | None, number: int
    ) -> Process:
        caller = python and self._control.callers.get(python.connection)
        state = (caller and caller.state) or PythonState("")
        name, variables, masks = process.name(), _variables(process), _signal_masks(process.pid)
        is_python = bool(python) or bool(re.match(r"python|pt_", name))
        handler = (state.handlers or {}).get(number, "")
        # Every Python catches SIGINT. One that blocks a signal means to wait for it.
        catches = number in masks["SigCgt"] and not (is_python and number == signal.SIGINT)
        if not handler and (catches or number in masks["SigBlk"]):
            handler = NATIVE
        given = next(filter(None, map(variables.get, RANK_VARIABLES)), "")
        # A process that sets its title has overwritten its variables.
        if python and python.started.rank is not None:
            given = given or str(python.started.rank)
        main_thread = (parse_stacks(state.stacks) or [[]])[-1]
        descriptors = [0, *range(3, 10)] if name in SHELLS else [0]
        return Process(
            process.pid,
            process.ppid(),
            child,
            name,
            is_python,
            handler,
            rank_variables=given and given + variables.get("TORCHELASTIC_RUN_ID", ""),
            rank=int(given) if state.rank is None and given.isdecimal() else state.rank,
            is_worker=state.is_worker or name == "pt_data_worker",
            in_background=signal.SIGQUIT in masks["SigIgn"] - _signal_masks(os.getpid())["SigIgn"],
            over_ssh=SESSION_VARIABLE in variables,
            reads=_pipes(process.pid, descriptors),
            writes=_pipes(process.pid, [1, 2]),
            waits_for_child=_waits_for_child(process.pid, main_thread),
            stacks=state.stacks,
        )


def _python_above(pid: int, pythons: set[int]) -> int | None:
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process(pid).parents():
            if parent.pid in pythons and "multiprocessing.forkserver" not in str(parent.cmdline()):
                return parent.pid
    return None


def _dump_by_signal(python: Watched) -> bool:
    """For a Python whose thread cannot get the GIL. Then no other can change a stack either."""
    pid, (descriptor, inode) = python.started.pid, python.started.dump_target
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


def _signal_masks(pid: int) -> dict[str, set[int]]:
    masks: dict[str, set[int]] = {"SigBlk": set(), "SigCgt": set(), "SigIgn": set()}
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as file:
        for name, digits in re.findall(r"(Sig(?:Blk|Cgt|Ign)):\s*(\w+)", file.read()):
            masks[name] = {n for n in range(1, 32) if int(digits, 16) >> (n - 1) & 1}
    return masks


def _pipes(pid: int, descriptors: Iterable[int]) -> frozenset[str]:
    pipes = set()
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            status = os.stat(f"/proc/{pid}/fd/{descriptor}")
            if stat.S_ISFIFO(status.st_mode):
                pipes.add(f"{status.st_dev}:{status.st_ino}")
    return frozenset(pipes)


def _waits_for_child(pid: int, main_thread: Sequence[Frame]) -> bool:
    if any(frame.path.endswith("/subprocess.py") for frame in main_thread[-2:]):
        return True
    try:
        # As in os.system().
        with open(f"/proc/{pid}/wchan") as file:
            return file.read() == "do_wait"
    except OSError:
        return False
