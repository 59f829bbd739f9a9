"""The launcher's local socket, where rank proxies, watched Pythons and helpers call in.

An abstract socket needs no disk and opens no port, and only our own user is heard on it.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import logging
import mmap
import os
import resource
import selectors
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Iterable, Sequence

from trainlaunch.diagnosis.tracebacks import CRASH_HEADER
from trainlaunch.inject import control
from trainlaunch.model.errors import LaunchError

if TYPE_CHECKING:
    from trainlaunch.host.machine import RealMachine

log = logging.getLogger("trainlaunch")

_LONGEST_MESSAGE, _LONGEST_DUMP = 32 << 20, 1 << 20
_MOST_AT_ONCE = 64
_KINDS = {kind.__name__: kind for kind in control.Message.__subclasses__()}
_ids = itertools.count(1)


@dataclass(eq=False)
class Client:
    """One connection to the control socket."""

    socket: socket.socket
    #: As this host knows it. 0 where the system does not say.
    pid: int
    id: int = field(default_factory=lambda: next(_ids))
    unread: bytearray = field(default_factory=bytearray)
    #: For a rank's proxy.
    request: control.RankRequest | None = None
    descriptors: list[int] = field(default_factory=list)
    #: For a Python: its latest answer, and what faulthandler has written.
    state: control.PythonState | None = None
    dump: str = ""
    #: Its samples that have yet to be taken.
    sampled: control.StacksSampled | None = None
    #: For a Python that calls ``should_stop``: the memory in which it counts.
    counter: memoryview | None = None


class ControlSocket:
    """Reads the clients' messages in a thread of its own, and posts them to the loop."""

    def __init__(self, address: str, machine: RealMachine) -> None:
        self.clients: dict[int, Client] = {}
        #: What the step that is running has said of its failure.
        self.step_failure: control.StepFailed | None = None
        self._post, self._lifecycle = machine.post, machine.lifecycle
        self._address, self._is_private = address, address.startswith("/")
        self._remove_file()
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(control.socket_name(address))
        except OSError as error:
            self._listener.close()
            raise LaunchError(
                f"Cannot listen on the local socket {address}: {error.strerror or error}. If "
                "another job or host uses this machine's network, give it another link_port."
            ) from error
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
        self._remove_file()

    def _remove_file(self) -> None:
        if self._is_private:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._address)

    def catch_up(self, ended: int | None = None) -> None:
        """Posts all that has been sent so far. A process's last words must precede its exit.

        ``ended`` is a process that has exited, whose connection a fork may still hold open.
        """
        with self._changed:
            for _ in range(100):
                if not (self._is_open and self._read_ready()):
                    break
            if self._is_open:
                for client in list(self.clients.values()):
                    if client.pid == ended:
                        self._hang_up(client)

    def answer(self, connection: int, data: bytes) -> None:
        with self._changed, contextlib.suppress(KeyError, OSError):
            self.clients[connection].socket.send(data, control.NO_SIGNAL)

    def take_descriptors(self, connection: int) -> list[int]:
        """Hands over the descriptors that a client has sent."""
        with self._changed:
            if not (client := self.clients.get(connection)):
                return []
            descriptors, client.descriptors = client.descriptors, []
            return descriptors

    def describe(
        self, connections: Iterable[int], seconds: float
    ) -> dict[int, control.PythonState]:
        """Asks Pythons for their state, and gives the answers that come in that time."""
        with self._changed:
            asked = [self.clients[c] for c in connections if c in self.clients]
            for client in asked:
                client.state = None
                self.answer(client.id, control.DESCRIBE)
            self._changed.wait_for(
                lambda: all(client.state or client.id not in self.clients for client in asked),
                seconds,
            )
            return {client.id: client.state for client in asked if client.state}

    def take_samples(
        self, connections: Iterable[int], seconds: float
    ) -> dict[int, control.StacksSampled]:
        """Asks Pythons for their samples. An answer that comes too late is given the next time."""
        with self._changed:
            asked = [self.clients[c] for c in connections if c in self.clients]
            late = {client.id: client.sampled for client in asked if client.sampled}
            for client in asked:
                client.sampled = None
                self.answer(client.id, control.SAMPLE)
            self._changed.wait_for(
                lambda: all(client.sampled or client.id not in self.clients for client in asked),
                seconds,
            )
            found = {client.id: client.sampled for client in asked if client.sampled}
            for client in asked:
                client.sampled = None
            return {**late, **found}

    def hold_counters(self, connections: Sequence[int]) -> dict[int, int]:
        """Tells Pythons of the stop, and gives their calls so far. None passes a further one."""
        clients = filter(None, map(self.clients.get, connections))
        counters = {client.id: client.counter for client in clients if client.counter}
        for counter in counters.values():
            counter[control.IS_STOPPING] = 1
        # A Python that has just missed the flag has stored its count by then.
        time.sleep(0.001)
        return {connection: counter[control.CALLS] for connection, counter in counters.items()}

    def set_last_call(self, connection: int, number: int) -> None:
        if (client := self.clients.get(connection)) and client.counter:
            client.counter[control.LAST_CALL] = number

    def take_dump(self, connection: int) -> str:
        """The stacks that faulthandler has written on SIGURG."""
        with self._changed:
            client = self.clients.get(connection)
            if not client or CRASH_HEADER in client.dump:
                return ""
            dump, client.dump = client.dump, ""
            return dump

    def _serve(self) -> None:
        while self._is_open:
            self._selector.select()
            with self._changed:
                is_stuck = self._is_open and not self._read_ready()
            if is_stuck:
                # Out of descriptors, most likely. The client waits in the backlog until we are not.
                time.sleep(0.01)
        with self._changed:
            for client in list(self.clients.values()):
                self._drop(client)
        for resource_ in (self._listener, self._woken, self._selector):
            resource_.close()

    def _read_ready(self) -> bool:
        """Whether anything came."""
        ready = [key.data for key, _ in self._selector.select(0) if key.data]
        # A child that calls in to report its crash has done so before its parent speaks of it.
        new = list(itertools.takewhile(bool, (self._accept() for _ in range(_MOST_AT_ONCE))))
        for client in (*new, *ready):
            if client and client.id in self.clients:
                self._read(client)
        self._changed.notify_all()
        return bool(new or ready)

    def _accept(self) -> Client | None:
        try:
            accepted, _ = self._listener.accept()
        except OSError:
            return None
        pid, user = _credentials(accepted)
        client = Client(accepted, pid)
        if self._is_private or user == os.geteuid():
            accepted.setblocking(False)
            self.clients[client.id] = client
            self._selector.register(accepted, selectors.EVENT_READ, client)
        else:
            accepted.close()
        return client

    def _read(self, client: Client) -> None:
        flags = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
        try:
            data, rights, _, _ = client.socket.recvmsg(1 << 18, socket.CMSG_SPACE(12), flags)
        except BlockingIOError:
            return
        except OSError:
            data, rights = b"", []
        for _, _, packed in rights:
            client.descriptors += [number for (number,) in struct.iter_unpack("i", packed)]
        client.unread += data
        lines = []
        if b"\n" in data:
            *lines, client.unread = client.unread.split(b"\n")
        try:
            is_welcome = all(self._hear(client, line.decode(errors="replace")) for line in lines)
        except (LookupError, OSError, SyntaxError, TypeError, ValueError) as error:
            log.error("A message on the control socket cannot be read: %r", error)
            is_welcome = False
        if not (data and is_welcome) or len(client.unread) > _LONGEST_MESSAGE:
            self._hang_up(client)

    def _hear(self, client: Client, line: str) -> bool:
        """Passes one line on. Returns False if this client is not welcome."""
        if not line.startswith("('"):
            client.dump = f"{client.dump}{line}\n"[-_LONGEST_DUMP:]
            return True
        kind, fields = ast.literal_eval(line)
        message = _KINDS[kind](**fields)
        if isinstance(message, control.PythonState):
            client.state = message
        elif isinstance(message, control.StacksSampled):
            client.sampled = message
        elif isinstance(message, control.StepFailed):
            self.step_failure = message
        elif isinstance(message, control.PythonStarted) and not self._has_room_for(client, message):
            return False
        else:
            if isinstance(message, control.RankRequest):
                client.request = message
            elif isinstance(message, control.CounterShared):
                memory = mmap.mmap(client.descriptors[0], 8 * control.COUNTER_WORDS)
                client.counter = memoryview(memory).cast("q")
            self._post(self._lifecycle.on_control_message, client.id, message)
        return True

    def _has_room_for(self, client: Client, started: control.PythonStarted) -> bool:
        # In a PID namespace of its own, its process ids would name other processes here.
        if client.pid not in (0, started.lineage[0]["pid"]):
            return False
        # A host can have thousands of workers, and the ranks need our descriptors more.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return started.is_from_start or not len(self.clients) > limit // 4 > 0

    def _hang_up(self, client: Client) -> None:
        self._drop(client)
        _, header, crash = client.dump.partition(CRASH_HEADER)
        self._post(self._lifecycle.on_disconnected, client.id, header + crash)

    def _drop(self, client: Client) -> None:
        del self.clients[client.id]
        self._selector.unregister(client.socket)
        # Without shutdown, a process that a library's client has forked would keep it alive.
        with contextlib.suppress(OSError):
            client.socket.shutdown(socket.SHUT_RDWR)
        client.socket.close()
        while client.descriptors:
            os.close(client.descriptors.pop())


def _credentials(connection: socket.socket) -> tuple[int, int]:
    """The client's process id and user."""
    if not hasattr(socket, "SO_PEERCRED"):
        return 0, -1
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", credentials)
    return pid, user
