"""Gets a job's description from SageMaker or from a file, in the form that the API gives it.

A file is checked against botocore's own model of the API, so that a slip in it is never passed
over in silence.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import re
from typing import Any, Sequence

import boto3
import botocore.session
from botocore.exceptions import BotoCoreError, ClientError

from trainlaunch.model.errors import LaunchError, suggest
from trainlaunch.model.hyperparameters import to_integer, to_switch

log = logging.getLogger("trainlaunch")

_LARGEST_FILE = 16 << 20
_NAME_OR_ARN = r"(?:arn:[\w-]+:sagemaker:([\w-]+):\d+:training-job/)?([A-Za-z0-9][A-Za-z0-9-]*)"
# The fields whose content a replay reads.
_CHECKED = (
    "AlgorithmSpecification",
    "CheckpointConfig",
    "EnableNetworkIsolation",
    "Environment",
    "FailureReason",
    "HyperParameters",
    "InputDataConfig",
    "ResourceConfig",
    "TrainingJobArn",
    "TrainingJobName",
)
# These grow faster than botocore is upgraded.
_OPEN_CHOICES = ("TrainingInstanceType", "FileSystemType")
_HOW_TO_SAVE = "Save a job with: aws sagemaker describe-training-job --training-job-name NAME"


def load(given: str) -> dict[str, Any]:
    """Takes a file's path, or a job's name or ARN."""
    if not os.path.isfile(given) and (described := describe(given)):
        return described
    try:
        return _checked(_parse(given))
    except LaunchError as error:
        raise LaunchError(f"Cannot replay {given}: {error}") from None


def describe(given: str) -> dict[str, Any] | None:
    """Asks SageMaker. None if ``given`` cannot be a job's name or ARN."""
    if not (named := re.fullmatch(_NAME_OR_ARN, given)):
        return None
    region, name = named.groups()
    try:
        client = boto3.client("sagemaker", region or os.environ.get("AWS_REGION") or None)
        return dict(client.describe_training_job(TrainingJobName=name))
    except (BotoCoreError, ClientError) as error:
        raise LaunchError(
            f"{name} is no file here, and SageMaker did not describe a job of that name: "
            f"{str(error).rstrip('.')}. Check the name, AWS_REGION and your credentials."
        ) from error


class _Number(float):
    """Remembers its spelling, because the hyperparameter 3.10 is not 3.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _parse(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise LaunchError(f"{error.strerror}. Give a job's name, or its JSON file.") from None
    if len(data) > _LARGEST_FILE:
        raise LaunchError(f"it is larger than 16 MiB, so it is no job. {_HOW_TO_SAVE}")
    if not data.strip():
        raise LaunchError(f"it is empty. {_HOW_TO_SAVE}")
    try:
        # Given bytes, json copes with UTF-16 and with byte order marks.
        return json.loads(data, parse_float=_Number, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        if re.match(rb"\s*\{\s*'", data):
            raise LaunchError(
                "it is a Python dict, not JSON. Save it with json.dump(job, file, default=str)."
            ) from None
        raise LaunchError(f"it is not valid JSON: {error}. {_HOW_TO_SAVE}") from None


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise LaunchError(f"it gives {key} twice, with different values. Remove one.")
        found[key] = value
    return found


def _checked(content: Any) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise LaunchError(f"it holds no JSON object. {_HOW_TO_SAVE}")
    keys = set(map(_plain, content))
    if keys & {"trainingjobdefinition", "trainingjobdefinitions"}:
        raise LaunchError("it is a tuning job. Give one of its training jobs.")
    if not keys & {"algorithmspecification", "resourceconfig"}:
        held = ", ".join(list(content)[:5]) or "nothing"
        raise LaunchError(
            f"it is no training job. It holds {held}, but no AlgorithmSpecification or "
            f"ResourceConfig. {_HOW_TO_SAVE}"
        )
    shapes = _api_fields()
    fields = _fields(content, [*shapes, "ResponseMetadata"], "")
    return {
        name: _conformed(value, shapes[name], name) if name in _CHECKED else value
        for name, value in fields.items()
    }


@functools.lru_cache(maxsize=None)
def _api_fields() -> dict[str, Any]:
    api = botocore.session.get_session().get_service_model("sagemaker")
    return {
        **api.operation_model("DescribeTrainingJob").output_shape.members,
        **api.operation_model("CreateTrainingJob").input_shape.members,
    }


def _plain(name: str) -> str:
    """A key without its case and underscores.

    Version 3 of the SDK spells the API's names in snake case.
    """
    return name.strip().replace("_", "").lower()


def _fields(content: dict[str, Any], known: Sequence[str], path: str) -> dict[str, Any]:
    """An object's fields under the API's own names, without those that are null."""
    names, fields = {_plain(name): name for name in known}, []
    for key, value in content.items():
        if _plain(key) not in names:
            advice = suggest(key, known)
            advice = f" {advice}" if advice.endswith("?") else ""
            log.warning("The job's field %s%s is unknown, and is ignored.%s", path, key, advice)
        elif value is not None:
            fields.append((names[_plain(key)], value))
    return _without_repeats(fields)


def _conformed(value: Any, shape: Any, path: str) -> Any:
    kind = shape.type_name
    if kind == "structure" and isinstance(value, dict):
        fields = _fields(value, list(shape.members), f"{path}.")
        return {n: _conformed(v, shape.members[n], f"{path}.{n}") for n, v in fields.items()}
    if kind == "list" and isinstance(value, list):
        return [_conformed(v, shape.member, f"{path}[{n}]") for n, v in enumerate(value)]
    if kind == "map" and isinstance(value, dict):
        # A hyperparameter can be null. A variable cannot.
        unset = [name for name in value if value[name] is None and path == "Environment"]
        return {
            name: _as_text(entry, f"{path}.{name}")
            for name, entry in value.items()
            if name not in unset
        }
    if kind in ("integer", "long"):
        return to_integer(path, value, -(1 << 63) if kind == "long" else 0)
    if kind == "boolean":
        return to_switch(path, value)
    if kind == "string" and isinstance(value, str):
        return _choice(value, shape, path)
    if kind not in ("structure", "list", "map", "string"):
        return value
    wanted = {"list": "a list", "string": "a string"}.get(kind, "an object")
    raise LaunchError(f"{path} must be {wanted}, but it is {json.dumps(value)[:60]}.")


def _choice(text: str, shape: Any, path: str) -> str:
    if not shape.enum or shape.name in _OPEN_CHOICES:
        return text
    choices = {str(choice).lower(): str(choice) for choice in shape.enum}
    if text.strip().lower() not in choices:
        raise LaunchError(f"{path} is {text!r}. {suggest(text, shape.enum)}")
    return choices[text.strip().lower()]


def _as_text(value: Any, path: str) -> str:
    """Turns values into text. The API takes only strings, but people leave the quotes out."""
    if isinstance(value, dict) and list(value) in (["Get"], ["Std:Join"]):
        raise LaunchError(f"{path} is a pipeline's variable. Give a job that the pipeline has run.")
    if isinstance(value, _Number):
        return value.spelling
    return value if isinstance(value, str) else json.dumps(value)
