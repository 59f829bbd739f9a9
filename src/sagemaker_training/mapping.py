"""Dictionaries as arguments and variables."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from trainlaunch.model import hyperparameters as _hyperparameters
from trainlaunch.platforms.sagemaker import arguments as _arguments


class SplitResultSpec(NamedTuple):
    """The two parts of a dictionary."""

    included: dict[str, Any]
    excluded: dict[str, Any]


def to_cmd_args(mapping: Mapping[str, Any]) -> list[str]:
    return _arguments.to_arguments(mapping)


def to_env_vars(mapping: Mapping[str, Any]) -> dict[str, str]:
    encode = _hyperparameters.to_variable
    return {name and f"SM_{name.upper()}": encode(value) for name, value in mapping.items()}


def split_by_criteria(
    dictionary: Mapping[str, Any], keys: Iterable[str] | None = None, prefix: str | None = None
) -> SplitResultSpec:
    named, split = set(keys or ()), SplitResultSpec({}, {})
    for name, value in dictionary.items():
        matches = name in named or (prefix and name.startswith(prefix))
        (split.included if matches else split.excluded)[name] = value
    return split


class _NoSuchAttribute(KeyError, AttributeError):
    """A mapping raises KeyError, but callers of the original catch AttributeError."""


class _NotAName(KeyError, TypeError):
    """A mapping raises KeyError, but callers of the original catch TypeError."""


class MappingMixin(Mapping[str, Any]):
    """A read-only mapping of the class's properties."""

    def properties(self) -> list[str]:
        return [name for name in dir(type(self)) if self._is_property(name)]

    def _is_property(self, name: object) -> bool:
        return isinstance(getattr(type(self), str(name), None), property)

    def __getitem__(self, k: str) -> Any:
        if not isinstance(k, str):
            raise _NotAName(k)
        if not hasattr(type(self), k):
            raise _NoSuchAttribute(k)
        if not self._is_property(k):
            raise KeyError(k)
        return getattr(self, k)

    def __iter__(self) -> Iterator[str]:
        return iter(self.properties())

    def __len__(self) -> int:
        return len(self.properties())

    def __str__(self) -> str:
        return str(dict(self))
