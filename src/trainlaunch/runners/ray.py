"""A Ray cluster: a head on the leader, a node on every other host, and the script as the driver."""

from __future__ import annotations

import os
import shlex

from trainlaunch.cluster.link import job_secret
from trainlaunch.cluster.wire import sign
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.plan import Command, EntryPoint, Plan
from trainlaunch.runners import probes, ranks
from trainlaunch.runners.base import DistributedRunner, Facts, Readiness
from trainlaunch.system.packages import pip_line
from trainlaunch.system.programs import find_program

HEAD_PORT = 6379

_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Metrics are read from the log, so no worker's line may be folded into another's.
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    # With it, whatever a worker of Ray Train prints is logged twice.
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    # A node is ended only when the job is over, and then has nothing to wait for.
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
}
_TOKEN = "RAY_AUTH_TOKEN"
# These make the cluster, and differ from host to host.
_RESERVED = ("--address", "--head", "--node-ip-address", "--port")


class RayRunner(DistributedRunner):
    """Runs ``ray start`` as a service on every host, and the script on the leader."""

    name = "ray"
    ports = (HEAD_PORT,)

    def check(self, env: Environment) -> Readiness:
        return Readiness([] if find_program("ray", env.variables) else [pip_line("ray")])

    def hands_out_keys(self, env: Environment) -> bool:
        return True

    def processes_here(self, env: Environment) -> int:
        return int(env.is_leader)

    def probe(self, env: Environment) -> Facts:
        # Programs on Ray expect a node to be known by its address, not by a name.
        address = probes.leader_address(env)
        return probes.probe_host(env, "ray").replace(leader_address=address, token=_token(env))

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        if "ray" not in facts.programs:
            raise LaunchError(
                "ray is not on PATH. Add ray to requirements.txt, or this line to the "
                f"Dockerfile: {pip_line('ray')}"
            )
        port = env.port_on(env.leader, HEAD_PORT)
        address = f"{facts.leader_address}:{port}"
        driver = entry.command(
            {
                **_DEFAULTS,
                **_authentication(env, facts.token),
                **ranks.interface_defaults(env, facts, "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"),
                **env.tuning.fabric,
                "RAY_ADDRESS": address,
            }
        )
        argv = [facts.programs["ray"], "start", "--block", f"--node-name={env.current_host}"]
        if env.network.rendezvous:
            # Ray would count all that the machine has.
            argv.append(f"--num-cpus={env.devices.cpus}")
        if env.network.shared_dir or env.network.rendezvous:
            # Hosts or jobs that share a machine cannot all have the usual ports.
            argv += [
                "--min-worker-port=0",
                "--max-worker-port=0",
                "--dashboard-agent-listen-port=0",
            ]
        # Of an option that is given twice, Ray takes the last.
        options = _user_options("ray_options", env.settings.ray_options)
        head_options = _user_options("ray_head_options", env.settings.ray_head_options)
        if env.is_leader:
            argv += ["--head", f"--node-ip-address={facts.leader_address}", f"--port={port}"]
            argv += [*options, *head_options]
        else:
            argv += [f"--address={address}", *options]
        has_secret = env.settings.secret or env.settings.secret_file
        node = Command(
            "ray",
            argv,
            # Its workers inherit these, and so have their own host's.
            driver.env,
            driver.cwd,
            # Printed once the head has registered the node.
            ready_text="Ray runtime started",
            leader_first=True,
            # What every host derives from the job's secret need not travel.
            token_variable=_TOKEN if _TOKEN in driver.env and not has_secret else "",
            hosts_ranks=True,
            runs_workers=True,
        )
        if env.is_leader:
            return Plan([driver], [node], ports={"Ray's head": port})
        return Plan(services=[node])


def _token(env: Environment) -> str:
    """This host's token for Ray's authentication. With no secret, only the leader's counts."""
    secret = job_secret(env) if len(env.distribution_hosts) > 1 else ""
    return sign(os.fsencode(secret), b"ray").decode() if secret else os.urandom(32).hex()


def _authentication(env: Environment, token: str) -> dict[str, str]:
    if _TOKEN in env.variables or "RAY_AUTH_TOKEN_PATH" in env.variables:
        return {"RAY_AUTH_MODE": "token"}
    if env.variables.get("RAY_AUTH_MODE") == "disabled":
        return {}
    return {"RAY_AUTH_MODE": "token", _TOKEN: token}


def _user_options(setting: str, text: str) -> list[str]:
    key, words = setting_key(setting), shlex.split(text)
    for word in words:
        if (option := word.partition("=")[0]) in _RESERVED:
            raise LaunchError(f"{key} holds {option}, which the launcher must set. Remove it.")
    return words
