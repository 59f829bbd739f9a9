"""One running Command."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from typing import Any, Callable, Mapping, Sequence

from trainlaunch.model.arguments import unpassable
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.plan import Command
from trainlaunch.standalone import STACKS_VARIABLE, WATCH_VARIABLE, watcher
from trainlaunch.system.memory import oom_kills
from trainlaunch.system.relay import STDERR, STDOUT, Awaited, Relay

log = logging.getLogger("trainlaunch")


class Child:
    """It leads its own session, so no signal reaches it but through us."""

    def __init__(
        self,
        command: Command,
        variables: Mapping[str, str],
        on_exit: Callable[[int], None],
        *,
        tag: str | None = None,
        watch_as: str | None = None,
        pass_fds: Sequence[int] = (),
        on_output: Callable[[], None] | None = None,
    ) -> None:
        """Only the user's script has an ``on_output``."""
        self.command = command
        self.oom_kills_before = oom_kills()
        self.status_lost = False
        self._signalled: list[Any] = []
        self._signalling = threading.Lock()
        argv, env = list(command.argv), dict(variables)
        env.pop(WATCH_VARIABLE, None)
        env.pop(STACKS_VARIABLE, None)
        if on_output:
            env[STACKS_VARIABLE] = "1"
        if watch_as:
            if argv[0] == sys.executable and len(argv) > 2 and argv[1] in ("--", "-m", "-c"):
                argv[1:1] = watcher(), watch_as
            else:
                env[WATCH_VARIABLE] = watch_as
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        try:
            self.process = subprocess.Popen(
                argv,
                env=env,
                cwd=command.cwd,
                # A lone task may share our stdin, which lets a debugger work.
                stdin=None if watch_as and tag is None else subprocess.DEVNULL,
                stdout=stdout_end,
                stderr=stderr_end,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            os.close(stdout)
            os.close(stderr)
            raise _cannot_start(command, env, error) from error
        finally:
            os.close(stdout_end)
            os.close(stderr_end)
        shown = not command.quiet or log.isEnabledFor(logging.DEBUG)
        out_tag, err_tag = (tag and tag.replace("{stream}", s) for s in ("stdout", "stderr"))
        #: Set when the command's ``ready_text`` has appeared, or the child has ended.
        self.ready = threading.Event()
        awaited = Awaited(command.ready_text.encode(), self.ready) if command.ready_text else None
        self.stdout = Relay(stdout, STDOUT if shown else None, out_tag, awaited, on_output)
        self.stderr = Relay(stderr, STDERR if shown else None, err_tag, awaited, on_output)
        self.ended = threading.Event()
        threading.Thread(target=self._wait, args=(on_exit,), daemon=True).start()

    def ask_to_stop(self, number: int) -> None:
        if not self.command.signal_group:
            # Only the script itself: its data loaders must survive until it has saved.
            self.signal(number)
            return
        from trainlaunch.system import processes

        with self._signalling:
            pid = self.process.pid
            if self.process.returncode is None:
                family = {*processes.session_members(pid), *processes.descendants(pid)}
                self._signalled = [p for p in family if p.pid == pid or not processes.is_filter(p)]
                processes.send_signal(self._signalled, number)

    def signal(self, number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(OSError):
                os.kill(self.process.pid, number)

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        for process in self._signalled:
            with contextlib.suppress(Exception):
                process.kill()

    def kill_survivors(self) -> None:
        """Of its process group, once it has ended. A process with its id would be a stranger."""
        try:
            os.kill(self.process.pid, 0)
        except ProcessLookupError:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        except OSError:
            pass

    def _status(self) -> int:
        if not hasattr(os, "waitid"):
            return self.process.wait()
        # Popen.wait() would say 0 for a status that someone else has taken.
        exited = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
        assert exited
        return exited.si_status * (1 if exited.si_code == os.CLD_EXITED else -1)

    def _wait(self, on_exit: Callable[[int], None]) -> None:
        try:
            status = self._status()
        except ChildProcessError:
            status, self.status_lost = 1, True
        self.process.wait()
        with self._signalling:
            signalled = self._signalled
        if signalled:
            from trainlaunch.system import processes

            # A shell dies of the signal at once, while the script behind it is still saving.
            processes.wait_until_gone(signalled)
        on_exit(status)
        self.ended.set()
        self.ready.set()


def _cannot_start(command: Command, env: Mapping[str, str], error: Exception) -> LaunchError:
    for name, value in env.items():
        if problem := unpassable(name + value):
            return LaunchError(f"{name} cannot be a variable: {problem}. Encode the value.")
    return LaunchError(f"Cannot start {command.name}: {error}")
