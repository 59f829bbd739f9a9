"""The error that users are meant to read, and the phrases that messages share."""

from __future__ import annotations

from typing import Iterable

SETTING_PREFIX = "sagemaker_launcher_"


class LaunchError(Exception):
    """The job cannot run. The message names what is wrong and the remedy."""


def suggest(given: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them when none is near."""
    import difflib

    names = sorted(valid)
    nearest = difflib.get_close_matches(given, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(names)}."


def setting_key(name: str) -> str:
    """The name under which the user gives one of the launcher's settings."""
    return SETTING_PREFIX + name


def missing_program(program: str, package: str) -> LaunchError:
    remedy = f"Add this line to the Dockerfile: {apt_line(package)}"
    return LaunchError(f"{program} is not on PATH. {remedy}")


def apt_line(packages: str) -> str:
    return f"RUN apt-get update && apt-get install -y {packages}"


def pip_line(packages: str) -> str:
    return f"RUN pip install {packages}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def size_in_words(size: float, *, of: float | None = None) -> str:
    """A number of bytes, such as "1.5 GB", or a part of a whole, such as "1.5 of 16 GB"."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if of and of >= factor:
            return f"{size / factor:.1f} of {round(of / factor, 1):g} {unit}"
        if size >= factor and not of:
            return f"{size / factor:.{1 if size < 10 * factor else 0}f} {unit}"
    return counted(round(size), "byte")
