"""Finds the code that the hosts run: the user's own folder, or else the replayed job's upload."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from typing import Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.record import Record
from trainlaunch.platforms.sagemaker.config_files import USUAL_BASE_DIR
from trainlaunch.platforms.sagemaker.toolkit import KEYS, option
from trainlaunch.staging import entry_points, without_file_scheme
from trainlaunch.staging.fetch import fetch
from trainlaunch.tools.local.cache import Cache
from trainlaunch.tools.local.channels import place
from trainlaunch.tools.local.job import Input, LocalJob
from trainlaunch.tools.local.listing import Item, list_items, objects_in, path_of


@dataclass(frozen=True)
class Code(Record):
    """The code that the hosts run, and what they need to know of it."""

    #: A folder on this machine.
    source: str
    #: Empty where the job runs a command.
    program: str
    command: str = ""
    #: Where each host has its copy, from its /opt/ml.
    folder: str = "code"
    #: Patterns of what is not copied.
    excluded: tuple[str, ...] = ()
    #: The channels that brought the code, and hold no data.
    channels: tuple[str, ...] = ()
    #: JSON files that go with the code, by their paths from /opt/ml.
    documents: Mapping[str, str] = field(default_factory=dict)


def toolkit_code(
    job: LocalJob, options: argparse.Namespace, cache: Cache, scratch: str
) -> tuple[LocalJob, Code]:
    """Returns the job with its program named and its upload forgotten."""
    program = option("program", job.hyperparameters, job.variables).text()
    upload = option("source", job.hyperparameters, job.variables).text()
    in_channel = re.fullmatch(rf"{USUAL_BASE_DIR}/input/data/([^/]+)/?(.*)", upload)
    channel = job.channels.get(in_channel[1]) if in_channel else None
    if options.script:
        code = edited_code(options.script, options.source_dir, program)
    elif not program:
        raise LaunchError(
            "The job names no script: its image holds the code, or it is a built-in algorithm. "
            "If you have the script, run: train local SCRIPT --job JOB"
        )
    elif options.source_dir:
        code = job_code(program, options.source_dir)
    else:
        if in_channel and channel:
            upload = os.path.join(download(channel, cache, scratch), in_channel[2])
        code = job_code(program, unpack(upload, cache, scratch))
    if options.job and upload and (options.script or options.source_dir):
        job = job.noting(f"its upload, with any dependencies in it; the hosts get {code.source}")
    if job.container_command:
        job = job.noting(f"the container's entry point, {' '.join(job.container_command)[:80]}")
    spellings = [s for name in ("program", "source") for s in (KEYS[name], KEYS[name].upper())]
    job = job.replace(
        hyperparameters={
            **{n: v for n, v in job.hyperparameters.items() if n != KEYS["source"]},
            KEYS["program"]: json.dumps(code.program),
        },
        variables={n: v for n, v in job.variables.items() if n not in spellings},
    )
    # A channel of data may hold the code too.
    return job, code.replace(channels=("code",) if channel and channel.name == "code" else ())


def own_code(script: str, source_dir: str | None) -> Code:
    source = source_folder(source_dir or os.path.dirname(script))
    # With --source-dir, the script may be named from there or from here.
    from_source = source_dir and (
        os.path.exists(os.path.join(source, script)) or not os.path.exists(script)
    )
    program = os.path.relpath(os.path.join(source, script) if from_source else script, source)
    if program.startswith("../"):
        raise LaunchError(f"{script} is outside {source}. Give a --source-dir that holds it.")
    if _is_json(os.path.join(source, program)):
        raise LaunchError(
            f"{script} is JSON, not a program. To replay a job, run: train local --job {script}"
        )
    kind = entry_points.kind_of(entry_points.check_name(program, source), source)
    # For its complaints.
    entry_points.launch_arguments(program, kind, source)
    return Code(source, program)


def edited_code(script: str, source_dir: str | None, program: str) -> Code:
    """The user's own copy of a replayed job's code.

    If the job's ``program`` is in a subfolder, the user's copy of it is in one too.
    """
    path = os.path.abspath(script)
    if not source_dir and program and path.endswith(f"/{program}"):
        return own_code(path, path[: -len(program)])
    return own_code(script, source_dir)


def source_folder(path: str) -> str:
    if not os.path.isdir(source := os.path.abspath(path)):
        raise LaunchError(f"The source directory {source} does not exist.")
    return source


def job_code(program: str, source: str) -> Code:
    """The code of a program that the job names. It is never sought in the current directory."""
    name = entry_points.check_name(program, f"{USUAL_BASE_DIR}/code")
    return own_code(os.path.abspath(os.path.join(source, name)), source)


def download(channel: Input, cache: Cache, scratch: str) -> str:
    """A new folder with the whole channel."""
    whole = channel.replace(max_files=None)
    return _copy_here(list_items(whole, cache), f"the channel {channel.name}", cache, scratch)


def unpack(upload: str, cache: Cache, scratch: str) -> str:
    """A folder with what the launcher would fetch from there."""
    remedy = "Or give your own copy of the code with --source-dir."
    path = without_file_scheme(upload)
    if not path or path.startswith(f"{USUAL_BASE_DIR}/"):
        raise LaunchError("The job's code is in its image. Give your own copy with --source-dir.")
    try:
        if path.startswith("s3://"):
            path = _download_upload(path, cache, scratch)
        if os.path.isdir(path):
            return path
        fetch(path, folder := tempfile.mkdtemp(dir=scratch))
    except LaunchError as error:
        raise LaunchError(f"{error} {remedy}") from error
    return folder


def _download_upload(uri: str, cache: Cache, scratch: str) -> str:
    """Returns a file's path if that very object exists, and else a folder's."""
    first = cache.list(uri, 1)
    if first and first[0].uri == uri:
        name = os.path.basename(uri)
        return os.path.join(_copy_here([Item(name, (first[0],))], "the code", cache, scratch), name)
    items = list_items(Input("code", uri.rstrip("/") + "/"), cache)
    return _copy_here(items, "the code", cache, scratch)


def _copy_here(items: list[Item], what: str, cache: Cache, scratch: str) -> str:
    cache.download(objects_in(items), what)
    folder = tempfile.mkdtemp(dir=scratch)
    place({item.name: path_of(item, cache) for item in items}, folder, shutil.copy)
    return folder


def _is_json(path: str) -> bool:
    if path.endswith(".py") or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return path.lower().endswith(".json") or bool(
            re.match(rb'\s*\{\s*".*?"\s*:', file.read(512))
        )
