"""Unpacks a tar or zip file."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tarfile
import zipfile
from typing import IO, Any

from trainlaunch.model.errors import LaunchError
from trainlaunch.staging.folder import Folder, skip

_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".tar.bz2", ".tar.xz", ".zip")
_ZIP_NAME_IS_UTF8, _ZIP_MADE_ON_WINDOWS = 0x800, 0


def unpack(file: IO[bytes], name: str, folder: Folder) -> None:
    """Unpacks an archive, or copies any other file as ``name``.

    The content decides, because the SDK calls any upload sourcedir.tar.gz.
    """
    try:
        # In this order: a tar whose last member is a zip passes for one.
        if _is_tar(file):
            _untar(file, folder)
        elif zipfile.is_zipfile(file):
            _unzip(file, folder)
        elif name.endswith(_SUFFIXES):
            raise ValueError("neither a tar nor a zip file")
        elif target := folder.add_file(name):
            file.seek(0)
            _fill(target, file)
    except Exception as error:
        # Each decompressor has errors of its own. Only the disk's have an errno.
        if isinstance(error, LaunchError) or getattr(error, "errno", None):
            raise
        raise LaunchError(
            f"it is cut short or damaged ({error}). Pack and upload the code again"
        ) from error


class StrictMember(tarfile.TarInfo):
    """A member of a tar file, whose damaged header is an error."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        """Reads the next header.

        tarfile would take a damaged or missing header for the archive's end.
        """
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


def _is_tar(file: IO[bytes]) -> bool:
    try:
        tarfile.open(fileobj=file).close()
    except tarfile.TarError:
        return False
    finally:
        file.seek(0)
    return True


def _untar(file: IO[bytes], folder: Folder) -> None:
    with tarfile.open(fileobj=file, tarinfo=StrictMember) as tar:
        for member in tar:
            folder.budget.spend(member.size)
            if member.isdir():
                folder.add_directory(member.name)
            elif member.issym():
                folder.add_link(member.name, member.linkname)
            elif member.islnk():
                folder.add_hard_link(member.name, member.linkname)
            elif not (content := tar.extractfile(member)):
                skip(member.name, "it is a device or a FIFO")
            elif target := folder.add_file(member.name, member.mode):
                _fill(target, content)
                with contextlib.suppress(OverflowError, ValueError):
                    os.utime(target, (member.mtime, member.mtime))
        # The checksum comes after the last member, where tarfile stops reading.
        while rest := tar.fileobj.read(1 << 20):
            folder.budget.spend(len(rest), files=0)
            if rest.strip(b"\0"):
                raise tarfile.ReadError("there is more after its end mark")


def _unzip(file: IO[bytes], folder: Folder) -> None:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        folder.budget.spend(sum(member.file_size for member in members), len(members))
        for member in members:
            mode, name = member.external_attr >> 16, _zip_name(member)
            with archive.open(member) as content:
                if name.endswith("/"):
                    folder.add_directory(name)
                elif stat.S_ISLNK(mode):
                    folder.add_link(name, os.fsdecode(content.read(4096)))
                elif target := folder.add_file(name, mode or 0o644):
                    _fill(target, content)


def _fill(path: str, content: IO[bytes]) -> None:
    # Not "wb": ext4 would flush the truncated file to the disk at its close.
    with open(path, "ab") as file:
        shutil.copyfileobj(content, file, 1 << 20)


def _zip_name(member: zipfile.ZipInfo) -> str:
    if member.create_system == _ZIP_MADE_ON_WINDOWS:
        return member.filename.replace("\\", "/")
    if member.flag_bits & _ZIP_NAME_IS_UTF8:
        return member.filename
    # Other systems store a name's own bytes, which zipfile has read as Windows would.
    return os.fsdecode(member.orig_filename.encode("cp437"))
