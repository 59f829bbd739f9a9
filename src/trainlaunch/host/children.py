"""One attempt's processes: starts them, gathers the evidence on them, and ends them all."""

from __future__ import annotations

import logging
import os
import signal
import time
from functools import partial
from pathlib import Path
from typing import Callable, Iterable

from trainlaunch.diagnosis.culprit import killed_rank
from trainlaunch.diagnosis.hints import Situation
from trainlaunch.diagnosis.reasons import Evidence, explain, swallowed_crash
from trainlaunch.diagnosis.resources import disk_line, memory_line
from trainlaunch.diagnosis.statuses import exit_code, in_words
from trainlaunch.diagnosis.tracebacks import of_a_process
from trainlaunch.host.child import ChildProcess
from trainlaunch.host.control_socket import ControlSocket
from trainlaunch.host.output import Output
from trainlaunch.host.policy.actions import CleanUp, Explain, Fault, LogSwallowed, Role, Spawn
from trainlaunch.host.policy.attempt import SCRIPT_ROLES
from trainlaunch.host.policy.events import Exited, LineMatched, ServiceReady
from trainlaunch.host.ranks import rank_command
from trainlaunch.host.rules import Rules
from trainlaunch.host.sampler import Sampler, task_name
from trainlaunch.host.survey import Surveyor
from trainlaunch.host.variables import Variables
from trainlaunch.model import outcome
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Failure
from trainlaunch.model.plan import Plan
from trainlaunch.system import processes
from trainlaunch.system.memory import memory_limit, oom_kills
from trainlaunch.system.relay import Relay, finish_relays

log = logging.getLogger("trainlaunch")

_CATCH_UP_SECONDS = 3


class Children:
    def __init__(
        self,
        env: Environment,
        variables: Variables,
        mask: Callable[[str], str],
        post: Callable[[object], None],
        sampler: Sampler,
    ) -> None:
        self.plan = Plan()
        self.variables = variables
        self.processes: dict[int, ChildProcess] = {}
        self.control = ControlSocket(variables.address, post)
        self.surveyor = Surveyor(env.current_host, variables.address, self.processes, self.control)
        self._env, self._mask, self._post = env, mask, post
        self._sampler = sampler
        self._output = Output(env)
        self._rules: Rules | None = None
        self._ruled: list[Callable[[bytes], None]] = []
        self._closing_warnings: list[str] = []

    def spawn(self, order: Spawn) -> int:
        command, descriptors, cpus = order.command, [], []
        if order.proxy is not None:
            proxy = self.control.callers.get(order.proxy)
            if not (proxy and proxy.request and self.plan.ranks):
                raise LaunchError(f"The engine gave rank {command.rank} up before it had started.")
            descriptors, proxy.descriptors, cpus = proxy.descriptors, [], proxy.request.cpus
            command = rank_command(
                self.plan.ranks, self.variables.inherited, proxy.request.variables, descriptors
            ).replace(rank=command.rank)

        def on_exit(status: int) -> None:
            self.control.catch_up()
            self._post(Exited(order.child, status))

        settings = self._env.settings
        if order.role in SCRIPT_ROLES or command.hosts_ranks:
            self._sampler.start()
            if not self._rules and (settings.progress_pattern or settings.fail_pattern):
                self._rules = Rules(settings, self._env.variables, self._line_matched)
        is_watched = order.role not in (Role.STEP, Role.ENGINE)
        try:
            child = self.processes[order.child] = ChildProcess(
                order,
                command,
                self.variables.for_command(command, order.child, watched=is_watched),
                on_exit=on_exit,
                relay=partial(self._relay, order),
                descriptors=descriptors,
                cpus=cpus,
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return child.pid

    def script_relays(self) -> list[Relay]:
        return _relays(child for child in list(self.processes.values()) if child.is_script)

    def tasks(self) -> dict[int, str]:
        return {
            child.pid: task_name(child.command.name, child.command.rank)
            for child in list(self.processes.values())
            if child.is_running and (child.is_script or child.command.hosts_ranks)
        }

    @property
    def last_progress(self) -> float:
        return self._rules.last_progress if self._rules else 0

    def catch_up(self) -> None:
        for relay in self.script_relays():
            relay.catch_up()
        for feed in self._ruled:
            feed(b"")
        if self._rules:
            self._rules.catch_up(_CATCH_UP_SECONDS)

    def explain(self, query: Explain, now: float) -> Failure:
        env, child = self._env, self.processes[query.child]
        if query.fault is Fault.RANK_RAISED:
            own = [raised.replace(is_root=True) for raised in query.raised]
            evidence = Evidence("a rank", query.status, own[0].rank, raised=own, has_peers=True)
        else:
            evidence = self._evidence(child, query)
        evidence = evidence.replace(directory=child.command.cwd or "", now=now)
        evidence = evidence.replace(resources=self._resources(child, evidence))
        return explain(env.current_host, evidence, self._mask, self._situation())

    def warn_of_swallowed(self, action: LogSwallowed) -> None:
        """The warning waits for ``clean_up``, so that it follows all of the script's output."""
        child = self.processes.get(action.child)
        if not child or not (child.is_script or child.command.hosts_ranks):
            return
        out, err = child.stdout.evidence(), child.stderr.evidence()
        raised = [*action.raised, *of_a_process(err[1] or out[1])]
        if quoted := swallowed_crash(raised, err[2] or out[2]):
            below = f"below {child.command.name}" if child.is_script else "on this host"
            self._closing_warnings.append(
                f"The script exited 0, but a Python {below} had failed: {self._mask(quoted)}"
            )

    def clean_up(self, query: CleanUp, adopter: int | None) -> None:
        """``adopter`` is the init process that orphans go to, if there is one."""
        # A filter that a shell script has left behind, such as tee, has a moment to finish.
        deadline = time.monotonic() + 0.2
        for relay in self.script_relays():
            relay.ended.wait(deadline - time.monotonic())
        for child in self.processes.values():
            child.kill()
        if self._rules:
            self._rules.close()
        processes.sweep(self.variables.address, adopter)
        self.control.close()
        self.variables.close()
        if lost := finish_relays(_relays(self.processes.values()), patient=query.patient):
            log.warning("Nobody is reading the log. Up to %d bytes of output are lost", lost)
        self._output.log_last_lines(query.failed_ranks)
        for warning in self._closing_warnings:
            log.warning("%s", warning)

    def _relay(self, order: Spawn, pipe: int, stream: str) -> Relay:
        outlet, ready_text = self._output.outlet(order, stream), order.command.ready_text
        if self._rules and order.role in SCRIPT_ROLES:
            self._ruled.append(partial(self._rules.feed, len(self._ruled), order.command.rank))
            return Relay(pipe, outlet, observe=self._ruled[-1])
        on_ready = partial(self._post, ServiceReady(order.child))
        return Relay(pipe, outlet, (ready_text.encode(), on_ready) if ready_text else None)

    def _line_matched(self, line: str, rank: int | None) -> None:
        summary = f"this line matches fail_pattern: {self._mask(line).strip()[:800]}"
        self._post(LineMatched(Failure(self._env.current_host, summary, rank=rank, phase="rule")))

    def _resources(self, child: ChildProcess, evidence: Evidence) -> list[str]:
        samples, lines = self._sampler.samples, []
        said = "\n".join([evidence.stderr[-2000:], *(raised.text for raised in evidence.raised)])
        killed = list(filter(None, map(killed_rank, evidence.raised)))
        rank, status = killed[-1] if killed else (evidence.rank, evidence.status)
        if exit_code(status) == 128 + signal.SIGKILL and not evidence.verdict:
            task = task_name(child.command.name, child.command.rank if rank is None else rank)
            lines.append(memory_line(samples, task, child.peak_memory, memory_limit()))
        lines.append(disk_line(samples, self._sampler.disks(), f"{said} {in_words(status)}"))
        return list(filter(None, lines))

    def _situation(self) -> Situation:
        env = self._env
        # Only near the top, because the code may be large.
        found = [
            path
            for depth in ("*", "*/*")
            for path in Path(env.code_dir).glob(f"{depth}/requirements.txt")
        ]
        unused = [str(path.relative_to(env.code_dir)) for path in sorted(found)]
        return Situation(
            env.devices.gpus,
            sorted(env.channels),
            [path for path in unused if path != env.settings.requirements],
            [str(word) for command in self.plan.commands() for word in command[1].argv],
        )

    def _evidence(self, child: ChildProcess, query: Explain) -> Evidence:
        env, fault, status = self._env, query.fault, query.status
        if fault is Fault.OVERDUE and any(raised.is_root for raised in query.raised):
            # That it then never exited is a consequence.
            fault = Fault.ENDED
        elif fault is Fault.OVERDUE:
            status = -signal.SIGKILL
        verdict = {
            Fault.OVERDUE: f"was killed {env.settings.stop_grace:g} s after the stop (stop_grace)",
            Fault.ABANDONED: "was given up by its engine: a rank aborted, or did not finalize",
            Fault.NO_RANKS: "exited with status 0 without starting this host's ranks",
        }.get(fault, "")
        if child.status_lost:
            verdict = "ended, but its status is lost: the caller ignores SIGCHLD"
        was_killed = exit_code(status) == 128 + signal.SIGKILL and not verdict
        out, err = child.stdout.evidence(), child.stderr.evidence()
        doubt = outcome.DEBRIS if query.abandoned else outcome.CERTAIN
        now = time.monotonic()
        is_hosted = child.command.hosts_ranks and fault is Fault.OVERDUE
        return Evidence(
            name="a rank" if is_hosted else child.command.name,
            status=status,
            rank=child.command.rank,
            phase=child.phase,
            raised=query.raised
            if not child.command.hosts_ranks
            else [r for r in query.raised if r.is_root],
            stdout="" if is_hosted else out[0],
            stderr="" if is_hosted else err[0],
            last_traceback=err[1] or out[1],
            seconds_since_traceback=now - (child.stderr if err[1] else child.stdout).traceback_at,
            seconds_since_output=now - max(child.stdout.last_read, child.stderr.last_read),
            last_crash=err[2] or out[2],
            own_reason=env.platform.results(env.variables).own_reason() if child.is_script else "",
            out_of_memory=was_killed and oom_kills() > child.oom_kills_before,
            stop_signal=query.stop_signal,
            is_script=child.is_script,
            has_peers=query.has_peers,
            verdict=verdict,
            doubt=outcome.ENGINE if child.role is Role.ENGINE else doubt,
        )


def _relays(children: Iterable[ChildProcess]) -> list[Relay]:
    return [relay for child in children for relay in (child.stdout, child.stderr)]
