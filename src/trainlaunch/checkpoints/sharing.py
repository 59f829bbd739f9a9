"""Gives every host the same folders before a restart, as a new job would find them.

For each folder, the hosts first find out which of them have one file system, and the first of each
such group acts for it. They list their files, and compare those that several have. The leader says
what each must do, each fetches from the host that has a file, and all wait until all are done.
"""

from __future__ import annotations

import itertools
import logging
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Callable, Mapping, Sequence

from trainlaunch.checkpoints.folder import SharedFolder
from trainlaunch.checkpoints.merge import Listing, Orders, Version, merge, to_fingerprint
from trainlaunch.checkpoints.transport import Address, Combine, SharingClient, SharingServer
from trainlaunch.model.errors import counted, size_in_words, using

log = logging.getLogger("trainlaunch")

_MOST_SOURCES_AT_ONCE = 8


class Sharing:
    """This host's part in one sharing."""

    def __init__(
        self,
        host: str,
        hosts: Sequence[str],
        leader: Address,
        server: SharingServer,
        token: str,
        permit: Callable[[], None] = lambda: None,
    ) -> None:
        """The first of ``hosts`` is the leader. All call ``share`` with the same labels.

        ``permit`` raises if this host's files must not go to the others.
        """
        self._permit = permit
        self._host, self._hosts, self._leader = host, hosts, leader
        self._server, self._client = server, SharingClient(token, server.patience)
        self._rounds = itertools.count()
        self._addresses: dict[str, Address] = {}
        #: On the leader: the listings of the folder in hand.
        self._listings: dict[str, Listing] = {}
        server.admit(token)

    def share(self, folders: Mapping[str, SharedFolder]) -> None:
        """Raises LaunchError or OSError if it cannot be finished."""
        self._server.open_file = lambda label, name: folders[label].open(name)
        is_leader = self._host == self._hosts[0]
        offset = 0 if is_leader else self._client.clock_offset(self._hosts[0], self._leader)
        found = self._round(self._server.port, self._tell_addresses)
        self._addresses = {host: (address, port) for host, (address, port) in found.items()}
        self._addresses[self._hosts[0]] = self._leader
        for label, folder in folders.items():
            try:
                self._share_one(label, folder, offset)
            finally:
                folder.tidy()
        self._round(None, dict)

    def _share_one(self, label: str, folder: SharedFolder, clock_offset: int) -> None:
        began, own = time.monotonic(), folder.leave_probe(clock_offset)
        probes = self._round(own, lambda said: dict.fromkeys(said, said))
        earlier = self._hosts[: self._hosts.index(self._host)]
        acts = not any(folder.sees(probes[host]) for host in earlier)
        if self._round(acts, lambda said: dict.fromkeys(said, sum(said.values()))) == 1:
            return
        listing = folder.listing() if acts else None
        if listing:
            self._permit()
        names = self._round(listing, self._hear_listings)
        ends = {name: folder.fingerprint(name, whole=False) for name in names}
        names = self._round(ends, self._hear_ends)
        digests = {name: folder.fingerprint(name, whole=True) for name in names}
        orders = _orders_from(self._round(digests, self._give_orders))
        folder.make_ready(orders)
        # Each host begins with another source, so that none has to serve all at once.
        sources = sorted(orders.fetch, key=lambda host: (host < self._host, host))
        pool = ThreadPoolExecutor(_MOST_SOURCES_AT_ONCE, "sharing")
        fetches = [pool.submit(self._fetch, label, folder, orders, source) for source in sources]
        # The first error ends the job, and with that the other fetches.
        pool.shutdown(wait=False)
        for fetch in as_completed(fetches):
            fetch.result()
        folder.finish(orders)
        _log_changes(folder.path, orders, time.monotonic() - began)

    def _fetch(self, label: str, folder: SharedFolder, orders: Orders, source: str) -> None:
        files = orders.fetch[source]
        sizes = {name: version.size for name, version in files.items()}
        with using(folder.path, "Give the job a larger volume"):
            for name, pieces in self._client.fetch(source, self._addresses[source], label, sizes):
                folder.write(name, files[name], pieces)

    def _round(self, said: Any, combine: Combine) -> Any:
        """Says something to the leader, and gives its answer. Only the leader calls ``combine``."""
        number = next(self._rounds)
        if self._host == self._hosts[0]:
            return self._server.hold_round(number, self._hosts, said, combine)
        return self._client.take_part(self._hosts[0], self._leader, number, self._host, said)

    # The leader's answers.

    def _tell_addresses(self, ports: Mapping[str, int]) -> Mapping[str, Any]:
        addresses = {host: (address, ports[host]) for host, address in self._server.callers.items()}
        return dict.fromkeys(ports, addresses)

    def _hear_listings(self, said: Mapping[str, Any]) -> Mapping[str, Any]:
        self._listings = {
            host: {name: fields and Version(*fields) for name, fields in listing.items()}
            for host, listing in said.items()
            if listing is not None
        }
        return {**dict.fromkeys(said, ()), **to_fingerprint(self._listings, whole=False)}

    def _hear_ends(self, said: Mapping[str, Any]) -> Mapping[str, Any]:
        self._note_fingerprints(said)
        return {**dict.fromkeys(said, ()), **to_fingerprint(self._listings, whole=True)}

    def _give_orders(self, said: Mapping[str, Any]) -> Mapping[str, Any]:
        self._note_fingerprints(said)
        orders, self._listings = merge(self._listings), {}
        return {host: vars(orders.get(host, Orders())) for host in said}

    def _note_fingerprints(self, said: Mapping[str, Any]) -> None:
        for host, listing in self._listings.items():
            for name, (digest, is_truncated) in said[host].items():
                if version := listing[name]:
                    listing[name] = version._replace(content=digest, is_truncated=is_truncated)


def _orders_from(answer: Mapping[str, Any]) -> Orders:
    def versions(files: Mapping[str, Sequence[Any]]) -> dict[str, Version]:
        return {name: Version(*fields) for name, fields in files.items()}

    fetch = {host: versions(files) for host, files in answer["fetch"].items()}
    return Orders(**{**answer, "fetch": fetch, "adjust": versions(answer["adjust"])})


def _log_changes(folder: str, orders: Orders, seconds: float) -> None:
    sizes = [version.size for files in orders.fetch.values() for version in files.values()]
    if sizes or orders.delete:
        log.info(
            "%s is now as on the other hosts: fetched %s (%s) and removed %d, in %.1f s",
            *(folder, counted(len(sizes), "file"), size_in_words(sum(sizes))),
            *(len(orders.delete), seconds),
        )
    if orders.clashes:
        name, count = min(orders.clashes), counted(len(orders.clashes), "file")
        log.warning(
            "Several hosts have written %s in %s differently, such as %r. All now have the "
            "newest, which for that one is %s's. Give each host's own files names of their own",
            *(count, folder, name, orders.clashes[name]),
        )
