"""A whole MPI job against the original, and against bare mpirun with sshd already up.

Usage: mpi_hello.py [HOSTS ...]
"""

import sys
from functools import partial

from timing import LEADER, medians, original_train, report, time_job
from harness import TRAIN

HELLO = {"hello.py": "from mpi4py import MPI\nprint('hello from', MPI.COMM_WORLD.allreduce(1))"}
# The quickest options that we have found: only the transports and components that are needed.
OPTIONS = (
    "--allow-run-as-root --bind-to none --map-by slot --tag-output --mca pml ob1 "
    "--mca btl self,vader,tcp --mca osc pt2pt --mca coll basic,tuned,libnbc,self "
    "--mca btl_tcp_if_include eth0 --mca oob_tcp_if_include eth0 --mca plm_rsh_no_tree_spawn 1"
)


def bare_mpirun(hosts, argv, host):
    names = ",".join(["algo-2", "algo-1", *(f"algo-{n}" for n in range(3, hosts + 1))])
    mpirun = ["mpirun", "--host", names, *OPTIONS.split(), sys.executable, *argv]
    return mpirun if host == LEADER else ["sleep", "600"]


def compare(hosts):
    def check(job):
        assert sum(o.text.count(f"hello from {hosts}") for o in job.outputs.values()) == hosts

    bare = partial(bare_mpirun, hosts, ["hello.py"])
    timed = partial(time_job, HELLO, {"sagemaker_mpi_enabled": True}, hosts, check=check)
    contenders = {
        "trainlaunch": partial(timed, lambda host: [TRAIN]),
        "bare mpirun": partial(timed, bare, variables={"SSHD_UP": "1"}, awaited=[LEADER]),
        "original": partial(timed, lambda host: original_train()),
    }
    report(f"MPI hello, {hosts} hosts", medians(contenders, 15 if hosts == 2 else 5))


if __name__ == "__main__":
    for count in sys.argv[1:] or (2, 32):
        compare(int(count))
