"""What the tests of `train run` share, whether on plain hosts, on Slurm or on Kubernetes."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

from harness import EXAMPLES, PATIENCE, SCRIPTS, TRAIN, FaultyHosts, Output, base_variables
from training import DESCENT

SECRET = {"SAGEMAKER_LAUNCHER_SECRET": "known to all hosts"}
#: A trainer that needs no framework. Its first argument says what it does.
LOOP = SCRIPTS / "loop.py"
DATA = "--channel", f"train={EXAMPLES}/data"


def assert_model(output, workers):
    """The weights are right only if every shard was used."""
    model = json.loads(Path(output, "model/model.json").read_text())
    assert model["workers"] == workers
    np.testing.assert_allclose(model["weights"], DESCENT, rtol=1e-4)


def saved_steps(checkpoints):
    """For each rank of `loop.py` that has saved, in order, the step at which it did."""
    return [int(path.read_text()) for path in sorted(Path(checkpoints).glob("rank-*"))]


def records(*texts):
    lines = [line for text in texts for line in text.splitlines()]
    return [json.loads(line.partition("RECORD ")[2]) for line in lines if "RECORD " in line]


def copy_example(name, directory):
    """Lays an example out as the guides expect a project: train.py, beside a folder `data`."""
    shutil.copy(EXAMPLES / name, Path(directory, "train.py"))
    shutil.copy(EXAMPLES / "shards.py", directory)
    shutil.copytree(EXAMPLES / "data", Path(directory, "data"))


def run_here(directory, *words, variables=None):
    """`train run` as an ordinary process. The result has both streams as text."""
    return subprocess.run(
        [TRAIN, "run", *map(str, words)],
        env={**base_variables(), **(variables or {})},
        cwd=directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


class Machines:
    """Hosts that know no names, and share `directory`. Several programs may run on each."""

    def __init__(self, directory, count=2):
        self.directory = Path(directory)
        self._names = [f"machine{n}" for n in range(count)]
        self._hosts = FaultyHosts(str(self.directory / ".hosts"), self._names)
        for name in self._names:
            self._hosts.set_known_names(name, [])
            self._hosts.add_dead_end(name)
        self.addresses = [self._hosts.addresses[name] for name in self._names]
        self._started = []

    def start(self, machine, *argv, variables=None):
        command = ["env", f"--chdir={self.directory}", *map(str, argv)]
        variables = {**base_variables(), **(variables or {})}
        host = self._hosts.start(self._names[machine], command, variables, output=subprocess.PIPE)
        self._started.append(Started(host))
        return self._started[-1]

    def train(self, index, *words, machine=None, variables=None):
        """One host of a job that has all the machines, and whose leader is the first."""
        place = "--hosts", len(self._names), "--host-index", index, "--leader", self.addresses[0]
        machine = index if machine is None else machine
        return self.start(machine, TRAIN, "run", *place, *words, variables=variables)

    def train_all(self, *words, variables=None):
        return [self.train(n, *words, variables=variables) for n in range(len(self._names))]

    def close(self):
        self._hosts.close()
        for started in self._started:
            started.output.join()


class Started:
    """A program on one of the machines."""

    def __init__(self, host):
        self._host = host
        self.output = Output(host.process.stdout)

    @property
    def text(self):
        return self.output.text

    def signal(self, number):
        self._host.signal(number)

    def wait(self):
        try:
            status = self._host.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"it hangs\n{self.text[-4000:]}") from None
        self.output.join()
        return status


def assert_statuses(hosts, *expected):
    """One status stands for all hosts."""
    statuses = [host.wait() for host in hosts]
    wanted = list(expected) if len(expected) > 1 else [*expected] * len(hosts)
    assert statuses == wanted, "\n---\n".join(host.text[-3000:] for host in hosts)


def wait_for_all(hosts, text, count=1):
    for host in hosts:
        host.output.wait_for(text, count)
