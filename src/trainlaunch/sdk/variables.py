"""The variables that carry the settings to a job, and make its image start the bundle."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, Mapping

from trainlaunch.model.errors import SETTING_PREFIX, LaunchError, setting_key, suggest
from trainlaunch.model.settings import Settings
from trainlaunch.platforms.sagemaker.config_files import USUAL_BASE_DIR
from trainlaunch.platforms.sagemaker.takeover import BUNDLE_CHANNEL
from trainlaunch.platforms.sagemaker.toolkit import KEYS, load_settings

_CHANNEL = f"{USUAL_BASE_DIR}/input/data/{BUNDLE_CHANNEL}"
_HOOK, _SITE = f"{_CHANNEL}/hook.sh", f"{_CHANNEL}/bundle.zip/site"
# The service's limits.
_MOST_VARIABLES, _LONGEST_VALUE = 100, 512


def for_job(
    own: Mapping[str, Any], hyperparameters: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The job's own variables, with ours.

    Settings travel as variables, so that no script is given one as an argument.
    """
    variables = _with_settings(own, settings)
    for key in hyperparameters:
        if str(key).lower() in map(setting_key, settings):
            raise LaunchError(
                f"The hyperparameter {key} would win over the setting given to attach. Remove one."
            )
    load_settings(_known_now(hyperparameters), _known_now(variables))
    variables.update(_ways_in(own))
    if len(variables) > _MOST_VARIABLES:
        raise LaunchError(
            f"With trainlaunch's, the job would have {len(variables)} variables, and SageMaker "
            f"allows {_MOST_VARIABLES}. Remove some."
        )
    for name, value in variables.items():
        if value is not own.get(name) and isinstance(value, str) and len(value) > _LONGEST_VALUE:
            raise LaunchError(
                f"{name} would have {len(value)} characters, and SageMaker allows "
                f"{_LONGEST_VALUE} in a variable. Shorten it."
            )
    return variables


def _with_settings(own: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(Settings)]
    for name in settings:
        if name == "processes_per_host":
            raise LaunchError(f"{name} is not a setting. Give the hyperparameter {KEYS[name]}.")
        if name not in names:
            raise LaunchError(f"{name} is not a setting. {suggest(name, names)}")
    replaced = set(map(setting_key, settings))
    variables = {name: value for name, value in own.items() if name.lower() not in replaced}
    for name, value in settings.items():
        if value is not None:
            variables[setting_key(name).upper()] = _encoded(name, value)
    return variables


def _encoded(name: str, value: Any) -> Any:
    if _is_pipeline_variable(value):
        return value.to_string()
    if isinstance(value, (str, os.PathLike)):
        # The job's system is Linux, whatever this one is.
        return value if isinstance(value, str) else os.fspath(value).replace(os.sep, "/")
    try:
        return json.dumps(value)
    except TypeError:
        raise LaunchError(
            f"{name} is {value!r}. Give a number, a string, a list, True or False."
        ) from None


def _known_now(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among them. A pipeline's variable has no value yet, so only its name counts."""
    return {
        name: "" if _is_pipeline_variable(value) else value
        for name, value in values.items()
        if str(name).lower().startswith(SETTING_PREFIX)
    }


def _is_pipeline_variable(value: object) -> bool:
    return any(kind.__name__ == "PipelineVariable" for kind in type(value).__mro__)


def _ways_in(own: Mapping[str, Any]) -> dict[str, Any]:
    """The variables that make an image start the bundle.

    Only variables and channels survive tuning, which has no field for an entry point.
    """
    path = own.get("PYTHONPATH", "")
    if not isinstance(path, str):
        raise LaunchError("attach must add to PYTHONPATH. Make it a string, not a parameter.")
    others = [entry for entry in path.split(":") if entry != _SITE] if path else []
    ways = {"BASH_ENV": _HOOK, "PYTHONPATH": ":".join([_SITE, *others])}
    if own.get("BASH_ENV", _HOOK) != _HOOK:
        ways["TRAINLAUNCH_BASH_ENV"] = own["BASH_ENV"]
    return ways
