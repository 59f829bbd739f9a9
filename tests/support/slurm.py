"""A real Slurm for the tests: a login host and some nodes, in namespaces with no route out.

The hosts are those of `train local`, so all that runs on them dies with the test's process.
Slurm's files are laid over /usr and /etc there, and the machine's own stay as they are.
"""

import contextlib
import functools
import itertools
import os
import re
import shlex
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from harness import CACHE, PATIENCE, ROOT, FaultyHosts, Output, base_variables, poll, write_files

SLURM = CACHE / "programs" / "slurm"
LOGIN = "login"
#: An ordinary user whom only the cluster knows. The shared directory is that user's home.
USER, USER_ID = "trainer", 2345
FINAL_STATES = {"CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "PREEMPTED", "TIMEOUT"}

_DAEMONS = ("munged", "slurmctld", "slurmd", "slurmstepd")
# The fields of a job that have a line to themselves, and may hold anything.
_FREE_TEXT = ("AdminComment", "Command", "Comment", "StdErr", "StdIn", "StdOut", "WorkDir")
_CONFIG = """
ClusterName=test
SlurmctldHost={login}
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/slurmd.pid
MailProg=/bin/true
MpiDefault=none
# These two use no cgroup, which would be the machine's.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
# A node has the CPUs that it claims, and jobs share nodes by them.
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
# A requeued job waits until its credential has expired. Slurm accepts no shorter time.
AuthInfo=cred_expire=5
# A job that has ended stays known for longer than any test runs.
MinJobAge=86400
KillWait={kill_wait}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={nodes} CPUs=4 RealMemory=16384
PartitionName=normal Nodes=ALL PriorityTier=1 Default=YES GraceTime={grace_time}
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""

# The first process of each host. It reaps orphans, and the host goes down when its daemon ends.
_BOOT = """
set -e
daemon=$1 slurm=$2 etc=$3 mounts=$4

# Replaces a folder with an empty one in memory, but for the paths in it that follow.
cover() {
    folder=$1 mode=$2
    shift 2
    mount -t tmpfs -o "mode=$mode" tmpfs /run/cover
    for kept; do
        mkdir -p "/run/cover/${kept#"$folder"/}"
        mount --rbind "$kept" "/run/cover/${kept#"$folder"/}"
    done
    mount --move /run/cover "$folder"
}

umask 022
unset TMPDIR
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/cover /run/munge /run/sshd /run/slurm/state /run/slurm/spool /run/layers/usr/sbin
cp -R "$etc" /run/layers/etc
chmod -R a+rX /run/layers/etc
chmod 600 /run/layers/etc/munge/munge.key
# Debian makes these links when it installs the packages.
for name in slurmctld slurmd slurmstepd; do ln -s $name-wlm /run/layers/usr/sbin/$name; done
mount -t overlay -o "lowerdir=/run/layers/usr:$slurm/usr:/usr" overlay /usr
mount -t overlay -o lowerdir=/run/layers/etc:/etc overlay /etc
eval "$mounts"

# It returns when it answers. Each host has its own, which takes a credential only once.
munged --force --log-file=/run/munge/log --seed-file=/run/munge/seed
$daemon &
wait $!
"""


class SlurmCluster:
    """Hosts that share `directory`, and each have their own /tmp, /run, /dev/shm and processes.

    Each node has 4 CPUs. A job in the partition `urgent` requeues those in its way, after
    `grace_time` seconds. `config` is more lines for slurm.conf. Only root can make a cluster.
    """

    def __init__(self, directory, nodes=2, kill_wait=8, grace_time=0, config=""):
        self.directory = Path(directory).resolve()
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        self._private = self.directory / ".slurm"
        self._running, self._clients = {}, []
        self._script_numbers = itertools.count(1)
        self._hosts = FaultyHosts(str(self._private), [LOGIN, *self.nodes])
        self.addresses = self._hosts.addresses
        try:
            values = {"kill_wait": kill_wait, "grace_time": grace_time}
            self._write_etc(
                _CONFIG.format(login=LOGIN, nodes=",".join(self.nodes), **values) + config
            )
            self._boot(LOGIN, "slurmctld -D -c")
            # A node that finds no controller takes seconds to try again.
            self._wait_for_log(LOGIN, "Running as primary controller")
            for node in self.nodes:
                self._boot(node, "slurmd -D")
            poll(self._is_idle, lambda: f"the nodes do not come up\n{self.logs}")
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start(self, *argv, variables=None, python=sys.executable, user=None, host=LOGIN):
        """Starts a command in the shared directory, as root or as `user=USER`."""
        client = Client(self._spawn(argv, variables, python, user, host, subprocess.STDOUT))
        self._clients.append(client)
        return client

    def run(self, *argv, variables=None, python=sys.executable, user=None, host=LOGIN):
        """As `start`, for a command that must succeed. Returns its standard output."""
        with self._spawn(argv, variables, python, user, host, subprocess.PIPE) as process:
            try:
                out, err = (
                    data.decode(errors="replace") for data in process.communicate(None, PATIENCE)
                )
            finally:
                process.kill()
        assert process.returncode == 0, f"{argv} exited with {process.returncode}\n{out}{err}"
        return out

    def sbatch(self, script, *options, **how):
        """Submits a Path, or a text, which is for sh unless it says otherwise. `how` is for `run`."""
        if not isinstance(script, Path):
            text = textwrap.dedent(script).lstrip("\n")
            script = self._private / f"script{next(self._script_numbers)}.sh"
            script.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}")
        # Otherwise a requeued job would empty its log.
        if "--open-mode" not in (self.directory / script).read_text():
            options = ("--open-mode=append", *options)
        return self.job(self.run("sbatch", "--parsable", *options, script, **how))

    def job(self, number):
        """A job that something else has submitted."""
        return Job(self, int(number))

    def processes(self, node, daemons=False):
        """The live processes on a node, by this machine's ids. By default only those of jobs."""
        first, *others = self._running[node].processes()
        found = [first] if daemons else []
        for process in others:
            with contextlib.suppress(psutil.NoSuchProcess):
                is_daemon = process.name() in _DAEMONS
                if process.status() != psutil.STATUS_ZOMBIE and (daemons or not is_daemon):
                    found.append(process)
        return found

    def path(self, host, path):
        """Where the test finds a host's own file, such as one in /tmp."""
        return Path(f"/proc/{self._first_pid(host)}/root", str(path).lstrip("/"))

    def set_link(self, node, *, connected):
        """Unplugged, the node's packets vanish without a word to either side."""
        self._hosts.set_link(node, connected=connected)

    def log_file(self, host):
        return self._private / f"{host}.log"

    @property
    def logs(self):
        """The name and the end of each daemon's log."""
        files = map(self.log_file, self._running)
        return "\n".join(f"--- {file}\n{_read(file)[-3000:]}" for file in files)

    def close(self):
        self._hosts.close()
        for client in self._clients:
            client.wait()

    def _write_etc(self, config):
        names = "".join(f"{address} {name}\n" for name, address in self.addresses.items())
        account = f"{USER}:x:{USER_ID}:{USER_ID}::{self.directory}:/bin/sh\n"
        files = {
            "slurm/slurm.conf": config,
            # The other version's plugin asks systemd for a cgroup, even if none is used.
            "slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            "munge/munge.key": os.urandom(64).hex(),
            "hosts": f"127.0.0.1 localhost\n{names}",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "passwd": account + Path("/etc/passwd").read_text(),
            "group": f"{USER}:x:{USER_ID}:\n" + Path("/etc/group").read_text(),
        }
        write_files(self._private / "etc", files)

    def _mounts(self):
        """The commands that hide what a host should not see of the machine.

        /tmp is the host's own. A folder that is closed to other users, such as root's home,
        gives way to an open one that holds only what jobs need, so that USER can run Python.
        """
        # No node of a real cluster has SageMaker's folder.
        commands = [["umount", "/opt/ml"]]
        if not os.path.isdir("/opt/ml"):
            commands.append(["umount", "--lazy", "/opt"])
        needed = (self.directory, ROOT, CACHE, *CACHE.glob("tox/*"), sys.prefix, sys.base_prefix)
        paths = {Path(path).resolve() for path in needed if os.path.isdir(path)}
        parents = {parent for path in paths for parent in path.parents}
        closed = {parent for parent in parents if not parent.stat().st_mode & stat.S_IXOTH}
        for folder in sorted({Path("/tmp"), *closed}):
            inside = {path for path in paths if folder in path.parents}
            outermost = sorted(path for path in inside if inside.isdisjoint(path.parents))
            mode = "755" if folder in closed else "1777"
            commands.append(["cover", str(folder), mode, *map(str, outermost)])
        return "\n".join(map(shlex.join, commands))

    def _boot(self, host, daemon):
        arguments = [daemon, str(SLURM), str(self._private / "etc"), self._mounts()]
        with self.log_file(host).open("wb") as log:
            self._running[host] = self._hosts.start(
                host, ["sh", "-c", _BOOT, "init", *arguments], base_variables(), output=log
            )

    def _check_booting(self):
        for host, running in self._running.items():
            assert running.process.poll() is None, f"{host} did not start\n{self.logs}"

    def _wait_for_log(self, host, text):
        def has_come():
            self._check_booting()
            return text in _read(self.log_file(host))

        poll(has_come, lambda: f"no {text!r} from {host}\n{self.logs}")

    def _is_idle(self):
        self._check_booting()
        states = self.run("sinfo", "--noheader", "--Node", "--partition=normal", "--format=%t")
        return states.split() == ["idle"] * len(self.nodes)

    def _first_pid(self, host):
        return self._running[host].processes()[0].pid

    def _spawn(self, argv, variables, python, user, host, errors):
        command = ["nsenter", f"--target={self._first_pid(host)}"]
        command += ["--mount", "--net", "--uts", "--ipc", "--pid"]
        identity = {"USER": "root"}
        if user:
            self.directory.chmod(0o777)
            command += ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
            identity = {"USER": user, "HOME": str(self.directory)}
        # nsenter's own option would open the folder before it has entered the host's mounts.
        command += ["env", f"--chdir={self.directory}", *map(str, argv)]
        return subprocess.Popen(
            command,
            env={**base_variables(python), **identity, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )


class Client:
    """A command that runs on one of the hosts. `output` has both of its streams."""

    def __init__(self, process):
        self._nsenter = process
        self.output = Output(process.stdout)

    def signal(self, number):
        """Signals the command itself, since nsenter passes nothing on."""
        parent = psutil.Process(self._nsenter.pid)
        poll(
            lambda: parent.children() or self._nsenter.poll() is not None,
            lambda: "the command does not start",
        )
        parent.children()[0].send_signal(number)

    def wait(self):
        """The exit status, or minus the signal that killed it."""
        try:
            status = self._nsenter.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the command hangs\n{self.output.text[-4000:]}") from None
        self.output.join()
        return status


class Job:
    """A job that Slurm has accepted."""

    def __init__(self, cluster, number):
        self.id = number
        self._cluster = cluster
        self.output = JobOutput(self)

    def show(self):
        """The fields of `scontrol show job`."""
        text = self._cluster.run("scontrol", "show", "job", self.id)
        fields = {}
        for line in map(str.strip, text.splitlines()):
            name, _, value = line.partition("=")
            if name in _FREE_TEXT:
                fields[name] = value
            else:
                fields.update(re.findall(r"([^\s=]+)=(.*?)(?= [^\s=]+=|$)", line))
        return fields

    @property
    def state(self):
        return self.show()["JobState"]

    def wait(self, *states):
        """Returns the job's state once that is final, or one of `states`. A requeue is no end."""
        wanted = FINAL_STATES.union(states)
        return poll(
            lambda: (state := self.state) in wanted and state,
            lambda: f"job {self.id} hangs\n{self.show()}\n{self.output.text[-4000:]}",
        )


class JobOutput:
    """A batch job's log over all of its runs, with the interface of harness.Output."""

    def __init__(self, job):
        self._job = job

    @functools.cached_property
    def path(self):
        return Path(self._job.show()["StdOut"])

    @property
    def text(self):
        return _read(self.path)

    def wait_for(self, text, count=1):
        def describe():
            return f"no {text!r} from job {self._job.id} ({self._job.state}):\n{self.text[-4000:]}"

        poll(lambda: self.text.count(text) >= count or self._job.state in FINAL_STATES, describe)
        assert self.text.count(text) >= count, describe()


def _read(path):
    return path.read_bytes().decode(errors="replace") if path.exists() else ""
