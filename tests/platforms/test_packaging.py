"""The wheel, and pip's dealings with the original."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import psutil
import pytest

import trainlaunch
from harness import ROOT, TRAIN, base_variables, write_files

pytestmark = pytest.mark.every_python


def run(*argv, **variables):
    return subprocess.run(
        argv, env={**base_variables(), **variables}, capture_output=True, text=True
    )


NO_COMPILER = {"CC": "/no/such/compiler"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository, with a wheel and an sdist that were built with no working compiler."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info")
    )
    for name in ("MANIFEST.in", "README.rst", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, source)
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"
    build = sys.executable, "-m", "build", "--no-isolation", "--outdir", source, source
    for argv in ((*git, "init"), (*git, "add", "."), (*git, "commit", "-m", "all"), build):
        done = run(*argv, **NO_COMPILER)
        assert done.returncode == 0, done.stdout + done.stderr
    return source


@pytest.fixture(scope="module")
def wheel(source):
    return next(source.glob("*.whl"))


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_an_installed_package_runs_a_local_job(source, wheel, tmp_path, route):
    """The new environment has our dependencies, but no other copy of us."""
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("trainlaunch", "sagemaker_training", "__")):
            (packages / entry.name).symlink_to(entry)
    target = {"wheel": wheel, "sdist": next(source.glob("*.tar.gz")), "git": f"git+file://{source}"}
    pip = tmp_path / "venv/bin/python", "-m", "pip", "install", "--no-cache-dir"
    done = run(*pip, target[route], **NO_COMPILER)
    assert done.returncode == 0, done.stderr
    write_files(tmp_path, {"code/t.py": "import trainlaunch; print(trainlaunch.__file__)"})
    shape = "--hosts", "2", "--distribution", "mpi", "--output", tmp_path / "out"
    done = run(tmp_path / "venv/bin/train", "local", tmp_path / "code/t.py", *shape)
    assert (done.returncode, done.stdout.count(f"{packages}/trainlaunch/")) == (0, 2), done.stderr


def test_the_wheel_needs_no_compiler_and_few_packages(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(n for n in names if n.endswith("METADATA"))).decode()
    assert {"trainlaunch/py.typed", "trainlaunch-watch.pth"} <= set(names)
    assert not [name for name in names if name.endswith(".so")]
    required = re.findall(r"^Requires-Dist: ([\w-]+)>=[\d.]+$", metadata, re.MULTILINE)
    assert [name.replace("-", "_") for name in required] == [
        "boto3",
        "inotify_simple",
        "paramiko",
        "psutil",
        "retrying",
    ]
    assert 'Requires-Dist: tomli>=1.1; python_version < "3.11"' in metadata


def test_the_upgrade_steps_mend_a_mixed_installation(wheel, tmp_path, solo, original):
    assert run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv").returncode == 0
    python, train = tmp_path / "venv/bin/python", tmp_path / "venv/bin/train"

    def pip(*arguments):
        done = run(sys.executable, "-m", "pip", "--python", python, *arguments)
        assert done.returncode == 0, done.stderr

    def doctor():
        return run(python, "-m", "trainlaunch", "doctor")

    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    for path in (Path(psutil.__file__).parent, Path(sysconfig.get_path("purelib"), "retrying.py")):
        (packages / path.name).symlink_to(path)
    pip("install", "--no-deps", wheel)
    assert doctor().returncode == 0
    # As installing one of AWS's container packages would.
    pip("install", "--no-deps", "--find-links", original.parent / "wheels", "sagemaker-training")
    assert (doctor().returncode, "installed over each other" in doctor().stderr) == (1, True)
    here = {"current_host": "localhost", "hosts": ["localhost"]}
    assert "This is AWS's `train`" in solo({"t.py": ""}, resources=here).run(argv=[train]).err.text

    pip("uninstall", "-y", "sagemaker-training")
    assert "has removed some of trainlaunch's files" in doctor().stderr
    pip("install", "--force-reinstall", "--no-deps", wheel)
    assert doctor().returncode == 0
    job = solo({"t.py": "from sagemaker_training import entry_point"})
    write_files(job.base, {"model/weights": ""})
    job.run(argv=[train])
    assert (job.status, "warning" in job.err.text) == (0, False)


def test_importing_changes_nothing_and_loads_no_dependency(tmp_path):
    code = """
import os, sys
before = dict(os.environ)
import trainlaunch, trainlaunch.tf_config
trainlaunch.Environment
assert "trainlaunch.job" not in sys.modules
for name in trainlaunch.__all__:
    getattr(trainlaunch, name)
assert dict(os.environ) == before
assert not {"boto3", "inotify_simple", "paramiko", "psutil", "retrying", "sagemaker_training"} & set(sys.modules)
"""
    done = run(
        sys.executable, "-c", code, HOME=str(tmp_path), SAGEMAKER_BASE_DIR=str(tmp_path / "ml")
    )
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.iterdir()) == []


def test_help_version_and_mistakes():
    assert run(TRAIN, "--version").stdout == f"trainlaunch {trainlaunch.__version__}\n"
    assert "--dry-run" in run(TRAIN, "--help").stdout
    assert run(TRAIN, "serve").returncode == 2
