"""The base of every record."""

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T", bound="Record")


@dataclasses.dataclass(frozen=True)
class Record:
    def replace(self: T, **changes: Any) -> T:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)
