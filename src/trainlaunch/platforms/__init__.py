"""The places where a job can run. Only they know SageMaker's keys, files and folders."""

from __future__ import annotations

from typing import Mapping

from trainlaunch.model.platform import Platform
from trainlaunch.platforms.toolkit import Toolkit


def detect(variables: Mapping[str, str]) -> Platform:
    return Toolkit()
