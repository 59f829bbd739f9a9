"""The helper process that installs the requirements or the package.

Usage: installer (requirements | package | optional-package) REQUIREMENTS_FILE CACHE CODE_DIRECTORY
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

from trainlaunch.diagnosis.hints import INSTALL_HINTS, Situation, hint_for
from trainlaunch.diagnosis.installs import install_cause
from trainlaunch.inject import JOB_VARIABLE
from trainlaunch.inject.control import explain_step
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.outcome import exit_code
from trainlaunch.staging import bytecode, codeartifact
from trainlaunch.staging.entry_points import read_pyproject
from trainlaunch.staging.steps import TURNS_VARIABLE
from trainlaunch.staging.uv import uv_install
from trainlaunch.system.logs import log_to_stderr
from trainlaunch.system.programs import is_installed

log = logging.getLogger("trainlaunch")

# From setuptools, hatch and poetry: there are only loose files, which no one has ever installed.
_NOTHING_TO_BUILD = r"Multiple top-level|determine which files to ship|No file/folder found for"
# From pip and uv: the code may be sound, but what it asks for is not to be had here.
_UNAVAILABLE = (
    r"No matching distribution|different Python|conflicting dependencies|Max retries exceeded"
    r"|No solution found|Failed to fetch"
)
_NO_SUCH_NAME = r"\(from versions: none\)|not found in the package registry"
_PIP_TELLS, _UV_TELLS = {"PIP_VERBOSE": "2"}, {"UV_INDEX_STRATEGY": "first-index"}
_REFUSAL = r"Could not fetch URL (?!.*404 Client Error).*|An index .*"
_HASH_OR_OWN_PATH = r"(?m)--hash|^\s*(-e\s*|--editable[ =])?\."


class Installer:
    """Installs with uv where it suits, and then with pip, because uv is stricter in many ways."""

    def __init__(self, variables: dict[str, str], requirements_text: str) -> None:
        self._uv = uv_install(variables, requirements_text)
        self._variables = variables
        #: The end of the latest run's stderr.
        self.errors = ""

    def install(self, *arguments: str) -> int:
        if self._uv:
            command, variables = self._uv
            argv = [*command, "--no-compile", *arguments]
            status = self._run(argv, variables)
            if not status:
                return 0
            if not is_installed("pip"):
                return self._explain(status, argv, {**variables, **_UV_TELLS})
            log.warning("uv failed, so pip gets a try")
        elif not is_installed("pip"):
            raise LaunchError(
                "this image has neither pip nor uv. Add this line to the Dockerfile: "
                "RUN python -m ensurepip"
            )
        argv = [sys.executable, "-m", "pip", "install", "--no-compile", *arguments]
        status = self._run(argv, self._variables)
        return self._explain(status, argv, {**self._variables, **_PIP_TELLS}) if status else 0

    def _explain(self, status: int, argv: list[str], variables: dict[str, str]) -> int:
        """Finds out why an install has failed.

        Both take an index's refusal for an empty answer. A second run makes them tell.
        """
        if not re.search(_NO_SUCH_NAME, self.errors) or "Retrying" in self.errors:
            return status
        done = subprocess.run(argv, env=variables, capture_output=True)
        for refusal in re.findall(_REFUSAL, (done.stdout + done.stderr).decode(errors="replace")):
            log.warning("%s", refusal)
            self.errors += f"{refusal}\n"
        return exit_code(done.returncode)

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
    before = bytecode.installed()
    with contextlib.ExitStack() as stack:
        if TURNS_VARIABLE in os.environ:
            _await_turn()
        variables = {**_defaults(cache), **os.environ}
        if arn := variables.get("CA_REPOSITORY_ARN"):
            variables.update(stack.enter_context(codeartifact.logged_in(arn)))
        text = Path(requirements).read_text("utf-8-sig", "replace") if requirements else ""
        installer = Installer(variables, text)
        if target == "requirements":
            status = installer.install("-r", requirements)
        else:
            # Together, so that the package cannot move a pinned version.
            together = requirements and not re.search(_HASH_OR_OWN_PATH, text)
            pins = ["-r", requirements] if together else []
            status = _install_package(installer, pins, optional=target == "optional-package")
    # Only a launcher would end the processes. `train local` installs without one.
    if not status and sys.flags.dont_write_bytecode and JOB_VARIABLE in os.environ:
        # It only saves time, so neither an odd package nor a lack of processes may fail the job.
        with contextlib.suppress(Exception):
            bytecode.compile_in_background(bytecode.installed() - before)
    if status and (cause := install_cause(installer.errors)):
        explain_step(
            cause, hint_for(f"{cause}\n{installer.errors[-2000:]}", Situation(), INSTALL_HINTS)
        )
    return status


def _await_turn() -> None:
    """Locks the place of the install until we exit. Two pips there would undo each other's work."""
    for folder in (sys.prefix, os.path.expanduser("~")):
        with contextlib.suppress(OSError):
            path = os.path.join(folder, ".trainlaunch-install.lock")
            fcntl.flock(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX)
            return


def _install_package(installer: Installer, pins: list[str], *, optional: bool) -> int:
    """``optional`` says that the entry point is in the code, so that it may run all the same."""
    status = installer.install(*pins, ".")
    if not status or os.path.exists("setup.py"):
        return status
    tables = read_pyproject(".") or {}
    # As `uv init` writes it: dependencies, but no word on how to build the loose files.
    is_application = "build-system" not in tables and not os.path.exists("src")
    is_loose = is_application or re.search(_NOTHING_TO_BUILD, installer.errors)
    if not is_loose and not (optional and re.search(_UNAVAILABLE, installer.errors)):
        log.info("To run the code as it is, set %s to false", setting_key("install_package"))
        return status
    cause = install_cause(installer.errors)
    log.warning("The code cannot be installed, so only its dependencies are installed: %s", cause)
    dependencies = tables.get("project", {}).get("dependencies")
    status = installer.install(*pins, "--", *dependencies) if dependencies else 0
    if status and optional:
        cause = install_cause(installer.errors)
        log.warning("The script runs without the dependencies in pyproject.toml: %s", cause)
        return 0
    return status


def _defaults(cache: str) -> dict[str, str]:
    defaults = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    # A password prompt would wait for ever.
    defaults["PIP_NO_INPUT"] = "1"
    if os.path.isdir(cache) and os.access(cache, os.W_OK):
        defaults.update(PIP_CACHE_DIR=f"{cache}/pip", UV_CACHE_DIR=f"{cache}/uv")
        # The pool's folder is on another disk, where uv's usual hard links fail with a warning.
        defaults["UV_LINK_MODE"] = "copy"
    return defaults


if __name__ == "__main__":
    log_to_stderr()
    try:
        sys.exit(main(*sys.argv[1:]))
    except LaunchError as error:
        explain_step(str(error))
        sys.exit(f"error: {error}")
