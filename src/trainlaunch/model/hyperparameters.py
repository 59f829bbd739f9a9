"""Decodes the values that users give, and checks that they can be passed to a program."""

from __future__ import annotations

import json
import re
from typing import Any, Iterable

from trainlaunch.model.errors import LaunchError

#: Linux refuses to start a program if any one argument or variable is this long.
LONGEST_STRING = 128 * 1024


def decode(value: Any) -> Any:
    """JSON-decode once. What is not JSON stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def as_typed(raw: Any) -> Any:
    """The decoded value, except that a bare number keeps its spelling: 3.10 is not 3.1."""
    value = decode(raw)
    return raw if type(value) in (int, float) else value


def to_variable(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), sort_keys=True, default=dict)


def unwrap(value: Any) -> Any:
    """Decode through every layer of JSON quoting that the SDKs and the tuner have added."""
    while isinstance(value, str):
        decoded = decode(value)
        if decoded == value:
            break
        value = decoded
    return value


def to_switch(name: str, value: Any) -> bool:
    text = str(unwrap(value)).strip().strip("'").lower()
    if text in ("true", "1", "yes", "on"):
        return True
    if text in ("false", "0", "no", "off", "", "none"):
        return False
    raise LaunchError(f"{name} is {value!r}. Set it to true or false.")


def to_integer(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    number = unwrap(value)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if type(number) is int and lowest <= number and (highest is None or number <= highest):
        return number
    span = f"from {lowest} to {highest}" if highest else f"of {lowest} or more"
    raise LaunchError(f"{name} is {value!r}. Set it to a whole number {span}.")


def size_of(text: str) -> int:
    """The room that a text takes in a new process: its bytes, a NUL and a pointer."""
    return (len(text) if text.isascii() else len(text.encode(errors="replace"))) + 9


def unpassable(text: str) -> str | None:
    """Says why a text cannot be passed, if it cannot."""
    if "\0" in text or (not text.isascii() and re.search("[\ud800-\udc7f\udd00-\udfff]", text)):
        return "it holds a NUL or an invalid character"
    return "it is longer than 128 KiB" if size_of(text) >= LONGEST_STRING else None


def named_values(option: str, texts: Iterable[str], form: str) -> list[tuple[str, str]]:
    """Splits each NAME=VALUE of a repeated option. ``form`` describes a right one."""
    pairs = []
    for text in texts:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise LaunchError(f"{option} {text} must be {form}.")
        pairs.append((name, value))
    return pairs
