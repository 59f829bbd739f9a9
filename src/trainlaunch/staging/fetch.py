"""Brings the code into the code directory, whole or not at all.

A job runs this as a helper process, which takes boto3's memory with it.

Usage: fetch SOURCE DIRECTORY REGION
"""

from __future__ import annotations

import os
import shutil
import sys

from trainlaunch.inject.control import explain_step
from trainlaunch.model.errors import LaunchError
from trainlaunch.staging import archive, without_file_scheme
from trainlaunch.staging.folder import Budget, Folder, skip
from trainlaunch.system.logs import log_to_stderr


def fetch(source: str, directory: str, region: str | None = None) -> None:
    path = without_file_scheme(source)
    try:
        os.makedirs(directory, exist_ok=True)
        with Folder(directory) as folder:
            if "://" in path:
                _from_s3(source, folder, region)
            elif os.path.isdir(path):
                _copy(os.path.abspath(path), directory, folder)
            elif os.path.exists(path):
                Budget().spend(os.path.getsize(path))
                with open(path, "rb") as file:
                    archive.unpack(file, os.path.basename(path), folder)
            else:
                raise LaunchError(
                    "it does not exist. Give an S3 address, a directory, an archive or a file"
                )
    except (LaunchError, OSError) as error:
        raise LaunchError(f"Cannot fetch {source}: {str(error).rstrip('.')}.") from error


def _from_s3(uri: str, folder: Folder, region: str | None) -> None:
    from trainlaunch.staging.download import Download

    download = Download(uri, region)
    if found := download.find_object():
        with download.reading(found, folder.scratch) as file:
            archive.unpack(file, os.path.basename(uri), folder)
    else:
        download.save_prefix(folder)


def _copy(source: str, directory: str, folder: Folder) -> None:
    def left_out(parent: str, names: list[str]) -> list[str]:
        """Names what is not copied.

        copytree's own check for dangling links takes every relative link for one.
        """
        dangling = [name for name in names if not os.path.exists(os.path.join(parent, name))]
        for name in dangling:
            skip(os.path.join(parent, name), "it is a link to nothing")
        copies = directory, folder.scratch
        return dangling + [name for name in names if os.path.join(parent, name) in copies]

    def copy_file(path: str, target: str) -> None:
        folder.budget.spend(os.path.getsize(path))
        shutil.copy2(path, target)

    try:
        shutil.copytree(
            source, folder.root, ignore=left_out, copy_function=copy_file, dirs_exist_ok=True
        )
    except shutil.Error as error:
        raise LaunchError(error.args[0][0][2]) from error
    finally:
        # The source may be a read-only mount, but installs and scripts write here.
        for parent, _, _ in os.walk(folder.root):
            os.chmod(parent, os.stat(parent).st_mode | 0o700)


if __name__ == "__main__":
    log_to_stderr()
    try:
        fetch(*sys.argv[1:])
    except LaunchError as error:
        explain_step(str(error))
        sys.exit(str(error))
