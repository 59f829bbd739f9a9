"""TensorFlow's distribution strategies."""

from __future__ import annotations

import os
import sys

from trainlaunch import inject, tf_config
from trainlaunch.model.environment import Environment
from trainlaunch.model.plan import Command, EntryPoint, Plan
from trainlaunch.runners import probes
from trainlaunch.runners.base import DistributedRunner, Facts, Readiness, WrappingRunner

_SERVER = os.path.join(inject.DIRECTORY, "tensorflow_server.py")
# Hosts never finish importing TensorFlow together, and by default the first waits 1 s to redial.
_QUICK_REDIAL = {"TF_GRPC_DEFAULT_OPTIONS": "grpc.initial_reconnect_backoff_ms=100"}


class MirroredRunner(DistributedRunner, WrappingRunner):
    """Gives each host the TF_CONFIG of a worker of MultiWorkerMirroredStrategy."""

    name = "multi_worker_mirrored_strategy"
    ports = (tf_config.MIRRORED_PORT,)

    def check(self, env: Environment) -> Readiness:
        return Readiness(probes.missing_package("tensorflow"))

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        hosts = env.distribution_hosts
        cluster = tf_config.mirrored_cluster(hosts)
        config = tf_config.build(_reachable(env, cluster), "worker", hosts.index(env.current_host))
        entry = entry.replace(
            env={**entry.env, "TF_CONFIG": config}, defaults={**entry.defaults, **_QUICK_REDIAL}
        )
        plan = self.inner.plan(env, entry, facts)
        return plan.replace(ports={**plan.ports, **_own_ports(env, cluster)})


class TensorFlowServersRunner(DistributedRunner):
    """Parameter servers, in the layout that the setting ``tf_layout`` names."""

    ports = (tf_config.WORKER_PORT, tf_config.PS_PORT, tf_config.COORDINATED_WORKER_PORT)

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        coordinated = env.settings.tf_layout == "chief"
        layout = tf_config.chief_cluster if coordinated else tf_config.master_cluster
        cluster = layout(env.distribution_hosts)
        fail_fast = {"GRPC_FAIL_FAST": "use_caller"} if coordinated else {}
        script = entry.command({**_QUICK_REDIAL, **fail_fast})
        tasks, services = [], []
        for role, index in tf_config.tasks_of(cluster, env.current_host).items():
            config = tf_config.build(_reachable(env, cluster), role, index)
            variables = {**script.env, "TF_CONFIG": config}
            if role == "ps":
                # It would take the memory of the GPUs that the worker beside it needs.
                variables["CUDA_VISIBLE_DEVICES"] = "-1"
            if role == "ps" or (role == "worker" and coordinated):
                name, argv = f"TensorFlow {role} server", (sys.executable, "--", _SERVER)
                services.append(Command(name, argv, variables, entry.directory))
            else:
                tasks.append(script.replace(env=variables))
        return Plan(tasks, services, ports=_own_ports(env, cluster))


def _reachable(env: Environment, cluster: tf_config.Cluster) -> tf_config.Cluster:
    def endpoint(address: str) -> str:
        name, _, port = address.rpartition(":")
        return probes.endpoint(env, name, int(port))

    return {role: list(map(endpoint, addresses)) for role, addresses in cluster.items()}


def _own_ports(env: Environment, cluster: tf_config.Cluster) -> dict[str, int]:
    return {
        f"TensorFlow {role}": int(_reachable(env, cluster)[role][index].rpartition(":")[2])
        for role, index in tf_config.tasks_of(cluster, env.current_host).items()
    }
