"""What ``train local`` says at the end."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path
from typing import Mapping, Sequence

from trainlaunch.diagnosis.masking import Masker
from trainlaunch.inject.lines import COLOUR
from trainlaunch.model.environment import REPORT_FOLDER
from trainlaunch.model.events import CrashTolerated
from trainlaunch.model.outcome import exit_code
from trainlaunch.platforms.sagemaker.results import LONGEST_REASON
from trainlaunch.tools.local import metrics, workspace
from trainlaunch.tools.local.control import Controller
from trainlaunch.tools.local.hosts import RunningHost
from trainlaunch.tools.local.logs import Trigger
from trainlaunch.tools.local.request import Request

_NAMES_SHOWN = 10
# As the C library, curl, botocore and Hugging Face say it.
_NO_NETWORK = (
    "Temporary failure in name resolution|Name or service not known|Network is unreachable"
    "|Could not resolve host|Could not connect to the endpoint URL|couldn't connect to 'http"
)


class Summary:
    """What is printed when the hosts have ended."""

    def __init__(
        self, request: Request, output: str, checkpoints: str, *, is_offline: bool
    ) -> None:
        self._request, self._output, self._checkpoints = request, output, checkpoints
        self.tallies = [metrics.MetricTally(metric) for metric in request.job.metrics]
        #: It waits for a sign that the script has missed the network.
        self.triggers = [Trigger(_NO_NETWORK)] if is_offline else []
        self._warnings: list[str] = []

    def add_clashes(self, clashes: Mapping[str, Sequence[str]], kind: str = "") -> None:
        self._warnings += [
            f"Warning: {kind}{name} was saved by {' and '.join(clashes[name])}. SageMaker keeps "
            "only one of them; save on one host, or under different names."
            for name in list(clashes)[:_NAMES_SHOWN]
        ]

    def print(self, hosts: Sequence[RunningHost], platform: Controller) -> int:
        """Merges the hosts' results first. Returns the job's exit status."""
        by_name = {host.name: host for host in hosts}
        self.add_clashes(workspace.merge_folders(self._output, list(by_name), workspace.MODEL))
        merged = workspace.merge_folders(self._output, list(by_name), workspace.DATA)
        self.add_clashes(merged, f"{workspace.DATA}/")
        in_order = (by_name[name] for name in (*platform.killed, *platform.seconds))
        failed = next((host for host in in_order if host.process.returncode), None)
        unfired = [t.pattern.pattern for t in platform.triggers if not t.has_matched]
        self._warnings += [f"Warning: no line of the logs matched {text}" for text in unfired]
        paragraphs = [
            [_status_line(host, platform) for host in hosts],
            metrics.describe(self.tallies),
            self._pasted(),
            self._warnings,
            self._tolerated_crashes(),
            self._verdict(failed, platform),
            self._places(),
        ]
        text = "".join("\n" + "\n".join(lines) + "\n" for lines in paragraphs if lines)
        print(_without_codes(text), end="", file=sys.stderr)
        if platform.fault:
            return 1
        if platform.killed:
            return 128 + signal.SIGKILL
        return exit_code(failed.process.returncode) if failed else 0

    def restarted_at(self) -> float:
        """When the last restart began, or 0. The hosts had then been given each other's files."""
        times = [0.0]
        for path in self._reports("algo-*"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                restarts = json.loads(Path(path).read_bytes())["attempts"][1:]
                times += [attempt["timeline"][0]["start"] for attempt in restarts]
        return max(times)

    def _reports(self, hosts: str = "") -> list[str]:
        """The merged ones, or else those in the folders of the hosts that match."""
        folder = os.path.join(glob.escape(self._output), hosts, workspace.DATA, REPORT_FOLDER)
        return sorted(glob.glob(os.path.join(folder, "*.json")))

    def _tolerated_crashes(self) -> list[str]:
        lines = []
        for path in self._reports():
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                report = json.loads(Path(path).read_bytes())
                crashes = (CrashTolerated(**crash) for crash in report["tolerated_crashes"])
                lines += [_one_line(f"{report['host']}: {crash.line}") for crash in crashes]
        more = len(lines) - _NAMES_SHOWN
        shown = [*lines[:_NAMES_SHOWN], *([f"... and {more} more"] if more > 0 else [])]
        return (
            ["Crashes that did not fail the job:", *(f"  {line}" for line in shown)]
            if lines
            else []
        )

    def _pasted(self) -> list[str]:
        if not (settings := self._request.pasted):
            return []
        job = self._request.job
        mask = Masker(job.hyperparameters, job.variables)
        return [
            "For the same command line on SageMaker, add these hyperparameters:",
            *(mask(f"  {name!r}: {value!r},") for name, value in settings.items()),
        ]

    def _verdict(self, failed: RunningHost | None, platform: Controller) -> list[str]:
        model = os.path.join(self._output, workspace.MODEL)
        ended = "The job was stopped cleanly" if platform.interrupted else "The job succeeded"
        if reason := platform.fault or (failed and _reason(failed, platform)):
            lines = [f"The job failed: {reason.rstrip()}"]
        elif saved := sorted(os.listdir(model)):
            lines = [f"{ended}. The model is in {model}: {', '.join(saved[:_NAMES_SHOWN])}"]
        else:
            lines = [f"{ended}, and saved no model"]
        if (reason or platform.interrupted) and any(t.has_matched for t in self.triggers):
            lines.append("Hint: the hosts have no network here. Give them one with --network.")
        if original := self._request.job.failure_reason.strip():
            lines.append(f"On SageMaker it failed with: {_one_line(original)[:300]}")
        return lines

    def _places(self) -> list[str]:
        lines = [
            f"Each host's /opt/ml is in {self._output}, and its log in {workspace.LOGS}/ there"
        ]
        if os.listdir(self._checkpoints):
            lines.append(
                f"To resume from its checkpoints, run with --checkpoints {self._checkpoints}"
            )
            if self._request.is_replay and not self._request.job.checkpoint_uri:
                lines.append(
                    "Warning: the job has no CheckpointConfig, so SageMaker would lose them."
                )
        if self._reports():
            lines.append(f"To see what happened, run: train report {shlex.quote(self._output)}")
        return lines


def _without_codes(text: str) -> str:
    """Keeps the script's words from steering the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", " ", COLOUR.sub("", text))


def _one_line(text: str) -> str:
    return " ".join(_without_codes(text).split())


def _status_line(host: RunningHost, platform: Controller) -> str:
    status = exit_code(host.process.returncode)
    state = f"failed, status {status}" if status else "succeeded"
    state = "killed" if host.name in platform.killed else state
    return f"{host.name:10}{state:20}{platform.seconds[host.name]:8.1f} s"


def _reason(host: RunningHost, platform: Controller) -> str:
    if host.name in platform.killed:
        return f"{host.name} was killed ({platform.killed[host.name]})"
    try:
        with open(os.path.join(host.directory, "output", "failure"), errors="replace") as file:
            return file.read(LONGEST_REASON)
    except OSError:
        return f"{host.name} ended with status {exit_code(host.process.returncode)}"
