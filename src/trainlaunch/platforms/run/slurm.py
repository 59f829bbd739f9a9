"""Slurm as a Platform: one task of a step on each node."""

from __future__ import annotations

import logging
import os
import signal
import time
from typing import Callable, Mapping, Sequence

from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, counted, setting_key
from trainlaunch.model.outcome import Kind, Outcome
from trainlaunch.model.platform import Rendezvous
from trainlaunch.platforms.run import shield
from trainlaunch.platforms.run.environment import output_folder
from trainlaunch.platforms.run.hosts import RESULT_SECONDS, PlainHosts, result_in_words, typed_signs
from trainlaunch.platforms.run.membership import ALONE, Membership, from_signs, lone_host
from trainlaunch.platforms.run.request import RunRequest
from trainlaunch.platforms.run.scontrol import Scontrol, expand_nodes
from trainlaunch.platforms.sagemaker.toolkit import SageMakerEnvironment
from trainlaunch.system import signals

log = logging.getLogger("trainlaunch")

# The ids from here on are those of the batch script, and of salloc's shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# A warning that was sent by hand may come days before the time limit.
_LONGEST_GRACE = 3600
# Inside a job, mpirun would ask Slurm for a second step, on CPUs that this one holds.
_MPI_WITHOUT_SLURM = {
    "OMPI_MCA_plm": "^slurm",
    "OMPI_MCA_ras": "^slurm",
    "PRTE_MCA_plm": "^slurm",
    "PRTE_MCA_ras": "^slurm",
    "HYDRA_BOOTSTRAP": "ssh",
    "HYDRA_RMK": "user",
    "HYDRA_LAUNCHER_EXTRA_ARGS": "",
}


class Slurm(PlainHosts):
    """Runs ``srun train run``."""

    name = "slurm"
    keeps_its_folder = True

    def __init__(self, variables: Mapping[str, str], *, is_launcher: bool = False) -> None:
        super().__init__(variables, is_launcher=is_launcher)
        #: What ``--signal`` may send before the time limit. A terminal has a use for the last.
        self._warnings = (
            signal.SIGUSR1,
            signal.SIGUSR2,
            *([] if os.isatty(0) else [signal.SIGWINCH]),
        )
        self.stop_signals = (*super().stop_signals, *self._warnings)
        self._scontrol = Scontrol(variables)
        self._env: Environment | None = None

    @classmethod
    def is_present(cls, variables: Mapping[str, str]) -> bool:
        return bool(variables.get("SLURM_JOB_ID"))

    def host_name(self) -> str:
        return self.variables.get("SLURMD_NODENAME") or super().host_name()

    def load(self) -> SageMakerEnvironment:
        env = super().load()
        added = shield.variables(env.variables) if env.settings.watch and self.is_launcher else {}
        if env.distributions:
            added.update(_MPI_WITHOUT_SLURM)
        self._env = env = env.replace(variables={**env.variables, **added})
        # A requeue signals scontrol too.
        self._scontrol = Scontrol(env.variables)
        return env

    def membership(self, request: RunRequest) -> Membership:
        given, job = self.variables, self.variables["SLURM_JOB_ID"]
        if request.host_index or request.leader:
            return from_signs(typed_signs(request), self.host_name())
        if request.hosts == "1":
            task = given.get("SLURM_PROCID", "0")
            return lone_host(self.host_name(), job if task == "0" else f"{job}-{task}")
        if (
            not given.get("SLURM_STEP_NODELIST")
            or self._number("SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP
        ):
            raise LaunchError(
                "This is a Slurm job, but srun has not started train, so it knows neither "
                f"its nodes nor its stops. Put `srun --ntasks-per-node=1` before it. {ALONE}"
            )
        if self._number("SLURM_HET_SIZE") > 1:
            raise LaunchError(f"The parts of a heterogeneous job would train apart. {ALONE}")
        nodes = expand_nodes(given["SLURM_STEP_NODELIST"])
        if (tasks := self._number("SLURM_STEP_NUM_TASKS", len(nodes))) != len(nodes):
            raise LaunchError(
                f"srun has started {tasks} tasks on {counted(len(nodes), 'node')}, but train "
                "starts the ranks itself. Give srun --ntasks-per-node=1, and train "
                "--processes-per-host."
            )
        if request.hosts not in ("", str(len(nodes))):
            raise LaunchError(
                f"--hosts is {request.hosts}, but the step has {counted(len(nodes), 'node')}. "
                "Leave it out."
            )
        index = (
            nodes.index(own) if (own := self.host_name()) in nodes else self._number("SLURM_NODEID")
        )
        leader = self._scontrol.address_of(nodes[0]) if index else nodes[0]
        return Membership(tuple(nodes), index, leader, job, has_real_names=True)

    def rendezvous(self, request: RunRequest, membership: Membership) -> Rendezvous:
        usual = super().rendezvous(request, membership)
        if not membership.has_real_names:
            return usual
        step = f"{self._number('SLURM_STEP_ID')} {self._number('SLURM_RESTART_COUNT')}"
        return usual.replace(job_id=f"{membership.job} {step}", voucher_dir=output_folder(request))

    def is_retry(self, request: RunRequest) -> bool:
        return bool(self._number("SLURM_RESTART_COUNT"))

    def warnings(self, env: Environment) -> Sequence[str]:
        return shield.warnings(env.variables)

    def grace_finder(self, env: Environment) -> Callable[[int], float | None] | None:
        given = {*RunRequest.read(env.variables).settings, *map(str.lower, env.variables)}
        return None if setting_key("stop_grace") in given else self._grace

    def finish(self, outcome: Outcome, host: str, mask: Callable[[str], str]) -> int:
        is_exposed = self._env and not shield.is_on(self._env.variables)
        if is_exposed and signals.first_stop() and not outcome.stopped:
            # The script has had the signal before us, and has been quicker to end.
            outcome = outcome.replace(stopped=True, stop_origin=signals.first_stop())
        if self._speaks_for_the_job(outcome):
            self._scontrol.comment(result_in_words(outcome))
            if outcome.was_interrupted:
                self._requeue(is_warned=outcome.stop_origin in self._warnings)
        return super().finish(outcome, host, mask)

    def _grace(self, origin: int) -> float | None:
        seconds = self._scontrol.seconds_until_kill(is_warning=origin in self._warnings)
        return None if seconds is None else min(max(1, seconds - RESULT_SECONDS), _LONGEST_GRACE)

    def _speaks_for_the_job(self, outcome: Outcome) -> bool:
        """Whether this host is the first that is left. If the job cannot be loaded, each speaks."""
        if not self._env:
            return bool(outcome.cause and outcome.cause.kind is not Kind.STOP)
        own, cause = self._env.current_host, outcome.cause
        lost = cause.host if cause and cause.kind is Kind.LOST_HOST else ""
        first = next((host for host in self._env.hosts if host != lost), own)
        return own == first

    def _requeue(self, *, is_warned: bool) -> None:
        assert self._env
        done, most = self._number("SLURM_RESTART_COUNT"), self._env.settings.max_requeues
        is_preempted = self._scontrol.is_preempted()
        if not (is_warned or is_preempted):
            return
        if done >= most and not is_preempted:
            log.warning(
                "The job is not requeued: it has been %s (max_requeues)", counted(done, "time")
            )
        elif self._number("SLURM_STEP_NUM_TASKS") > len(self._env.hosts):
            log.warning(
                "Other tasks may be saving, so it is for the batch script to requeue the job"
            )
        elif self._is_last_step() and self._scontrol.requeue():
            log.info("The job is requeued")

    def _is_last_step(self) -> bool:
        """Waits for the job's other steps, whose saves a requeue would cut short.

        Of steps that run the same program, the latest waits, and the others leave it to that.
        """
        own, deadline = self._number("SLURM_STEP_ID", -1), None
        while others := (steps := self._scontrol.steps()).keys() - {own}:
            if any(step > own and steps[step] == steps.get(own) for step in others):
                return False
            if deadline is None:
                deadline = time.monotonic() + (self._grace(signal.SIGUSR1) or 0)
                log.info("Waiting for the job's other steps to end, before it is requeued")
            if time.monotonic() >= deadline:
                break
            time.sleep(1)
        return True

    def _number(self, name: str, default: int = 0) -> int:
        text = self.variables.get(name, "")
        return int(text) if text.isdecimal() else default
