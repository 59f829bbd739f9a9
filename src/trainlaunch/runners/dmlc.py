"""Parameter servers for MXNet's kvstore."""

from __future__ import annotations

import sys

from trainlaunch.model.entry_point import EntryPoint
from trainlaunch.model.environment import Environment
from trainlaunch.model.hyperparameters import to_integer
from trainlaunch.model.plan import Command, Plan
from trainlaunch.runners import probes
from trainlaunch.runners.base import DistributedRunner, Facts, WrappingRunner
from trainlaunch.runners.mpi.runner import MPIRunner

_PORT = 8000
_OWN = "127.0.0.1"


class ParameterServerRunner(DistributedRunner, WrappingRunner):
    """A scheduler on the leader, a server on every host, and the script as each host's worker.

    Given an MPIRunner, every rank is a worker.
    """

    ports = (_PORT,)

    def probe(self, env: Environment) -> Facts:
        # ps-lite takes an address, not a name.
        return self.inner.probe(env).replace(
            leader_address=probes.leader_address(env),
            has_interface=probes.probe_host(env).has_interface,
        )

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        hosts = len(env.distribution_hosts)
        workers = self.inner.total_processes(env) if isinstance(self.inner, MPIRunner) else hosts
        given = env.raw_hyperparameters
        port = env.port_on(
            env.leader, to_integer("_ps_port", given.get("_ps_port", _PORT), 1, 65535)
        )
        shared = entry.with_defaults(
            {
                "DMLC_NUM_WORKER": str(workers),
                "DMLC_NUM_SERVER": str(hosts),
                "DMLC_PS_ROOT_URI": facts.leader_address,
                "DMLC_PS_ROOT_PORT": str(port),
                "PS_VERBOSE": str(to_integer("_ps_verbose", given.get("_ps_verbose", 0), 0)),
                **probes.interface_defaults(env, facts, "DMLC_INTERFACE"),
                **({"DMLC_NODE_HOST": _OWN} if probes.is_one_machine(env) else {}),
            }
        )
        services = [
            # The import itself serves, and exits 0 once every worker has signed off.
            Command(
                f"MXNet {role}",
                (sys.executable, "-c", "import mxnet"),
                {**shared, "DMLC_ROLE": role},
                entry.directory,
                may_finish=True,
            )
            for role in (("scheduler", "server") if env.is_leader else ("server",))
        ]
        plan = self.inner.plan(env, entry.replace(env={**shared, "DMLC_ROLE": "worker"}), facts)
        ports = {**plan.ports, **({"MXNet scheduler": port} if env.is_leader else {})}
        return plan.replace(services=[*services, *plan.services], ports=ports)
