"""The variables that carry the settings to a job, and the way in which it starts the bundle."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, Mapping, Sequence

from trainlaunch.model.errors import SETTING_PREFIX, LaunchError, setting_key, suggest
from trainlaunch.model.settings import Settings
from trainlaunch.platforms.sagemaker.config_files import USUAL_BASE_DIR
from trainlaunch.platforms.sagemaker.takeover import BUNDLE_CHANNEL, OWN_INTERFACES_VARIABLE
from trainlaunch.platforms.sagemaker.toolkit import KEYS, load_settings

_CHANNEL = f"{USUAL_BASE_DIR}/input/data/{BUNDLE_CHANNEL}"
_HOOK, _SITE = f"{_CHANNEL}/hook.sh", f"{_CHANNEL}/bundle.zip/site"
# The service's limits.
_MOST_VARIABLES, _MOST_UNDER_TUNING, _LONGEST_VALUE = 100, 48, 512


def with_settings(
    own: Mapping[str, Any], hyperparameters: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The job's own variables, and one for each setting that is not None.

    Settings travel as variables, so that no script is given one as an argument.
    """
    names = [field.name for field in dataclasses.fields(Settings)]
    for name in settings:
        if name == "processes_per_host":
            raise LaunchError(f"{name} is not a setting. Give the hyperparameter {KEYS[name]}.")
        if name not in names:
            raise LaunchError(f"{name} is not a setting. {suggest(name, names)}")
    given = {
        setting_key(n): _encoded(n, value) for n, value in settings.items() if value is not None
    }
    for key in hyperparameters:
        if str(key).lower() in given:
            raise LaunchError(
                f"The hyperparameter {key} would win over the setting given to attach. Remove one."
            )
    variables = {name: value for name, value in own.items() if name.lower() not in given}
    variables.update({key.upper(): value for key, value in given.items()})
    settings_in(hyperparameters, variables)
    check_limits(variables, own)
    return variables


def settings_in(hyperparameters: Mapping[str, Any], variables: Mapping[str, Any]) -> Settings:
    """Checks and gives the job's settings, as far as they are known before it runs."""
    return load_settings(_known_now(hyperparameters), _known_now(variables))


def with_way_in(
    own: Mapping[str, Any], entry_point: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """The variables and the entry point that make the image start the bundle.

    A job's variable replaces the image's of that name, so an entry point is the better way. But
    only where the SDK has one: the image's own must run, and a tuning job has no field for one.
    """
    variables = dict(own)
    if "NCCL_SOCKET_IFNAME" in own:
        variables[OWN_INTERFACES_VARIABLE] = "1"
    if entry_point:
        return variables, ["/bin/sh", f"{_CHANNEL}/start.sh", *entry_point]
    path = own.get("PYTHONPATH", "")
    if not isinstance(path, str):
        raise LaunchError("attach must add to PYTHONPATH. Make it a string, not a parameter.")
    others = [entry for entry in path.split(":") if entry != _SITE] if path else []
    variables.update(BASH_ENV=_HOOK, PYTHONPATH=":".join([_SITE, *others]))
    if own.get("BASH_ENV", _HOOK) != _HOOK:
        variables["TRAINLAUNCH_BASH_ENV"] = own["BASH_ENV"]
    return variables, []


def check_limits(
    variables: Mapping[str, Any], own: Mapping[str, Any], *, is_tuning: bool = False
) -> None:
    """Raises LaunchError if the service would refuse what we have added to the job's own."""
    most = _MOST_UNDER_TUNING if is_tuning else _MOST_VARIABLES
    if len(variables) > most:
        raise LaunchError(
            f"With trainlaunch's, the job would have {len(variables)} variables, and SageMaker "
            f"allows {most}{' in a tuning job' if is_tuning else ''}. Remove some."
        )
    for name, value in variables.items():
        if value is not own.get(name) and isinstance(value, str) and len(value) > _LONGEST_VALUE:
            raise LaunchError(
                f"{name} would have {len(value)} characters, and SageMaker allows "
                f"{_LONGEST_VALUE} in a variable. Shorten it."
            )


def _encoded(name: str, value: Any) -> Any:
    if _is_pipeline_variable(value):
        return value.to_string()
    if isinstance(value, (str, os.PathLike)):
        # The job's system is Linux, whatever this one is.
        return value if isinstance(value, str) else os.fspath(value).replace(os.sep, "/")
    try:
        # As NumPy's numbers do, some objects give a plain value on request.
        return json.dumps(value, default=lambda other: other.item())
    except (AttributeError, TypeError, ValueError):
        raise LaunchError(
            f"{name} is {value!r}. Give a number, a string, a list of those, True or False. "
            "A pipeline's parameter can only be the whole value."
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
