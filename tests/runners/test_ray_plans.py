"""The commands of the distribution `ray`."""

import shlex

import pytest

from planning import plan
from trainlaunch import LaunchError
from trainlaunch.job.narration import Advice
from trainlaunch.model.events import TasksStarted

pytestmark = pytest.mark.quick


def ray_plan(load, given=None, variables=None, **resources):
    env = load({"sagemaker_launcher_distribution": "ray", **(given or {})}, variables, **resources)
    return plan(env, programs={"ray": "ray"}, token="ours")


def test_rays_options_come_last_and_the_heads_only_on_the_head(load):
    given = {
        "sagemaker_launcher_ray_options": """--resources '{"a": 1}' --num-cpus=4""",
        "sagemaker_launcher_ray_head_options": "--num-cpus=0",
    }
    head, other = ray_plan(load, given), ray_plan(load, given, current_host="algo-2")
    both = """--resources '{"a": 1}' --num-cpus=4"""
    assert shlex.join(head.services[0].argv).endswith(f"--port=6379 {both} --num-cpus=0")
    assert shlex.join(other.services[0].argv).endswith(f"--address=10.0.0.1:6379 {both}")
    assert ([task.env["RAY_ADDRESS"] for task in head.tasks], other.tasks) == (
        ["10.0.0.1:6379"],
        (),
    )


@pytest.mark.parametrize(
    "options, message",
    [("--port 1", "holds --port, which"), ("--address=a:1", "holds --address"), ("'", "be split")],
)
def test_ray_options_that_would_break_the_cluster_are_refused(load, options, message):
    with pytest.raises(LaunchError, match=f"sagemaker_launcher_ray_head_options .*{message}"):
        ray_plan(load, {"sagemaker_launcher_ray_head_options": options})


@pytest.mark.parametrize(
    "users, ours",
    [
        ({}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "ours"}),
        ({"RAY_AUTH_TOKEN": "theirs"}, {"RAY_AUTH_MODE": "token"}),
        ({"RAY_AUTH_TOKEN_PATH": "/theirs"}, {"RAY_AUTH_MODE": "token"}),
        ({"RAY_AUTH_MODE": "disabled"}, {}),
    ],
)
def test_the_users_own_authentication_of_ray_wins(load, users, ours):
    for _, command in ray_plan(load, variables=users).commands():
        assert {name: value for name, value in command.env.items() if "AUTH" in name} == ours


def test_a_missing_ray_is_named(load):
    with pytest.raises(LaunchError, match=r"ray is not on PATH.*RUN pip install ray"):
        plan(load({"sagemaker_launcher_distribution": "ray"}))


@pytest.mark.parametrize("distribution, is_told", [("ray", False), ("none", True)])
def test_a_driver_is_not_told_to_start_a_process_for_each_gpu(load, caplog, distribution, is_told):
    env = load({"sagemaker_launcher_distribution": distribution})
    advice = Advice(env.replace(devices=env.devices.replace(gpus=8)), None)
    advice.observe(TasksStarted(0, 0))
    with caplog.at_level("INFO"):
        advice.give()
    assert ("8 GPUs" in caplog.text) == is_told
