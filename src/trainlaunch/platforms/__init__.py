"""The places where a job can run. Only they know SageMaker's keys, files and folders."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms import config_files, driver_files

if TYPE_CHECKING:
    from trainlaunch.model.platform import Platform

log = logging.getLogger("trainlaunch")


def detect(variables: Mapping[str, str]) -> Platform:
    # Not at the top: the hook asks `driver_files` one question, and should not wait for these.
    from trainlaunch.platforms.model_trainer import ModelTrainer
    from trainlaunch.platforms.toolkit import Toolkit

    try:
        files = driver_files.read(config_files.base_directory(variables))
    except LaunchError:
        files = None
    return ModelTrainer(files) if files else Toolkit()


def for_train(variables: Mapping[str, str]) -> Platform:
    """The same for the command ``train``, which says when it leaves a ModelTrainer's job alone."""
    from trainlaunch.platforms.toolkit import Toolkit

    if "SM_SOURCE_DIR" in variables:
        # That job is running, and its own program has called us. Running it again would never end.
        return Toolkit()
    try:
        driver_files.read(config_files.base_directory(variables))
    except LaunchError as error:
        log.warning(
            "Ignoring the channel %s, as AWS's `train` does. %s", driver_files.CHANNEL, error
        )
    return detect(variables)
