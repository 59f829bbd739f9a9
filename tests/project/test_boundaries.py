"""What each part of the source may know. The direction of imports is import-linter's to check."""

import ast
import collections
import re

import pytest

from harness import ROOT
from trainlaunch import ParameterServerRunner, Runner
from trainlaunch.host.interface import Machine
from trainlaunch.host.machine import RealMachine
from trainlaunch.platforms.sagemaker.distributions import PyTorchDefaults, TensorFlowDefaults
from trainlaunch.platforms.sagemaker.toolkit import DISTRIBUTIONS, SWITCHES
from trainlaunch.runners.base import runner_for
from trainlaunch.runners.tensorflow import MirroredRunner

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "src/trainlaunch"
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize(
    "knowledge",
    [
        r"/opt/ml",
        r"(?i)loopback",
        r"\bsagemaker_(?!launcher_\")",
        r"\bSM_|SAGEMAKER_",
        r"SageMaker|\bEFA\b|FI_PROVIDER|\bml\.\w+\.|security group|\bVPC\b",
    ],
)
def test_only_the_platforms_know_sagemakers_names_folders_and_words(knowledge):
    # The command line and the tools describe the platforms to the user.
    allowed = "platforms/", "tools/", "sdk/", "cli/"
    found = [name for name, text in SOURCES.items() if re.search(knowledge, text)]
    assert found
    assert [name for name in found if not name.startswith(allowed)] == []


def test_every_class_has_a_docstring_and_a_name_of_its_own():
    classes = [
        node
        for text in SOURCES.values()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ClassDef)
    ]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_real_machine_does_all_that_the_life_cycle_may_ask():
    wanted = {name for name in vars(Machine) if not name.startswith("_")}
    # The job gives it `record`.
    assert wanted - set(vars(RealMachine)) == {"record"}


def test_every_thread_has_a_name():
    threads = [
        (name, {keyword.arg for keyword in node.keywords})
        for name, text in SOURCES.items()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "Thread"
    ]
    assert threads
    assert [name for name, keywords in threads if "name" not in keywords] == []


def test_every_switch_has_its_runner():
    assert set(SWITCHES) < set(DISTRIBUTIONS)
    assert [runner_for(name, DISTRIBUTIONS).name for name in DISTRIBUTIONS] == list(DISTRIBUTIONS)


@pytest.mark.parametrize(
    "wrapper", [ParameterServerRunner, MirroredRunner, PyTorchDefaults, TensorFlowDefaults]
)
def test_a_wrapping_runner_forwards_amend_and_review(load, wrapper):
    class Inner(Runner):
        def amend(self, env):
            return env.replace(instance_type="amended")

        def review(self, env):
            return ["reviewed"]

    assert wrapper(Inner()).amend(load()).instance_type == "amended"
    assert "reviewed" in wrapper(Inner()).review(load())
