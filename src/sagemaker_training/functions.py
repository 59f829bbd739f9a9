"""Calls the user's functions."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Mapping, NamedTuple


class _ArgSpec(NamedTuple):
    """A function's parameters."""

    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def getargspec(fn: Callable[..., Any]) -> _ArgSpec:
    spec = inspect.getfullargspec(fn)
    return _ArgSpec(spec.args, spec.varargs, spec.varkw, spec.defaults)


def matching_args(fn: Callable[..., Any], dictionary: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that ``fn`` accepts as keyword arguments."""
    spec = inspect.getfullargspec(fn)
    accepted = {*spec.args, *spec.kwonlyargs}
    return {name: dictionary[name] for name in dictionary if spec.varkw or name in accepted}


def error_wrapper(
    fn: Callable[..., Any], error_class: Callable[..., Exception]
) -> Callable[..., Any]:
    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            raise error_class(error) from error

    return wrapped
