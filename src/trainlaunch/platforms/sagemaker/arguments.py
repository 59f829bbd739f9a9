"""Turns hyperparameters into the script's arguments, in each ``arg_style``."""

from __future__ import annotations

import ast
import json
import os
import re
import shlex
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.hyperparameters import size_of, unpassable

if TYPE_CHECKING:
    from trainlaunch.model.settings import Settings


def for_script(values: Mapping[str, Any], settings: Settings) -> list[str]:
    """The hyperparameters as the settings ask for them, and then the setting ``args``."""
    passed = as_passed(values, settings)
    check_passable(passed, settings.arg_style)
    return [*to_arguments(passed, settings.arg_style), *settings.args]


def as_passed(values: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """The hyperparameters that are not dropped, in order, by the names that the script knows."""
    spell = _hyphenated if settings.arg_hyphens else str
    names: dict[str, str] = {}
    for name in (name for name in values if name not in settings.drop_args):
        if (other := names.setdefault(spell(name), name)) != name:
            raise LaunchError(
                f"With {setting_key('arg_hyphens')}, the hyperparameters {other} and {name} "
                "are the same argument. Remove one."
            )
    return {spelling: values[name] for spelling, name in names.items()}


def _hyphenated(name: str) -> str:
    """Spells a name with hyphens.

    Leading underscores stay, or they would run into the option's own dashes.
    """
    rest = name.lstrip("_")
    return name[: len(name) - len(rest)] + rest.replace("_", "-")


def to_arguments(values: Mapping[str, Any], style: str = "pairs") -> list[str]:
    return [word for name in sorted(values) for word in STYLES[style](name, values[name])]


def check_passable(values: Mapping[str, Any], style: str) -> None:
    # The rest is for the variables.
    room, sizes = os.sysconf("SC_ARG_MAX") * 3 // 4, {}
    for name, value in values.items():
        words = STYLES[style](name, value)
        if problem := next(filter(None, map(unpassable, words)), None):
            text = f"The hyperparameter {name} cannot be an argument: {problem}"
            raise LaunchError(f"{text}. Encode it.") if "NUL" in problem else _cannot_pass(text)
        sizes[name] = sum(map(size_of, words))
    if sum(sizes.values()) > room:
        raise _cannot_pass(
            f"The hyperparameters take {sum(sizes.values()):,} bytes as arguments, and this "
            f"system allows {room:,}. The largest is {max(sizes, key=sizes.__getitem__)}"
        )


def _cannot_pass(problem: str) -> LaunchError:
    return LaunchError(
        f"{problem}. Set {setting_key('arg_style')} to none, and read the hyperparameters "
        "from SM_HPS or the file that SM_HPS_FILE names."
    )


def _option(name: str) -> str:
    return "-" * min(len(name), 2) + name


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{key}={value[key]}" for key in sorted(value))
    return "" if value is None else value.decode() if isinstance(value, bytes) else str(value)


def _pairs(name: str, value: Any) -> list[str]:
    return [_option(name), _text(value)]


def _equals(name: str, value: Any) -> list[str]:
    option, text = _pairs(name, value)
    return [f"{option}={text}"]


def _flags(name: str, value: Any) -> list[str]:
    value = _from_python(value)
    if value is True:
        return [_option(name)]
    if value is False or value is None or value == []:
        return []
    return [_option(name), *map(_text, value if isinstance(value, list) else [value])]


def _from_python(value: Any) -> Any:
    """The generic estimator and the tuner send values as Python prints them."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if not re.fullmatch(r"None|\[.*\]|\{.*\}", value):
        return value
    try:
        decoded = ast.literal_eval(value)
        return json.loads(json.dumps(decoded)) if str(decoded) == value else value
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value


def _json(name: str, value: Any) -> list[str]:
    return [_option(name), value if isinstance(value, str) else json.dumps(value)]


def _hydra(name: str, value: Any) -> list[str]:
    value = _from_python(value)
    # A string here may be a number as typed, which must stay bare.
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./:+@-]+", value, re.ASCII)
    return [f"{name}={value if is_plain else _hydra_value(value)}"]


def _hydra_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_hydra_value(value[key])}" for key in value) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_hydra_value, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    # Hydra reads backslashes as escapes only where a quote follows them.
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + (m[2] and "\\'"), value)
    return f"'{escaped}'"


def _split(name: str, value: Any) -> list[str]:
    try:
        return [_option(name), *shlex.split(_text(value))]
    except ValueError as error:
        raise LaunchError(
            f"The hyperparameter {name} cannot be split into words: {error}. Correct its quotes."
        ) from None


STYLES: Mapping[str, Callable[[str, Any], Sequence[str]]] = {
    "pairs": _pairs,
    "equals": _equals,
    "flags": _flags,
    "json": _json,
    "hydra": _hydra,
    "split": _split,
    "none": lambda name, value: (),
}
