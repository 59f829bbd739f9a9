"""Detects AWS's sagemaker-training beside us. Both own ``train`` and ``sagemaker_training``."""

from __future__ import annotations

import os
import sys

import trainlaunch

_REMEDY = (
    "Run: pip uninstall -y sagemaker-training && "
    "pip install --force-reinstall --no-deps <the trainlaunch wheel or folder>"
)


def problem() -> str | None:
    site = os.path.dirname(os.path.dirname(trainlaunch.__file__))
    if any(name.lower().startswith("sagemaker_training-") for name in os.listdir(site)):
        return f"sagemaker-training and trainlaunch are installed over each other. {_REMEDY}"
    if not os.path.exists(os.path.join(site, "sagemaker_training", "__init__.py")):
        return f"Uninstalling sagemaker-training has removed some of trainlaunch's files. {_REMEDY}"
    return None


def warn_if_replaced() -> None:
    """trainlaunch-watch.pth calls this in any program named ``train``, which may not be ours."""
    if (found := problem()) and os.path.isfile(sys.argv[0]):
        with open(sys.argv[0], "rb") as script:
            if b"sagemaker_training" in script.read(4096):
                print(f"trainlaunch: warning: This is AWS's `train`. {found}", file=sys.stderr)
