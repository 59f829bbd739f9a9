"""Tells ``hook.sh`` whether ``train`` can run this job in place of the SDK's own driver.

Usage: python -m trainlaunch.platforms.takeover. It exits 0 if so, and otherwise says why not.
"""

from __future__ import annotations

import os
import shutil
import sys

from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms import config_files, driver_files
from trainlaunch.system import installation


def _obstacle() -> str | None:
    try:
        if driver_files.read(config_files.base_directory(os.environ)) is None:
            return f"The channel {driver_files.CHANNEL} has no sourcecode.json."
    except LaunchError as error:
        return str(error)
    if installation.is_bundle():
        return None
    command = shutil.which("train")
    return installation.replaced(command) if command else "No `train` is on PATH."


def main() -> int:
    if obstacle := _obstacle():
        print(f"trainlaunch: warning: {obstacle}", file=sys.stderr)
    return 1 if obstacle else 0


if __name__ == "__main__":
    sys.exit(main())
