"""From a rank's exception, with the others in a collective, until all 8 hosts have exited."""

import contextlib
import re
import subprocess
import time
from functools import partial

from timing import LEADER, medians, original_train, report, started_job
from harness import TRAIN
from mpi_hello import bare_mpirun

HOSTS, GIVE_UP = 8, 60
SCRIPT = """
    import time
    from mpi4py import MPI
    MPI.COMM_WORLD.barrier()
    if MPI.COMM_WORLD.rank == 5:
        print("failing at", time.time(), flush=True)
        raise ValueError
    MPI.COMM_WORLD.barrier()
"""


def measure(command, awaited=None, variables=None):
    with started_job(
        {"t.py": SCRIPT}, {"sagemaker_mpi_enabled": True}, HOSTS, command, variables
    ) as job:
        hosts = [job.hosts[name].process for name in awaited or job.order]
        assert hosts[0].wait() != 0
        with contextlib.suppress(subprocess.TimeoutExpired):
            deadline = time.monotonic() + GIVE_UP
            for host in hosts:
                host.wait(deadline - time.monotonic())
        ended = time.time()
        logs = "".join(output.text for output in job.outputs.values())
        return ended - float(re.search(r"failing at\D*([\d.]+)", logs)[1])


if __name__ == "__main__":
    bare = partial(bare_mpirun, HOSTS, ["-m", "mpi4py", "t.py"])
    contenders = {
        "trainlaunch": partial(measure, lambda host: [TRAIN]),
        "bare mpirun": partial(measure, bare, [LEADER], {"SSHD_UP": "1"}),
        "original": partial(measure, lambda host: original_train()),
    }
    report(
        f"A rank fails on {HOSTS} hosts (given up {GIVE_UP} s after the leader)",
        medians(contenders, 5),
    )
