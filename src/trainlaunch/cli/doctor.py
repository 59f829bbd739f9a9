"""``train doctor``: which distributions this image can run. It needs no job."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Sequence

from trainlaunch import __version__
from trainlaunch.model.errors import LaunchError, suggest
from trainlaunch.platforms.sagemaker import takeover, toolkit
from trainlaunch.platforms.sagemaker.toolkit import DISTRIBUTIONS
from trainlaunch.runners.base import runner_for


def doctor(required: Sequence[str]) -> int:
    """Fails if AWS's toolkit is in our way, or a ``required`` distribution cannot run."""
    for name in required:
        if name not in DISTRIBUTIONS:
            raise LaunchError(f"{name} is no distribution. {suggest(name, DISTRIBUTIONS)}")
    if problem := takeover.installation_problem():
        raise LaunchError(problem)
    print(f"trainlaunch {__version__} on Python {sys.version.split()[0]} ({sys.executable})")
    command = shutil.which("train")
    if not command:
        print("No `train` is on PATH\n")
    else:
        owner = takeover.owner_of(command) or "another program"
        print(f"The `train` on PATH is {command}, from {owner}\n", flush=True)
        if problem := takeover.replaced(command):
            raise LaunchError(problem)
    env = toolkit.load(
        os.environ, resource_config={"hosts": ["algo-1"]}, input_data_config={}, hyperparameters={}
    )
    findings = {name: runner_for(name, DISTRIBUTIONS).check(env) for name in DISTRIBUTIONS}
    for name, finding in findings.items():
        remedy = "no   add " + " and ".join(f"`{line}`" for line in finding.missing)
        print(f"{name:31}{remedy if finding.missing else 'yes  ' + finding.remarks}".rstrip())
    if unable := [name for name in required if findings[name].missing]:
        sys.stdout.flush()
        raise LaunchError(f"This image cannot run {' or '.join(unable)}. Add the lines above.")
    return 0
