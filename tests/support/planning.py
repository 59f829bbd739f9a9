"""Plans a job's commands from facts that are given."""

import shlex

from trainlaunch import EntryPoint, Facts, choose_runner
from trainlaunch.inject import RANK_PROXY
from trainlaunch.platforms.registry import platform_of
from trainlaunch.platforms.sagemaker.platform import tuning_for
from trainlaunch.platforms.sagemaker.toolkit import SWITCHES

TOOLS = {
    name: name
    for name in ("mpirun", "torchrun", "smddprun", "smddpmprun", "neuron_parallel_compile")
}
FACTS = Facts(
    TOOLS,
    {"torch": "2.1.0", "torch_xla": ""},
    mpi="openmpi4",
    private_dir="/job",
    leader_address="10.0.0.1",
)
OPTIONS = "sagemaker_mpi_custom_mpi_options"
PER_HOST = "sagemaker_mpi_num_of_processes_per_host"


def on(*distributions, **more):
    return {**{SWITCHES[name]: "true" for name in distributions}, **more}


def plan(env, gpus=0, **facts):
    env = env.replace(devices=env.devices.replace(gpus=gpus))
    found = FACTS.replace(**facts)
    torch, tool = found.packages.get("torch", ""), found.programs.get("smddpmprun")
    env = env.replace(tuning=tuning_for(env, torch, tool))
    entry = EntryPoint(
        "t.py", "script", "/code", ("python", "--", "t.py"), ("--a", "1"), {}, env.variables
    )
    return choose_runner(env).plan(env, entry, found)


def engine(planned):
    argv = planned.ranks.engine.argv
    assert argv[-len(RANK_PROXY) :] == RANK_PROXY
    return shlex.join(argv[: -len(RANK_PROXY)])


def script_arguments(env):
    return list(platform_of(env).with_script_inputs(env).arguments)


def script_variables(env):
    return dict(platform_of(env).with_script_inputs(env).script_variables)
