"""The helper process that installs the requirements or the package.

Usage: installer (requirements | package) REQUIREMENTS_FILE CACHE CODE_DIRECTORY
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

from trainlaunch.diagnosis.statuses import exit_code
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.staging import codeartifact
from trainlaunch.staging.packages import read_pyproject
from trainlaunch.staging.uv import uv_install
from trainlaunch.system.logs import log_to_stderr
from trainlaunch.system.programs import is_installed

log = logging.getLogger("trainlaunch")

# From setuptools, hatch and poetry: there are only loose files, which no one has ever installed.
_NOTHING_TO_BUILD = r"Multiple top-level|determine which files to ship|No file/folder found for"
_HASH_OR_OWN_PATH = r"(?m)--hash|^\s*(-e\s*|--editable[ =])?\."


class Installer:
    """uv where it suits, and then pip, because uv is stricter in many ways."""

    def __init__(self, variables: dict[str, str], requirements_text: str) -> None:
        self._uv = uv_install(variables, requirements_text)
        self._variables = variables
        #: The end of the latest run's stderr.
        self.errors = ""

    def install(self, *arguments: str) -> int:
        if self._uv:
            argv, variables = self._uv
            status = self._run([*argv, *arguments], variables)
            if not status or not is_installed("pip"):
                return status
            log.warning("uv failed, so pip gets a try")
        elif not is_installed("pip"):
            raise LaunchError(
                "this image has neither pip nor uv. Add this line to the Dockerfile: "
                "RUN python -m ensurepip"
            )
        return self._run([sys.executable, "-m", "pip", "install", *arguments], self._variables)

    def _run(self, argv: list[str], variables: dict[str, str]) -> int:
        tail = b""
        with subprocess.Popen(argv, env=variables, stderr=subprocess.PIPE) as process:
            for line in process.stderr or ():
                os.write(2, line)
                tail = tail[-20_000:] + line
        self.errors = tail.decode(errors="replace")
        return exit_code(process.returncode)


def main(target: str, requirements: str, cache: str, directory: str) -> int:
    # The job may have put the code on PYTHONPATH, and its modules must not shadow ours.
    sys.path[:] = [path for path in sys.path if path != directory]
    os.chdir(directory)
    with contextlib.ExitStack() as stack:
        variables = {**_defaults(cache), **os.environ}
        if arn := variables.get("CA_REPOSITORY_ARN"):
            variables.update(stack.enter_context(codeartifact.logged_in(arn)))
        text = Path(requirements).read_text("utf-8-sig", "replace") if requirements else ""
        installer = Installer(variables, text)
        if target == "requirements":
            return installer.install("-r", requirements)
        # Together, so that the package cannot move a pinned version.
        together = requirements and not re.search(_HASH_OR_OWN_PATH, text)
        return _install_package(installer, ["-r", requirements] if together else [])


def _install_package(installer: Installer, pins: list[str]) -> int:
    status = installer.install(*pins, ".")
    if not status or os.path.exists("setup.py"):
        return status
    tables = read_pyproject(".") or {}
    # As `uv init` writes it: dependencies, but no word on how to build the loose files.
    is_application = "build-system" not in tables and not os.path.exists("src")
    if not is_application and not re.search(_NOTHING_TO_BUILD, installer.errors):
        log.info("To run the code as it is, set %s to false", setting_key("install_package"))
        return status
    log.warning("The code cannot be built, so only its dependencies are installed")
    dependencies = tables.get("project", {}).get("dependencies")
    return installer.install(*pins, "--", *dependencies) if dependencies else 0


def _defaults(cache: str) -> dict[str, str]:
    defaults = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    # A password prompt would wait for ever.
    defaults["PIP_NO_INPUT"] = "1"
    if os.path.isdir(cache) and os.access(cache, os.W_OK):
        defaults.update(PIP_CACHE_DIR=f"{cache}/pip", UV_CACHE_DIR=f"{cache}/uv")
    return defaults


if __name__ == "__main__":
    log_to_stderr()
    try:
        sys.exit(main(*sys.argv[1:]))
    except LaunchError as error:
        sys.exit(f"error: {error}")
