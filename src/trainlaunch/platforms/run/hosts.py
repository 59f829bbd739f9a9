"""Plain hosts as a Platform, and all that Slurm and Kubernetes have in common with them."""

from __future__ import annotations

import logging
import signal
from typing import Callable, Mapping

from trainlaunch.checkpoints import is_in_use
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Kind, Outcome, Sign, signal_name
from trainlaunch.model.platform import Option, Rendezvous
from trainlaunch.platforms.base import Platform
from trainlaunch.platforms.run import environment
from trainlaunch.platforms.run.membership import ALONE, Membership, Signs, from_signs
from trainlaunch.platforms.run.request import RunRequest
from trainlaunch.platforms.sagemaker.toolkit import (
    DISTRIBUTIONS,
    SageMakerEnvironment,
    check_process_count,
)

log = logging.getLogger("trainlaunch")

#: The exit status for a lost host or a broken GPU. From 128 on, a status means "try again".
MACHINE_FAULT = 175
#: Between the end of a script's grace and the platform's SIGKILL, for the result.
RESULT_SECONDS = 3

#: The variables that give the number of hosts, this one's index, the leader, and the job's name.
#: AWS Batch and SkyPilot are as their manuals say, and have not been tried.
SCHEDULERS = {
    "Kubeflow": ("PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", ""),
    "AWS Batch": (
        "AWS_BATCH_JOB_NUM_NODES",
        "AWS_BATCH_JOB_NODE_INDEX",
        "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS",
        "AWS_BATCH_JOB_ID",
    ),
    "SkyPilot": ("SKYPILOT_NUM_NODES", "SKYPILOT_NODE_RANK", "SKYPILOT_NODE_IPS", ""),
}
# Where another launcher says how many processes it has started.
_FOREIGN_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class PlainHosts(Platform):
    """Runs ``train run`` on hosts that the user, or a table of variables, has numbered."""

    name = "hosts"
    distributions = DISTRIBUTIONS
    #: What the settings are unless the user says otherwise.
    defaults: Mapping[str, object] = {"requirements": "none", "install_package": False}
    #: How long after SIGTERM the platform kills a host, as far as is known when the job starts.
    seconds_until_kill = 30
    #: Whether the usual output folder is one that the job's next attempt finds again.
    keeps_its_folder = False

    @classmethod
    def is_present(cls, variables: Mapping[str, str]) -> bool:
        """Always true, so it stands last among the platforms of ``train run``."""
        return True

    def load(self) -> SageMakerEnvironment:
        request = RunRequest.read(self.variables)
        membership = request.membership or self.membership(request)
        request = request.replace(membership=membership)
        defaults = {**self.defaults, "stop_grace": self.seconds_until_kill - RESULT_SECONDS}
        env = environment.load(
            self.name, request, self.variables, defaults, self.rendezvous(request, membership)
        )
        self._check(request, env)
        return env

    def signs(self) -> Signs:
        """What the variables say of the cluster."""
        for count, index, leader, job in SCHEDULERS.values():
            if (signs := Signs.of(self.variables, count, index, leader)).are_present:
                # SkyPilot lists all hosts, and AWS Batch ends a job's id with the host's index.
                first = next(iter(signs.leader.text().split()), None)
                # Kubeflow may tell host 0 that the leader is localhost.
                first = None if signs.index.value == "0" and first == "localhost" else first
                name = self.variables.get(job, "").partition("#")[0]
                return signs.replace(leader=Option(leader, first), job=name)
        return Signs()

    def membership(self, request: RunRequest) -> Membership:
        """Raises LaunchError wherever this host might otherwise train alone by mistake."""
        signs = self.signs().overridden(typed_signs(request))
        if signs.count.value is None:
            self._refuse_other_clusters()
        if (
            not request.host_index
            and self.variables.get("AWS_BATCH_JOB_MAIN_NODE_INDEX", "0") != "0"
        ):
            raise LaunchError("The job's main node must be node 0. Change its mainNode.")
        return from_signs(signs, self.host_name())

    def rendezvous(self, request: RunRequest, membership: Membership) -> Rendezvous:
        return Rendezvous(f"{membership.job} {request.job_name}", membership.has_real_names)

    def is_retry(self, request: RunRequest) -> bool:
        """Whether checkpoints in the usual folder can only be an earlier attempt's of this job."""
        return bool(request.membership and request.membership.job)

    def prepare(self, env: Environment) -> None:
        request = RunRequest.read(env.variables)
        may_resume = request.checkpoints or request.output or request.name or self.is_retry(request)
        if not may_resume and env.settings.tie_hosts and is_in_use(env.checkpoint_dir):
            # The code or the data may have changed since, and the script would not know.
            raise LaunchError(
                f"An earlier run has left checkpoints in {env.checkpoint_dir}. To resume from "
                f"them, add --name {request.job_name}. To start afresh, give another name."
            )
        environment.make_folders(env, request)
        if env.is_leader and request.processes_per_host:
            check_process_count(env)
        if env.is_leader and not request.output:
            log.info("The results go to %s", env.output_dir)

    def with_script_inputs(self, env: Environment) -> Environment:
        assert isinstance(env, SageMakerEnvironment)
        return environment.with_script_inputs(env)

    def finish(self, outcome: Outcome, host: str, mask: Callable[[str], str]) -> int:
        """Never gives 0 after a stop, because a scheduler would take the work for done."""
        cause = outcome.cause
        if outcome.was_interrupted:
            return 128 + (outcome.stop_origin or signal.SIGTERM)
        if not cause:
            return 0
        is_launcher_killed = cause.kind is Kind.LAUNCH and cause.exit_code > 128
        if cause.kind is Kind.LOST_HOST or Sign.HARDWARE in cause.signs or is_launcher_killed:
            return MACHINE_FAULT
        return cause.exit_code if cause.exit_code < 128 else 1

    def _check(self, request: RunRequest, env: Environment) -> None:
        has_several = len(env.hosts) > 1 or env.options.processes_per_host.integer(1, 1) > 1
        if has_several and not env.settings.distribution:
            raise LaunchError(
                "The job has several hosts or processes, and each would train alone. Say how they "
                "work together, as with --distribution torch_distributed. If the script connects "
                "them itself, give --distribution none."
            )
        is_kept = self.keeps_its_folder or request.checkpoints or request.output
        if env.settings.autosave and not is_kept:
            raise LaunchError(
                "autosave needs a folder that the next run finds again. Name one that all hosts "
                "share, with --checkpoints."
            )

    def _refuse_other_clusters(self) -> None:
        for name in _FOREIGN_SIZES:
            if self.variables.get(name, "1") not in ("", "1"):
                raise LaunchError(
                    f"{name} is {self.variables[name]}, so another launcher has started several "
                    "processes. Start train once on each host, with --hosts, --host-index and "
                    f"--leader. {ALONE}"
                )
        if self.variables.get("TRAINING_JOB_ARN"):
            raise LaunchError(
                f"This is a SageMaker job, which `train` runs with no arguments. {ALONE}"
            )


def typed_signs(request: RunRequest) -> Signs:
    options = {
        "--hosts": request.hosts,
        "--host-index": request.host_index,
        "--leader": request.leader,
    }
    return Signs.of(options, *options)


def result_in_words(outcome: Outcome) -> str:
    """For a platform's own record of the job. It is empty if the job has run to its end."""
    if outcome.cause:
        return outcome.cause.reason
    if not outcome.stopped:
        return ""
    name = signal_name(outcome.stop_origin or signal.SIGTERM)
    return f"stopped by {name}, and the script has ended well"
