"""Each example on two hosts: under trainlaunch, started by hand, and under AWS's container.

Usage: frameworks.py MODE ...    with the Python that has the framework
"""

import shlex
import sys
from functools import partial

from timing import LEADER, medians, original_train, report, time_job
from harness import TRAIN
from training import example
from trainlaunch import EntryPoint, Facts, choose_runner
from trainlaunch.platforms.sagemaker.platform import SageMaker

SERVERS = {"sagemaker_parameter_server_enabled": "true"}
MODES = {
    "mxnet": ("train_mxnet.py", "mxnet", SERVERS),
    "mirrored": (
        "train_mirrored.py",
        "tensorflow",
        {"sagemaker_multi_worker_mirrored_strategy_enabled": "true"},
    ),
    "master": ("train_between_graph.py", "tensorflow", SERVERS),
    "chief": ("train_coordinator.py", None, {**SERVERS, "sagemaker_launcher_tf_layout": "chief"}),
    "ddp": ("train_ddp.py", "pytorch", {"sagemaker_torch_distributed_enabled": "true"}),
}
# AWS's TensorFlow container misnumbers its parameter servers unless the group's hosts are sorted.
SORTED = {"homogeneousCluster": ["algo-1", "algo-2"]}
PATHS = {"SM_CHANNEL_TRAIN": "/opt/ml/input/data/train", "SM_MODEL_DIR": "/opt/ml/model"}


def by_hand(script, hyperparameters, host):
    """A shell script that starts the plan's own processes. Only the leader's end is timed."""
    resources = {"current_host": host, "hosts": [LEADER, "algo-1"]}
    env = SageMaker({}).load(
        resource_config=resources, input_data_config={}, hyperparameters=hyperparameters
    )
    entry = EntryPoint(script, "script", "/opt/ml/code", [sys.executable, script], env=PATHS)
    facts = Facts({"torchrun": "torchrun"}, leader_address="10.77.0.2")
    plan = choose_runner(env).plan(SageMaker({}).with_tuning(env), entry, facts)

    def line(command, argv=None):
        return shlex.join(
            ["env", *(f"{k}={v}" for k, v in command.env.items()), *(argv or command.argv)]
        )

    lines = [f"{line(service)} &" for service in plan.services] + [
        line(task) for task in plan.tasks
    ]
    if plan.ranks:
        argv = plan.ranks.engine.argv
        lines.append(line(plan.ranks.engine, [*argv[: argv.index("--no_python")], script]))
    return ["sh", "-c", "\n".join(lines if host == LEADER else [*lines, "sleep 600"])]


def check(job):
    assert any(job.path(host, "model/model.json").exists() for host in job.names), job.logs
    assert "worker 1 of 2" in job.logs, job.logs


if __name__ == "__main__":
    for mode in sys.argv[1:]:
        script, container, hyperparameters = MODES[mode]
        timed = partial(time_job, example(script), hyperparameters, 2, check=check)
        contenders = {
            "trainlaunch": partial(timed, lambda host: [TRAIN]),
            "by hand": partial(timed, partial(by_hand, script, hyperparameters), awaited=[LEADER]),
        }
        if container:
            module = {"SAGEMAKER_TRAINING_MODULE": f"sagemaker_{container}_container.training:main"}
            # The hostnames do not resolve. AWS's images correct them; here gloo needs none.
            variables = {**module, "GLOO_SOCKET_IFNAME": "eth0"}
            contenders["original"] = partial(
                timed, lambda host: original_train(), variables=variables, groups=SORTED
            )
        report(mode, medians(contenders, 6))
