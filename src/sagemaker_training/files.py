"""Files of the job, and small helpers for files in general."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from typing import Any, Iterator

from sagemaker_training import environment, errors, params, process
from trainlaunch.diagnosis.tracebacks import read_own_reason as _read_own_reason
from trainlaunch.model.errors import LaunchError as _LaunchError
from trainlaunch.platforms.sagemaker.results import ResultFiles as _ResultFiles
from trainlaunch.staging import fetch as _fetch


def write_success_file() -> None:
    _ResultFiles(environment.output_dir).write_success()


def write_failure_file(failure_msg: str) -> None:
    """A reason that is there already is kept."""
    if not _read_own_reason(os.path.join(environment.output_dir, "failure")):
        os.makedirs(environment.output_dir, exist_ok=True)
        write_file(os.path.join(environment.output_dir, "failure"), failure_msg)


@contextlib.contextmanager
def tmpdir(suffix: str = "", prefix: str = "tmp", directory: str | None = None) -> Iterator[str]:
    with tempfile.TemporaryDirectory(suffix, prefix, directory) as path:
        yield path


def write_file(path: str, data: Any, mode: str = "w") -> None:
    with open(path, mode) as file:
        file.write(data)


def read_file(path: str, mode: str = "r") -> Any:
    with open(path, mode) as file:
        return file.read()


def read_json(path: str) -> Any:
    return json.loads(read_file(path, "rb"))


def download_and_extract(uri: str, path: str) -> None:
    """Does nothing if ``path`` already holds something."""
    os.makedirs(path, exist_ok=True)
    if not os.listdir(path):
        with process._as_client_error():
            _fetch.fetch(uri, os.path.abspath(path), os.environ.get(params.REGION_NAME_ENV))


def s3_download(url: str, dst: str) -> None:
    if not url.startswith("s3://"):
        raise ValueError(f"{url} is not an S3 address. Write it as s3://bucket/key.")
    from trainlaunch.staging.download import Download

    try:
        download = Download(url, os.environ.get(params.REGION_NAME_ENV))
        if not (found := download.find_object()):
            raise _LaunchError("there is no such key. Check the address")
        download.save({found.uri: os.fspath(dst)})
    except _LaunchError as error:
        raise errors.ClientError(f"Cannot download {url}: {error}.") from error
