"""What the bundle adds to a job, and a two-host MPI job against the driver of SDK version 3."""

import contextlib
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from timing import gated, medians, report
from harness import ROOT
from service import HOOK, STOCK, Image, ServiceJob
from submitting import capture

PROGRAM = ROOT / "tests/sdk/programs/benchmark.py"


def time_job(submission, image, greetings, ours=True):
    with tempfile.TemporaryDirectory() as directory:
        variables, gate = gated(Path(directory))
        job = ServiceJob(Path(directory, "job"), submission, image, variables)
        with contextlib.closing(job):
            for host in job.names:
                os.mkfifo(job.path(host, "go"))
                job.path(host, "code").mkdir()
            job.start(argv=[*gate, *job.entry_point]).wait_for("waiting")
            began = time.monotonic()
            for host in job.names:
                job.path(host, "go").write_text("\n")
            statuses = [host.process.wait() for host in job.hosts.values()]
            seconds = time.monotonic() - began
        assert not any(statuses), job.logs
        assert ("trainlaunch: The job succeeded" in job.logs) == ours, job.logs
        assert sum(output.text.count("hello from") for output in job.outputs.values()) == greetings
        return seconds


def main(jobs):
    # As in AWS's images, no Python may cache what it compiles.
    stock = Image((STOCK / "bin",), variables={"PYTHONDONTWRITEBYTECODE": "1"})
    installed = Image(variables={"BASH_ENV": HOOK})
    empty = {
        "trainlaunch": partial(time_job, jobs["empty"], installed, 1),
        "from the bundle": partial(time_job, jobs["empty_attached"], stock, 1),
    }
    seconds = medians(empty, 9)
    report("An empty job", seconds)
    print(f"The bundle adds {seconds['from the bundle'] - seconds['trainlaunch']:.3f} s")
    hello = {
        "trainlaunch": partial(time_job, jobs["hello_attached"], stock, 2),
        # It starts only one host's share of the ranks.
        "the SDK's driver": partial(time_job, jobs["hello"], stock, 1, ours=False),
    }
    report("MPI hello from the bundle, 2 hosts", medians(hello, 5, steady=["the SDK's driver"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as captured:
        main(capture("sdk3", PROGRAM, captured))
