"""What each part of the source may know. The direction of imports is import-linter's to check."""

import ast
import re

import pytest

from harness import ROOT
from trainlaunch import Runner
from trainlaunch.platforms.sagemaker.toolkit import SWITCHES
from trainlaunch.runners.base import DISTRIBUTIONS, WrappingRunner

PACKAGE = ROOT / "src/trainlaunch"
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize(
    "knowledge",
    [r"/opt/ml", r"(?i)loopback", r"\bsagemaker_(?!training|containers|\w+_container|launcher_\")"],
)
def test_only_the_platforms_know_sagemakers_keys_and_folders_and_loopback(knowledge):
    # The command line describes the platforms to the user.
    allowed = "platforms/", "local/", "sdk/", "cli/"
    found = [name for name, text in SOURCES.items() if re.search(knowledge, text)]
    assert found
    assert [name for name in found if not name.startswith(allowed)] == []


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


@pytest.mark.parametrize("wrapper", WrappingRunner.__subclasses__())
def test_a_wrapping_runner_forwards_amend_and_review(load, wrapper):
    class Inner(Runner):
        def amend(self, env):
            return env.replace(instance_type="amended")

        def review(self, env):
            return ["reviewed"]

    assert wrapper(Inner()).amend(load()).instance_type == "amended"
    assert "reviewed" in wrapper(Inner()).review(load())
