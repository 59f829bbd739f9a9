"""Jobs on three hosts, each with a random fault on a random host at a random moment.

Usage: python tests/support/chaos.py RUNS [FIRST_SEED]

The distribution and the shape of the script's wrapper are drawn too; torchrun is among them where
PyTorch is installed. It fails on a hang, a false success, a leftover process or a wrong cause. It
also prints how long each kind of fault took to end a job that was running.
"""

import contextlib
import importlib.util
import random
import re
import signal
import sys
import tempfile
import time
from collections import defaultdict

import psutil

from harness import ClusterJob, mpi_variables
from training import COLLECTIVE

# The join's limit must leave time for three torchruns to start on busy cores.
HOSTS, PEER_TIMEOUT, JOIN_TIMEOUT = 3, 2, 15
MPIS = ("openmpi4", "openmpi5", "mpich")
DISTRIBUTIONS = (*MPIS, "direct", "leader")
DISTRIBUTIONS += ("torch_distributed",) if importlib.util.find_spec("torch") else ()
# Each passes its script's status on, and so a stop can end in success.
WRAPPERS = {
    "none": "exec python collective.py",
    "stub": "exec python stub.py",
    "filter": "exec bash -c 'exec > >(cat); exec python collective.py \"$@\"' filter",
    "trapping shell": "trap : TERM; python collective.py",
}
STUB = """
    import subprocess, sys
    subprocess.run([sys.executable, "collective.py", *sys.argv[1:]], check=True, close_fds=False)
"""
RANK_SIGNALS = {"raise": signal.SIGUSR1, "segfault": signal.SIGSEGV, "kill rank": signal.SIGKILL}
HOST_FAULTS = ("kill host", "cut link", "freeze")
HARMLESS = ("brief cut", "reset link")
FAULTS = (*RANK_SIGNALS, *HOST_FAULTS, "kill sshd", "stop", *HARMLESS)
# What the reason must say, if every rank was running.
CAUSES = {
    "raise": "ValueError: asked to fail",
    "segfault": "SIGSEGV",
    "kill rank": "SIGKILL",
    "kill sshd": "sshd on port",
    **dict.fromkeys(HOST_FAULTS, "lost this host"),
}


def signal_when_there(job, host, matches, number):
    while job.hosts[host].process.poll() is None:
        for process in job.find(host, matches):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
                return
        time.sleep(0.005)


def is_rank(process):
    return process.name().startswith("python") and process.cmdline()[1:2] == ["collective.py"]


def inject(job, fault, host):
    if fault in RANK_SIGNALS:
        signal_when_there(job, host, is_rank, RANK_SIGNALS[fault])
    elif fault == "kill sshd":
        signal_when_there(job, host, lambda p: "[listener]" in " ".join(p.cmdline()), 9)
    elif fault == "kill host":
        job.kill(host)
    elif fault == "freeze":
        job.signal_all(host, signal.SIGSTOP)
    elif fault == "stop":
        job.stop(host)
    elif fault == "reset link":
        job.reset_link(host, tries=50)
    else:
        job.cluster.set_link(host, connected=False)
        if fault == "brief cut":
            time.sleep(PEER_TIMEOUT / 2)
            job.cluster.set_link(host, connected=True)


def make_job(directory, fault, distribution, wrapper):
    files = {"rank.sh": f'{WRAPPERS[wrapper]} "$@"', "stub.py": STUB, **COLLECTIVE}
    if distribution == "leader":
        mpirun = 'mpirun --hostfile "$SM_HOSTFILE" --bind-to none --mca btl tcp,self'
        files = {"run.sh": f'exec {mpirun} sh rank.sh "$@"', **files}
    hyperparameters = {
        "sagemaker_launcher_distribution": "mpi" if distribution in MPIS else distribution,
        "sagemaker_launcher_peer_timeout": PEER_TIMEOUT,
        "sagemaker_launcher_join_timeout": JOIN_TIMEOUT * (1 if fault in HOST_FAULTS else 20),
        "engine": {"direct": "sockets", "torch_distributed": "sockets"}.get(distribution, "mpi"),
        "then": "save" if fault == "stop" else "loop",
        "seconds": 0.1 if fault == "stop" else 1,
    }
    variables = mpi_variables(distribution if distribution in MPIS else "openmpi4")
    return ClusterJob(directory, files, hyperparameters, variables, HOSTS)


def check(job, fault, host, was_running):
    """Returns whether the fault has ended the job."""
    survivors = [name for name in job.names if name != host or fault not in HOST_FAULTS]
    statuses = set(job.wait(*survivors).values())
    if 0 in statuses:
        saved = sum(len(list(job.path(name, "checkpoints").iterdir())) for name in job.names)
        assert HOSTS in (saved, job.count("finished\n")), "false success"
    if fault in HARMLESS or (fault == "stop" and was_running):
        job.succeeds()
    if 0 in statuses:
        return False
    if fault in HOST_FAULTS and host == job.order[0] and not was_running:
        # Only the leader makes them agree: one follower may have lost it, and one never reached it.
        for name in survivors:
            assert job.fails(name).startswith(host), f"wrong cause on {name}"
        return True
    headline = job.fails(*survivors).splitlines()[0]
    if fault == "stop":
        assert re.search("stopped (by SIGTERM|before)", headline), f"wrong cause: {headline}"
    elif was_running:
        assert headline.startswith(host) and CAUSES[fault] in headline, f"wrong cause: {headline}"
    else:
        assert host in headline, f"wrong cause: {headline}"
    return True


def run(seed):
    """Returns the fault, and the seconds it took to end the job if every rank was running."""
    dice = random.Random(seed)
    fault, wrapper = dice.choice(FAULTS), dice.choice(sorted(WRAPPERS))
    distribution = dice.choice((*MPIS, "leader") if fault == "kill sshd" else DISTRIBUTIONS)
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(
        make_job(directory, fault, distribution, wrapper)
    ) as job:
        # Under MPI the leader has no sshd.
        host = dice.choice(job.order[1:] if fault == "kill sshd" else job.order)
        # Half of the faults fall into the start-up, and half into the training or its end.
        job.start(*dice.sample(job.names, HOSTS)).wait_for("Version")
        if dice.random() < 0.5:
            job.wait_for("underway", hosts=job.order[:1])
        time.sleep(dice.uniform(0, 1.2))
        was_running = job.count("underway\n") == HOSTS and not job.count("finished\n")
        began = time.monotonic()
        inject(job, fault, host)
        try:
            has_ended_it = check(job, fault, host, was_running)
        except AssertionError as error:
            story = f"seed {seed}: {fault} on {host} under {distribution}, wrapper: {wrapper}"
            raise AssertionError(f"{story}: {error}\n{job.logs}") from error
        return fault, time.monotonic() - began if has_ended_it and was_running else None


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
