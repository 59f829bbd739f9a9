"""The logger that containers write to."""

from __future__ import annotations

import logging
import shlex
from typing import Mapping, Sequence

from trainlaunch.diagnosis.masking import Masker as _Masker


def get_logger() -> logging.Logger:
    return logging.getLogger("sagemaker-training-toolkit")


def configure_logger(
    level: int, log_format: str = "%(asctime)s %(name)-12s %(levelname)-8s %(message)s"
) -> None:
    logging.basicConfig(format=log_format, level=level)


def log_script_invocation(
    cmd: Sequence[str], env_vars: Mapping[str, str], logger: logging.Logger | None = None
) -> None:
    (logger or get_logger()).info("Running %s", _Masker(env_vars)(shlex.join(cmd)))
