"""The launcher's local socket, where rank proxies, watched Pythons and helpers call in.

An abstract socket needs no disk and opens no port, and only our own user is heard on it.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import logging
import os
import resource
import selectors
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from typing import Callable, Iterable

from trainlaunch.host.policy.events import Disconnected, Received
from trainlaunch.standalone import control

log = logging.getLogger("trainlaunch")

_LONGEST_MESSAGE = 32 << 20
_KINDS = {kind.__name__: kind for kind in control.Message.__subclasses__()}
_ids = itertools.count(1)


@dataclass(eq=False)
class Caller:
    socket: socket.socket
    id: int = field(default_factory=lambda: next(_ids))
    unread: bytearray = field(default_factory=bytearray)
    #: For a rank's proxy: its request, and the descriptors that came with it.
    request: control.RankRequest | None = None
    descriptors: list[int] = field(default_factory=list)
    #: For a Python: its latest answer, and what faulthandler has written.
    state: control.PythonState | None = None
    dump: str = ""


class ControlSocket:
    def __init__(self, address: str, post: Callable[[Received | Disconnected], None]) -> None:
        self.callers: dict[int, Caller] = {}
        self._post = post
        self._is_private = address.startswith("/")
        if self._is_private:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(control.socket_name(address))
        except OSError:
            self._listener.close()
            raise
        self._listener.listen(4096)
        self._listener.setblocking(False)
        self._woken, self._wake = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._changed = threading.Condition()
        self._is_open = True
        self._thread = threading.Thread(target=self._serve, name="control", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._is_open = False
        self._wake.close()
        self._thread.join()

    def catch_up(self) -> None:
        """Posts all that has been sent so far. A process's last words must precede its exit."""
        with self._changed:
            for _ in range(100):
                if not (self._is_open and self._read_ready()):
                    break

    def answer(self, connection: int, data: bytes) -> None:
        with self._changed, contextlib.suppress(KeyError, OSError):
            self.callers[connection].socket.send(data, getattr(socket, "MSG_NOSIGNAL", 0))

    def describe(self, connections: Iterable[int], seconds: float) -> None:
        """Asks Pythons for their ``state``, and waits for it."""
        with self._changed:
            asked = [self.callers[c] for c in connections if c in self.callers]
            for caller in asked:
                caller.state, caller.dump = None, ""
                self.answer(caller.id, control.DESCRIBE)
            self._changed.wait_for(
                lambda: all(caller.state or caller.id not in self.callers for caller in asked),
                seconds,
            )

    def _serve(self) -> None:
        while self._is_open:
            self._selector.select()
            with self._changed:
                is_stuck = self._is_open and not self._read_ready()
            if is_stuck:
                # Out of descriptors, most likely. The caller waits in the backlog until we are not.
                time.sleep(0.01)
        with self._changed:
            for caller in list(self.callers.values()):
                self._drop(caller)
        for resource_ in (self._listener, self._woken, self._selector):
            resource_.close()

    def _read_ready(self) -> bool:
        """Whether anything came."""
        progress = False
        for key, _ in self._selector.select(0):
            if key.fileobj is self._listener:
                progress |= self._accept()
            elif key.data:
                self._read(key.data)
                progress = True
        self._changed.notify_all()
        return progress

    def _accept(self) -> bool:
        try:
            accepted, _ = self._listener.accept()
        except OSError:
            return False
        if self._is_private or _user_of(accepted) == os.geteuid():
            accepted.setblocking(False)
            caller = Caller(accepted)
            self.callers[caller.id] = caller
            self._selector.register(accepted, selectors.EVENT_READ, caller)
        else:
            accepted.close()
        return True

    def _read(self, caller: Caller) -> None:
        flags = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
        try:
            data, rights, _, _ = caller.socket.recvmsg(1 << 18, socket.CMSG_SPACE(4), flags)
        except BlockingIOError:
            return
        except OSError:
            data, rights = b"", []
        caller.descriptors += [struct.unpack("i", packed)[0] for _, _, packed in rights]
        caller.unread += data
        lines = []
        if b"\n" in data:
            *lines, caller.unread = caller.unread.split(b"\n")
        try:
            is_welcome = all(self._hear(caller, line.decode(errors="replace")) for line in lines)
        except (KeyError, SyntaxError, TypeError, ValueError) as error:
            log.error("A message on the control socket cannot be read: %r", error)
            is_welcome = False
        if not (data and is_welcome) or len(caller.unread) > _LONGEST_MESSAGE:
            self._drop(caller)
            self._post(Disconnected(caller.id))

    def _hear(self, caller: Caller, line: str) -> bool:
        """False if there is no room for this caller."""
        if not line.startswith("('"):
            caller.dump += line + "\n"
            return True
        kind, fields = ast.literal_eval(line)
        message = _KINDS[kind](**fields)
        if isinstance(message, control.PythonState):
            caller.state = message
            return True
        if isinstance(message, control.RankRequest):
            caller.request = message
        elif isinstance(message, control.PythonStarted) and message.is_fork:
            # A host can have thousands of workers, and the ranks need our descriptors more.
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            if len(self.callers) > limit // 4 > 0:
                return False
        self._post(Received(caller.id, message))
        return True

    def _drop(self, caller: Caller) -> None:
        del self.callers[caller.id]
        self._selector.unregister(caller.socket)
        # Without shutdown, a process that a library's caller has forked would keep it alive.
        with contextlib.suppress(OSError):
            caller.socket.shutdown(socket.SHUT_RDWR)
        caller.socket.close()
        while caller.descriptors:
            os.close(caller.descriptors.pop())


def _user_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])
