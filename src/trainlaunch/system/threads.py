"""Runs work beside the caller, in a container whose threads the script may have used up."""

from __future__ import annotations

import threading
from typing import Callable


def run_beside(name: str, work: Callable[[], None]) -> None:
    """In a new thread, or in the caller's if there is none to be had."""
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:
        work()
