"""The helper process that installs the requirements or the package.

Usage: installer (requirements | package) REQUIREMENTS_FILE CACHE CODE_DIRECTORY
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import logging
import os
import re
import subprocess
import sys
from typing import Dict, List, Sequence, Tuple

from trainlaunch.model.errors import LaunchError
from trainlaunch.staging import codeartifact
from trainlaunch.staging.packages import may_be_application
from trainlaunch.staging.satisfied import all_satisfied
from trainlaunch.staging.uv import uv_install
from trainlaunch.system.logs import log_to_stderr

log = logging.getLogger("trainlaunch")

# From setuptools, hatch and poetry: there are only loose files, which no one has ever installed.
_NOTHING_TO_BUILD = rb"Multiple top-level|determine which files to ship|No file/folder found for"

_Installer = Tuple[List[str], Dict[str, str]]


def install(target: str, requirements: str, cache: str, directory: str) -> int:
    # The job may have put the code on PYTHONPATH, and its metadata is not an installation.
    sys.path[:] = [path for path in sys.path if path != directory]
    os.chdir(directory)
    if target == "requirements" and all_satisfied(requirements):
        log.info("All of %s is installed already", requirements)
        return 0
    with contextlib.ExitStack() as stack:
        variables = {**_defaults(cache), **os.environ}
        if arn := variables.get("CA_REPOSITORY_ARN"):
            variables.update(stack.enter_context(codeartifact.logged_in(arn)))
        text = _text_of(requirements)
        uv = uv_install(variables, text)
        installers = [*filter(None, [uv]), *_pip(variables, required=not uv)]
        if target == "requirements":
            return _try_each(installers, "-r", requirements)[0]
        # Together, so that the package cannot move a pinned version. Hashes and the package's own
        # path rule that out.
        alone = not requirements or re.search(r"(?m)--hash|^\s*(-e\s*|--editable[ =])?\.", text)
        pinned = [] if alone else ["-r", requirements]
        status, errors = _try_each(installers, *pinned, ".")
        if status and not os.path.exists("setup.py"):
            if may_be_application(directory) or re.search(_NOTHING_TO_BUILD, errors):
                needed = _dependencies()
                log.warning("The code cannot be built, so only its dependencies are installed")
                return _try_each(installers, *pinned, "--", *needed)[0] if needed else 0
            log.info("To run the code as it is, set sagemaker_launcher_install_package to false")
        return status


def _try_each(installers: Sequence[_Installer], *arguments: str) -> tuple[int, bytes]:
    """The last one's status, and the end of its stderr. uv is stricter than pip in many ways."""
    status, tail = 0, b""
    for argv, variables in installers:
        if status:
            log.warning("uv failed, so pip gets a try")
        with subprocess.Popen(
            [*argv, *arguments], env=variables, stderr=subprocess.PIPE
        ) as process:
            for line in process.stderr or ():
                os.write(2, line)
                tail = tail[-20_000:] + line
        status = process.returncode if process.returncode >= 0 else 128 - process.returncode
        if not status:
            break
    return status, tail


def _text_of(requirements: str) -> str:
    if not requirements:
        return ""
    with open(requirements, encoding="utf-8-sig", errors="replace") as file:
        return file.read()


def _defaults(cache: str) -> dict[str, str]:
    defaults = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    # A password prompt would wait for ever.
    defaults["PIP_NO_INPUT"] = "1"
    if os.path.isdir(cache) and os.access(cache, os.W_OK):
        defaults.update(PIP_CACHE_DIR=f"{cache}/pip", UV_CACHE_DIR=f"{cache}/uv")
    return defaults


def _pip(variables: dict[str, str], *, required: bool) -> list[_Installer]:
    if importlib.util.find_spec("pip"):
        return [([sys.executable, "-m", "pip", "install"], variables)]
    if required:
        raise LaunchError(
            "this image has neither pip nor uv. Add this line to the Dockerfile: "
            "RUN python -m ensurepip"
        )
    return []


def _dependencies() -> list[str]:
    for parser in ("tomllib", "tomli", "pip._vendor.tomli"):
        try:
            with open("pyproject.toml", encoding="utf-8-sig") as file:
                project = importlib.import_module(parser).loads(file.read()).get("project", {})
            return list(project.get("dependencies", ()))
        except ImportError:
            continue
        except ValueError as error:
            raise LaunchError(f"pyproject.toml is not valid TOML: {error}") from error
    raise LaunchError("pyproject.toml cannot be built. Add a [build-system] table to it.")


if __name__ == "__main__":
    log_to_stderr()
    try:
        sys.exit(install(*sys.argv[1:]))
    except LaunchError as error:
        sys.exit(f"error: {error}")
