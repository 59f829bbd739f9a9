"""Bounds on the submitted code, far above real use. They stop a wrong URI from filling the disk."""

from __future__ import annotations

from trainlaunch.model.errors import LaunchError

MOST_BYTES = 50 * 10**9
MOST_FILES = 250_000


class Budget:
    def __init__(self) -> None:
        self.bytes = self.files = 0

    def spend(self, size: int, files: int = 1) -> None:
        """Call it before writing."""
        self.bytes += size
        self.files += files
        if self.bytes > MOST_BYTES or self.files > MOST_FILES:
            limit = (
                f"{MOST_FILES:,} files" if self.files > MOST_FILES else f"{MOST_BYTES / 1e9:g} GB"
            )
            raise LaunchError(f"it holds more than {limit}. Bring data through a channel")
