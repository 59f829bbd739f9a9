"""What the launcher asks of Slurm's controller, and tells it. No job fails for want of an answer.

A container often has no ``scontrol``, so nothing that a job needs in order to run depends on it.
"""

from __future__ import annotations

import itertools
import logging
import re
import time
from typing import Mapping

from trainlaunch.cluster.names import addresses_of
from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms.run.membership import MOST_HOSTS
from trainlaunch.system.programs import find_program, probe

log = logging.getLogger("trainlaunch")

# A stop waits for its answers, out of its grace.
_QUICK_SECONDS, _PATIENT_SECONDS = 3, 10
_NEVER = 1 << 40
_OURS = "trainlaunch: "
_LONGEST_COMMENT = 500


def expand_nodes(packed: str) -> list[str]:
    """Unpacks a list such as ``gpu[01-03,7],rack[1-2]-a``."""
    nodes: list[str] = []
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,\[])+", packed):
        pieces = re.split(r"\[(.*?)\]", entry)
        choices = [_numbers(piece) if n % 2 else [piece] for n, piece in enumerate(pieces)]
        nodes += map("".join, itertools.islice(itertools.product(*choices), MOST_HOSTS + 1))
    if not 0 < len(nodes) <= MOST_HOSTS:
        raise LaunchError(f"The step's nodes are {packed:.200}. Use from 1 to {MOST_HOSTS:,}.")
    return nodes


def _numbers(spans: str) -> list[str]:
    return [
        str(number).zfill(len(first))
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans)
        for number in range(int(first), int(last or first) + 1)[: MOST_HOSTS + 1]
    ]


class Scontrol:
    """Runs ``scontrol`` for this job."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._job = variables.get("SLURM_JOB_ID", "")
        if task := variables.get("SLURM_ARRAY_TASK_ID"):
            # The last task's own id also means the whole array.
            self._job = f"{variables.get('SLURM_ARRAY_JOB_ID')}_{task}"
        self._variables = {**variables, "SLURM_TIME_FORMAT": "%s"}

    def address_of(self, node: str) -> str:
        """The node's name, or its NodeAddr if only Slurm knows the name."""
        if addresses_of(node):
            return node
        return _field(self._ask("show", "node", node), "NodeAddr") or node

    def seconds_until_kill(self, *, is_warning: bool) -> int | None:
        """How long the job has after the signal that has just come. None if Slurm does not say."""
        kill_wait = _field(self._ask("show", "config", seconds=_QUICK_SECONDS), "KillWait")
        if not kill_wait.isdecimal():
            return None
        job = self._ask("show", "job", self._job, seconds=_QUICK_SECONDS)
        preempted, end = _number(job, "PreemptTime"), _number(job, "EndTime")
        if not (is_warning or preempted) or _field(job, "JobState") != "RUNNING":
            return int(kill_wait)
        # A preempted job runs on for its GraceTime. Slurm shows that end only if it has a limit.
        if preempted and not end:
            partition = self._ask(
                "show", "partition", _field(job, "Partition"), seconds=_QUICK_SECONDS
            )
            end = preempted + _number(partition, "GraceTime")
        return int(kill_wait) + max(0, (end or _NEVER) - int(time.time()))

    def is_preempted(self) -> bool:
        """Whether the job is in its GraceTime. If it ends in that, Slurm takes it for failed."""
        return bool(_number(self._ask("show", "job", self._job), "PreemptTime"))

    def comment(self, result: str) -> None:
        """Puts the result behind the user's own comment, in place of an earlier one."""
        if not result and not self._variables.get("SLURM_RESTART_COUNT"):
            return
        found = re.search(r"(?m)^ *Comment=(.*)", self._ask("show", "job", self._job))
        old = found[1].strip() if found else ""
        ours = _OURS + " ".join(result.split())[:_LONGEST_COMMENT] if result else ""
        new = " | ".join(filter(None, (old.partition(_OURS)[0].rstrip(" |"), ours)))
        if new != old:
            self._ask("update", f"JobId={self._job}", f"Comment={new}")

    def steps(self) -> dict[int, str]:
        """The name of each of the job's running steps, by its id."""
        listing = self._ask("--oneliner", "show", "step", self._job)
        found = re.findall(r"(?m)^StepId=\S+\.(\d+) .*State=RUNNING .*? Name=(\S*)", listing)
        return {int(step): name for step, name in found}

    def requeue(self) -> bool:
        if not find_program("scontrol", self._variables):
            log.warning(
                "There is no scontrol here, so it is for the batch script to requeue the job"
            )
            return False
        # Slurm would requeue even a job that has been cancelled in the meantime.
        job = self._ask("show", "job", self._job)
        if _field(job, "JobState") != "RUNNING" and _field(job, "Reason") != "TimeLimit":
            return False
        argv = ["scontrol", "requeue", self._job]
        return probe(argv, self._variables, _PATIENT_SECONDS, warn=True) is not None

    def _ask(self, *words: str, seconds: float = _PATIENT_SECONDS) -> str:
        return probe(["scontrol", *words], self._variables, seconds) or ""


def _number(text: str, name: str) -> int:
    """0 stands for a word such as None or Unknown."""
    return int(value) if (value := _field(text, name)).isdecimal() else 0


def _field(text: str, name: str) -> str:
    found = re.search(rf"(?<!\S){name} *= ?(\S+)", text)
    return found[1] if found else ""
