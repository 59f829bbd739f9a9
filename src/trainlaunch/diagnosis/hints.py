"""Known mistakes, each with a one-line remedy that follows the cause."""

from __future__ import annotations

import re
from dataclasses import dataclass

from trainlaunch.model.errors import setting_key


@dataclass(frozen=True)
class Situation:
    """What a hint may need to know about the job."""

    gpus: int = 0


@dataclass(frozen=True)
class Hint:
    pattern: str
    remedy: str
    only_without_gpus: bool = False


HINTS = (
    Hint(
        r"^installing .*No module named",
        "A build does not see the image's packages. If the image has that module, set the variable "
        "PIP_NO_BUILD_ISOLATION to 0, which turns this isolation off.",
    ),
    Hint(
        r"[Ii]nstall(ing)? build dependencies|Failed to resolve requirements from .*build",
        "A build fetches its own tools from the index. To use those in the image, set the variable "
        "PIP_NO_BUILD_ISOLATION to 0, which turns this isolation off.",
    ),
    Hint(
        r"Exactly one \.egg-info should have been produced, but found 0|No \.egg-info directory",
        "A setup.py must call setup(). If yours is empty, delete it: requirements.txt is installed "
        "without it.",
    ),
    Hint(
        r"DMLC_NUM_WORKER",
        "A dist_* kvstore needs servers: enable parameter_server in the job's distribution.",
    ),
    Hint(
        r"libcuda\.so|libcudart\.so|[Nn]o CUDA-capable device|no NVIDIA driver|No CUDA GPUs are"
        r"|CUDA driver version is insufficient",
        "This CUDA build found no GPU: use a GPU instance, or the framework's CPU build.",
        only_without_gpus=True,
    ),
    Hint(
        r"Collective ops must be configured at program startup",
        "Create MultiWorkerMirroredStrategy before any other TensorFlow operation.",
    ),
    Hint(
        r"Disallowed task type",
        f"ParameterServerStrategy needs a chief: set {setting_key('tf_layout')} to chief.",
    ),
    Hint(
        r"KeyError: 'SM_CHANNEL_",
        "The job has no channel of that name: give it to fit(), or with --channel NAME=PATH.",
    ),
    Hint(
        r"(?i)address already in use|EADDRINUSE|Could not start gRPC server|bind failed",
        "A port is taken: end the program that holds it, or choose another port.",
    ),
)


def hint_for(text: str, situation: Situation) -> str | None:
    for hint in HINTS:
        if not (hint.only_without_gpus and situation.gpus) and re.search(hint.pattern, text):
            return hint.remedy
    return None
