"""Several processes on each host, which find each other by variables alone."""

from __future__ import annotations

from trainlaunch.model.entry_point import EntryPoint
from trainlaunch.model.environment import Environment
from trainlaunch.model.plan import Plan
from trainlaunch.runners import probes, remote
from trainlaunch.runners.base import DistributedRunner, Facts

JAX_PORT = 7778


class DirectRunner(DistributedRunner):
    name = "direct"
    ports = (probes.MASTER_PORT, JAX_PORT)

    def processes_here(self, env: Environment) -> int:
        return probes.processes_per_host(env)

    def probe(self, env: Environment) -> Facts:
        # JAX looks its own hostname up. Hosts that share a machine are not known by their names.
        return probes.probe_host(env) if env.network.shared_dir else remote.probe_hostname(env)

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        hosts, per_host = env.distribution_hosts, probes.processes_per_host(env)
        index, rendezvous = hosts.index(env.current_host), probes.rendezvous_defaults(env, facts)
        jax_port = env.port_on(env.leader, JAX_PORT)
        command = entry.command(
            {
                **rendezvous,
                **probes.host_identity(env),
                **probes.efa_defaults(env),
                "JAX_COORDINATOR_ADDRESS": f"{rendezvous['MASTER_ADDR']}:{jax_port}",
                # What DeepSpeed's launcher would set.
                "LOCAL_SIZE": str(per_host),
                "CROSS_RANK": str(index),
                "CROSS_SIZE": str(len(hosts)),
            }
        )
        correction = remote.hostname_variables(env, facts, command.env.get("LD_PRELOAD"))
        command, tasks = command.replace(env={**command.env, **correction}), []
        for local_rank in range(per_host):
            rank = index * per_host + local_rank
            numbers = {
                "RANK": rank,
                "LOCAL_RANK": local_rank,
                "NODE_RANK": index,
                "WORLD_SIZE": len(hosts) * per_host,
                "LOCAL_WORLD_SIZE": per_host,
            }
            variables = {**command.env, **{name: str(n) for name, n in numbers.items()}}
            tasks.append(command.replace(env=variables, rank=rank))
        ports = {"MASTER_PORT": int(rendezvous["MASTER_PORT"]), "JAX coordinator": jax_port}
        return Plan(tasks, ports=ports if env.is_leader else {}, slots=per_host)
