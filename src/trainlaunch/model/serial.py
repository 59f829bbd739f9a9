"""Records as JSON values, and back, checked against the records' annotations.

Those are evaluated, on Python 3.8 too, so such records spell them with ``Optional`` and ``Tuple``.
"""

from __future__ import annotations

import dataclasses
import functools
import typing
from typing import Any, Mapping


def to_json(value: Any) -> Any:
    """Each record becomes an object, with its class's name under ``type``."""
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        fields = {name: to_json(getattr(value, name)) for name in _field_types(kind)}
        return {"type": kind.__name__, **fields}
    return list(map(to_json, value)) if isinstance(value, (list, tuple)) else value


def from_json(kind: Any, value: Any) -> Any:
    """Raises ValueError unless the value is of that kind, which may be a union of records."""
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        if value is None and type(None) in parameters:
            return None
        name = value.get("type") if isinstance(value, dict) else None
        return from_json(next((p for p in parameters if p.__name__ == name), parameters[0]), value)
    if origin is tuple and isinstance(value, list):
        return tuple(from_json(parameters[0], item) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        types = _field_types(kind)
        if value.get("type") == kind.__name__ and value.keys() >= types.keys():
            return kind(**{name: from_json(types[name], value[name]) for name in types})
    elif type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{value!r:.60} is no {getattr(kind, '__name__', 'list')}")


@functools.lru_cache(maxsize=None)
def _field_types(kind: Any) -> Mapping[str, Any]:
    hints = typing.get_type_hints(kind)
    # What takes no part in comparisons is this host's own, and does not travel.
    return {field.name: hints[field.name] for field in dataclasses.fields(kind) if field.compare}
