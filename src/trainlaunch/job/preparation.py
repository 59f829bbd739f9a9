"""Gets one attempt ready on this host: its planner's steps, then the checkpoints and SSH."""

from __future__ import annotations

import logging
import os
import shutil
import socket
import threading
from typing import TYPE_CHECKING, Callable, Iterator, Protocol, Sequence

from trainlaunch.cluster.messages import Member, Ready
from trainlaunch.host.interface import Planned
from trainlaunch.host.variables import Variables
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import TEMPORARY_REMEDY, LaunchError, using
from trainlaunch.model.outcome import Failure
from trainlaunch.model.plan import Plan, Step

if TYPE_CHECKING:
    from trainlaunch.checkpoints.keeper import CheckpointKeeper
    from trainlaunch.cluster.ssh import JobSsh

log = logging.getLogger("trainlaunch")

_LONGEST_LOGGED = 4000


class Plans(Protocol):
    """Gives an attempt's steps one by one, and last its Plan. A launch's is in another process."""

    #: The job as the Plan knows it.
    env: Environment

    def advance(self) -> Step | Plan | Failure: ...

    def waiting_for(self) -> str: ...

    def close(self) -> None: ...


class AttemptPreparation:
    """Passes a planner's steps on, and then makes what its Plan needs on this host."""

    def __init__(
        self,
        planner: Plans,
        variables: Variables,
        mask: Callable[[str], str],
        checkpoints: CheckpointKeeper | None = None,
    ) -> None:
        """A launch has no ``checkpoints``: the job around it looks after them."""
        self._checkpoints = checkpoints
        self.variables = variables
        self._planner, self._mask = planner, mask
        self._sequence = self._prepare()
        self._ssh: JobSsh | None = None
        self._private_dir = ""
        self._lock = threading.Lock()
        self._is_closed = False

    def advance(self) -> Step | Planned | Failure:
        return next(self._sequence)

    def waiting_for(self) -> str:
        return self._planner.waiting_for()

    def authorize(self, leader_key: str) -> None:
        assert self._ssh
        self._ssh.authorize(leader_key)

    def configure_ssh(self, members: Sequence[Member]) -> None:
        assert self._ssh
        self._ssh.write_client(members, self._planner.env.settings.peer_timeout or 60)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._planner.close()
        if self._private_dir:
            shutil.rmtree(self._private_dir, ignore_errors=True)

    def _prepare(self) -> Iterator[Step | Planned | Failure]:
        while not isinstance(plan := self._planner.advance(), Plan):
            yield plan
        self._log_plan(plan)
        if self._checkpoints:
            self._checkpoints.before_script()
        if plan.ssh:
            self._set_up_ssh(plan)
        yield from (Step(command, "set-up") for command in plan.steps)
        host_key = self._ssh.public_key() if self._ssh else ""
        gpus, port = self._planner.env.devices.gpus, (plan.ssh and plan.ssh.port) or 0
        yield Planned(plan, Ready(socket.gethostname(), host_key, plan.slots, gpus, ssh_port=port))

    def _log_plan(self, plan: Plan) -> None:
        for line in map(self._mask, str(plan).splitlines()):
            # mpirun's options fill a screen.
            is_long = line.startswith("engine mpirun:")
            level = logging.DEBUG if is_long or self.variables.restarts else logging.INFO
            shown = line if len(line) <= _LONGEST_LOGGED else f"{line[:_LONGEST_LOGGED]} ..."
            log.log(level, "%s", shown)

    def _set_up_ssh(self, plan: Plan) -> None:
        from trainlaunch.cluster.ssh import JobSsh

        assert plan.ssh
        with self._lock, using(plan.ssh.directory, TEMPORARY_REMEDY):
            if self._is_closed:
                raise LaunchError("The job has ended.")
            os.mkdir(plan.ssh.directory, 0o700)
            self._private_dir = plan.ssh.directory
            if plan.ssh.port:
                self._ssh = JobSsh(plan.ssh, self._planner.env)
                self._ssh.write_server(self.variables.for_login(plan))
