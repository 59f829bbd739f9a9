"""PyTorch under torchrun or torch_xla, and the defaults of its container."""

from __future__ import annotations

import re
import shlex
import sys

from trainlaunch.inject import RANK_PROXY
from trainlaunch.model.entry_point import EntryPoint
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.plan import Command, Plan, Ranks
from trainlaunch.runners import probes
from trainlaunch.runners.base import DistributedRunner, Facts, Readiness, WrappingRunner
from trainlaunch.system.programs import find_program, installed

XLA_WORKER_PORT = 43857
XLA_MESH_PORT = 53957

_OPTIONS = setting_key("torchrun_options")
# What DeepSpeed's launcher would set. Only torchrun knows the values, as options can change them.
_DEEPSPEED_ALIASES = {
    "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "CROSS_RANK": "GROUP_RANK",
    "CROSS_SIZE": "GROUP_WORLD_SIZE",
}


class TorchRunner(DistributedRunner):
    """Every host runs torchrun, which sees neither the script nor its arguments."""

    name = "torch_distributed"
    ports = (probes.MASTER_PORT,)

    def check(self, env: Environment) -> Readiness:
        has_torchrun = find_program("torchrun", env.variables)
        return Readiness([] if has_torchrun else probes.missing_package("torch"))

    def processes_here(self, env: Environment) -> int:
        given = _user_options(env.settings.torchrun_options)[1].get("nproc_per_node", "")
        return int(given) if given.isdecimal() else probes.processes_per_host(env)

    def probe(self, env: Environment) -> Facts:
        facts = probes.probe_host(env, "torchrun", "neuron_parallel_compile")
        return facts.replace(packages=installed("torch"))

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        defaults = {
            **_container_defaults(env, facts),
            "NCCL_PROTO": "simple",
            **probes.efa_defaults(env),
        }
        if "FI_EFA_USE_DEVICE_RDMA" in defaults:
            defaults["RDMAV_FORK_SAFE"] = "1"
        command = entry.command(defaults)
        variables = {**env.variables, **command.env}
        hosts = env.distribution_hosts
        ours = {"nnodes": str(len(hosts)), "nproc_per_node": str(probes.processes_per_host(env))}
        if len(hosts) > 1:
            ours["master_addr"] = variables["MASTER_ADDR"]
            ours["node_rank"] = str(hosts.index(env.current_host))
        elif "MASTER_ADDR" in env.variables:
            ours["master_addr"] = variables["MASTER_ADDR"]
        ours["master_port"] = variables["MASTER_PORT"]
        words, given = _user_options(env.settings.torchrun_options)
        kept = [word for name in ours if name not in given for word in (f"--{name}", ours[name])]
        argv = [*_torchrun(env, facts), *kept, *words, "--no_python", *RANK_PROXY]
        # The code's own modules must not shadow torchrun's.
        engine_env = {name: value for name, value in command.env.items() if name != "PYTHONPATH"}
        ranks = Ranks(
            command,
            Command("torchrun", argv, engine_env, entry.directory),
            engine_env,
            required=True,
            rank_variable="RANK",
            world_size_variable="WORLD_SIZE",
            engine_works_on=env.variables.get("RUN_NEURON_PARALLEL_COMPILE") == "1",
            restarts=given.get("max_restarts", variables.get("PET_MAX_RESTARTS", "0")) != "0",
            aliases=_deepspeed_aliases(env),
        )
        port = given.get("master_port", ours["master_port"])
        opens = env.is_leader and port.isdecimal()
        # torchrun copes with hosts that differ, but among equal instances that is a fault.
        types = {group.instance_type for group in env.instance_groups if group.hosts[0] in hosts}
        is_alike = len(types) <= 1 and "nproc_per_node" not in given
        slots = probes.processes_per_host(env) if is_alike else None
        is_tuned = words or ranks.engine_works_on or any(n.startswith("PET_") for n in variables)
        if facts.is_restart and slots and not is_tuned:
            return Plan(_workers(env, command, slots), slots=slots)
        return Plan(ranks=ranks, ports={"torchrun": int(port)} if opens else {}, slots=slots)


class XLARunner(DistributedRunner):
    name = "pytorch_xla"

    def check(self, env: Environment) -> Readiness:
        return Readiness(probes.missing_package("torch_xla"), "on hosts with a GPU")

    def processes_here(self, env: Environment) -> int:
        return env.devices.gpus

    def probe(self, env: Environment) -> Facts:
        return probes.probe_host(env).replace(packages=installed("torch", "torch_xla"))

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        gpus, hosts = str(env.devices.gpus), env.distribution_hosts
        if entry.kind != "script":
            raise LaunchError(f"pytorch_xla runs only a Python script, and {entry.name} is none.")
        if not env.devices.gpus:
            raise LaunchError(
                "pytorch_xla needs a GPU, and this host has none. Use a GPU instance."
            )
        if "torch_xla" not in facts.packages:
            raise LaunchError(
                "torch_xla is missing. Add this line to the Dockerfile: RUN pip install torch_xla"
            )
        workers = (
            f"localservice:{index};{probes.endpoint(env, name, XLA_WORKER_PORT)}"
            for index, name in enumerate(hosts)
        )
        defaults = {
            **_container_defaults(env, facts),
            "NCCL_DEBUG": "info",
            "NCCL_PROTO": "simple",
            "FI_EFA_USE_DEVICE_RDMA": "1",
            "OFI_NCCL_NIC_DUP_CONNS": gpus,
            "GPU_NUM_DEVICES": gpus,
            "XRT_HOST_ORDINAL": str(hosts.index(env.current_host)),
            "XRT_SHARD_WORLD_SIZE": str(len(hosts)),
            "XRT_WORKERS": "|".join(workers),
        }
        if len(hosts) > 1:
            defaults["XRT_MESH_SERVICE_ADDRESS"] = probes.endpoint(env, env.leader, XLA_MESH_PORT)
        spawn = (sys.executable, "-m", "torch_xla.distributed.xla_spawn", "--num_gpus", gpus)
        command = entry.replace(launch=(*spawn, entry.name)).command(defaults)
        ports = {"XLA worker": env.port_on(env.current_host, XLA_WORKER_PORT)}
        return Plan(tasks=[command], ports=ports, slots=env.devices.gpus)


class PyTorchDefaults(WrappingRunner):
    """What AWS's PyTorch container does for every job."""

    def probe(self, env: Environment) -> Facts:
        facts = self.inner.probe(env)
        packages = {**facts.packages, **installed("torch")}
        return facts.replace(packages=packages, has_interface=probes.probe_host(env).has_interface)

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        return self.inner.plan(env, entry.replace(defaults=_container_defaults(env, facts)), facts)


def _workers(env: Environment, command: Command, per_host: int) -> list[Command]:
    """As torchrun would start them. That would first import PyTorch, and so double a restart."""
    hosts = env.distribution_hosts
    index, size = hosts.index(env.current_host), len(hosts) * per_host
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if per_host > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    shared = {
        **{name: value for name, value in defaults.items() if name not in env.variables},
        **command.env,
        "GROUP_RANK": index,
        "GROUP_WORLD_SIZE": len(hosts),
        "LOCAL_WORLD_SIZE": per_host,
        "WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": "default",
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_RUN_ID": "none",
        # So rank 0 serves the store.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    if len(hosts) == 1 and "MASTER_ADDR" not in env.variables:
        # A lone host's name need not resolve.
        shared["MASTER_ADDR"] = "127.0.0.1"
    shared.update({alias: shared[name] for alias, name in _deepspeed_aliases(env).items()})
    workers = []
    for local_rank in range(per_host):
        rank = index * per_host + local_rank
        own = {**shared, "RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local_rank}
        workers.append(command.replace(env={name: str(own[name]) for name in own}, rank=rank))
    return workers


def _deepspeed_aliases(env: Environment) -> dict[str, str]:
    return {alias: name for alias, name in _DEEPSPEED_ALIASES.items() if alias not in env.variables}


def _container_defaults(env: Environment, facts: Facts) -> dict[str, str]:
    defaults = {
        **probes.rendezvous_defaults(env, facts),
        **probes.host_identity(env),
        # As under AWS's container, also on one host.
        "MASTER_ADDR": env.address_of(env.leader),
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "WARN",
    }
    if facts.packages.get("torch"):
        defaults["SM_DLC_TORCH_VERSION"] = facts.packages["torch"]
    return defaults


def _torchrun(env: Environment, facts: Facts) -> list[str]:
    if "torchrun" in facts.programs:
        argv = [facts.programs["torchrun"]]
    elif "torch" in facts.packages:
        argv = [sys.executable, "-m", "torch.distributed.run"]
    else:
        raise LaunchError(
            "torchrun is not on PATH. Add this line to the Dockerfile: RUN pip install torch"
        )
    if env.variables.get("RUN_NEURON_PARALLEL_COMPILE") != "1":
        return argv
    if "neuron_parallel_compile" not in facts.programs:
        raise LaunchError(
            "RUN_NEURON_PARALLEL_COMPILE is 1, but neuron_parallel_compile is not on PATH. "
            "Use a Neuron image, or unset the variable."
        )
    return [facts.programs["neuron_parallel_compile"], *argv]


def _user_options(text: str) -> tuple[list[str], dict[str, str]]:
    """The words, and the value of each long option by its name."""
    words, given = shlex.split(text), {}
    for index, word in enumerate(words):
        if re.match(r"-m$|--(module|run.path)$", word):
            raise LaunchError(
                f"{_OPTIONS} holds {word}, but the entry point says what runs. Remove it."
            )
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            given[name.replace("-", "_")] = (
                value if equals else "".join(words[index + 1 : index + 2])
            )
        elif not word.startswith("-") and not (index and re.match("-[^=]+$", words[index - 1])):
            raise LaunchError(
                f"{_OPTIONS} holds {word}, which torchrun would run as the script. Remove it."
            )
    return words, given
