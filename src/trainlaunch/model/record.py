"""The base of every record, and the way of records into JSON and back.

Reading checks a value against the record's annotations. Those are evaluated, on Python 3.8 too, so
records that travel spell them with ``Optional`` and ``Tuple``.
"""

from __future__ import annotations

import collections.abc
import dataclasses
import enum
import functools
import typing
from typing import Any, Mapping, TypeVar

T = TypeVar("T", bound="Record")

# Most values are of these, so they are tried first.
_PLAIN = frozenset({str, int, float, bool})


@dataclasses.dataclass(frozen=True)
class Record:
    """A frozen dataclass. A subclass that adds no field needs no decorator."""

    def replace(self: T, **changes: Any) -> T:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)


def to_json(value: Any) -> Any:
    """Each record becomes an object, with its class's name under ``type``."""
    if type(value) in _PLAIN:
        return value
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        fields = {name: to_json(getattr(value, name)) for name in _field_types(kind)}
        return {"type": kind.__name__, **fields}
    if isinstance(value, enum.Enum):
        return value.value
    return list(map(to_json, value)) if isinstance(value, (list, tuple)) else value


def from_json(kind: Any, value: Any, *, has_types: bool = True) -> Any:
    """Raises ValueError unless the value is of that kind, which may be a union of records.

    Without ``has_types``, objects need not name their classes, and may lack a field whose
    metadata says that it is ``optional``.
    """
    if type(value) is kind and kind in _PLAIN:
        return value
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        if value is None and type(None) in parameters:
            return None
        name = value.get("type") if isinstance(value, dict) else None
        chosen = next((p for p in parameters if p.__name__ == name), parameters[0])
        return from_json(chosen, value, has_types=has_types)
    if origin is tuple and isinstance(value, list):
        return tuple(from_json(parameters[0], item, has_types=has_types) for item in value)
    if origin is collections.abc.Mapping and isinstance(value, dict):
        # Its values are plain, and there may be millions. One of each type stands for the rest.
        for item in dict(zip(map(type, value.values()), value.values())).values():
            from_json(parameters[1], item)
        return value
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        if not has_types or value.get("type") == kind.__name__:
            return kind(**_fields(kind, value, has_types))
    elif isinstance(kind, enum.EnumMeta) and type(value) in (int, str):
        return kind(value)
    elif type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{value!r:.60} is no {getattr(origin or kind, '__name__', 'list')}")


def _fields(kind: Any, value: Mapping[str, Any], has_types: bool) -> dict[str, Any]:
    fields = {}
    for name, field_type in _field_types(kind).items():
        if name not in value:
            if not has_types and kind.__dataclass_fields__[name].metadata.get("optional"):
                continue
            raise ValueError(f"{name} is missing")
        try:
            fields[name] = from_json(field_type, value[name], has_types=has_types)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return fields


@functools.lru_cache(maxsize=None)
def _field_types(kind: Any) -> Mapping[str, Any]:
    hints = typing.get_type_hints(kind)
    # What takes no part in comparisons is this host's own, and does not travel.
    return {field.name: hints[field.name] for field in dataclasses.fields(kind) if field.compare}
