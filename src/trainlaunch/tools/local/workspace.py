"""The output folder of a local run: what goes into it, and what comes out."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import logging
import os
import re
import tempfile
from typing import Iterator, Mapping, Sequence

from trainlaunch.model.errors import LaunchError
from trainlaunch.tools.local.checkpoints import recover
from trainlaunch.tools.local.files import are_alike, link_or_copy

log = logging.getLogger("trainlaunch")

MARK = ".trainlaunch-local"
LOGS, METRICS, EARLIER = "logs", "metrics.json", "earlier"
#: Why the job failed, if no host knows.
FAULT = os.path.join(LOGS, "fault.txt")
#: The folders of /opt/ml that SageMaker packs into an archive each. The output has them merged.
MODEL, DATA = "model", os.path.join("output", "data")
# What a new run in the same output moves aside.
_OF_A_RUN = rf"algo-\d+|{MODEL}|output|{LOGS}|{METRICS}"


def check_output(given: str | None, inputs: Mapping[str, str]) -> None:
    """``inputs`` has the paths that the run reads. None may be among what it moves or writes."""
    if not given:
        return
    if os.pathsep in os.path.abspath(given):
        raise LaunchError(
            f"{given} has a {os.pathsep} in its path, which PATH cannot hold. "
            "Give an --output on this machine that has none."
        )
    present = os.listdir(given) if os.path.exists(given) else []
    if present and MARK not in present:
        raise LaunchError(f"{given} is not empty. Give a new --output, or an earlier run's.")
    for words, path in inputs.items():
        for resolve in (os.path.abspath, os.path.realpath):
            top = os.path.relpath(resolve(path), resolve(given)).partition(os.sep)[0]
            if top == os.curdir or re.fullmatch(_OF_A_RUN, top):
                raise LaunchError(
                    f"{words} is {path}, where this run puts its results. Give another --output."
                )


@contextlib.contextmanager
def claimed_output(given: str | None) -> Iterator[str]:
    """Keeps other runs out of the folder. An earlier one moves aside, but for its checkpoints."""
    output = os.path.abspath(given) if given else tempfile.mkdtemp(prefix="trainlaunch-")
    os.makedirs(output, exist_ok=True)
    with open(os.path.join(output, MARK), "a") as mark:
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LaunchError(
                f"Another run is still using {given}. Wait for it, or give another --output."
            ) from None
        except OSError as error:
            log.warning("Other runs cannot be kept out of %s: %s", output, error.strerror)
        recover(output)
        if earlier := [name for name in os.listdir(output) if re.fullmatch(_OF_A_RUN, name)]:
            places = (os.path.join(output, EARLIER, str(number)) for number in itertools.count(1))
            os.makedirs(aside := next(place for place in places if not os.path.exists(place)))
            for name in earlier:
                os.rename(os.path.join(output, name), os.path.join(aside, name))
        yield output


def is_in_use(output: str) -> bool:
    """Whether a run holds the folder now."""
    try:
        with open(os.path.join(output, MARK)) as mark:
            fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def merge_folders(output: str, hosts: Sequence[str], top: str) -> dict[str, list[str]]:
    """Merges the hosts' folders as SageMaker does. Returns the hosts behind each clash."""
    owners: dict[str, list[str]] = {}

    def merge(host: str, folder: str) -> None:
        os.makedirs(os.path.join(output, top, folder), exist_ok=True)
        for entry in list(os.scandir(os.path.join(output, host, top, folder))):
            name = os.path.join(folder, entry.name)
            target = os.path.join(output, top, name)
            if entry.is_dir(follow_symlinks=False) and name not in owners:
                merge(host, name)
                continue
            if not os.path.lexists(target):
                link_or_copy(entry.path, target)
            elif name not in owners:
                owners[name] = ["another host, as a folder"]
            owners.setdefault(name, []).append(host)

    for host in hosts:
        if os.path.isdir(os.path.join(output, host, top)):
            merge(host, "")
    os.makedirs(os.path.join(output, top), exist_ok=True)
    return {
        name: savers
        for name, savers in owners.items()
        if savers[1:] and not are_alike([os.path.join(output, host, top, name) for host in savers])
    }
