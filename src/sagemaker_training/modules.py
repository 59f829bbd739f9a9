"""Installs and imports the user's code as a package."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from types import ModuleType

from sagemaker_training import _jobs, environment, errors, files, params, process
from trainlaunch.staging import steps as _steps

DEFAULT_MODULE_NAME = params.DEFAULT_MODULE_NAME_PARAM
CA_REPOSITORY_ARN_ENV = "CA_REPOSITORY_ARN"

_SETUP = """\
from glob import glob

from setuptools import find_packages, setup

setup(
    name={name!r},
    version="1.0.0",
    py_modules=[file[:-3] for file in glob("*.py") if file != "setup.py"],
    packages=find_packages(),
    include_package_data=True,
)
"""


def exists(name: str) -> bool:
    importlib.invalidate_caches()
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def has_requirements(path: str) -> bool:
    return os.path.isfile(os.path.join(path, _steps.REQUIREMENTS))


def prepare(path: str, name: str) -> None:
    """Make the folder installable, if it is not."""
    if os.path.exists(os.path.join(path, "setup.py")):
        return
    for file, text in (("setup.py", _SETUP.format(name=name)), ("MANIFEST.in", "graft .\n")):
        if not os.path.exists(os.path.join(path, file)):
            files.write_file(os.path.join(path, file), text)


def install(path: str, capture_error: bool = False) -> None:
    _pip("package", path, strict=True)


def install_requirements(path: str, capture_error: bool = False) -> None:
    _pip("script", path)


def import_module(uri: str, name: str = DEFAULT_MODULE_NAME) -> ModuleType:
    files.download_and_extract(uri, environment.code_dir)
    prepare(environment.code_dir, name)
    install(environment.code_dir)
    # An earlier import of that package would hide the code that has just been installed.
    package = name.partition(".")[0]
    for imported in list(sys.modules):
        if imported.partition(".")[0] == package:
            del sys.modules[imported]
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise errors.ImportModuleError(error) from error


def _pip(kind: str, path: str, *, strict: bool = False) -> None:
    with process._as_client_error():
        steps = _steps.install_steps(_jobs.load(), kind, os.path.abspath(path), strict=strict)
    for phase, command in steps.items():
        _jobs.command_job(command).check(
            errors.InstallModuleError if phase == "package" else errors._requirements_error(path)
        )
