"""The error that users are meant to read, and the phrases that messages share."""

from __future__ import annotations

import contextlib
import errno
from traceback import walk_tb
from typing import Iterable, Iterator

SETTING_PREFIX = "sagemaker_launcher_"
TEMPORARY_REMEDY = "Set TMPDIR to a writable folder that has room."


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


@contextlib.contextmanager
def using(what: str, remedy: str) -> Iterator[None]:
    """Names what could not be used. The system's error for a full disk, for one, names nothing."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and error.errno != errno.ENOSPC:
            raise
        raise LaunchError(f"Cannot use {what}: {error.strerror or error}. {remedy}") from error


def described(error: OSError) -> str:
    """Words an error of the system's that no ``using`` has met, with its file or else our step."""
    if not error.strerror:
        return str(error)
    if error.filename is not None:
        return f"Cannot use {error.filename}: {error.strerror}."
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    ours = [name for name in modules if name.startswith("trainlaunch.")]
    return f"{error.strerror}, in the launcher's part {ours[-1]}" if ours else error.strerror


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def size_in_words(size: float, *, of: float | None = None) -> str:
    """A number of bytes, such as "1.5 GB", or a part of a whole, such as "1.5 of 16 GB"."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if of and of >= factor:
            return f"{size / factor:.1f} of {round(of / factor, 1):g} {unit}"
        if size >= factor and not of:
            return f"{size / factor:.{1 if size < 10 * factor else 0}f} {unit}"
    return counted(round(size), "byte")
