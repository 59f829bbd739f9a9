"""One running Command."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from typing import Callable, Mapping, Sequence

from trainlaunch.host.policy.actions import Role, Spawn
from trainlaunch.model.arguments import unpassable
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.plan import Command
from trainlaunch.system.memory import oom_kills
from trainlaunch.system.relay import Relay
from trainlaunch.system.spawning import spawn


class ChildProcess:
    def __init__(
        self,
        order: Spawn,
        command: Command,
        variables: Mapping[str, str],
        *,
        on_exit: Callable[[int], None],
        relay: Callable[[int, str], Relay],
        descriptors: Sequence[int] = (),
        cpus: Sequence[int] = (),
    ) -> None:
        """``relay`` takes a pipe, and the name of its stream."""
        self.command, self.role, self.phase = command, order.role, order.phase
        self.oom_kills_before = oom_kills()
        self.status_lost = False
        #: Once it has exited: the most bytes that it, or a process that it waited for, has held.
        self.peak_memory = 0
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        try:
            self._process, self.group = spawn(
                command.argv,
                cpus,
                env=variables,
                cwd=command.cwd,
                # A lone task may share our stdin, which lets a debugger work.
                stdin=None if order.role is Role.TASK and order.tag is None else subprocess.DEVNULL,
                stdout=stdout_end,
                stderr=stderr_end,
                pass_fds=descriptors,
            )
        except (OSError, ValueError) as error:
            os.close(stdout)
            os.close(stderr)
            raise _cannot_start(command, variables, error) from error
        finally:
            os.close(stdout_end)
            os.close(stderr_end)
        self.pid = self._process.pid
        self.stdout, self.stderr = relay(stdout, "stdout"), relay(stderr, "stderr")
        name = f"wait-{self.pid}"
        threading.Thread(target=lambda: on_exit(self._wait()), name=name, daemon=True).start()

    @property
    def is_script(self) -> bool:
        return self.role in (Role.TASK, Role.RANK)

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    def signal(self, number: int) -> None:
        if self.is_running:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """It and its group. It may have left that."""
        self.signal(signal.SIGKILL)
        try:
            # A process with the group's id would be a stranger, and so would its group.
            os.kill(self.group, 0)
        except ProcessLookupError:
            with contextlib.suppress(OSError):
                os.killpg(self.group, signal.SIGKILL)
        except OSError:
            pass

    def _wait(self) -> int:
        try:
            # Popen.wait() would say 0 for a status that someone else has taken.
            _, status, usage = os.wait4(self.pid, 0)
        except ChildProcessError:
            self.status_lost, code = True, 1
        else:
            self.peak_memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        self._process.returncode = code
        return code


def _cannot_start(command: Command, env: Mapping[str, str], error: Exception) -> LaunchError:
    for name, value in env.items():
        if problem := unpassable(name + value):
            return LaunchError(f"{name} cannot be a variable: {problem}. Encode the value.")
    return LaunchError(f"Cannot start {command.name}: {error}")
