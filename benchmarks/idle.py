"""The launcher's CPU time while a job runs quietly. The contenders run side by side."""

import contextlib
import time

from timing import cpu_seconds, original_train, started_job
from harness import TRAIN

SECONDS = 30
SLEEPER = {"t.py": "import time; print('underway', flush=True); time.sleep(600)"}


def seconds(job, host):
    """Of every thread of the host's `train` processes, and not of the script or its engine."""
    first, *others = job.hosts[host].processes()
    ours = [first, *(process for process in others if process.cmdline() == first.cmdline())]
    return cpu_seconds(ours)


if __name__ == "__main__":
    mpi = {"sagemaker_mpi_enabled": True}
    cases = {
        "trainlaunch, one host": ({}, 1, [TRAIN]),
        "trainlaunch, MPI on 2 hosts": (mpi, 2, [TRAIN]),
        "original, one host": ({}, 1, original_train()),
        "original, MPI on 2 hosts": (mpi, 2, original_train()),
    }
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(started_job(SLEEPER, given, hosts, lambda _, argv=argv: argv))
            for name, (given, hosts, argv) in cases.items()
        }
        for job in jobs.values():
            job.wait_for("underway", hosts=job.order[:1])
        time.sleep(2)
        before = {name: [seconds(job, h) for h in job.names] for name, job in jobs.items()}
        time.sleep(SECONDS)
        for name, job in jobs.items():
            most = max(seconds(job, h) - earlier for h, earlier in zip(job.names, before[name]))
            print(f"Idle, {name}: {100 * most / SECONDS:.3f}% of a core on the busiest host")
