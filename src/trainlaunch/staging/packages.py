"""Tells code that can be installed from code that merely has a pyproject.toml."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any


def is_package(directory: str) -> bool:
    if Path(directory, "setup.py").is_file():
        return True
    if not Path(directory, "pyproject.toml").is_file():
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
    return "build-system" in tables and Path(directory, "setup.cfg").is_file()


def read_pyproject(directory: str) -> dict[str, Any] | None:
    """None if it is not TOML, or if we run from a bundle on an old Python that lacks tomli."""
    try:
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        return tomllib.loads(Path(directory, "pyproject.toml").read_text("utf-8-sig"))
    except (ImportError, OSError, ValueError):
        return None
