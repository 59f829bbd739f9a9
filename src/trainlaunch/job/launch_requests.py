"""Carries a launch from a training module's process to the launcher, which runs it.

The function's ``entry_point.run`` ends in ``Job.run``, and that in ``Caller.run``. The caller
stages and plans, because its code may be the container's own, and sends each step and the plan.
The launcher starts every process, relays its output, and sends back the events and the outcome.
Both are the same user, as the control socket checks, so these travel as pickles.
``launch_maker.py`` is the launcher's end.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Callable, Sequence

from trainlaunch.inject import JOB_VARIABLE, MODULE_VARIABLE, control
from trainlaunch.job.planning import Planner
from trainlaunch.model.environment import Environment
from trainlaunch.model.events import Event
from trainlaunch.model.outcome import Failure, Outcome
from trainlaunch.model.plan import Plan, Step
from trainlaunch.system.spawning import Inheritance, run_beside

#: The launcher asks for the next step, or the plan.
ADVANCE = "advance"


@dataclass
class _LaunchOrder:
    """What the launcher must know before the first step."""

    env: Environment
    tied_hosts: Sequence[str]
    inheritance: Inheritance


def own_streams() -> str:
    """Identifies this process's stdout and stderr, for MODULE_VARIABLE."""
    try:
        return f"{os.fstat(1).st_ino} {os.fstat(2).st_ino}"
    except OSError:
        return os.environ.get(MODULE_VARIABLE, "")


class Caller:
    """The end of a launch that is in the training module's process."""

    def __init__(self, env: Environment, tied_hosts: Sequence[str]) -> None:
        """Asks for the launch. Raises OSError if the launcher does not hear this process."""
        request = pickle.dumps(_LaunchOrder(env, tied_hosts, Inheritance.of_this_process()))
        line = control.LaunchRequested(request).encode()
        self._host = env.current_host
        self._control = control.connect(os.environ[JOB_VARIABLE])
        ours, theirs = socket.socketpair()
        self._replies: Connection[Any, Any] = Connection(ours.detach())
        # Output that the function has redirected goes where it wants it.
        is_redirected = own_streams() != os.environ[MODULE_VARIABLE]
        descriptors = [theirs.fileno(), *([1, 2] if is_redirected else [])]
        with theirs:
            for index, descriptor in enumerate(descriptors):
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor.to_bytes(4, sys.byteorder)
                self._control.sendmsg([line[index : index + 1]], [rights], control.NO_SIGNAL)
        self._control.sendall(line[len(descriptors) :], control.NO_SIGNAL)

    def stop(self, signal: int) -> None:
        with contextlib.suppress(OSError):
            self._control.sendall(control.LaunchStopped(signal).encode(), control.NO_SIGNAL)

    def run(self, planner: Planner, on_event: Callable[[Event], None]) -> Outcome | None:
        """Serves the launcher until the launch has ended. None if that has not taken it on."""
        outcome = None
        try:
            while not isinstance(reply := self._replies.recv(), Outcome):
                outcome = Outcome(Failure(self._host, "the launcher has ended before the script"))
                if isinstance(reply, Event):
                    on_event(reply)
                else:
                    # A look-up of names may outlast the launch.
                    run_beside("prepare", lambda: self._send(planner.advance()))
            return reply
        except (EOFError, OSError):
            return outcome
        finally:
            planner.close()
            # Without shutdown, a process that the function has forked would keep it open.
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
            self._control.close()
            self._replies.close()

    def _send(self, result: Step | Plan | Failure) -> None:
        with contextlib.suppress(OSError):
            self._replies.send(result)
