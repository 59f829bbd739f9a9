"""Pipe mode: a FIFO for each epoch, through which a host reads its share of a channel."""

from __future__ import annotations

import contextlib
import errno
import gzip
import io
import itertools
import os
import shutil
import struct
import threading
import zlib
from typing import IO, Callable, Sequence

from trainlaunch.tools.local.job import Input

_RECORD_MAGIC = 0xCED7230A
_LARGEST_RECORD = (1 << 29) - 1


class Feeder:
    """Writes one host's channel into its FIFOs, one for each epoch."""

    def __init__(
        self,
        channel: Input,
        path: str,
        parts_of: Callable[[int], Sequence[tuple[str, str | bytes]]],
        fail: Callable[[str], None],
    ) -> None:
        """``parts_of`` gives an epoch's files and values, with names. ``fail`` ends the job."""
        self._channel, self._path, self._parts_of, self._fail = channel, path, parts_of, fail
        self._closed = threading.Event()
        os.mkfifo(f"{path}_0")
        self._thread = threading.Thread(target=self._feed, name="pipe", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stops feeding. Call it once the host has ended."""
        self._closed.set()
        self._thread.join()

    def _feed(self) -> None:
        for epoch in itertools.count():
            fifo = f"{self._path}_{epoch}"
            descriptor = self._wait_for_reader(fifo)
            # A second reader would get nothing, or wait for ever.
            with contextlib.suppress(OSError):
                os.unlink(fifo)
            if descriptor is None:
                return
            # A script may leave an epoch early.
            with contextlib.suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
                os.mkfifo(f"{self._path}_{epoch + 1}")
                self._write_epoch(epoch, pipe)

    def _wait_for_reader(self, fifo: str) -> int | None:
        while not self._closed.wait(0.02):
            try:
                descriptor = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    return None
            else:
                os.set_blocking(descriptor, True)
                return descriptor
        return None

    def _write_epoch(self, epoch: int, pipe: IO[bytes]) -> None:
        for name, part in self._parts_of(epoch):
            try:
                self._write(part, pipe)
            except BrokenPipeError:
                raise
            except (OSError, EOFError, zlib.error) as error:
                # Before the pipe closes, or the script would take this for the end of the data.
                self._fail(f"the channel {self._channel.name} cannot stream {name}: {error}")
                return

    def _write(self, part: str | bytes, pipe: IO[bytes]) -> None:
        with self._open(part) as source:
            if self._channel.record_wrapper != "RecordIO":
                shutil.copyfileobj(source, pipe)
                return
            data = source.read(_LARGEST_RECORD + 1)
        if len(data) > _LARGEST_RECORD:
            raise OSError("a RecordIO record must be under 512 MiB")
        pipe.writelines([struct.pack("<II", _RECORD_MAGIC, len(data)), data, bytes(-len(data) % 4)])

    def _open(self, part: str | bytes) -> io.BufferedIOBase:
        if isinstance(part, bytes):
            return io.BytesIO(part)
        return gzip.open(part) if self._channel.compression == "Gzip" else open(part, "rb")
