"""The launcher's CPU time while a job runs quietly. The contenders run side by side."""

import contextlib
import time
from pathlib import Path

from timing import original_train, started_job
from harness import TRAIN

SECONDS = 30
SLEEPER = {"t.py": "import time; print('underway', flush=True); time.sleep(600)"}


def nanoseconds(job, host):
    """Of every thread of the host's `train` processes, and not of the script or its engine."""
    first, *others = job.hosts[host].processes()
    ours = [first, *(process for process in others if process.cmdline() == first.cmdline())]
    threads = (path for process in ours for path in Path(f"/proc/{process.pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)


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
        before = {name: [nanoseconds(job, h) for h in job.names] for name, job in jobs.items()}
        time.sleep(SECONDS)
        for name, job in jobs.items():
            most = max(nanoseconds(job, h) - earlier for h, earlier in zip(job.names, before[name]))
            print(f"Idle, {name}: {most / 1e7 / SECONDS:.3f}% of a core on the busiest host")
