"""The folder that plays the checkpoints' S3 prefix, and each host's view of it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
from typing import Mapping, Sequence

from trainlaunch.model.errors import LaunchError, size_in_words
from trainlaunch.tools.local import files
from trainlaunch.tools.local.cache import Cache
from trainlaunch.tools.local.channels import place
from trainlaunch.tools.local.job import Input
from trainlaunch.tools.local.listing import list_items, objects_in, path_of

log = logging.getLogger("trainlaunch")

_LARGE = 100 * 10**6
# Is in the output from the start of a run until its checkpoints have been collected.
_UNCOLLECTED = ".uncollected-checkpoints.json"


def prepare_store(given: str | None, output: str, cache: Cache) -> str:
    """Returns the folder. Checkpoints in S3 are copied into the output's own."""
    store = os.path.join(output, "checkpoints")
    if given and not given.startswith("s3://"):
        store = os.path.abspath(given)
    os.makedirs(store, exist_ok=True)
    if given and given.startswith("s3://"):
        _download(given, store, cache)
    return store


def _download(uri: str, store: str, cache: Cache) -> None:
    if os.listdir(store):
        raise LaunchError(
            f"{store} holds checkpoints already. Leave --checkpoints out to resume from those, "
            "or give a new --output."
        )
    items = list_items(Input("checkpoints", uri.rstrip("/") + "/"), cache)
    objects = objects_in(items)
    cache.download(objects, "the checkpoints")
    size = sum(stored.size for stored in objects)
    files.check_room(store, size, "The checkpoints", "Give an --output on another disk.")
    place({item.name: path_of(item, cache) for item in items}, store, shutil.copy2)


def recover(output: str) -> None:
    """Collects the checkpoints of an earlier run in this output, if that was killed."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        with open(os.path.join(output, _UNCOLLECTED)) as file:
            store, folders, states = json.load(file)
        before = {
            host: {name: (*state,) for name, state in states[host].items()} for host in states
        }
        # A folder that is gone would look as if its host had deleted everything.
        before = {host: before[host] for host in before if os.path.isdir(folders[host])}
        log.info("The last run here did not end. Collecting its checkpoints in %s", store)
        SeparateCheckpoints(store, folders, before, output).collect()


class SeparateCheckpoints:
    """Gives each host a copy of the checkpoints that no other sees, as on SageMaker."""

    def __init__(
        self,
        store: str,
        folders: Mapping[str, str],
        before: Mapping[str, files.Snapshot],
        output: str,
    ) -> None:
        """``folders`` has each host's own, and ``before`` what that held at the start."""
        self._store, self._folders, self._before = store, folders, before
        self._note = os.path.join(output, _UNCOLLECTED)

    @classmethod
    def lay_out(cls, store: str, folders: Mapping[str, str], output: str) -> SeparateCheckpoints:
        size = len(folders) * sum(size for size, _ in files.snapshot(store).values())
        for folder in folders.values():
            os.makedirs(folder, exist_ok=True)
        what = "The hosts' copies of the checkpoints"
        files.check_room(folder, size, what, "Use --checkpoint-mode shared, or fewer --hosts.")
        if size > _LARGE:
            log.info("%s take %s until the run ends", what, size_in_words(size))
        for folder in folders.values():
            shutil.copytree(store, folder, symlinks=True, dirs_exist_ok=True)
        before = {host: files.snapshot(folder) for host, folder in folders.items()}
        with open(os.path.join(output, _UNCOLLECTED), "w") as file:
            json.dump([store, folders, before], file)
        return cls(store, folders, before, output)

    def collect(self, *, since: float = 0) -> dict[str, Sequence[str]]:
        """Brings the hosts' changes to the store. Returns the hosts behind each name that clashes.

        The last to write a file wins, as in S3. What is older than ``since`` clashes with nothing.
        """
        after = {host: files.snapshot(folder) for host, folder in self._folders.items()}
        savers: dict[str, list[str]] = {}
        for host, before in self._before.items():
            for name in before.keys() - after[host].keys():
                self._delete(name)
            for name, state in after[host].items():
                if before.get(name) != state:
                    savers.setdefault(name, []).append(host)
        for name, hosts in savers.items():
            _, last = max((after[host][name][1], host) for host in hosts)
            self._save(name, last)
        os.unlink(self._note)
        clashes: dict[str, Sequence[str]] = {}
        for name, hosts in savers.items():
            recent = [host for host in hosts if after[host][name][1] > since * 1e9]
            paths = [os.path.join(self._folders[host], name) for host in recent]
            if recent[1:] and not files.are_alike(paths):
                clashes[name] = recent
        return clashes

    def tidy(self) -> None:
        """Leaves each host's folder with only what that host saved."""
        if os.path.exists(self._note):
            # The run has ended with an error. What is removed below would pass for deleted.
            self.collect()
        for host, folder in self._folders.items():
            files.remove_unchanged(folder, self._before[host])

    def _delete(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._store, name))
            # S3 has no empty folders, and a script would take one for a checkpoint.
            while name := os.path.dirname(name):
                os.rmdir(os.path.join(self._store, name))

    def _save(self, name: str, host: str) -> None:
        source, target = (os.path.join(top, name) for top in (self._folders[host], self._store))
        try:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            # So that a full disk cannot cost the older checkpoint.
            files.link_or_copy(source, new := f"{target}.{os.getpid()}.new")
            os.replace(new, target)
        except OSError as error:
            log.warning("The checkpoint %s stays only on %s: %s", source, host, error.strerror)
