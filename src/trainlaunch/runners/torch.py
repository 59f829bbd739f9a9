"""PyTorch under torchrun."""

from __future__ import annotations

import re
import shlex
import sys

from trainlaunch.inject import RANK_PROXY
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.plan import Command, EntryPoint, Plan, Ranks
from trainlaunch.runners import probes, ranks
from trainlaunch.runners.base import DistributedRunner, Facts, Readiness
from trainlaunch.system.packages import pip_line
from trainlaunch.system.programs import find_program, installed, is_before

_OPTIONS = setting_key("torchrun_options")
# What DeepSpeed's launcher would set. Only torchrun knows the values, as options can change them.
_DEEPSPEED_ALIASES = {
    "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "CROSS_RANK": "GROUP_RANK",
    "CROSS_SIZE": "GROUP_WORLD_SIZE",
}


class TorchRunner(DistributedRunner):
    """Runs torchrun on every host. That sees neither the script nor its arguments."""

    name = "torch_distributed"
    ports = (ranks.MASTER_PORT,)

    def check(self, env: Environment) -> Readiness:
        has_torchrun = find_program("torchrun", env.variables)
        return Readiness([] if has_torchrun else probes.missing_package("torch"))

    def processes_here(self, env: Environment) -> int:
        given = _user_options(env.settings.torchrun_options)[1].get("nproc_per_node", "")
        return int(given) if given.isdecimal() else ranks.processes_per_host(env)

    def probe(self, env: Environment) -> Facts:
        facts = probes.probe_host(env, "torchrun", "neuron_parallel_compile")
        return facts.replace(packages=installed("torch"))

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        defaults = ranks.rendezvous_defaults(env, facts)
        command = entry.command({**defaults, **env.tuning.fabric, **env.tuning.torchrun})
        variables = {**env.variables, **command.env}
        hosts = env.distribution_hosts
        ours = {"nnodes": str(len(hosts)), "nproc_per_node": str(ranks.processes_per_host(env))}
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
        planned = Ranks(
            command,
            Command("torchrun", argv, engine_env, entry.directory),
            engine_env,
            required=True,
            rank_variable="RANK",
            world_size_variable="WORLD_SIZE",
            # neuron_parallel_compile compiles the graphs that the ranks' output names.
            engine_works_on=_compiles_for_neuron(env),
            engine_reads_output=_compiles_for_neuron(env),
            restarts=given.get("max_restarts", variables.get("PET_MAX_RESTARTS", "0")) != "0",
            aliases=_deepspeed_aliases(env),
        )
        port = given.get("master_port", ours["master_port"])
        opens = env.is_leader and port.isdecimal()
        # torchrun copes with hosts that differ, but among equal instances that is a fault.
        types = {group.instance_type for group in env.instance_groups if group.hosts[0] in hosts}
        is_alike = len(types) <= 1 and "nproc_per_node" not in given
        slots = ranks.processes_per_host(env) if is_alike else None
        is_tuned = words or planned.engine_works_on or any(n.startswith("PET_") for n in variables)
        if (facts.is_restart or env.conventions.skips_torchrun) and slots and not is_tuned:
            ports = {"MASTER_PORT": int(port)} if opens else {}
            return Plan(_workers(env, command, slots, facts), ports=ports, slots=slots)
        return Plan(ranks=planned, ports={"torchrun": int(port)} if opens else {}, slots=slots)


def _workers(env: Environment, command: Command, per_host: int, facts: Facts) -> list[Command]:
    """The ranks as torchrun would start them. It would first import PyTorch, which takes long."""
    hosts = env.distribution_hosts
    prefix = "" if is_before(facts.packages.get("torch", ""), 2, 2) else "TORCH_"
    defaults = {
        f"{prefix}NCCL_ASYNC_ERROR_HANDLING": "1",
        **ranks.deepspeed_defaults(env, per_host),
    }
    if per_host > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    shared = {
        **{name: value for name, value in defaults.items() if name not in env.variables},
        **command.env,
        "GROUP_RANK": str(hosts.index(env.current_host)),
        "GROUP_WORLD_SIZE": str(len(hosts)),
        "ROLE_WORLD_SIZE": str(len(hosts) * per_host),
        "ROLE_NAME": "default",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_RUN_ID": "none",
        # So rank 0 serves the store.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    if len(hosts) == 1 and "MASTER_ADDR" not in env.variables:
        # A lone host's name need not resolve.
        shared["MASTER_ADDR"] = "127.0.0.1"
    workers = ranks.numbered(env, command.replace(env=shared), per_host)
    return [one.replace(env={**one.env, "ROLE_RANK": str(one.rank)}) for one in workers]


def _deepspeed_aliases(env: Environment) -> dict[str, str]:
    return {alias: name for alias, name in _DEEPSPEED_ALIASES.items() if alias not in env.variables}


def _compiles_for_neuron(env: Environment) -> bool:
    return env.variables.get("RUN_NEURON_PARALLEL_COMPILE") == "1"


def _torchrun(env: Environment, facts: Facts) -> list[str]:
    if "torchrun" in facts.programs:
        argv = [facts.programs["torchrun"]]
    elif "torch" in facts.packages:
        argv = [sys.executable, "-m", "torch.distributed.run"]
    else:
        raise LaunchError(
            f"torchrun is not on PATH. Add this line to the Dockerfile: {pip_line('torch')}"
        )
    if not _compiles_for_neuron(env):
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
