"""Unpacks a tar file as it arrives, or a zip file, in flat memory."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import shutil
import stat
import tarfile
from typing import IO, Any, BinaryIO, Iterator

from trainlaunch.model.errors import LaunchError
from trainlaunch.staging.folder import Folder, skip

CHUNK = 1 << 20

_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".tar.bz2", ".tar.xz", ".zip")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_ZIP = (b"PK\3\4", b"PK\5\6")
_REMEDY = "Pack and upload the code again"


def place(source: io.BufferedReader, name: str, folder: Folder) -> None:
    """The content says what it is, because the SDK calls any upload sourcedir.tar.gz."""
    start = source.peek(512)
    compression = next((m for magic, m in _COMPRESSIONS.items() if start.startswith(magic)), None)
    if start.startswith(_ZIP):
        with _blaming_the_archive():
            _unzip(source, folder)
    elif compression or start[257:262] == b"ustar" or name.endswith(_SUFFIXES):
        with _blaming_the_archive():
            _untar(
                importlib.import_module(compression).open(source) if compression else source, folder
            )
    elif file := folder.create(name):
        with file:
            shutil.copyfileobj(source, file, CHUNK)


@contextlib.contextmanager
def _blaming_the_archive() -> Iterator[None]:
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        # Each decompressor has errors of its own. Only the disk's have an errno.
        if isinstance(error, OSError) and error.errno:
            raise
        problem = (str(error).splitlines() or [type(error).__name__])[0].rstrip(":")
        raise LaunchError(f"it is cut short or damaged ({problem}). {_REMEDY}") from error


class _StrictMember(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        """tarfile takes a damaged or missing header for the archive's end."""
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


class _Forward:
    """Lets tarfile seek in a stream. Its own stream mode copies every byte several times."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._position = 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= CHUNK:
            raise tarfile.ReadError(f"a header of {size} bytes")
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        # For an empty archive, older Pythons ask for -1.
        if 0 <= position < self._position:
            raise tarfile.ReadError("a member of negative size")
        while position > self._position and self.read(min(position - self._position, CHUNK)):
            pass


def _untar(stream: IO[bytes], folder: Folder) -> None:
    reader: Any = _Forward(stream)
    tar: Any = tarfile.TarFile(fileobj=reader, tarinfo=_StrictMember)
    while member := tar.next():
        tar.members.clear()
        folder.budget.spend(member.size)
        if member.isdir():
            folder.add_directory(member.name)
        elif member.issym():
            folder.add_link(member.name, member.linkname)
        elif member.islnk():
            folder.add_hard_link(member.name, member.linkname)
        elif not member.isfile():
            skip(member.name, "it is a device or a FIFO")
        elif file := folder.create(member.name, member.mode):
            with file:
                shutil.copyfileobj(tar.extractfile(member), file, CHUNK // 4)
                file.flush()
                with contextlib.suppress(OverflowError, ValueError):
                    os.utime(file.fileno(), (member.mtime, member.mtime))
    # The checksum comes after the last member.
    while data := stream.read(CHUNK):
        folder.budget.spend(len(data), files=0)
        if data.strip(b"\0"):
            raise tarfile.ReadError("there is more after its end mark")


def _unzip(source: BinaryIO, folder: Folder) -> None:
    import zipfile

    with contextlib.ExitStack() as stack:
        if not source.seekable():
            # A zip's table of contents is at its end.
            copy = stack.enter_context(open(os.path.join(folder.scratch, "zip"), "w+b"))
            shutil.copyfileobj(source, copy, CHUNK)
            source = copy
        archive = stack.enter_context(zipfile.ZipFile(source))
        members = archive.infolist()
        folder.budget.spend(sum(member.file_size for member in members), len(members))
        for member in members:
            mode, name = member.external_attr >> 16, _zip_name(member)
            if name.endswith("/"):
                folder.add_directory(name)
            elif stat.S_ISLNK(mode):
                with archive.open(member) as content:
                    folder.add_link(name, os.fsdecode(content.read(4096)))
            elif file := folder.create(name, mode or 0o644):
                with file, archive.open(member) as content:
                    shutil.copyfileobj(content, file, CHUNK)


def _zip_name(member: Any) -> str:
    name: str = member.filename
    if not member.flag_bits & 0x800:
        # macOS and Info-ZIP write UTF-8 without saying so.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # Older tools on Windows write its own separator.
    return name.replace("\\", "/") if member.create_system == 0 else name
