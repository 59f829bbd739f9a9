"""Fits a child's variables into what the system can pass. Those that do not fit become files."""

from __future__ import annotations

import logging
import os
from typing import Mapping, Sequence

from trainlaunch.model.arguments import LONGEST_STRING, size_of

log = logging.getLogger("trainlaunch")

# For what engines and shells add on the way, and what the script passes to its own children.
_MARGIN = 256 * 1024


class Overflow:
    def __init__(self) -> None:
        self._directory: str | None = None
        self._files: dict[tuple[str, str], str] = {}
        self._refused: set[str] = set()

    def fit(self, variables: Mapping[str, str], argv: Sequence[str] = ()) -> dict[str, str]:
        """A variable NAME that is left out is replaced by NAME_FILE."""
        for name in {name for name in variables if "=" in name} - self._refused:
            self._refused.add(name)
            log.warning("%s is not exported, because its name holds =", name)
        kept = {name: value for name, value in variables.items() if "=" not in name}
        sizes = {name: size_of(f"{name}={value}") for name, value in kept.items()}
        excess = sum(sizes.values()) + sum(map(size_of, argv)) + _MARGIN - os.sysconf("SC_ARG_MAX")
        moved = []
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if sizes[name] >= LONGEST_STRING or (excess > 0 and name.startswith("SM_")):
                excess -= sizes[name] - 200
                key = name, kept.pop(name)
                if key not in self._files:
                    self._files[key] = self._write(key[1])
                    moved.append(name)
                # That name may be another hyperparameter's. This one is in SM_HPS too.
                kept.setdefault(f"{name}_FILE", self._files[key])
        if moved:
            log.warning(
                "Too large for a variable, so in the file that NAME_FILE names instead: %s%s",
                ", ".join(moved[:8]),
                f" and {len(moved) - 8} more" if moved[8:] else "",
            )
        return kept

    def close(self) -> None:
        if self._directory:
            import shutil

            shutil.rmtree(self._directory, ignore_errors=True)

    def _write(self, value: str) -> str:
        import tempfile

        self._directory = self._directory or tempfile.mkdtemp(prefix="trainlaunch-")
        path = os.path.join(self._directory, str(len(self._files)))
        with open(path, "w", encoding="utf-8", errors="replace", newline="") as file:
            file.write(value)
        return path
