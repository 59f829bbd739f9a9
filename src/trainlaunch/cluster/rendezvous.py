"""A host's part in a rendezvous: what it claims before it joins, and what it learns by joining."""

from __future__ import annotations

import contextlib
import socket
import zlib
from typing import TYPE_CHECKING, Sequence

from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.platform import Roster

if TYPE_CHECKING:
    from trainlaunch.cluster.claims import Claims
    from trainlaunch.cluster.link import Link


def check_secret(env: Environment, *, hands_out_keys: bool) -> None:
    """Refuses a job that would give something of value to a host that has proved nothing."""
    if hands_out_keys:
        require_secret(env, "it gives them keys")
    if env.settings.max_restarts:
        require_secret(env, "it sends them checkpoints at a restart")


def require_secret(env: Environment, why: str) -> None:
    """Raises LaunchError if the hosts have joined a rendezvous with no proof."""
    settings, rendezvous = env.settings, env.network.rendezvous
    if rendezvous and not (settings.secret or settings.secret_file or rendezvous.voucher_dir):
        raise LaunchError(
            f"The hosts must prove that they are this job's, because {why}. Set the variable "
            f"{setting_key('secret').upper()} to the same long random text on every host, or name "
            "a file that holds it with --set secret_file=PATH."
        )


def short_id(env: Environment) -> str:
    """The job's id in a form that fits into a socket's name."""
    assert env.network.rendezvous
    return f"{zlib.crc32(env.network.rendezvous.job_id.encode()):08x}"


def claim(claims: Claims, env: Environment, ports: Sequence[int], *, is_tied: bool) -> int:
    """Claims this host for the job, and some of its ports. Gives the shift of those."""
    from trainlaunch.cluster.claims import make_private_folder

    if not env.network.rendezvous:
        return 0
    if folder := env.network.shared_dir:
        make_private_folder(folder)
    if is_tied:
        index = env.hosts.index(env.current_host) if folder else 0
        claims.claim_name(f"{short_id(env)}-{index}")
    return claims.claim_ports([env.settings.ssh_port, *ports])


def meet(env: Environment, link: Link) -> Environment:
    """Waits until all hosts have joined, and gives the job with their addresses and ports."""
    roster = link.await_roster()
    # With tie_hosts=false, this host has met only itself.
    return with_roster(env, roster) if len(roster.addresses) == len(env.hosts) else foreseen(env)


def with_roster(env: Environment, roster: Roster) -> Environment:
    own = roster.addresses[env.hosts.index(env.current_host)]
    return env.with_roster(roster, _interface_at(own))


def foreseen(env: Environment) -> Environment:
    """The job as far as a host can tell by itself. The other hosts' names stand for addresses."""
    if len(env.hosts) == 1:
        return with_roster(env, Roster(("127.0.0.1",), (0,)))
    addresses = [env.network.known_address(host) or host for host in env.hosts]
    with contextlib.suppress(OSError, UnicodeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        # That chooses the route, and sends nothing.
        probe.connect((addresses[0], env.settings.link_port))
        if not env.is_leader:
            addresses[env.hosts.index(env.current_host)] = probe.getsockname()[0]
        env = env.replace(network_interface=_interface_at(probe.getsockname()[0]))
    return env.with_roster(Roster(tuple(addresses), (0,) * len(addresses)), env.network_interface)


def _interface_at(address: str) -> str:
    """The name of this host's interface with that address. Empty if there is none."""
    if address.startswith("127."):
        return "lo"
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            # A second address may have a label, such as eth0:1.
            return name.partition(":")[0]
    return ""
