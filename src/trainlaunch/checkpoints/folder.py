"""One host's checkpoint folder or model folder, as it is listed and changed for sharing."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import shutil
import stat
import threading
import time
from typing import BinaryIO, Iterable, Iterator, Mapping, Sequence

from trainlaunch.checkpoints import lies_in
from trainlaunch.checkpoints.merge import END_BYTES, FILE, FOLDER, LINK, Listing, Orders, Version
from trainlaunch.inject import layouts
from trainlaunch.model.errors import LaunchError, size_in_words
from trainlaunch.system.spawning import run_beside

# Begins the names of our probes, and of files that are still arriving.
_OURS = ".trainlaunch-sharing-"
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
# A file server's clock differs from ours if a new file's time is off by more than this.
_SKEW_NANOSECONDS, _SKEW_SAMPLES = 200_000_000, 5
# The script waits no longer for the listing of a huge or slow folder.
_LISTING_SECONDS = 1


class SharedFolder:
    """Remembers how the folder was when the attempt began, and which of its files are copies."""

    def __init__(self, path: str, markers: Sequence[str]) -> None:
        """Names that end in one of ``markers`` are the platform's. It does not upload the last."""
        self.path = os.path.realpath(path)
        self._markers = tuple(markers)
        self._before: dict[str, int] = {}
        self._is_noted = threading.Event()
        self._is_noted.set()
        self._started_at = math.inf
        self._copies: dict[str, int] = {}
        self._listed: Listing = {}
        #: Added to one of this folder's times, it gives the leader's.
        self._offset = 0
        self._temporary: set[str] = set()
        self._lock = threading.Lock()
        self._is_closed = False

    def note_start(self, moves: Mapping[str, str]) -> None:
        """Takes the folder as it is for the start of an attempt. ``moves`` were just made in it."""
        for old, new in moves.items():
            old, new = (os.path.relpath(path, self.path) for path in (old, new))
            moved = [name for name in self._copies if lies_in(name, old)]
            self._copies.update({new + name[len(old) :]: self._copies[name] for name in moved})
        self._before, self._listed, self._started_at = {}, {}, math.inf
        self._is_noted.clear()
        run_beside("listing", self._note_files)
        self._is_noted.wait(_LISTING_SECONDS)
        self._started_at = time.time_ns()

    def leave_probe(self, clock_offset: int) -> str:
        """Makes a file by which hosts see that they have one file system. Gives its name."""
        self._offset = clock_offset
        try:
            with self._new_file(self.path) as probe:
                skew = min(_lag_of(probe.fileno()) for _ in range(_SKEW_SAMPLES))
        except OSError:
            # Then it is taken for this host's own, and may well need no change.
            return ""
        self._offset += skew if abs(skew) > _SKEW_NANOSECONDS else 0
        return os.path.basename(probe.name)

    def sees(self, probe: str) -> bool:
        return bool(probe) and os.path.lexists(os.path.join(self.path, probe))

    def listing(self) -> Listing:
        self._is_noted.wait()
        self._listed = dict.fromkeys(self._before)
        for name, status in self._walk():
            kind, stamp = _KINDS[stat.S_IFMT(status.st_mode)], _stamp(status)
            self._listed[name] = Version(
                kind,
                status.st_size if kind == FILE else 0,
                status.st_mtime_ns + self._offset,
                status.st_ctime_ns + self._offset,
                stat.S_IMODE(status.st_mode) & 0o777,
                is_new=self._before.get(name) != stamp,
                is_copy=self._copies.get(name) == stamp,
                content=os.readlink(self._path_of(name)) if kind == LINK else "",
            )
        return self._listed

    def open(self, name: str) -> tuple[BinaryIO, int]:
        """Opens a file that has been listed, and no other. Gives its listed size too."""
        version = self._listed.get(name)
        if not (version and version.kind == FILE):
            raise FileNotFoundError(errno.ENOENT, "it is no file that has been listed")
        descriptor = os.open(self._path_of(name), os.O_RDONLY | os.O_NOFOLLOW)
        return open(descriptor, "rb", 0), version.size

    def fingerprint(self, name: str, *, whole: bool) -> tuple[str, bool]:
        """A digest of a file or of its two ends, and whether the file is provably truncated."""
        import hashlib

        file, size = self.open(name)
        with file:
            digest = hashlib.sha256(file.read(END_BYTES))
            if not whole:
                file.seek(max(END_BYTES, size - END_BYTES))
            while not self._is_closed and (piece := file.read(1 << 20)):
                digest.update(piece)
        return digest.hexdigest()[:32], bool(layouts.condition_of(self._path_of(name)).flaw)

    def make_ready(self, orders: Orders) -> None:
        """Deletes, checks the room, and makes the folders for the files that will come."""
        for name in sorted(orders.delete, reverse=True):
            self._delete(name)
        files = {name: kept for some in orders.fetch.values() for name, kept in some.items()}
        if files or orders.adjust:
            os.makedirs(self.path, exist_ok=True)
            self._check_room(files)
        for name in sorted(orders.adjust):
            if orders.adjust[name].kind == FOLDER:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self._checked_path(name), orders.adjust[name].mode & 0o777 | 0o700)

    def write(self, name: str, version: Version, pieces: Iterable[memoryview]) -> None:
        """Puts another host's file in place, whole or not at all."""
        path = self._checked_path(name)
        with self._new_file(os.path.dirname(path)) as file:
            for piece in pieces:
                if self._is_closed:
                    break
                file.write(piece)
        os.chmod(file.name, version.mode & 0o777)
        self._put(file.name, name, version)

    def finish(self, orders: Orders) -> None:
        """Makes the links and sets the times, the folders' last, as every change moves those."""
        for name in sorted(orders.adjust, reverse=True):
            kept, path = orders.adjust[name], self._checked_path(name)
            if kept.kind == LINK:
                os.symlink(kept.content, new := self._new_name(os.path.dirname(path)))
                self._put(new, name, kept)
            else:
                self._set_time(path, kept)
        own = ((name, self._listed[name]) for name in self._listed.keys() - orders.adjust.keys())
        for name, version in own:
            if version and version.kind == FOLDER and os.path.isdir(self._path_of(name)):
                self._set_time(self._path_of(name), version)
        self._copies = {name: _stamp(os.lstat(self._path_of(name))) for name in orders.copies}

    def tidy(self) -> None:
        """Removes the probe, and any file that has not arrived whole."""
        with self._lock:
            while self._temporary:
                with contextlib.suppress(OSError):
                    os.unlink(self._temporary.pop())

    def close(self) -> None:
        """Ends any sharing that is still going on."""
        with self._lock:
            self._is_closed = True
        self.tidy()

    def withdraw_copies(self, spared: str) -> None:
        """Removes the copies that the script has left as they were, but for those in ``spared``."""
        for name in sorted(self._copies, reverse=True):
            path = self._path_of(name)
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                is_spared = lies_in(path, spared)
                if _stamp(status) == self._copies[name] and not is_spared:
                    (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)

    def _note_files(self) -> None:
        """What it misses, or finds changed since the script's start, will count as new."""
        with contextlib.suppress(OSError):
            for name, status in self._walk():
                if status.st_ctime_ns < self._started_at:
                    self._before[name] = _stamp(status)
        self._is_noted.set()

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Every file, folder and link. It follows no link."""
        pending = [""]
        while pending:
            folder = pending.pop()
            with contextlib.suppress(FileNotFoundError), os.scandir(
                self._path_of(folder)
            ) as entries:
                for entry in entries:
                    if entry.name.startswith((_OURS, "lost+found")) or entry.name.endswith(
                        self._markers
                    ):
                        continue
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        if stat.S_IFMT(status.st_mode) in _KINDS:
                            yield folder + entry.name, status
                        if stat.S_ISDIR(status.st_mode):
                            pending.append(f"{folder}{entry.name}/")

    def _path_of(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _checked_path(self, name: str) -> str:
        """The path for a name that another host has given. No .. and no link may lead it out."""
        parent = ""
        for part in name.split("/"):
            if part in ("", ".", "..") or (parent and os.path.islink(self._path_of(parent))):
                raise LaunchError(f"{name!r} would lie outside {self.path}")
            parent = os.path.join(parent, part)
        return self._path_of(name)

    def _check_room(self, files: Mapping[str, Version]) -> None:
        replaced = [own.size for name in files if (own := self._listed.get(name))]
        # A file that is replaced stays until its successor is whole.
        need = sum(kept.size for kept in files.values()) - sum(replaced) + max(replaced, default=0)
        if need > (free := shutil.disk_usage(self.path).free):
            raise LaunchError(
                f"the other hosts' files need {size_in_words(need)} in {self.path}, which has "
                f"{size_in_words(free)} free. Give the job a larger volume"
            )

    def _delete(self, name: str) -> None:
        path = self._checked_path(name)
        if os.path.islink(path) or not os.path.isdir(path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        elif all(inner.endswith(self._markers[:-1]) for inner in os.listdir(path)):
            shutil.rmtree(path)

    def _new_name(self, folder: str) -> str:
        ending = "".join(self._markers[-1:])
        self._temporary.add(path := f"{folder}/{_OURS}{os.urandom(8).hex()}{ending}")
        return path

    def _new_file(self, folder: str) -> BinaryIO:
        with self._lock:
            if self._is_closed:
                raise LaunchError("the job has ended")
            return open(self._new_name(folder), "xb")

    def _put(self, temporary: str, name: str, version: Version) -> None:
        self._set_time(temporary, version)
        with self._lock:
            if self._is_closed:
                raise LaunchError("the job has ended")
            os.replace(temporary, self._path_of(name))
            self._temporary.discard(temporary)
            own = self._listed.get(name)
            if not own or own.is_copy:
                self._copies[name] = _stamp(os.lstat(self._path_of(name)))

    def _set_time(self, path: str, version: Version) -> None:
        modified = version.modified - self._offset
        # It may be another user's.
        with contextlib.suppress(PermissionError):
            os.utime(path, ns=(modified, modified), follow_symlinks=False)


def _lag_of(descriptor: int) -> int:
    """At most how far the clock of a file's system is behind ours."""
    os.utime(descriptor)
    changed = os.fstat(descriptor).st_ctime_ns
    return time.time_ns() - changed


def _stamp(status: os.stat_result) -> int:
    """A number that changes when a file is written or replaced."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino
    return hash((status.st_ino, status.st_size, status.st_mtime_ns))
