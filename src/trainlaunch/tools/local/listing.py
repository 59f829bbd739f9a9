"""Finds what a channel holds: a folder's files, a prefix's objects, or a manifest's entries."""

from __future__ import annotations

import itertools
import json
import logging
import os
from dataclasses import dataclass
from typing import Any, Iterator, Sequence, Union

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.record import Record
from trainlaunch.system.s3 import Object
from trainlaunch.tools.local.cache import Cache
from trainlaunch.tools.local.job import Input

log = logging.getLogger("trainlaunch")

#: An object in S3, a file's path, or a value from an augmented manifest.
Part = Union[Object, str, bytes]


@dataclass(frozen=True)
class Item(Record):
    """What sharding and shuffling keep together: a file, or a line of an augmented manifest."""

    name: str
    parts: tuple[Part, ...]


def list_items(channel: Input, cache: Cache) -> list[Item]:
    if channel.data_type == "ManifestFile":
        return _from_manifest(channel, cache)
    if channel.data_type == "AugmentedManifestFile":
        return _from_augmented_manifest(channel, cache)
    if channel.location.startswith("s3://"):
        return _from_prefix(channel, cache)
    if not os.path.isdir(channel.location):
        return [Item(os.path.basename(channel.location), (channel.location,))]
    return list(itertools.islice(_from_folder(channel.location, ""), channel.max_files))


def objects_in(items: Sequence[Item]) -> list[Object]:
    return [part for item in items for part in item.parts if isinstance(part, Object)]


def path_of(item: Item, cache: Cache) -> str:
    """Where the item's one file is on this machine, once it has been downloaded."""
    (part,) = item.parts
    return cache.path(part) if isinstance(part, Object) else os.fsdecode(part)


def _from_folder(folder: str, prefix: str) -> Iterator[Item]:
    """Lists a folder's files in the order that S3 would."""
    entries = {e.name + "/" if e.is_dir() else e.name: e for e in os.scandir(folder)}
    for name, entry in sorted(entries.items()):
        if entry.is_file():
            yield Item(prefix + name, (entry.path,))
        # A link to a folder above would never end.
        elif entry.is_dir() and not f"{folder}/".startswith(f"{os.path.realpath(entry.path)}/"):
            yield from _from_folder(os.path.realpath(entry.path), prefix + name)


def _from_prefix(channel: Input, cache: Cache) -> list[Item]:
    bucket, _, prefix = channel.location[len("s3://") :].partition("/")
    prefix = prefix.lstrip("/")
    objects = cache.list(channel.location, channel.max_files)
    if not objects:
        raise LaunchError(f"There is nothing at {channel.location}. Check the address.")
    keys = {stored.uri[len(f"s3://{bucket}/") :]: stored for stored in objects}
    folder = prefix if prefix.endswith("/") or not prefix else f"{prefix}/"
    if prefix in keys and not keys[prefix].size and any(key.startswith(folder) for key in keys):
        # Some tools mark a folder with an empty object.
        del keys[prefix]
    beside = [key for key in keys if not key.startswith(folder)]
    if beside and len(beside) < len(keys):
        log.warning(
            "%s also matches %s, as on SageMaker. For the folder alone, end the address with /",
            *(channel.location, keys[beside[0]].uri),
        )
    parent = prefix[: prefix.rfind("/") + 1]
    return [
        Item(key[len(folder if key.startswith(folder) else parent) :], (stored,))
        for key, stored in keys.items()
    ]


def _from_manifest(channel: Input, cache: Cache) -> list[Item]:
    entries, named = _parse(_manifest(channel, cache), channel.location), {}
    prefix = None
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, dict) and str(entry.get("prefix")).startswith("s3://"):
            prefix = entry["prefix"]
        elif isinstance(entry, str) and prefix:
            named[prefix + entry] = entry
        else:
            raise LaunchError(
                f"The manifest {channel.location} has the entry {json.dumps(entry)[:80]}. "
                'Write it as [{"prefix": "s3://bucket/data/"}, "a.csv", "b.csv"].'
            )
    if not named:
        raise LaunchError(f"The manifest {channel.location} names no file. Add some.")
    found = cache.find(list(named)[: channel.max_files])
    return [Item(named[stored.uri], (stored,)) for stored in found]


def _from_augmented_manifest(channel: Input, cache: Cache) -> list[Item]:
    if channel.mode != "Pipe" or not channel.attributes:
        raise LaunchError(
            f"The channel {channel.name} has an augmented manifest, so it needs Pipe mode and "
            "AttributeNames."
        )
    lines = [(n, line) for n, line in enumerate(_manifest(channel, cache).splitlines(), 1) if line]
    rows = []
    for number, line in lines[: channel.max_files]:
        place = f"{channel.location}, line {number},"
        row = _parse(line, place)
        if lacking := [a for a in channel.attributes if not isinstance(row, dict) or a not in row]:
            raise LaunchError(f"The manifest {place} has no {lacking[0]}. Check AttributeNames.")
        rows.append((f"line {number}", row))
    references = [name for name in channel.attributes if name.endswith("-ref")]
    uris = dict.fromkeys(str(row[name]) for _, row in rows for name in references)
    found = {stored.uri: stored for stored in cache.find(list(uris))}

    def part(name: str, value: Any) -> Part:
        if name in references:
            return found[value]
        return (value if isinstance(value, str) else json.dumps(value)).encode()

    return [Item(name, tuple(part(a, row[a]) for a in channel.attributes)) for name, row in rows]


def _manifest(channel: Input, cache: Cache) -> bytes:
    path = channel.location
    if path.startswith("s3://"):
        (stored,) = cache.find([path])
        cache.download([stored], f"the manifest of {channel.name}")
        path = cache.path(stored)
    with open(path, "rb") as file:
        return file.read()


def _parse(text: bytes, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"The manifest {place} is not valid JSON: {error}.") from None
