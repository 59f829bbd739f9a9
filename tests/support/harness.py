"""Runs real jobs for the tests, the chaos script and the benchmarks."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil

from trainlaunch.tools.local.namespaces import NamespaceHosts

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
SCRIPTS = ROOT / "tests" / "scripts"
CACHE = Path(os.environ.get("TRAINLAUNCH_CACHE") or Path.home() / ".cache" / "trainlaunch")
TRAIN = str(Path(sys.executable).with_name("train"))
ORIGINAL = CACHE / "tox" / "original" / "bin"

# Not a measure of speed: only the point at which a test gives up on a job that hangs.
PATIENCE = int(os.environ.get("TRAINLAUNCH_PATIENCE", 120))

#: Files that the watcher takes for a training framework, and that load at once.
FRAMEWORK = {"sklearn/__init__.py": "from . import base", "sklearn/base.py": ""}

# The kernel kills all that is left when a PID 1 exits, which would hide a leftover from us.
# So by default a shell is PID 1, and it lists what has outlived the launcher.
# Its trap spares the log the warning about a shell that swallows the stop.
_WITNESS = """
trap : TERM
"$@"
status=$?
for process in /proc/[0-9]*; do
    [ $process = /proc/1 ] && continue
    read -r id name state rest < $process/stat && [ "$state" != Z ] && echo "$name"
done > /opt/ml/leftovers 2>/dev/null
exit $status
"""
_CHANNEL = {
    "TrainingInputMode": "File",
    "S3DistributionType": "FullyReplicated",
    "RecordWrapperType": "None",
}
_ONE_HOST = {
    "current_instance_type": "ml.m5.large",
    "current_group_name": "homogeneousCluster",
    "instance_groups": [
        {
            "instance_group_name": "homogeneousCluster",
            "instance_type": "ml.m5.large",
            "hosts": ["algo-1"],
        }
    ],
    "network_interface_name": "eth0",
}


def base_variables(python=sys.executable):
    """Little of the machine's own, so that its settings cannot change a result."""
    kept = ("HOME", "LANG", "OPENBLAS_")
    return {
        **{name: value for name, value in os.environ.items() if name.startswith(kept)},
        "PATH": f"{Path(python).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
        "AWS_EC2_METADATA_DISABLED": "true",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_INDEX": "1",
        # For this variable of pip's, "0" is what turns isolation off.
        "PIP_NO_BUILD_ISOLATION": "0",
        "TRAINING_JOB_NAME": "test-job",
    }


def mpi_variables(name):
    """Puts another MPI than the system's Open MPI 4 first on PATH."""
    if name == "openmpi4":
        return {}
    prefix = CACHE / "programs" / name
    path = base_variables()["PATH"].replace(":", f":{prefix}/bin:", 1)
    return {"PATH": path, "MPI4PY_LIBMPI": str(prefix / "lib")}


def write_files(directory, files):
    """Each value is a file's text, or the Path of a file to copy."""
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content.read_text() if isinstance(content, Path) else content
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        if path.read_text().startswith("#!"):
            path.chmod(0o755)


def settings(**values):
    return {f"sagemaker_launcher_{name}": value for name, value in values.items()}


def poll(attempt, describe):
    """The first true result of attempt(), for a change that sends no event."""
    deadline = time.monotonic() + PATIENCE
    while not (result := attempt()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.05)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def encoded(hyperparameters):
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in hyperparameters.items()}


class Output:
    """Collects a stream, and lets a test wait for a line."""

    def __init__(self, stream):
        self.data = b""
        self._ended = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._collect, args=(stream,), daemon=True)
        self._thread.start()

    @property
    def text(self):
        return self.data.decode(errors="replace")

    def wait_for(self, text, count=1):
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self.text.count(text) >= count, PATIENCE)
        assert self.text.count(text) >= count, f"no {text!r} in:\n{self.text[-4000:]}"

    def join(self):
        self._thread.join(PATIENCE)

    def _collect(self, stream):
        with stream:
            while not self._ended:
                chunk = b""
                # A terminal's end is an error.
                with contextlib.suppress(OSError):
                    chunk = os.read(stream.fileno(), 1 << 20)
                with self._changed:
                    self.data += chunk
                    self._ended = not chunk
                    self._changed.notify_all()


class SoloJob:
    """`train` as an ordinary process, with a folder in place of /opt/ml."""

    def __init__(self, base, files=None, hyperparameters=None, resources=None, channels=None):
        self.base = Path(base)
        self.process = None
        program = {"sagemaker_program": next(iter(files))} if files else {}
        configs = {
            "hyperparameters.json": encoded({**program, **(hyperparameters or {})}),
            "resourceconfig.json": {
                "current_host": "algo-1",
                "hosts": ["algo-1"],
                **({} if resources else _ONE_HOST),
                **(resources or {}),
            },
            "inputdataconfig.json": channels or {},
        }
        write_files(self.base / "input/config", {n: json.dumps(c) for n, c in configs.items()})
        write_files(self.base / "code", files or {})

    def variables(self, more=None):
        return {**base_variables(), "SAGEMAKER_BASE_DIR": str(self.base), **(more or {})}

    def start(self, variables=None, argv=(TRAIN,), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        self.process = subprocess.Popen(
            argv, env=self.variables(variables), stdin=subprocess.DEVNULL, cwd="/", **pipes
        )
        self.out = self.process.stdout and Output(self.process.stdout)
        self.err = self.process.stderr and Output(self.process.stderr)
        return self

    def wait(self):
        try:
            self.status = self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"train hangs\n{self.err and self.err.text[-4000:]}") from None
        for output in filter(None, (self.out, self.err)):
            output.join()
        return self

    def run(self, variables=None, argv=(TRAIN,)):
        return self.start(variables, argv).wait()

    def printed(self):
        """The JSON that a successful script printed last."""
        assert self.status == 0, self.err.text
        return json.loads(self.out.text.splitlines()[-1])

    @property
    def failure(self):
        assert self.status != 0
        assert not (self.base / "output/success").exists()
        return (self.base / "output/failure").read_text()

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.kill()
            self.wait()


class FaultyHosts(NamespaceHosts):
    """Hosts with SageMaker's quirks, whose network a test can break."""

    def __init__(self, directory, hosts):
        super().__init__(directory, hosts)
        self.hostnames = {}

    def hostname(self, host):
        return self.hostnames.get(host, host)

    def lay_out(self, host, hyperparameters, channels, groups=None):
        """`groups` maps names to hosts. By default there is one group, of all."""
        kind = "ml.c5.xlarge" if groups else "local"
        groups = groups or {"homogeneousCluster": self.names}
        resources = {
            "current_instance_type": "local",
            "current_group_name": next(name for name in groups if host in groups[name]),
            "instance_groups": [
                {"instance_group_name": name, "instance_type": kind, "hosts": hosts}
                for name, hosts in groups.items()
            ],
        }
        self.configure(host, hyperparameters, dict.fromkeys(channels, _CHANNEL), resources)
        self.add_dead_end(host)

    def set_link(self, host, *, connected):
        """Unplugged, the host's packets vanish without a word to either side."""
        self._ip(f"link set {self._port(host)} {'master switch' if connected else 'nomaster'}")

    def add_dead_end(self, host):
        """Give the host a link-local interface that reaches no peer, as SageMaker's have."""
        self._ip(
            "link add ecs-eth0 index 50 type veth peer name dead-end",
            "address add 169.254.255.2/22 dev ecs-eth0",
            "link set dead-end up",
            "link set ecs-eth0 up",
            host=host,
        )


class ClusterJob:
    """A real `train` on each host of a local cluster."""

    def __init__(
        self, directory, files, hyperparameters=None, variables=None, hosts=2, groups=None
    ):
        self.names = [f"algo-{n}" for n in range(1, hosts + 1)] if isinstance(hosts, int) else hosts
        # As on SageMaker, the group's order is not the sorted one. So algo-2 is the leader.
        self.order = [*reversed(self.names[:2]), *self.names[2:]]
        self.cluster = FaultyHosts(str(directory), self.order)
        self.variables = {**base_variables(), **(variables or {})}
        self.hosts, self.outputs, self._witnessed = {}, {}, set()
        given = encoded({"sagemaker_program": next(iter(files)), **(hyperparameters or {})})
        for name in self.names:
            self.cluster.lay_out(name, given, ["train"], groups)
            write_files(self.path(name, "code"), files)

    def path(self, host, *parts):
        return Path(self.cluster.path(host, *parts))

    def hostname(self, host):
        """Distinct, not the host's name in the job, and unknown to DNS."""
        return f"ip-{self.cluster.addresses[host].replace('.', '-')}.us-east-2.compute.internal"

    def start(self, *names, argv=(TRAIN,), variables=None, hostname=None, pid_1=False, mounts=None):
        for name in names or self.names:
            if not pid_1:
                self._witnessed.add(name)
            self.cluster.hostnames[name] = hostname or self.hostname(name)
            host = self.hosts[name] = self.cluster.start(
                name,
                [*([] if pid_1 else ["sh", "-c", _WITNESS, "witness"]), *argv],
                {**self.variables, **(variables or {})},
                output=subprocess.PIPE,
                read_only={"/opt/ml/input/data/train": str(EXAMPLES / "data"), **(mounts or {})},
            )
            self.outputs[name] = Output(host.process.stdout)
        return self

    def wait_for(self, text, count=1, hosts=None):
        for name in hosts or self.outputs:
            self.outputs[name].wait_for(text, count)

    def stop(self, host, number=signal.SIGTERM):
        first = int(host in self._witnessed)
        for train in self.hosts[host].processes()[first : first + 1]:
            # Another host's stop may have just ended it.
            with contextlib.suppress(psutil.NoSuchProcess):
                train.send_signal(number)

    def kill(self, host):
        self._witnessed.discard(host)
        self.hosts[host].signal(signal.SIGKILL)

    def signal_all(self, host, number):
        for process in self.hosts[host].processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def find(self, host, matches):
        """The host's processes for which matches(process) is true."""
        found = []
        for process in self.hosts[host].processes():
            with contextlib.suppress(psutil.Error):
                if matches(process):
                    found.append(process)
        return found

    def run_on(self, host, code):
        """Runs Python in the host's network, beside the job."""
        network = f"--net=/proc/{self.cluster._switch_pid}/root/run/netns/{host}"
        user = self.cluster._enter()[1:-2]
        argv = ["nsenter", *user, network, sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def reset_link(self, host, tries=1000):
        """Resets the host's connection as a middlebox might. Returns the addresses that it had."""
        code = f"""
            import subprocess, time
            link = "state established ( sport = :7700 or dport = :7700 )".split()
            for _ in range({tries}):
                if found := subprocess.check_output(["ss", "-HKtn", *link]).split():
                    break
                time.sleep(0.02)
            print(*found[2:4])
        """
        with self.run_on(host, code) as resetting:
            return resetting.communicate()[0]

    def wait(self, *names):
        statuses = {}
        for name in names or self.hosts:
            try:
                statuses[name] = self.hosts[name].process.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                raise AssertionError(f"{name} hangs\n{self.logs}") from None
            self.outputs[name].join()
            if name in self._witnessed:
                assert self.path(name, "leftovers").read_text() == "", f"left on {name}"
        return statuses

    def succeeds(self, *names):
        for name, status in self.wait(*names).items():
            assert status == 0, self.logs
            assert self.path(name, "output/success").exists()
        return self

    def fails(self, *names):
        """Checks that the hosts fail for one and the same reason, and returns it."""
        reasons = set()
        for name, status in self.wait(*names).items():
            assert status != 0, self.logs
            assert not self.path(name, "output/success").exists()
            reasons.add(self.path(name, "output/failure").read_text())
        assert len(reasons) == 1, reasons
        return reasons.pop()

    def count(self, text):
        return sum(output.text.count(text) for output in self.outputs.values())

    def report(self, host):
        return json.loads(self.path(host, f"output/data/trainlaunch/{host}.json").read_text())

    def records(self):
        """The JSON that scripts have printed behind RECORD, from all hosts."""
        lines = [line for output in self.outputs.values() for line in output.text.splitlines()]
        return [json.loads(line.partition("RECORD ")[2]) for line in lines if "RECORD " in line]

    @property
    def logs(self):
        return "\n".join(f"--- {n}\n{output.text[-5000:]}" for n, output in self.outputs.items())

    def close(self):
        self.cluster.close()
        for output in self.outputs.values():
            output.join()
