"""Copies ``output/intermediate`` to S3 while the job runs.

The launcher holds a ``Sync``. All that needs boto3 runs in a helper process, ``uploader``.
"""

from __future__ import annotations

import logging
import os

from trainlaunch.sync.handle import Sync
from trainlaunch.sync.reports import Target

log = logging.getLogger("trainlaunch")

__all__ = ["Sync", "start_sync"]


def start_sync(
    output_dir: str,
    destination: str,
    job: str | None,
    region: str | None,
    endpoint: str | None = None,
) -> Sync | None:
    """None if the folder exists already: then the platform itself is syncing it."""
    directory = os.path.join(output_dir, "intermediate")
    if os.path.exists(directory):
        return None
    prefix = "/".join(filter(None, (destination.rstrip("/"), job, "output/intermediate")))
    os.makedirs(directory)
    if not destination.startswith("s3://"):
        log.warning("Intermediate output is not uploaded: %s is not an S3 address", destination)
        return None
    return Sync(Target(os.path.abspath(directory), prefix, region, endpoint))
