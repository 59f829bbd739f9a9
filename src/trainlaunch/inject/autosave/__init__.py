"""The setting ``autosave``: has an untouched script's Trainer save on a stop, and resume by itself.

``site/sitecustomize.py`` calls ``patch`` when a Python has imported a Trainer. ``training.py`` is
what the two frameworks share, and ``records.py`` tells the trainings of one job apart. Each
framework's file uses its private methods, and so is applied only to the versions that it names.
"""

from __future__ import annotations

import re
import sys
from types import ModuleType

from . import huggingface, lightning
from .training import say


def patch(module: ModuleType) -> None:
    """Takes the module that defines a Trainer."""
    package = module.__name__.rpartition(".trainer.")[0] or "transformers"
    adapter = huggingface if package == "transformers" else lightning
    version = str(getattr(sys.modules[package.partition(".")[0]], "__version__", "unknown"))
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if adapter.OLDEST <= numbers <= adapter.NEWEST:
        adapter.patch(module.Trainer, package)
    else:
        known = " to ".join("{}.{}".format(*one) for one in (adapter.OLDEST, adapter.NEWEST))
        say(f"autosave is OFF: it knows {package} {known}, and this is {version}")
