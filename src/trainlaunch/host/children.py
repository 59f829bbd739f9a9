"""One attempt's processes: starts them, passes their output on, and ends them all."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from functools import cached_property, partial
from typing import TYPE_CHECKING, Callable, Iterable, Mapping, Sequence

from trainlaunch.host.attempt import Child
from trainlaunch.host.control import ControlSocket
from trainlaunch.host.interface import SCRIPTS, Inquiry, Purpose
from trainlaunch.host.output import Output, ToEngine
from trainlaunch.host.variables import Variables
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.facts import Exit
from trainlaunch.model.hyperparameters import unpassable
from trainlaunch.model.outcome import Failure, Kind
from trainlaunch.model.plan import Command, Plan
from trainlaunch.system.relay import Outlet, Relay, finish_relays
from trainlaunch.system.spawning import Inheritance, spawn

if TYPE_CHECKING:
    from trainlaunch.host.machine import RealMachine
    from trainlaunch.host.patterns import Patterns
    from trainlaunch.host.profiler import Profiler
    from trainlaunch.host.survey import Surveyor

log = logging.getLogger("trainlaunch")

_CATCH_UP_SECONDS = 3


class Children:
    """One attempt's processes, with their control socket and their output."""

    def __init__(
        self, machine: RealMachine, variables: Variables, inheritance: Inheritance | None
    ) -> None:
        self.plan = Plan()
        self.variables = variables
        self.processes: dict[int, ChildProcess] = {}
        self.control = ControlSocket(variables.address, machine)
        self._env, self._mask, self._sampler = machine.env, machine.mask, machine.sampler
        self._post, self._lifecycle = machine.post, machine.lifecycle
        self._inheritance = inheritance or Inheritance()
        self._output = Output(machine.env, self._inheritance.streams)
        self._patterns: Patterns | None = None
        self._feeds: list[Callable[[bytes], None]] = []

    @cached_property
    def surveyor(self) -> Surveyor:
        """The surveyor, made on first use so that the script does not wait for psutil to load."""
        from trainlaunch.host.survey import Surveyor

        address = self.variables.address
        return Surveyor(self._env.current_host, address, self.processes, self.control)

    @cached_property
    def profiler(self) -> Profiler:
        from trainlaunch.host.profiler import Profiler

        return Profiler(self.control)

    def spawn(self, child: Child) -> int:
        command, inheritance, descriptors = child.command, self._inheritance, []
        outlets: dict[str, Outlet] = {}
        if child.connection is not None:
            proxy = self.control.clients.get(child.connection)
            if not (proxy and proxy.request and self.plan.ranks):
                raise LaunchError(f"The engine gave rank {command.rank} up before it had started.")
            descriptors = self.control.take_descriptors(child.connection)
            streams, descriptors = zip(("stdout", "stderr"), descriptors), descriptors[2:]
            for stream, descriptor in streams:
                if self.plan.ranks.engine_reads_output:
                    outlets[stream] = ToEngine(descriptor)
                else:
                    os.close(descriptor)
            inheritance = inheritance.replace(cpus=proxy.request.cpus)
            command = self.variables.rank_command(
                self.plan.ranks, proxy.request.variables, descriptors
            ).replace(rank=command.rank)

        def on_exit(process: ChildProcess, status: int) -> None:
            self.control.catch_up(process.pid)
            has_traceback = any(relay.evidence()[1] for relay in (process.stdout, process.stderr))
            self._post(self._lifecycle.on_exited, child.id, status, has_traceback)

        settings = self._env.settings
        if child.purpose in SCRIPTS or command.hosts_ranks:
            self._sampler.start()
            if not self._patterns and (settings.progress_pattern or settings.fail_pattern):
                from trainlaunch.host.patterns import Patterns

                self._patterns = Patterns(settings, self._env.variables, self._line_matched)
        is_watched = child.purpose not in (Purpose.STEP, Purpose.ENGINE)
        try:
            process = self.processes[child.id] = ChildProcess(
                child,
                command,
                self.variables.for_command(command, child.id, watched=is_watched),
                on_exit=on_exit,
                relay=partial(self._relay, child, outlets),
                descriptors=descriptors,
                inheritance=inheritance,
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        # Now, while it starts: by the time of a stop, no descriptor may be left for an import.
        with contextlib.suppress(Exception):
            _ = self.surveyor
        return process.pid

    def script_relays(self) -> list[Relay]:
        return _relays(child for child in list(self.processes.values()) if child.is_script)

    def tasks(self) -> dict[int, Command]:
        return {
            child.pid: child.command
            for child in list(self.processes.values())
            if child.is_running and (child.is_script or child.command.hosts_ranks)
        }

    @property
    def last_progress(self) -> float:
        return self._patterns.last_progress if self._patterns else 0

    def catch_up(self) -> None:
        for relay in self.script_relays():
            relay.catch_up()
        for feed in self._feeds:
            feed(b"")
        if self._patterns:
            self._patterns.catch_up(_CATCH_UP_SECONDS)

    def examine(self, inquiry: Inquiry) -> list[Exit]:
        # A job that succeeds with no crash below it never needs this.
        from trainlaunch.host.evidence import Examination

        child, said = self.processes[inquiry.child], self.control.step_failure
        return Examination(
            inquiry, child, self._env, self.plan, self._sampler, self._mask, said
        ).failures()

    def clean_up(
        self, adopter: int | None, *, is_patient: bool, failed_ranks: frozenset[int]
    ) -> None:
        """Kills all that is left. ``adopter`` is any init process that orphans go to."""
        # A filter that a shell script has left behind, such as tee, has a moment to finish.
        deadline = time.monotonic() + 0.2
        for relay in self.script_relays():
            relay.ended.wait(deadline - time.monotonic())
        for child in self.processes.values():
            child.kill()
        if self._patterns:
            self._patterns.close()
        self.surveyor.sweep(adopter)
        self.control.close()
        self.variables.close()
        if lost := finish_relays(_relays(self.processes.values()), patient=is_patient):
            log.warning("Nobody is reading the log. Up to %d bytes of output are lost", lost)
        self._output.log_last_lines(failed_ranks)

    def _relay(self, child: Child, outlets: Mapping[str, Outlet], pipe: int, stream: str) -> Relay:
        outlet = outlets.get(stream) or self._output.outlet(child, stream)
        ready_text = child.command.ready_text
        if self._patterns and child.purpose in SCRIPTS:
            self._feeds.append(partial(self._patterns.feed, len(self._feeds), child.command.rank))
            return Relay(pipe, outlet, observe=self._feeds[-1])
        on_ready = partial(self._post, self._lifecycle.on_service_ready, child.id)
        return Relay(pipe, outlet, (ready_text.encode(), on_ready) if ready_text else None)

    def _line_matched(self, line: str, rank: int | None) -> None:
        summary = f"this line matches fail_pattern: {self._mask(line).strip()[:800]}"
        failure = Failure(self._env.current_host, summary, rank=rank, phase="rule", kind=Kind.RULE)
        self._post(self._lifecycle.on_line_matched, failure)


def _relays(children: Iterable[ChildProcess]) -> list[Relay]:
    return [relay for child in children for relay in (child.stdout, child.stderr)]


class ChildProcess:
    """One running Command."""

    def __init__(
        self,
        child: Child,
        command: Command,
        variables: Mapping[str, str],
        *,
        on_exit: Callable[[ChildProcess, int], None],
        relay: Callable[[int, str], Relay],
        descriptors: Sequence[int] = (),
        inheritance: Inheritance,
    ) -> None:
        """``relay`` takes a pipe, and the name of its stream."""
        self.command, self.purpose = command, child.purpose
        self.status_lost = False
        #: Once it has exited: the most bytes that it, or a process that it waited for, has held.
        self.peak_memory = 0
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        try:
            self._process, self.group = spawn(
                command.argv,
                inheritance,
                env=variables,
                cwd=command.cwd or inheritance.directory,
                # A lone task may share our stdin, which lets a debugger work.
                stdin=None
                if child.purpose is Purpose.TASK and child.tag is None
                else subprocess.DEVNULL,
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
        threading.Thread(target=lambda: on_exit(self, self._wait()), name=name, daemon=True).start()

    @property
    def is_script(self) -> bool:
        return self.purpose in SCRIPTS

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    def signal(self, number: int) -> None:
        if self.is_running:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Kills it and its group, which it may have left."""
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
