"""Finds the launcher's settings among a job's hyperparameters and variables."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

from trainlaunch.model.errors import SETTING_PREFIX as PREFIX
from trainlaunch.model.errors import LaunchError, suggest
from trainlaunch.model.hyperparameters import decode
from trainlaunch.model.settings import Settings, one_of
from trainlaunch.runners.registry import DISTRIBUTIONS


def load_settings(
    hyperparameters: Mapping[str, Any],
    variables: Mapping[str, str],
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """Raises LaunchError for an unknown name or a bad value."""
    if PREFIX + "secret" in map(str.lower, hyperparameters):
        raise LaunchError(
            f"{PREFIX}secret must not be a hyperparameter. "
            f"Set the variable {PREFIX.upper()}SECRET, or {PREFIX.upper()}SECRET_FILE to hide it "
            "from those who can describe the job."
        )
    parsers = {field.name: field.metadata["parse"] for field in dataclasses.fields(Settings)}
    parsers["distribution"] = one_of(*DISTRIBUTIONS)
    given: dict[str, tuple[str, Any]] = {}
    for key, value in (*variables.items(), *hyperparameters.items()):
        if key.lower().startswith(PREFIX):
            name = key[len(PREFIX) :].lower()
            if name not in parsers:
                raise LaunchError(f"{key} is not a setting. {suggest(name, parsers)}")
            if value != "" and decode(value) not in (None, ""):
                given[name] = key, value
    values = {name: parsers[name](*given[name]) for name in given}
    return Settings(**{**(defaults or {}), **values})
