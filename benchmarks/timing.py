"""Times whole jobs on local hosts, and prints ratios taken in one run."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "support"))

from harness import ORIGINAL, ClusterJob, write_files

LEADER = "algo-2"
# Each host is fully built and waiting before the clock starts, as a container would be.
# The original writes to /tmp and /etc/environment, and needs the image to bring SSH keys.
_GATE = """
set -e
cp -a "$IMAGE" /run/tmp/image
mount -t tmpfs tmpfs /tmp
mount --bind /run/tmp/image/ssh /etc/ssh
mount --bind /run/tmp/image/environment /etc/environment
[ -z "$SSHD_UP" ] || /usr/sbin/sshd
cd /opt/ml/code
echo waiting
read go < /opt/ml/go
exec "$@"
"""
# The same key type and exchange as trainlaunch's own SSH, so that neither side gains by them.
_SHARED = "KexAlgorithms ecdh-sha2-nistp256\n"
_IMAGE = {
    "environment": "",
    "ssh/ssh_config": f"{_SHARED}IdentityFile /etc/ssh/id_ecdsa\nStrictHostKeyChecking no\n"
    "UserKnownHostsFile /dev/null\nLogLevel ERROR\n",
    "ssh/sshd_config": f"{_SHARED}HostKey /etc/ssh/id_ecdsa\nStrictModes no\nPidFile none\n"
    "AuthorizedKeysFile /etc/ssh/id_ecdsa.pub\nSetEnv SHLVL=2\n",
}


def original_train():
    """The original's `train` under this Python, so that it runs beside the same framework."""
    code = "from sagemaker_training.cli.train import main; main()"
    return ["env", "PYTHONPATH=/run/tmp/image/original", sys.executable, "-c", code]


def gated(directory):
    """The variables and the start of a command that waits for a line in /opt/ml/go."""
    image = _make_image(directory / "image")
    return {"IMAGE": str(image), "HOME": "/run/tmp/image"}, ["sh", "-c", _GATE, "gate"]


@contextlib.contextmanager
def started_job(files, hyperparameters, hosts, command, variables=None, groups=None):
    """`command` maps a host to argv. The job's `began` is when the first host was let go."""
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        needed, gate = gated(directory)
        variables = {**(variables or {}), **needed}
        job = ClusterJob(directory / "job", files, hyperparameters, variables, hosts, groups)
        stack.callback(job.close)
        for host in job.names:
            os.mkfifo(job.path(host, "go"))
            job.start(host, argv=[*gate, *command(host)], pid_1=True)
        job.wait_for("waiting")
        job.began = time.monotonic()
        for host in job.names:
            job.path(host, "go").write_text("\n")
        yield job


def time_job(
    files, hyperparameters, hosts, command, *, variables=None, groups=None, awaited=None, check=None
):
    """Seconds until the `awaited` hosts, or all, have exited 0."""
    with started_job(files, hyperparameters, hosts, command, variables, groups) as job:
        statuses = [job.hosts[host].process.wait() for host in awaited or job.names]
        seconds = time.monotonic() - job.began
        job.close()
        assert not any(statuses), job.logs
        check(job)
        return seconds


def cpu_seconds(processes):
    """By each process's own clock, which counts nanoseconds, and threads that have ended."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def medians(contenders, rounds, steady=("original",)):
    """The contenders take turns, so that a change in the machine's load touches them all."""
    times = {name: [] for name in contenders}
    for number in range(rounds):
        for name, measure in contenders.items():
            # The original is slow and steady: it spends its time in fixed sleeps.
            if name not in steady or number < max(1, min(rounds // 3, 2)):
                times[name].append(measure())
    return {name: statistics.median(values) for name, values in times.items()}


def report(title, seconds):
    ours = seconds["trainlaunch"]
    others = (
        f"{name} {value:.3f} s ({value / ours:.2f}x ours)"
        for name, value in seconds.items()
        if name != "trainlaunch"
    )
    print(f"{title}: trainlaunch {ours:.3f} s; " + "; ".join(others), flush=True)


def _make_image(image):
    write_files(image, _IMAGE)
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", image / "ssh/id_ecdsa"], check=True
    )
    (image / ".ssh").symlink_to("ssh")
    (image / "original").mkdir()
    (packages,) = ORIGINAL.parent.glob("lib/*/site-packages")
    for part in (packages / "sagemaker_training", *packages.glob("gethostname*.so")):
        (image / "original" / part.name).symlink_to(part)
    return image
