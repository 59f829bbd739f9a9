"""Finds the entry point in the code, tells its kind, and gives the command that starts it."""

from __future__ import annotations

import difflib
import importlib.util
import os
import re
import sys
import unicodedata
from codecs import BOM_UTF8
from importlib.machinery import PathFinder
from itertools import islice
from typing import Any, Mapping

from trainlaunch import inject
from trainlaunch.model.errors import LaunchError
from trainlaunch.system.programs import find_program

_FILES_LISTED = 12


def check_name(name: str | None, directory: str, key: str = "the entry point") -> str:
    """The entry point's path from the code directory. ``key`` is where the user gives it."""
    if not name:
        raise LaunchError(
            f"The job names no program. Set {key} to a file in the code, such as train.py."
        )
    if "\0" not in name:
        for root in (directory, os.path.realpath(directory)):
            path = os.path.relpath(os.path.join(directory, name), root)
            if path.split("/")[0] not in (".", ".."):
                return _as_saved(path, directory)
    raise LaunchError(
        f"The entry point {name!r} is not allowed. Give a path inside {directory}, "
        "such as train.py or bin/run.sh."
    )


def _as_saved(path: str, directory: str) -> str:
    """The name as the disk spells it.

    macOS saves an accent as a character of its own, and keyboards do not type it so.
    """
    spellings = path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)
    return next((s for s in spellings if os.path.exists(os.path.join(directory, s))), path)


def is_there(name: str, directory: str) -> bool:
    """Whether the code holds a file or a module of that name."""
    files = [name]
    if not name.endswith((".py", ".sh")):
        module = name.replace(".", "/").lstrip("/")
        files += [f"{module}.py", f"{module}/__main__.py"]
    return any(os.path.isfile(os.path.join(directory, file)) for file in files)


def kind_of(name: str, directory: str) -> str:
    path = os.path.join(directory, name)
    if name.endswith(".sh") or (os.path.isfile(path) and not name.endswith(".py")):
        return "executable"
    if is_package(directory):
        return "package"
    if name.endswith(".py"):
        return "script"
    return "module" if is_there(name, directory) else "executable"


def module_name(name: str) -> str:
    return (name[:-3] if name.endswith(".py") else name).replace("/", ".")


def launch_arguments(name: str, kind: str, directory: str) -> tuple[str, ...]:
    path = os.path.join(directory, name)
    if not os.path.isfile(path):
        # A package's module may exist only once that is installed.
        if kind == "module" or (kind == "package" and _may_be_installed(name, directory)):
            return (sys.executable, "-m", module_name(name))
        raise _missing(name, directory)
    if kind != "executable":
        if _runs_as_module(name, kind, directory):
            return (sys.executable, "-m", module_name(name))
        return (sys.executable, "--", name)
    root = os.path.realpath(directory)
    if os.path.commonpath([os.path.realpath(path), root]) != root:
        raise LaunchError(f"The entry point {name} links to outside {directory}. Copy it in.")
    return _executable(name, path)


def find_in_place(
    name: str, directory: str, variables: Mapping[str, str]
) -> tuple[str, tuple[str, ...]]:
    """The kind and the command of a file anywhere, a module, or a program on PATH."""
    name = _as_saved(name, directory)
    path, module = os.path.join(directory, name), (sys.executable, "-m", module_name(name))
    if os.path.isfile(path):
        if not name.endswith(".py"):
            return "executable", _executable(name, path)
        is_inside = not (os.path.isabs(name) or name.startswith(".."))
        inside = os.path.normpath(name)
        if is_inside and _runs_as_module(inside, "script", directory):
            return "script", (sys.executable, "-m", module_name(inside))
        return "script", (sys.executable, "--", name)
    if is_there(name, directory):
        return "module", (sys.executable, "--", name) if "/" in name else module
    if "/" not in name:
        if program := find_program(name, variables):
            return "executable", (program,)
        top = name.partition(".")[0]
        if top and not name.endswith((".py", ".sh")) and importlib.util.find_spec(top):
            return "module", module
    folder, file = os.path.split(path)
    nearest = difflib.get_close_matches(file, os.listdir(folder) if os.path.isdir(folder) else [])
    remedy = f"Did you mean {nearest[0]}?" if nearest else "Every host needs it at that path."
    elsewhere = "" if "/" in name else ", and no program or module is named so"
    raise LaunchError(f"There is no file {path}{elsewhere}. {remedy}")


def _may_be_installed(name: str, directory: str) -> bool:
    """A file name that is nowhere in the code is a mistake. A module may be a requirement's."""
    if not name.endswith(".py"):
        return True
    return any(os.path.basename(name) in files for _, _, files in os.walk(directory))


def _runs_as_module(name: str, kind: str, directory: str) -> bool:
    """Whether the entry point runs with ``-m``.

    Otherwise as a script, which can import the files beside it.
    """
    if "." in name[:-3] or name.startswith("-"):
        return False
    top, folder = name.partition("/")[0], os.path.dirname(name)

    def has(*path: str) -> bool:
        return os.path.isfile(os.path.join(directory, *path))

    if kind == "package" and has("setup.py") and (not folder or has(folder, "__init__.py")):
        return True
    if not folder or not _imports_relatively(os.path.join(directory, name)):
        return False
    if not has(top, "__init__.py"):
        # A folder with no __init__.py loses to a package of its name anywhere on the path.
        rival = PathFinder.find_spec(top)
        if rival and rival.origin:
            raise LaunchError(
                f"{name} has a relative import, but {top} would mean {rival.origin}. "
                f"Add {top}/__init__.py to the code."
            )
    return True


def _imports_relatively(path: str) -> bool:
    with open(path, "rb") as file:
        text = file.read(1 << 20)
    # An indented one may be a mere attempt, with a fallback.
    has_fallback = re.search(rb"except\b.*(ImportError|ModuleNotFoundError)|except:", text)
    return bool(re.search(rb"(?m)^from +\." if has_fallback else rb"(?m)^[ \t]*from +\.", text))


def _executable(name: str, path: str) -> tuple[str, ...]:
    runnable, spelt = os.access(path, os.X_OK), os.path.join(".", name)
    if not os.access(path, os.R_OK):
        if runnable:
            return (spelt,)
        raise LaunchError(f"User {os.geteuid()} may not read {path}. Run: chmod a+rx on it.")
    with open(path, "rb") as file:
        start = file.read(1 << 16)
    if start.startswith(b"\x7fELF"):
        return (spelt,) if runnable else (*inject.MENDER, spelt)
    first_line = start.replace(BOM_UTF8, b"", 1).partition(b"\n")[0]
    interpreter = os.fsdecode(first_line[2:]).split() if first_line.startswith(b"#!") else []
    if interpreter and not os.path.exists(interpreter[0]):
        raise LaunchError(
            f"The first line of {name} asks for {interpreter[0]}, which this image lacks. "
            "Install it, or change that line."
        )
    if (interpreter and not runnable) or start.startswith(BOM_UTF8) or b"\r\n" in start:
        return (*inject.MENDER, spelt)
    return (spelt,) if interpreter else ("/bin/sh", spelt)


def _missing(name: str, directory: str) -> LaunchError:
    everything = (
        os.path.relpath(os.path.join(folder, file), directory)
        for folder, _, files in os.walk(directory)
        for file in files
    )
    found = sorted(islice(everything, 2000), key=lambda path: (path.count("/"), path))
    listed = [*found[:_FILES_LISTED], "and more"] if len(found) > _FILES_LISTED else found
    remedy = f"It holds: {', '.join(listed) or 'nothing'}."
    same_name = [path for path in found if os.path.basename(path) == os.path.basename(name)]
    if nearest := same_name or difflib.get_close_matches(name, found):
        remedy = f"Did you mean {nearest[0]}? {remedy}"
    return LaunchError(f"The entry point {name} is not in {directory}. {remedy}")


def is_package(directory: str) -> bool:
    if os.path.isfile(os.path.join(directory, "setup.py")):
        return True
    if not os.path.isfile(os.path.join(directory, "pyproject.toml")):
        return False
    tables = read_pyproject(directory)
    if tables is None:
        # pip can tell, or say what is wrong with the file.
        return True
    tools = tables.get("tool", {})
    poetry, uv, flit = (tools.get(name, {}) for name in ("poetry", "uv", "flit"))
    if poetry.get("package-mode") is False or uv.get("package") is False:
        return False
    if "project" in tables or "name" in poetry or "metadata" in flit:
        return True
    return "build-system" in tables and os.path.isfile(os.path.join(directory, "setup.cfg"))


def read_pyproject(directory: str) -> dict[str, Any] | None:
    """Reads pyproject.toml.

    None if it is not TOML, or if we run from a bundle on an old Python that lacks tomli.
    """
    try:
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        with open(os.path.join(directory, "pyproject.toml"), encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except (ImportError, OSError, ValueError):
        return None
