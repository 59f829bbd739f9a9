"""The launcher's local socket, where rank proxies, watched Pythons and helpers call in.

It is an abstract socket: it needs no disk and opens no port. Only our own user is heard. Hosts on
loopback, which may be on macOS, use a path in a private folder instead.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
import struct
import threading
from typing import Any, Callable, NamedTuple

_LARGEST_REQUEST = 8 << 20


class Call(NamedTuple):
    request: dict[str, Any]
    descriptors: list[int]
    connection: socket.socket
    #: What the caller has sent since its request.
    received: bytearray

    def answer(self, status: int = 0) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(bytes([status]))


class HungUp(NamedTuple):
    call: Call


class Gate:
    def __init__(self, name: str, post: Callable[[object], None]) -> None:
        self._post = post
        self._connections: set[socket.socket] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        self._is_private = name.startswith("/")
        if self._is_private:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name)
        self._listener.bind(name if self._is_private else "\0" + name)
        self._listener.listen(1024)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        for connection in (self._listener, *self._connections.copy()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError, EOFError, TypeError):
            connection.setblocking(True)
            if self._is_private or _user_of(connection) == os.geteuid():
                call = _read_call(connection)
                self._post(call)
                try:
                    while data := connection.recv(1 << 16):
                        call.received.extend(data[: _LARGEST_REQUEST - len(call.received)])
                finally:
                    self._post(HungUp(call))
        self._connections.discard(connection)


def _user_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def _read_call(connection: socket.socket) -> Call:
    flags = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
    header, rights, _, _ = connection.recvmsg(4, socket.CMSG_SPACE(4), flags)
    size = int.from_bytes(header, "big")
    if size > _LARGEST_REQUEST:
        raise ValueError("request too large")
    with connection.makefile("rb") as stream:
        request = dict(marshal.loads(stream.read(size)))
    descriptors = [struct.unpack("i", data)[0] for _, _, data in rights]
    return Call(request, descriptors, connection, bytearray())
