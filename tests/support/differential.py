"""Runs one command under `train` and without it, for tests that compare the two."""

import re
import subprocess

from harness import PATIENCE

# The shell's own words about a killed child would name its process id.
_RECORD = '{{ {command}; }} > "$0.out" 2> "$0.err" < /dev/null; echo $? > "$0.status"'

#: Runs the command that follows as a Python's child, which the watcher leaves passive.
STUB = "python -c 'import subprocess, sys; exit(subprocess.call(sys.argv[1:]))'"


def both_ways(solo, command, files, given=None):
    """Gives the status, stdout and stderr without the launcher, and then with it."""
    script = _RECORD.format(command=command)
    trusting = {"sagemaker_launcher_trust_exit_status": True, **(given or {})}
    job = solo({"run.sh": f"#!/bin/sh\n{script}", **files}, trusting)
    code = job.base / "code"

    def recorded():
        texts = [(code / f"run.sh.{name}").read_text() for name in ("status", "out", "err")]
        return [re.sub(r"0x[0-9a-f]+", "0x", text) for text in texts]

    variables = job.variables({"PYTHONPATH": str(code), "PYTHONUNBUFFERED": "1"})
    # A test run that a shell has put in the background ignores these, and a job's script never does.
    argv = ["env", "--default-signal=INT,QUIT", code / "run.sh"]
    subprocess.run(argv, cwd=code, env=variables, timeout=PATIENCE, check=True)
    alone = recorded()
    (code / "run.sh.status").unlink()
    assert job.run().status == 0, job.err.text
    return alone, recorded()
