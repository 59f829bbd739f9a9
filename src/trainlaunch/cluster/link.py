"""The link: how a host joins it, and what its two ends, in leader.py and follower.py, share.

Each end has a thread of its own. That thread never logs or waits for the rest of the launcher, so a
blocked log or a long install cannot look like a lost host.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import selectors
import socket
import threading
import time
import zlib
from dataclasses import dataclass, field
from functools import partial
from typing import Callable, Protocol, Sequence, TypeVar, Union

from trainlaunch.cluster import wire
from trainlaunch.cluster.messages import (
    ForLaunch,
    FromLaunch,
    FromLeader,
    LinkLost,
    ToCoordinator,
    ToHosts,
    ToLeader,
)
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Doubt, Failure, Kind
from trainlaunch.model.platform import Conventions, Network, Roster
from trainlaunch.model.record import Record
from trainlaunch.model.settings import Settings
from trainlaunch.system.spawning import run_beside

log = logging.getLogger("trainlaunch")

T = TypeVar("T")
Deliver = Callable[[Union[ToHosts, LinkLost]], None]

PING_SECONDS = 0.5
# Added to peer_timeout: the wait for the last ping before a partition, and for a new connection
# after it.
RECONNECT_SECONDS = 2.5
# A peer that has been quiet for this long is in trouble, though not yet lost.
QUIET_SECONDS = 2.5
# A peer that has missed two pings may be cut off, and have news of its own.
UNREACHABLE_SECONDS = 1.25
# How long a follower has to come back after its connection was reset.
REDIAL_SECONDS = 3.5
# How long a host that knows the job has failed stays to tell those that have not joined. Under a
# loose tie, how long after its start a host waits for the others before it decides anything alone.
LINGER_SECONDS = 3

# At a rendezvous, the leader listens on the first of this many ports that no other job has.
RENDEZVOUS_PORTS = 16

_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


@dataclass(frozen=True)
class Tie(Record):
    """The hosts that stand and fall together. The first is the leader."""

    hosts: Sequence[str]
    current_host: str
    port: int
    settings: Settings
    job_name: str = ""
    secret: str = field(default="", repr=False)
    network: Network = field(default_factory=Network)
    #: See ``loose.py``.
    is_loose: bool = False
    conventions: Conventions = field(default_factory=Conventions)
    #: This host's entry for the roster.
    port_shift: int = 0

    @property
    def job(self) -> str:
        name = self.network.rendezvous.job_id if self.network.rendezvous else self.job_name
        return f"{name}/{zlib.crc32(' '.join(self.hosts).encode()):x}"

    @property
    def ports(self) -> range:
        """The ports at one of which the leader listens."""
        count = RENDEZVOUS_PORTS if self.network.rendezvous else 1
        return range(self.port, min(self.port + count, 1 << 16))

    @property
    def ports_in_words(self) -> str:
        return f"port {self.port}" + (f" to {self.ports[-1]}" if len(self.ports) > 1 else "")

    @property
    def terms(self) -> str:
        """The settings on which the hosts of a rendezvous, each started by hand, must agree."""
        names = "distribution", "max_restarts", "autosave"
        return ", ".join(f"{name}={getattr(self.settings, name)}" for name in names)

    @property
    def voucher_dir(self) -> str:
        """Not empty if the hosts must get their secret from the leader."""
        rendezvous = self.network.rendezvous
        return rendezvous.voucher_dir if rendezvous and not self.secret else ""

    @property
    def silence_limit(self) -> float:
        timeout = self.settings.peer_timeout
        return timeout + RECONNECT_SECONDS if timeout else float("inf")

    def silent(self, host: str, *, timed_out: bool = True) -> Failure:
        limit = f" for {self.settings.peer_timeout:g} s (peer_timeout)" if timed_out else ""
        summary = f"lost this host: it has not answered{limit}. It froze or its network is cut"
        doubt = Doubt.NONE if timed_out else Doubt.UNEXPLAINED
        return Failure(host, summary, phase="link", kind=Kind.LOST_HOST, doubt=doubt)


def join(
    env: Environment,
    hosts: Sequence[str],
    port: int,
    deliver: Deliver,
    *,
    is_loose: bool = False,
    port_shift: int = 0,
) -> Link:
    """Opens this host's end of the link. A lone host is a leader with no port and no followers."""
    from trainlaunch.cluster.leader import Leader

    tie = Tie(
        hosts, env.current_host, port, env.settings, env.job_name or "", port_shift=port_shift
    )
    tie = tie.replace(network=env.network, is_loose=is_loose, conventions=env.conventions)
    link: Link
    try:
        tie = tie.replace(secret=job_secret(env) if len(hosts) > 1 else "")
        if env.current_host == hosts[0]:
            link = Leader(tie, deliver)
        else:
            from trainlaunch.cluster.follower import Follower

            link = Follower(tie, deliver)
    except LaunchError as error:
        if not is_loose:
            raise
        log.info("This host goes on without the others. %s", error)
        link = Leader(tie.replace(hosts=[env.current_host]), deliver)
    link.start()
    return link


def job_secret(env: Environment) -> str:
    """What all hosts know and strangers do not; empty if the job has none."""
    path = env.settings.secret_file
    if not path:
        return env.settings.secret
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            secret = file.read().strip()
    except OSError as error:
        raise LaunchError(f"Cannot read the secret_file {path}: {error.strerror}.") from error
    if not secret:
        raise LaunchError(f"The secret_file {path} is empty. Put the job's secret in it.")
    return secret


def closed(host: str) -> Failure:
    summary = "lost this host: its connection closed. Its launcher or container was killed"
    return Failure(host, summary, phase="link", kind=Kind.LOST_HOST)


def garbled(host: str, error: wire.WireError) -> Failure:
    return Failure(host, f"lost this host: {error}", phase="link", kind=Kind.LOST_HOST)


class Connection:
    """One TCP connection between a follower and the leader, which never blocks."""

    def __init__(self, connected: socket.socket, address: str, opened: float) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.address, self.own_address = address, connected.getsockname()[0]
        self.opened = opened
        self.codec = wire.Codec()
        #: Who it claims to be, and the handshake's next frame.
        self.host = self.session = self.expecting = ""
        self.port_shift, self.terms = 0, ""
        #: It has named the leader's own job.
        self.knows_job = False
        #: It did not end as it does when the other side closes it or dies.
        self.was_reset = False
        self._unsent = b""

    def send(self, frame: wire.Frame, *, signed: bool = True) -> None:
        self._unsent += self.codec.encode(frame, signed=signed)
        self.flush()

    def ping(self) -> None:
        if self._unsent:
            self.flush()
        else:
            self.send(wire.PING)

    def flush(self) -> None:
        # Reading finds a dead peer. Acting here could drop a verdict that is waiting to be read.
        try:
            if self._unsent:
                self._unsent = self._unsent[self.socket.send(self._unsent, _NO_SIGNAL) :]
        except OSError as error:
            # The system reports a reset only once.
            self.was_reset |= not isinstance(error, (BlockingIOError, BrokenPipeError))


class CoordinatorLine(Protocol):
    """A life cycle's way to its coordinator: the link, or a launch's share of it."""

    def send(self, message: ToCoordinator) -> None: ...

    def waiting_for(self) -> str: ...

    def close(self, hurry: Callable[[], bool]) -> None: ...


class _LaunchLine:
    """Carries one launch's messages over the job's link."""

    def __init__(self, link: Link, key: str) -> None:
        self._link, self._key = link, key

    def send(self, message: ToCoordinator) -> None:
        self._link.send(ForLaunch(self._key, message))

    def waiting_for(self) -> str:
        return "the script's other hosts"

    def close(self, hurry: Callable[[], bool]) -> None:
        self._link.launches.pop(self._key, None)


class Link:
    """One end of the link. ``send`` takes this host's messages, ``deliver`` gets the answers."""

    def __init__(self, tie: Tie, deliver: Deliver) -> None:
        self.tie = tie
        self._deliver = deliver
        #: What delivers to each open launch, by its key.
        self.launches: dict[str, Deliver] = {}
        self._loss: LinkLost | None = None
        self._roster: Roster | None = None
        self._has_met = threading.Event()
        #: Seconds that this thread has been awake. Our own stall is not a peer's silence.
        self.now = 0.0
        self.next_tick = 0.0
        self.finished = False
        self.selector = selectors.DefaultSelector()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        self.selector.register(self._woken, selectors.EVENT_READ, self._run_calls)
        self._thread = threading.Thread(target=self._run, name="link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, message: ToLeader) -> None:
        self.soon(partial(self.on_own_message, message))

    def open_launch(self, key: str, hosts: Sequence[str], deliver: Deliver) -> CoordinatorLine:
        self.launches[key] = deliver
        if self._loss:
            deliver(self._loss)
        self.send(ForLaunch(key, None, tuple(hosts)))
        return _LaunchLine(self, key)

    def deliver(self, message: FromLeader | LinkLost) -> None:
        if isinstance(message, Roster):
            self._roster = message
            self._has_met.set()
        elif not isinstance(message, FromLaunch):
            self._deliver(message)
        elif message.only_to in ("", self.tie.current_host):
            self.launches.get(message.key, lambda _: None)(message.message)
        if isinstance(message, LinkLost):
            self.lose_launches(message)

    def await_roster(self) -> Roster:
        """Blocks until every host of a rendezvous has joined, or the link has been closed."""
        self._has_met.wait()
        if not self._roster:
            raise LaunchError("The job has ended.")
        return self._roster

    def lose_launches(self, loss: LinkLost) -> None:
        self._loss = loss
        for deliver in list(self.launches.values()):
            deliver(loss)

    def close(self, hurry: Callable[[], bool] = lambda: True) -> None:
        """Wait until the other hosts have the verdict, or briefly once ``hurry()`` is true."""
        if self.tie.is_loose:
            # Whatever has been said goes out first.
            self.soon(self.on_leaving)
        while self._thread.is_alive() and not hurry():
            self._thread.join(0.1)
        self._thread.join(LINGER_SECONDS + PING_SECONDS)
        self.finished = True
        self._has_met.set()
        self.soon(lambda: None)

    def waiting_for(self) -> str:
        raise NotImplementedError

    def on_own_message(self, message: ToLeader) -> None:
        raise NotImplementedError

    def on_frame(self, connection: Connection, frame: wire.Frame) -> None:
        raise NotImplementedError

    def on_end(self, connection: Connection, error: wire.WireError | None) -> None:
        raise NotImplementedError

    def on_tick(self) -> float:
        """Returns the seconds until the next tick."""
        raise NotImplementedError

    def on_leaving(self) -> None:
        """Under a loose tie, this host's job is over."""
        self.finished = True

    def on_finished(self) -> None:
        """Close the sockets that are not in the selector."""

    def soon(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        with contextlib.suppress(OSError):
            self._wake.send(b".", _NO_SIGNAL)

    def in_background(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        def run() -> None:
            self.soon(partial(then, work()))

        run_beside("link-call", run)

    def watch(self, connection: Connection) -> None:
        reader = partial(self._read, connection)
        self.selector.register(connection.socket, selectors.EVENT_READ, reader)

    def unwatch(self, connection: Connection) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self.selector.unregister(connection.socket)

    def drop(self, connection: Connection) -> None:
        self.unwatch(connection)
        # Without shutdown, a process that the caller has forked would keep the connection alive.
        with contextlib.suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)
        connection.socket.close()

    def _run(self) -> None:
        try:
            self._loop()
        except Exception as error:
            summary = f"the launcher's link failed: {error!r}"
            self.deliver(LinkLost(Failure(self.tie.current_host, summary)))
        finally:
            self.on_finished()
            for key in list(self.selector.get_map().values()):
                assert isinstance(key.fileobj, socket.socket)
                with contextlib.suppress(OSError):
                    key.fileobj.shutdown(socket.SHUT_RDWR)
                key.fileobj.close()
            self.selector.close()
            self._wake.close()

    def _loop(self) -> None:
        before = time.monotonic()
        while not self.finished:
            ready = self.selector.select(self.next_tick - self.now)
            moment = time.monotonic()
            self.now += min(moment - before, 2 * PING_SECONDS)
            before = moment
            for key, _ in ready:
                # An earlier event of this batch may have retired the socket.
                if self.selector.get_map().get(key.fd) is key:
                    key.data()
            if self.now >= self.next_tick and not self.finished:
                self.next_tick = self.now + self.on_tick()

    def _run_calls(self) -> None:
        self._woken.recv(4096)
        while not self._calls.empty():
            self._calls.get()()

    def _read(self, connection: Connection) -> None:
        try:
            data = connection.socket.recv(wire.LONGEST_LINE)
        except BlockingIOError:
            return
        except OSError:
            data, connection.was_reset = b"", True
        error = None
        try:
            for frame in connection.codec.decode(data):
                self.on_frame(connection, frame)
                if connection.socket.fileno() < 0:
                    return
        except wire.WireError as refused:
            error = refused
        if error or not data:
            self.on_end(connection, error)
            self.drop(connection)
