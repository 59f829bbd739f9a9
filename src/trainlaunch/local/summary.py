"""What ``train local`` says at the end."""

from __future__ import annotations

import os
import signal
import sys
from typing import Sequence

from trainlaunch.diagnosis.statuses import exit_code
from trainlaunch.local.control import Platform
from trainlaunch.local.hosts import Host
from trainlaunch.local.workspace import merge_models
from trainlaunch.model.outcome import REASON_LIMIT

_NAMES_SHOWN = 10


def summarise(output: str, checkpoints: str, hosts: Sequence[Host], platform: Platform) -> int:
    """Returns the job's exit status."""
    lines = [""]
    for host in hosts:
        status = exit_code(host.process.returncode)
        state = f"failed, status {status}" if status else "succeeded"
        state = "killed" if host.name in platform.killed else state
        lines.append(f"{host.name:10}{state:20}{platform.seconds[host.name]:8.1f} s")
    lines.append("")
    clashes = merge_models(output, [host.name for host in hosts])
    for name in list(clashes)[:_NAMES_SHOWN]:
        lines.append(
            f"Warning: {name} was saved by {' and '.join(clashes[name])}. SageMaker keeps only one "
            "of them; save on one host, or under different names."
        )
    model, by_name = os.path.join(output, "model"), {host.name: host for host in hosts}
    failed = [
        by_name[n] for n in (*platform.killed, *platform.seconds) if by_name[n].process.returncode
    ]
    ended = "The job was stopped cleanly" if platform.interrupted else "The job succeeded"
    if failed:
        lines += [
            f"The job failed: {_reason(failed[0], platform)}",
            f"Each host's /opt/ml is in {output}",
        ]
    elif saved := sorted(os.listdir(model)):
        lines.append(f"{ended}. The model is in {model}: {', '.join(saved[:_NAMES_SHOWN])}")
    else:
        lines.append(f"{ended}, and saved no model. Each host's /opt/ml is in {output}")
    if os.listdir(checkpoints):
        lines.append(f"To resume from its checkpoints, run with --checkpoints {checkpoints}")
    print("\n".join(lines), file=sys.stderr)
    if platform.killed:
        return 128 + signal.SIGKILL
    return exit_code(failed[0].process.returncode) if failed else 0


def _reason(host: Host, platform: Platform) -> str:
    if host.name in platform.killed:
        return f"{host.name} was killed (--kill-host)"
    try:
        with open(os.path.join(host.directory, "output", "failure"), errors="replace") as file:
            return file.read(REASON_LIMIT)
    except OSError:
        return f"{host.name} ended with status {exit_code(host.process.returncode)}"
