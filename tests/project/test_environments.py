"""Every test is run by one of the environments in tox.ini, and CI has a job for each framework."""

import configparser
import re

import pytest

from harness import ROOT

pytestmark = pytest.mark.quick

TOX = configparser.ConfigParser(interpolation=None)
TOX.read(ROOT / "tox.ini")
MAKEFILE = (ROOT / "Makefile").read_text()


def files_of(environment):
    commands = TOX.get(f"testenv:{environment}", "commands", fallback="")
    if environment == "core":
        commands = re.search(r"(?s)testpaths = (.*?)\]", (ROOT / "pyproject.toml").read_text())[1]
    paths = [ROOT / path for path in re.findall(r"\btests/[\w/.]+", commands)]
    assert [path for path in paths if not path.exists()] == []
    return {file for path in paths for file in (*path.glob("test_*.py"), path) if file.is_file()}


def listed(variable):
    return re.search(rf"(?m)^{variable} = (.*)", MAKEFILE)[1].split(",")


def test_make_test_all_runs_every_file_that_has_a_test():
    environments = ["core", "report", *listed("FRAMEWORKS"), *listed("OTHERS")]
    run = {file for environment in environments for file in files_of(environment)}
    files = (ROOT / "tests").rglob("*.py")
    with_tests = {file for file in files if re.search(r"(?m)^def test_", file.read_text())}
    assert with_tests - run == set()


@pytest.mark.parametrize("environment", listed("FRAMEWORKS"))
def test_each_framework_has_a_job_in_ci(environment):
    assert any("pytest.mark.smoke" in file.read_text() for file in files_of(environment))
