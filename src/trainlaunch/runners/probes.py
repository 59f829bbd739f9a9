"""Probes of this host that several runners share, and the network defaults that follow."""

from __future__ import annotations

import socket

from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, pip_line
from trainlaunch.runners.base import Facts, has_interface
from trainlaunch.system.programs import find_program, is_installed

RDMA_INSTANCES = (
    "ml.p4d.24xlarge",
    "ml.p4de.24xlarge",
    "ml.p5.48xlarge",
    "ml.p5e.48xlarge",
    "ml.trn1.32xlarge",
    "ml.p6e-gb200.36xlarge",
)
EFA_INSTANCES = (
    "ml.g4dn.8xlarge",
    "ml.g4dn.12xlarge",
    "ml.g5.48xlarge",
    "ml.p3dn.24xlarge",
    *RDMA_INSTANCES,
)

MASTER_PORT = 7777


def probe_host(env: Environment, *programs: str) -> Facts:
    found = {name: find_program(name, env.variables) for name in programs}
    return Facts(
        programs={name: path for name, path in found.items() if path},
        has_interface=has_interface(env),
    )


def leader_address(env: Environment) -> str:
    """Its IP address. A lone host's name need not resolve."""
    if len(env.distribution_hosts) == 1:
        return "127.0.0.1"
    try:
        return socket.gethostbyname(env.address_of(env.leader))
    except OSError as error:
        raise LaunchError(f"The leader, {env.leader}, does not resolve: {error}") from error


def instance_type(env: Environment) -> str:
    return env.option("instance_type").text() or env.instance_type


def processes_per_host(env: Environment) -> int:
    return env.option("processes_per_host").integer(env.devices.gpus or env.devices.neurons or 1, 1)


def is_one_machine(env: Environment) -> bool:
    return len({env.address_of(host) for host in env.distribution_hosts}) == 1


def missing_package(package: str) -> list[str]:
    """The Dockerfile line that installs it, if that is needed."""
    return [] if is_installed(package) else [pip_line(package)]


def interface_defaults(env: Environment, facts: Facts, *names: str) -> dict[str, str]:
    """Naming an interface that does not exist would be worse than naming none."""
    return dict.fromkeys(names, env.network_interface) if facts.has_interface else {}


def endpoint(env: Environment, host: str, usual_port: int) -> str:
    return f"{env.address_of(host)}:{env.port_on(host, usual_port)}"


def host_identity(env: Environment) -> dict[str, str]:
    """NCCL tells hosts apart by their hostnames, which SageMaker may make all the same."""
    return {"NCCL_HOSTID": env.current_host}


def rendezvous_defaults(env: Environment, facts: Facts) -> dict[str, str]:
    """How torch.distributed finds the leader and the network."""
    return {
        # A lone host's name need not resolve.
        "MASTER_ADDR": env.address_of(env.leader) if len(env.hosts) > 1 else "127.0.0.1",
        "MASTER_PORT": str(env.port_on(env.leader, MASTER_PORT)),
        # Left to itself, gloo binds to 127.0.0.1 when the hostname does not resolve.
        **interface_defaults(env, facts, "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"),
    }


def efa_defaults(env: Environment) -> dict[str, str]:
    """Only where AWS's toolkit sets them. On newer instances they turn NCCL's own tuning off."""
    defaults: dict[str, str] = {}
    if instance_type(env) in EFA_INSTANCES:
        defaults.update(FI_PROVIDER="efa", NCCL_PROTO="simple")
    if instance_type(env) in RDMA_INSTANCES:
        defaults.update(FI_EFA_USE_DEVICE_RDMA="1")
    return defaults
