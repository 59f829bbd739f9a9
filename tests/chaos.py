"""MPI jobs on three hosts, each with a random fault on a random host at a random moment.

Usage: python tests/chaos.py RUNS [FIRST_SEED]

It fails on a hang, a false success, a leftover process or a wrong cause. It also prints how long
each kind of fault took to end a job that was running.
"""

import contextlib
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict

import psutil

from harness import ClusterJob, mpi_variables
from training import COLLECTIVE

HOSTS, PEER_TIMEOUT, JOIN_TIMEOUT = 3, 2, 6
RANK_SIGNALS = {"raise": signal.SIGUSR1, "segfault": signal.SIGSEGV, "kill rank": signal.SIGKILL}
HOST_FAULTS = ("kill host", "cut link", "freeze")
FAULTS = (*RANK_SIGNALS, *HOST_FAULTS, "kill sshd", "stop", "brief cut")


def signal_when_there(job, host, word, number):
    while job.hosts[host].process.poll() is None:
        for process in job.find(host, lambda p: word in " ".join(p.cmdline())):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
                return
        time.sleep(0.005)


def inject(job, fault, host):
    if fault in RANK_SIGNALS:
        signal_when_there(job, host, "collective.py", RANK_SIGNALS[fault])
    elif fault == "kill sshd":
        signal_when_there(job, host, "[listener]", signal.SIGKILL)
    elif fault == "kill host":
        job.kill(host)
    elif fault == "freeze":
        job.signal_all(host, signal.SIGSTOP)
    elif fault == "stop":
        job.stop(host)
    else:
        job.cluster.set_link(host, connected=False)
        if fault == "brief cut":
            time.sleep(PEER_TIMEOUT / 2)
            job.cluster.set_link(host, connected=True)


def run(seed):
    """Returns the fault, and the seconds it took to end the job if every rank was running."""
    dice = random.Random(seed)
    fault, mpi = dice.choice(FAULTS), dice.choice(["openmpi4", "openmpi5", "mpich"])
    # The leader, algo-2, has no sshd.
    host = dice.choice(
        ["algo-1", "algo-3"] if fault == "kill sshd" else ["algo-1", "algo-2", "algo-3"]
    )
    hyperparameters = {
        "sagemaker_mpi_enabled": True,
        "sagemaker_launcher_peer_timeout": PEER_TIMEOUT,
        "sagemaker_launcher_join_timeout": JOIN_TIMEOUT * (10 if fault == "brief cut" else 1),
        "then": "save" if fault == "stop" else "loop",
        "seconds": 0.1 if fault == "stop" else 1,
    }
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(
        ClusterJob(directory, COLLECTIVE, hyperparameters, mpi_variables(mpi), HOSTS)
    ) as job:
        # Half of the faults fall into the start-up, and half into the training or its end.
        job.start(*dice.sample(job.names, HOSTS)).wait_for(dice.choice(["Version", "underway"]))
        time.sleep(dice.uniform(0, 1.2))
        was_running = job.logs.count(":underway") == HOSTS and ":finished" not in job.logs
        began = time.monotonic()
        inject(job, fault, host)
        survivors = [name for name in job.names if name != host or fault not in HOST_FAULTS]
        story = f"seed {seed}: {fault} on {host} under {mpi}"
        try:
            statuses = set(job.wait(*survivors).values())
            seconds = time.monotonic() - began
            saved = sum(len(list(job.path(name, "checkpoints").iterdir())) for name in job.names)
            if 0 in statuses:
                assert HOSTS in (saved, job.logs.count(":finished")), "false success"
            if fault == "brief cut" or (fault == "stop" and was_running):
                job.succeeds()
            elif was_running and 0 not in statuses:
                assert job.fails(*survivors).startswith(host), "wrong cause"
                return fault, seconds
        except AssertionError as error:
            raise AssertionError(f"{story}: {error}\n{job.logs}") from error
    return fault, None


def main(runs, first_seed=0):
    results, wrong = defaultdict(list), 0
    for seed in range(first_seed, first_seed + runs):
        try:
            fault, seconds = run(seed)
            results[fault].append(seconds)
        except AssertionError as error:
            wrong += 1
            print(error, flush=True)
    for fault, times in sorted(results.items()):
        timed = [seconds for seconds in times if seconds]
        slowest = f"slowest of {len(timed)} in training {max(timed):.1f} s" if timed else ""
        print(f"{fault:10} {len(times):3} runs  {slowest}")
    print(f"{runs - wrong} passed, {wrong} failed")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
