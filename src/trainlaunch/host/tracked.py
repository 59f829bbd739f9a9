"""A child, its role in the job, and what has been learnt about its end."""

from __future__ import annotations

import signal

from trainlaunch.diagnosis.reasons import Evidence, Raised, exit_code
from trainlaunch.host.child import Child
from trainlaunch.host.control_socket import Call
from trainlaunch.host.policy import Charge, Role
from trainlaunch.model import outcome
from trainlaunch.model.environment import Environment
from trainlaunch.system.memory import oom_kills


class Tracked:
    def __init__(self, child: Child, role: Role, phase: str, proxy: Call | None) -> None:
        self.child, self.role, self.phase, self.proxy = child, role, phase, proxy
        self.abandoned = False
        #: How it exited, or will: it may have raised and be stuck.
        self.status = 0
        #: From the child itself, or from a Python behind it.
        self.raised: Raised | None = None
        #: Its work is over, and it exits when this call is answered.
        self.retirement: Call | None = None

    @property
    def is_script(self) -> bool:
        return self.role in (Role.TASK, Role.RANK)

    def evidence(
        self, charge: Charge, env: Environment, stop_signal: int | None, *, has_peers: bool
    ) -> Evidence:
        verdict = {
            Charge.OVERDUE: f"was killed {env.settings.stop_grace:g} s after the stop (stop_grace)",
            Charge.ABANDONED: "was given up by its engine: a rank aborted, or did not finalize",
            Charge.NO_RANKS: "exited with status 0 without starting this host's ranks",
        }.get(charge, "")
        if self.child.status_lost:
            verdict = "ended, but its status is lost: the caller ignores SIGCHLD"
        status = -signal.SIGKILL if charge is Charge.OVERDUE else self.status
        killed = exit_code(status) == 128 + signal.SIGKILL and not verdict
        # A shell may have gone on after one of its Pythons raised.
        raised = self.raised if self.raised and self.raised.status == exit_code(status) else None
        doubt = outcome.DEBRIS if self.abandoned else outcome.CERTAIN
        stderr, last_traceback = self.child.stderr.evidence()
        return Evidence(
            name=self.child.command.name,
            status=status,
            rank=self.child.command.rank,
            phase=self.phase,
            directory=self.child.command.cwd or "",
            raised=raised,
            stdout=self.child.stdout.evidence()[0],
            stderr=stderr,
            last_traceback=last_traceback,
            own_reason=env.platform.results(env.variables).own_reason() if self.is_script else "",
            out_of_memory=killed and oom_kills() > self.child.oom_kills_before,
            stop_signal=stop_signal if self.is_script else None,
            named=not self.is_script,
            has_peers=has_peers and self.role is not Role.STEP,
            verdict=verdict,
            doubt=outcome.ENGINE if self.role is Role.ENGINE else doubt,
        )
