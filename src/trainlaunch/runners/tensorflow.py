"""TensorFlow's distribution strategies, and the defaults of its container."""

from __future__ import annotations

import json
import os
import sys
from typing import Sequence

from trainlaunch import inject, tf_config
from trainlaunch.model.entry_point import EntryPoint
from trainlaunch.model.environment import Environment
from trainlaunch.model.plan import Command, Plan
from trainlaunch.runners import probes
from trainlaunch.runners.base import DistributedRunner, Facts, Readiness, WrappingRunner
from trainlaunch.system.programs import probe

_SERVER = os.path.join(inject.DIRECTORY, "tensorflow_server.py")
# Hosts never finish importing TensorFlow together, and by default the first waits 1 s to redial.
_QUICK_REDIAL = {"TF_GRPC_DEFAULT_OPTIONS": "grpc.initial_reconnect_backoff_ms=100"}


class MirroredRunner(DistributedRunner, WrappingRunner):
    """For MultiWorkerMirroredStrategy."""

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


class TensorFlowDefaults(WrappingRunner):
    """What AWS's TensorFlow container does for every job."""

    def amend(self, env: Environment) -> Environment:
        """Tuning gives every trial the same ``model_dir``; each needs its own."""
        env = self.inner.amend(env)
        raw, model_dir = env.raw_hyperparameters, env.hyperparameters.get("model_dir")
        if not env.option("tuning_metric").text() or not (model_dir and isinstance(model_dir, str)):
            return env
        if model_dir.startswith(env.platform.usual_base_dir) or not env.job_name:
            return env
        own = json.dumps(f"{model_dir}/{env.job_name}/model")
        return env.replace(raw_hyperparameters={**raw, "model_dir": own})

    def probe(self, env: Environment) -> Facts:
        facts = self.inner.probe(env).replace(has_interface=probes.probe_host(env).has_interface)
        model_dir = str(env.hyperparameters.get("model_dir"))
        if not model_dir.startswith("s3://") or "S3_REGION" in env.variables:
            return facts
        argv = [sys.executable, "-m", "trainlaunch.system.s3", model_dir, env.region or ""]
        region = probe(argv, env.variables, env.settings.probe_timeout) or ""
        return facts.replace(bucket_region=region.strip())

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        defaults = {"S3_USE_HTTPS": "1", "TF_CPP_MIN_LOG_LEVEL": "1"}
        defaults.update(probes.interface_defaults(env, facts, "NCCL_SOCKET_IFNAME"))
        if region := facts.bucket_region or env.region:
            defaults["S3_REGION"] = region
        return self.inner.plan(env, entry.replace(defaults=defaults), facts)

    def review(self, env: Environment) -> Sequence[str]:
        return [*self.inner.review(env), *(self._review_model(env) if env.is_leader else ())]

    def _review_model(self, env: Environment) -> Sequence[str]:
        folders = {folder: files for folder, _, files in os.walk(env.model_dir) if files}
        saved = [f for f in folders if {"saved_model.pb", "saved_model.pbtxt"} & {*folders[f]}]
        if not folders:
            # Every job is warned of that.
            return []
        if not saved:
            return [
                f"{env.model_dir} holds no saved_model.pb, so TensorFlow Serving cannot load it"
            ]
        return [
            f"TensorFlow Serving will not find the model in {folder}: "
            "save it in a folder whose name is a version number, such as 1"
            for folder in saved
            if not os.path.basename(folder).isdecimal()
        ]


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
