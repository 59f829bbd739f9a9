"""Gives each host its share of each channel, as a folder or through pipes."""

from __future__ import annotations

import functools
import logging
import os
import random
import shutil
from typing import Callable, Collection, Mapping, Sequence

from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms.sagemaker.config_files import USUAL_BASE_DIR
from trainlaunch.system.s3 import Object
from trainlaunch.tools.local.cache import Cache
from trainlaunch.tools.local.job import Input, LocalJob
from trainlaunch.tools.local.listing import Item, list_items, objects_in, path_of
from trainlaunch.tools.local.pipes import Feeder

log = logging.getLogger("trainlaunch")

_INPUT = os.path.join("input", "data")
# Where a host's links to the data are made, to be mounted from there.
_LINKS = os.path.join(".system", "channels")


class Channels:
    """The job's data: fetches it, and gives each host its share as a mount or a pipe."""

    def __init__(self, job: LocalJob, cache: Cache, with_code: Collection[str]) -> None:
        """The channels ``with_code`` are copied with the code, and are left alone here."""
        data = {name: channel for name, channel in job.channels.items() if name not in with_code}
        self._job, self._cache = job.replace(channels=data), cache
        self._items: dict[str, list[Item]] = {}

    def fetch(self, names: Collection[str]) -> None:
        """Lists them, and downloads what is in S3."""
        channels = [channel for channel in self._job.channels.values() if channel.name in names]
        if lost := [channel.name for channel in channels if not channel.location]:
            raise LaunchError(
                f"The channel {lost[0]} is not in S3, so it cannot be read from here. "
                f"Give its data with --channel {lost[0]}=PATH."
            )
        for channel in filter(_is_listed, channels):
            try:
                items = self._items[channel.name] = list_items(channel, self._cache)
            except LaunchError as error:
                remedy = f"Or give other data with --channel {channel.name}=PATH."
                raise LaunchError(f"{error} {remedy}") from error
            hosts = self._job.hosts_with(channel)
            if channel.is_sharded and len(items) < len(hosts):
                idle = ", ".join(hosts[len(items) :])
                log.warning(
                    "The channel %s has too few files to give any to %s", channel.name, idle
                )
        remote = {name: objects_in(items) for name, items in self._items.items()}
        self._cache.download(
            (stored for objects in remote.values() for stored in objects),
            ", ".join(name for name, objects in remote.items() if objects),
            "For a sample, give --max-files N.",
        )

    def mounts(self, host: str, host_dir: str) -> tuple[dict[str, str], dict[str, str]]:
        """The read-only ones and the writable ones: paths in /opt/ml, and what belongs there."""
        read_only: dict[str, str] = {}
        writable: dict[str, str] = {}
        for channel in self._job.channels_of(host):
            target = os.path.join(_INPUT, channel.name)
            if channel.mode == "Pipe":
                continue
            if channel.name in self._items:
                links = os.path.join(host_dir, _LINKS, channel.name)
                share = self._share(channel, host, 0)
                place({item.name: path_of(item, self._cache) for item in share}, links, _link)
                # The user's own files are protected. The cache notices a change to its copies.
                is_copy = bool(objects_in(self._items[channel.name])) and channel.mode == "File"
                (writable if is_copy else read_only)[f"{USUAL_BASE_DIR}/{target}"] = links
            elif os.path.isdir(channel.location):
                read_only[f"{USUAL_BASE_DIR}/{target}"] = channel.location
            elif os.path.exists(channel.location):
                target = os.path.join(target, os.path.basename(channel.location))
                open(os.path.join(host_dir, target), "w").close()
                read_only[f"{USUAL_BASE_DIR}/{target}"] = channel.location
        return read_only, writable

    def feeders(self, host: str, host_dir: str, fail: Callable[[str], None]) -> list[Feeder]:
        return [
            Feeder(
                channel,
                os.path.join(host_dir, _INPUT, channel.name),
                functools.partial(self._stream, channel, host),
                fail,
            )
            for channel in self._job.channels_of(host)
            if channel.mode == "Pipe" and channel.name in self._items
        ]

    def tidy(self, host_dir: str) -> None:
        """Removes a host's links to the data.

        Hard links would keep the data on the disk after the cache has been deleted.
        """
        shutil.rmtree(os.path.join(host_dir, _LINKS), ignore_errors=True)

    def _share(self, channel: Input, host: str, epoch: int) -> Sequence[Item]:
        items, hosts = list(self._items[channel.name]), self._job.hosts_with(channel)
        if channel.shuffle_seed is not None:
            random.Random(f"{channel.shuffle_seed} {epoch}").shuffle(items)
        return items[hosts.index(host) :: len(hosts)] if channel.is_sharded else items

    def _stream(self, channel: Input, host: str, epoch: int) -> list[tuple[str, str | bytes]]:
        return [
            (part.uri, self._cache.path(part)) if isinstance(part, Object) else (item.name, part)
            for item in self._share(channel, host, epoch)
            for part in item.parts
        ]


def place(files: Mapping[str, str], folder: str, put: Callable[[str, str], object]) -> None:
    """Calls ``put`` with each file's path and its new one. The names may be any S3 keys."""
    os.makedirs(folder, exist_ok=True)
    for name, path in files.items():
        parts = [part for part in name.split("/") if part]
        if ".." in parts:
            raise LaunchError(f"The key {name} would lie outside its folder. Rename it.")
        try:
            os.makedirs(os.path.join(folder, *parts[:-1]), exist_ok=True)
            put(path, os.path.join(folder, *parts))
        except (FileExistsError, IsADirectoryError, NotADirectoryError):
            raise LaunchError(f"The key {name} clashes with another. Rename one.") from None


def _is_listed(channel: Input) -> bool:
    """Whether the channel's files must be listed.

    Otherwise it is a file or a folder here, which every host gets whole.
    """
    return channel.location.startswith("s3://") or bool(
        channel.is_sharded
        or channel.mode == "Pipe"
        or channel.max_files
        or "Manifest" in channel.data_type
    )


def _link(path: str, target: str) -> None:
    try:
        os.link(os.path.realpath(path), target)
    except OSError:
        # It is on another disk, or another user's.
        os.symlink(path, target)
