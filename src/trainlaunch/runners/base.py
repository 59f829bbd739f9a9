"""What every runner is, the plainest one, and the list of the built-in ones.

A runner's module is loaded only by a job that uses it.
"""

from __future__ import annotations

import importlib
import socket
from dataclasses import dataclass, field
from typing import ClassVar, Mapping, Sequence

from trainlaunch.model.environment import Environment
from trainlaunch.model.plan import EntryPoint, Plan
from trainlaunch.model.record import Record

#: Each distribution's runner, as module:class. A line here is all that a new one needs: the
#: setting ``distribution``, ``train local`` and ``train doctor`` read it.
DISTRIBUTIONS = {
    "none": "trainlaunch.runners.base:ProcessRunner",
    "parameter_server": "trainlaunch.runners.parameter_servers:EitherParameterServerRunner",
    "mpi": "trainlaunch.runners.mpi:MPIRunner",
    "torch_distributed": "trainlaunch.runners.torch:TorchRunner",
    "multi_worker_mirrored_strategy": "trainlaunch.runners.tensorflow:MirroredRunner",
    "direct": "trainlaunch.runners.direct:DirectRunner",
    "leader": "trainlaunch.runners.leader:LeaderRunner",
    "ray": "trainlaunch.runners.ray:RayRunner",
}


@dataclass(frozen=True)
class Facts(Record):
    """What a runner found out about this host, so that planning itself can stay pure."""

    #: Paths of the programs that were looked for and found.
    programs: Mapping[str, str] = field(default_factory=dict)
    #: Versions of the Python packages that were looked for and found; "" if unknown.
    packages: Mapping[str, str] = field(default_factory=dict)
    has_interface: bool = True
    #: "openmpi4", "openmpi5" or "mpich".
    mpi: str = ""
    #: gethostname() does not give this host's name in the job.
    misnamed: bool = False
    #: The library that corrects that, if it was built.
    hostname_library: str = ""
    #: A path at which the job may make a private folder.
    private_dir: str = ""
    leader_address: str = ""
    bucket_region: str = ""
    #: The host has an RDMA device.
    has_fabric: bool = False
    #: The launcher fills this in: an earlier attempt has failed.
    is_restart: bool = False
    #: For a framework's own authentication.
    token: str = field(default="", repr=False)


@dataclass(frozen=True)
class Readiness(Record):
    """What ``train doctor`` says about a distribution."""

    #: The Dockerfile lines without which it cannot run.
    missing: Sequence[str] = ()
    remarks: str = ""


def has_interface(env: Environment) -> bool:
    return env.network_interface in dict(socket.if_nameindex()).values()


class Runner:
    """Subclass this and write ``plan``. The other steps are optional, and run in this order."""

    #: For a built-in runner: the value of the setting ``distribution`` that chooses it.
    name: ClassVar[str] = ""
    #: The ports that it may open. Where hosts or jobs share a machine, they are kept free.
    ports: ClassVar[Sequence[int]] = ()

    def check(self, env: Environment) -> Readiness:
        """Whether this image can run it. There is no job yet."""
        return Readiness()

    def tied_hosts(self, env: Environment) -> Sequence[str]:
        """The hosts that start together and fail together, leader first."""
        return ()

    def hands_out_keys(self, env: Environment) -> bool:
        """Whether one of several tied hosts gives another the means to run commands on it."""
        return False

    def processes_here(self, env: Environment) -> int:
        """How many times the script is started on this host, for the log's first line."""
        return 1

    def amend(self, env: Environment) -> Environment:
        """The job as the script should see it."""
        return env

    def probe(self, env: Environment) -> Facts:
        """Look at this host, after the code's requirements are installed."""
        return Facts()

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        raise NotImplementedError(f"{type(self).__name__} must define plan()")

    def review(self, env: Environment) -> Sequence[str]:
        """Warnings about what a successful job has left behind."""
        return ()


class ProcessRunner(Runner):
    """Runs the entry point once on each host. It is for the script to connect them."""

    name = "none"

    def probe(self, env: Environment) -> Facts:
        return Facts(has_interface=has_interface(env))

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        # Left to itself, gloo binds to 127.0.0.1 when the hostname does not resolve, and NCCL takes
        # the first interface, which may lead nowhere.
        has_peers = len(env.hosts) > 1 and facts.has_interface
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if has_peers else ()
        return Plan(tasks=[entry.command(dict.fromkeys(names, env.network_interface))])


class DistributedRunner(Runner):
    """Ties the hosts that train together. On any other host, the job runs the plain script."""

    def tied_hosts(self, env: Environment) -> Sequence[str]:
        return env.distribution_hosts


class WrappingRunner(Runner):
    """Adds something to another runner, and leaves every step that it does not override to that."""

    def __init__(self, inner: Runner | None = None) -> None:
        self.inner = inner or ProcessRunner()

    def tied_hosts(self, env: Environment) -> Sequence[str]:
        return self.inner.tied_hosts(env)

    def hands_out_keys(self, env: Environment) -> bool:
        return self.inner.hands_out_keys(env)

    def processes_here(self, env: Environment) -> int:
        return self.inner.processes_here(env)

    def amend(self, env: Environment) -> Environment:
        return self.inner.amend(env)

    def probe(self, env: Environment) -> Facts:
        return self.inner.probe(env)

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        return self.inner.plan(env, entry, facts)

    def review(self, env: Environment) -> Sequence[str]:
        return self.inner.review(env)


def runner_for(name: str, distributions: Mapping[str, str] = DISTRIBUTIONS) -> Runner:
    """A new runner for the distribution of that name."""
    module, _, kind = distributions[name].partition(":")
    runner: Runner = getattr(importlib.import_module(module), kind)()
    return runner
