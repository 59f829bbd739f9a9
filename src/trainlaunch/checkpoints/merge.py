"""From each host's listing of one folder to what each must do so that all have the same. Pure.

All times here are on the leader's clock, in nanoseconds.
"""

from __future__ import annotations

import collections
import os
from dataclasses import dataclass, field
from typing import Dict, Mapping, NamedTuple, Optional

from trainlaunch.model.errors import LaunchError

FILE, FOLDER, LINK = "file", "folder", "link"
#: A quick fingerprint covers this many bytes at each end of a file.
END_BYTES = 1 << 16


class Version(NamedTuple):
    """One host's file, folder or link. It is a tuple because there may be millions, as JSON."""

    kind: str
    size: int = 0
    modified: int = 0
    #: When the system last noted a change. Unlike ``modified``, no program can set it.
    written: int = 0
    mode: int = 0o644
    #: It is not as it was when the attempt began.
    is_new: bool = False
    #: It has come from another host, and has not changed since.
    is_copy: bool = False
    #: A link's target, or a file's fingerprint once that has been asked for.
    content: str = ""
    is_truncated: bool = False


#: By the path from the folder. None stands for what the host has deleted in this attempt.
Listing = Dict[str, Optional[Version]]


@dataclass
class Orders:
    """What one host must do."""

    delete: list[str] = field(default_factory=list)
    #: By the host that has them: the files to fetch.
    fetch: dict[str, dict[str, Version]] = field(default_factory=dict)
    #: The folders and links to make, and the files that need only another time.
    adjust: dict[str, Version] = field(default_factory=dict)
    #: All that it will then have, but has never written itself.
    copies: list[str] = field(default_factory=list)
    #: The files that several hosts have written differently, with the host whose version is kept.
    clashes: dict[str, str] = field(default_factory=dict)


def to_fingerprint(listings: Mapping[str, Listing], *, whole: bool) -> dict[str, list[str]]:
    """The files that each host must read: first the ends of all that several hosts have.

    Then the whole of those that may be equal, but only if one is new. Old ones were restored alike.
    """
    wanted: dict[str, list[str]] = {host: [] for host in listings}
    for name, versions in _by_name(listings).items():
        files = {host: v for host, v in versions.items() if v and v.kind == FILE}
        if len(files) < 2 or (whole and not any(v.is_new for v in files.values())):
            continue
        alike = collections.Counter((v.size, v.content) for v in files.values())
        for host, v in files.items():
            if not whole or (v.size > 2 * END_BYTES and alike[v.size, v.content] > 1):
                wanted[host].append(name)
    return wanted


def merge(listings: Mapping[str, Listing]) -> dict[str, Orders]:
    """Raises LaunchError if the folders cannot be made one without a loss."""
    clashes: dict[str, str] = {}
    everything, orders = _by_name(listings), {host: Orders(clashes=clashes) for host in listings}
    # The folders that hold something which stays, and a host that has that.
    needed: dict[str, str] = {}
    for name in sorted(everything, reverse=True):
        present = {host: version for host, version in everything[name].items() if version}
        is_deleted = len(present) < len(everything[name])
        if is_deleted and not (name in needed or any(v.is_new for v in present.values())):
            for host in present:
                orders[host].delete.append(name)
            continue
        owner = max(present, key=lambda host: _merit(name, present[host]))
        kept = present[owner]
        if name in needed and kept.kind != FOLDER:
            raise LaunchError(f"{name} is a {kept.kind} on {owner}, and a folder on {needed[name]}")
        needed[os.path.dirname(name)] = owner
        if any(v.is_new and not _is_same(v, kept) for v in present.values()):
            clashes[name] = owner
        for host, own in orders.items():
            if host != owner:
                _bring(name, present.get(host), kept, owner, own)
            if host not in present or present[host].is_copy:
                own.copies.append(name)
    return orders


def _by_name(listings: Mapping[str, Listing]) -> dict[str, dict[str, Version | None]]:
    found: dict[str, dict[str, Version | None]] = {}
    for host, listing in listings.items():
        for name, version in listing.items():
            found.setdefault(name, {})[host] = version
    return found


def _merit(name: str, version: Version) -> tuple[int, ...]:
    """The newest wins, but half a file does not beat a whole one of the same attempt."""
    # Lightning's file is a checkpoint by itself. Any other older file would mix two checkpoints.
    is_usable = not version.is_truncated and (version.is_new or name.endswith(".ckpt"))
    time = version.written if version.is_new else version.modified
    return is_usable, version.is_new, not version.is_copy, time


def _is_same(one: Version, other: Version) -> bool:
    return (one.kind, one.size, one.content) == (other.kind, other.size, other.content)


def _bring(name: str, own: Version | None, kept: Version, owner: str, orders: Orders) -> None:
    """Adds what turns a host's own version into the one that is kept."""
    if own and own.kind != kept.kind:
        orders.delete.append(name)
    if kept.kind == FILE and not (own and _is_same(own, kept)):
        orders.fetch.setdefault(owner, {})[name] = kept
    elif kept.kind == FOLDER or not (own and _is_same(own, kept)) or kept.is_new:
        # Scripts choose and rotate checkpoints by their times, so all must have one order.
        orders.adjust[name] = kept
