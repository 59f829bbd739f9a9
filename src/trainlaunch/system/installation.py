"""How trainlaunch is installed, and whether one of AWS's toolkits is in its way.

sagemaker-training also owns ``train`` and ``sagemaker_training``, and sagemaker-containers owns
``train``. The one that pip has installed last wins.
"""

from __future__ import annotations

import os
import re
import sys

import trainlaunch

#: An empty file in the package, if it came with the job and was never installed.
BUNDLE_MARKER = "BUNDLE"

_PACKAGE = os.path.dirname(trainlaunch.__file__)
_REINSTALL = "pip install --force-reinstall --no-deps <the trainlaunch wheel or folder>"
_REMEDY = f"Run: pip uninstall -y sagemaker-training && {_REINSTALL}"
_OWNERS = {
    "sagemaker-training": rb"sagemaker_training\.cli|'sagemaker-training",
    "sagemaker-containers": rb"sagemaker_containers\.cli|'sagemaker-containers",
    "trainlaunch": rb"trainlaunch",
}


def is_bundle() -> bool:
    """A bundle has no ``sagemaker_training``: that name is the image's own."""
    # The loader can also look into an archive.
    loader = trainlaunch.__spec__.loader
    try:
        loader.get_data(os.path.join(_PACKAGE, BUNDLE_MARKER))  # type: ignore[union-attr]
    except OSError:
        return False
    return True


def problem() -> str | None:
    if is_bundle():
        return None
    site = os.path.dirname(_PACKAGE)
    if any(name.lower().startswith("sagemaker_training-") for name in os.listdir(site)):
        return f"sagemaker-training and trainlaunch are installed over each other. {_REMEDY}"
    if not os.path.exists(os.path.join(site, "sagemaker_training", "__init__.py")):
        return f"Uninstalling sagemaker-training has removed some of trainlaunch's files. {_REMEDY}"
    return None


def owner_of(command: str) -> str | None:
    """The package for which pip has written a ``train``, if it is one that we know."""
    try:
        with open(command, "rb") as file:
            # The first line is the interpreter's path, which may hold any word.
            text = file.read(4096).partition(b"\n")[2]
    except OSError:
        return None
    return next((name for name, pattern in _OWNERS.items() if re.search(pattern, text)), None)


def replaced(command: str) -> str | None:
    """Says so, with the remedy, if this ``train`` is one of AWS's."""
    owner = owner_of(command)
    if owner in (None, "trainlaunch"):
        return None
    return problem() or f"{command} belongs to {owner}. Run: {_REINSTALL}"


def warn_if_replaced() -> None:
    """trainlaunch-watch.pth calls this in any program named ``train``, which may not be ours."""
    if found := replaced(sys.argv[0]):
        print(f"trainlaunch: warning: This is AWS's `train`. {found}", file=sys.stderr)
