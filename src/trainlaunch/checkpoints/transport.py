"""How hosts talk while they share their folders: HTTP, between those that know one token.

The leader draws the token, and it goes over the link to the hosts that have joined the job. Each
host serves only the files that it has listed, and only until its attempt starts. The leader also
holds the *rounds*: it hears something from every host, and then answers each.
"""

from __future__ import annotations

import contextlib
import hmac
import http.client
import http.server
import json
import socket
import socketserver
import threading
import time
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Callable, Iterator, Mapping, Sequence, Tuple

from trainlaunch.model.errors import LaunchError

Address = Tuple[str, int]
#: Takes what each host has said, and gives each its answer.
Combine = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_CONNECT_SECONDS = 10
_HEARTBEAT_SECONDS = 0.5
_CLOCK_SAMPLES = 5
_CHUNK_BYTES = 1 << 20


@dataclass
class _Round:
    """One question to all hosts, on the leader."""

    said: dict[str, Any] = field(default_factory=dict)
    answers: Mapping[str, Any] = field(default_factory=dict)
    is_answered: threading.Event = field(default_factory=threading.Event)
    #: How many hosts have yet to be sent their answers.
    waiting: int = 0


class SharingServer(socketserver.ThreadingTCPServer):
    """This host's end. It listens from the start, and answers once ``admit`` has been called."""

    daemon_threads, block_on_close, request_queue_size = True, False, 4096

    def __init__(self, address: str, patience: float) -> None:
        super().__init__((address, 0), _RequestHandler)
        self.port: int = self.server_address[1]
        self.patience, self.token = patience, ""
        #: Opens one of the files that this host has listed, and gives its listed size.
        self.open_file: Callable[[str, str], tuple[BinaryIO, int]] | None = None
        #: Where each host has called from.
        self.callers: dict[str, str] = {}
        self.rounds: dict[int, _Round] = {}
        self.changed = threading.Condition()
        self.is_closed = False

    def admit(self, token: str) -> None:
        self.token = token
        threading.Thread(target=self._accept, name="sharing-server", daemon=True).start()

    def hold_round(self, number: int, hosts: Sequence[str], own: Any, combine: Combine) -> Any:
        """Waits for the other hosts, and answers them. The leader is the first of ``hosts``."""
        with self.changed:
            held = self.rounds.setdefault(number, _Round())
            held.said[hosts[0]] = own
            self.changed.wait_for(lambda: self.is_closed or held.said.keys() >= set(hosts))
        if self.is_closed:
            raise LaunchError("the job has ended")
        held.answers = combine({host: held.said.pop(host) for host in hosts})
        held.is_answered.set()
        with self.changed:
            self.changed.wait_for(lambda: self.is_closed or not held.waiting)
            del self.rounds[number]
        return held.answers[hosts[0]]

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()
        # That wakes the thread that is accepting.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """Says nothing. A host sees its request fail, and a stranger is owed no line in the log."""

    def _accept(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while not self.is_closed:
                self.process_request(*self.get_request())


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    """Answers one request. Every answer ends when the connection does."""

    server: SharingServer
    timeout = _CONNECT_SECONDS
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        shown = self.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(shown, f"Bearer {self.server.token}".encode()):
            self.send_error(403)
            return
        self.connection.settimeout(self.server.patience)
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        if self.path == "/clock":
            self.wfile.write(b"%d" % time.time_ns())
        elif self.path == "/round":
            self._take_part(**request)
        elif self.path == "/files":
            self._send_files(**request)

    def log_message(self, format: str, *arguments: object) -> None:
        """Keeps requests out of the log."""

    def _take_part(self, number: int, host: str, said: Any) -> None:
        server = self.server
        with server.changed:
            server.callers[host] = self.client_address[0]
            held = server.rounds.setdefault(number, _Round())
            held.said[host] = said
            held.waiting += 1
            server.changed.notify_all()
        try:
            # Spaces, which JSON ignores, tell a slow round from a lost leader.
            while not held.is_answered.wait(_HEARTBEAT_SECONDS):
                if server.is_closed:
                    return
                self.wfile.write(b" ")
            self.wfile.write(json.dumps(held.answers[host]).encode())
        finally:
            with server.changed:
                held.waiting -= 1
                server.changed.notify_all()

    def _send_files(self, folder: str, names: Sequence[str]) -> None:
        """Each file follows an empty line. Any other line says why it does not."""
        assert self.server.open_file
        for name in names:
            try:
                file, size = self.server.open_file(folder, name)
            except OSError as error:
                self.wfile.write(f"{error.strerror}\n".encode())
                return
            with file:
                self.wfile.write(b"\n")
                if size and self.connection.sendfile(file, 0, size) < size:
                    return


class SharingClient:
    """This host's requests to the others. Each raises LaunchError if it cannot be finished."""

    def __init__(self, token: str, patience: float) -> None:
        self._token, self._patience = token, patience

    def clock_offset(self, host: str, address: Address) -> int:
        """The nanoseconds by which that host's clock is ahead, or 0 if that cannot be measured."""
        samples = []
        for _ in range(_CLOCK_SAMPLES):
            before = time.time_ns()
            with self._request(host, address, "/clock", {}) as response:
                theirs, after = int(response.read()), time.time_ns()
            samples.append((after - before, theirs - (before + after) // 2))
        doubt, offset = min(samples)
        return offset if abs(offset) > doubt else 0

    def take_part(self, leader: str, address: Address, number: int, host: str, said: Any) -> Any:
        request = {"number": number, "host": host, "said": said}
        with self._request(leader, address, "/round", request) as response:
            return json.load(response)

    def fetch(
        self, host: str, address: Address, folder: str, sizes: Mapping[str, int]
    ) -> Iterator[tuple[str, Iterator[memoryview]]]:
        """Gives each file's name and its pieces, which must be used up before the next."""
        buffer = memoryview(bytearray(_CHUNK_BYTES))

        def pieces(name: str, left: int) -> Iterator[memoryview]:
            with _talking_to(host):
                while left:
                    if not (count := response.readinto(buffer[:left])):
                        raise LaunchError(f"{host} has stopped sending {name}")
                    left -= count
                    yield buffer[:count]

        request = {"folder": folder, "names": list(sizes)}
        with self._request(host, address, "/files", request) as response:
            for name, size in sizes.items():
                if (line := response.readline(1000)) != b"\n":
                    why = line.decode(errors="replace").strip() or "its connection has closed"
                    raise LaunchError(f"{host} cannot send {name}: {why}")
                yield name, pieces(name, size)

    @contextlib.contextmanager
    def _request(
        self, host: str, address: Address, path: str, request: object
    ) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection(*address, timeout=_CONNECT_SECONDS)
        with _talking_to(f"{host} on port {address[1]}"), contextlib.closing(connection):
            connection.connect()
            connection.sock.settimeout(self._patience)
            headers = {"Authorization": f"Bearer {self._token}"}
            connection.request("POST", path, json.dumps(request).encode(), headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise LaunchError(f"{host} has refused this host: {response.reason}")
                yield response


@contextlib.contextmanager
def _talking_to(whom: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, http.client.HTTPException) as error:
        # A round that the leader has given up ends with no JSON.
        why = "it has hung up" if isinstance(error, ValueError) else None
        why = why or getattr(error, "strerror", None) or str(error)
        raise LaunchError(f"{whom} does not answer: {why}") from error
