"""The script on the leader alone, for programs that bring a launcher of their own."""

from __future__ import annotations

import os

from trainlaunch.cluster.ssh import missing_for_ssh
from trainlaunch.model.environment import Environment
from trainlaunch.model.plan import EntryPoint, Plan, Ssh
from trainlaunch.runners import probes, ranks
from trainlaunch.runners.base import DistributedRunner, Facts, Readiness


class LeaderRunner(DistributedRunner):
    """Runs the script on the leader, and on every host an sshd that the script can log in to."""

    name = "leader"
    ports = (ranks.MASTER_PORT,)

    def check(self, env: Environment) -> Readiness:
        return Readiness(missing_for_ssh(env.variables))

    def hands_out_keys(self, env: Environment) -> bool:
        return True

    def processes_here(self, env: Environment) -> int:
        return int(env.is_leader)

    def probe(self, env: Environment) -> Facts:
        return probes.probe_remote(env)

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        command = entry.command(
            {
                **ranks.rendezvous_defaults(env, facts),
                **env.tuning.fabric,
                "OMPI_ALLOW_RUN_AS_ROOT": "1",
                "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
                # Only the leader can log in to the others.
                "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
                "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
                "PDSH_RCMD_TYPE": "ssh",
                **ranks.interface_defaults(
                    env, facts, "OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"
                ),
            }
        )
        path = os.get_exec_path({**env.variables, **command.env})
        variables = {
            **command.env,
            **probes.hostname_variables(env, facts),
            "PATH": os.pathsep.join([os.path.join(facts.private_dir, "bin"), *path]),
            env.conventions.hostfile_variable: os.path.join(facts.private_dir, "hostfile"),
        }
        command, slots = command.replace(env=variables), ranks.processes_per_host(env)
        port = env.port_on(env.current_host, env.settings.ssh_port)
        ssh = Ssh(
            facts.private_dir,
            port,
            session=command,
            hostfile="".join(f"{name} slots={slots}\n" for name in env.distribution_hosts),
        )
        return Plan([command] if env.is_leader else [], ssh=ssh, ports={"sshd": port}, slots=slots)
