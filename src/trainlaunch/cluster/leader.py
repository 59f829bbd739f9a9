"""The leader's end of the link. A job on one host has a leader with no port and no followers."""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import socket
from functools import partial
from typing import Mapping, Sequence

from trainlaunch.cluster import link, names, wire
from trainlaunch.cluster.coordinator import PARTITION_SECONDS, Coordinator
from trainlaunch.cluster.launch_coordinators import LaunchCoordinators
from trainlaunch.cluster.link import Connection, Link, Tie
from trainlaunch.cluster.messages import (
    ForLaunch,
    FromLaunch,
    FromLeader,
    Member,
    Ready,
    Start,
    ToLeader,
    Verdict,
)
from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.outcome import Failure, Kind
from trainlaunch.model.platform import Roster

_HANDSHAKE_SECONDS = 15
# Strangers must not use up our file descriptors.
_HANDSHAKES_PER_ADDRESS = 16
_SPARE_HANDSHAKES = 256
# A caller that cannot redeem the voucher is a stranger, unless the host itself fails to come.
_UNPROVED_SECONDS = 15
_UNPROVED = (
    "this host cannot prove that it is the job's, for want of MUNGE or of a shared --output. "
    f"Set the variable {setting_key('secret').upper()} on every host"
)


class _Peer:
    """A follower that has joined."""

    def __init__(self, connection: Connection, heard: float) -> None:
        self.connection = connection
        self.heard = heard
        self.received = 0
        self.redial_by = math.inf
        #: The connection that this one replaced. The follower may still be reading it.
        self.retired: Connection | None = None


class Leader(Link):
    """Admits the followers, and carries messages between them and the coordinator."""

    def __init__(self, tie: Tie, deliver: link.Deliver) -> None:
        self._voucher = None
        with contextlib.ExitStack() as undo:
            self._listener = undo.enter_context(_listen(tie)) if len(tie.hosts) > 1 else None
            if self._listener and tie.voucher_dir:
                from trainlaunch.cluster.vouchers import Voucher

                self._voucher = Voucher(tie.job, tie.voucher_dir)
                tie = tie.replace(secret=self._voucher.secret)
            undo.pop_all()
        super().__init__(tie, deliver)
        self._job, self._rendezvous = tie.job, tie.network.rendezvous
        members = tie.hosts[:1] if tie.is_loose else tie.hosts
        self._coordinator = Coordinator(
            members, tie.settings, tie.conventions, is_loose=tie.is_loose
        )
        if self._listener and tie.network.shares_at_start(tie.settings):
            self._coordinator.begin_with_sharing()
        self._launches = LaunchCoordinators(tie.settings, tie.conventions)
        if tie.is_loose and self._listener:
            self._coordinator.open_until = link.LINGER_SECONDS
        self._absent = dict.fromkeys(tie.hosts[1:], "")
        #: The absent hosts whose callers could not redeem the voucher, and when to believe them.
        self._unproved: dict[str, float] = {}
        self._peers: dict[str, _Peer] = {}
        self._handshakes: dict[Connection, None] = {}
        self._handshakes_from: dict[str, list[Connection]] = {}
        self._lookups: dict[str, list[Connection]] = {}
        self._said: list[wire.Frame] = []
        self._decided_at = math.inf
        self._patience = 0.0
        if self._listener:
            self.selector.register(self._listener, selectors.EVENT_READ, self._accept)
        elif self._rendezvous:
            self.deliver(Roster(("127.0.0.1",), (tie.port_shift,)))

    def waiting_for(self) -> str:
        if self._absent:
            refusals = "".join(f"; {refusal}" for refusal in self._refusals()[:1])
            return f"{names.listed(list(self._absent))} to join{refusals}"
        goal = "finish" if self._coordinator.started else "be ready"
        return f"{names.listed(self._coordinator.awaited())} to {goal}"

    def on_own_message(self, message: ToLeader) -> None:
        self._receive(self.tie.current_host, message)

    def on_frame(self, connection: Connection, frame: wire.Frame) -> None:
        if connection in self._handshakes:
            self._shake_hands(connection, frame)
            return
        peer = self._peers[connection.host]
        peer.heard = self.now
        if peer.retired:
            self.drop(peer.retired)
            peer.retired = None
        if frame["type"] == "ping":
            return
        # After a reconnection the follower repeats everything that it has numbered.
        if (number := wire.field(frame, "n", int)) in (peer.received, wire.UNNUMBERED):
            peer.received += number == peer.received
            self._receive(connection.host, wire.from_frame(ToLeader, frame))

    def on_end(self, connection: Connection, error: wire.WireError | None) -> None:
        if connection in self._handshakes:
            self._refuse(connection, str(error or ""), final=True)
        elif error:
            self._lose(link.garbled(connection.host, error))
        elif connection.was_reset:
            self._peers[connection.host].redial_by = self.now + link.REDIAL_SECONDS
            self.next_tick = self.now
        else:
            self._lose(link.closed(connection.host))

    def on_tick(self) -> float:
        for connection in list(self._handshakes):
            if self.now - connection.opened > _HANDSHAKE_SECONDS:
                self._refuse(connection, "")
        unreachable = []
        for host, peer in list(self._peers.items()):
            silence = self.now - peer.heard
            holds_up = self.tie.is_loose and self._coordinator.is_waiting
            if silence > self.tie.silence_limit:
                self._lose(self.tie.silent(host))
            elif holds_up and silence > link.QUIET_SECONDS:
                self._lose(self.tie.silent(host, timed_out=False))
            elif self.now >= peer.redial_by:
                self._lose(link.closed(host))
            else:
                peer.connection.ping()
                if silence > link.UNREACHABLE_SECONDS or peer.redial_by < math.inf:
                    unreachable.append(self.tie.silent(host, timed_out=False))
        self._coordinator.note_unreachable(unreachable, self.now)
        self._launches.note_unreachable(unreachable, self.now)
        self._announce(self._launches.tick(self.now))
        for host, deadline in self._unproved.items():
            if host in self._absent and self.now >= deadline:
                self._absent.clear()
                self._suspect(Failure(host, _UNPROVED, phase="link"))
        if self._absent and self.now >= self.tie.settings.join_timeout:
            if not self.tie.is_loose:
                self._suspect(self._never_joined())
            self._absent.clear()
        self._announce(self._coordinator.tick(self.now))
        waited = self.now - self._decided_at
        self.finished |= waited >= (self._patience if self._peers else 0) + link.LINGER_SECONDS
        return link.PING_SECONDS

    def on_leaving(self) -> None:
        # After a verdict, the followers hang up as soon as they have it.
        self.finished |= not (self._coordinator.verdict and self._peers)

    def on_finished(self) -> None:
        if self._voucher:
            self._voucher.withdraw()
        for peer in self._peers.values():
            if peer.retired:
                self.drop(peer.retired)

    def _receive(self, host: str, message: ToLeader) -> None:
        if isinstance(message, ForLaunch):
            self._announce(self._launches.receive(host, message, self.now))
        else:
            self._launches.overhear(host, message)
            self._announce(self._coordinator.receive(host, message, self.now))

    def _with_members(self, ready: Mapping[str, Ready]) -> Start:
        addresses = {host: peer.connection.address for host, peer in self._peers.items()}
        return Start(tuple(Member(host, addresses.get(host, ""), ready[host]) for host in ready))

    def _announce(self, news: Sequence[FromLeader]) -> None:
        for message in news:
            frame = {**wire.to_frame(message), "n": len(self._said)}
            self._said.append(frame)
            for peer in self._peers.values():
                peer.connection.send(frame)
            if isinstance(message, Start):
                message = self._with_members(self._coordinator.ready)
            elif isinstance(message, FromLaunch) and isinstance(message.message, Start):
                start = self._with_members(self._launches.ready(message.key))
                message = message.replace(message=start)
            elif isinstance(message, Verdict):
                # A follower that misses the verdict would blame us, so sit out a short partition.
                long = self.tie.settings.peer_timeout or 60
                if not self.tie.is_loose:
                    self._patience = long if message.succeeded else PARTITION_SECONDS
                self._decided_at = self.now - link.PING_SECONDS
            self.deliver(message)
        # Followers hang up when they have the verdict.
        if self._coordinator.verdict and not self._peers and not self._absent:
            self.finished = True

    def _suspect(self, failure: Failure) -> None:
        self._announce(self._coordinator.suspect_host(failure, self.now))

    def _lose(self, failure: Failure) -> None:
        peer = self._peers.pop(failure.host)
        for connection in filter(None, (peer.connection, peer.retired)):
            self.drop(connection)
        self._announce(self._launches.lose(failure, self.now))
        self._announce(self._coordinator.lose(failure, self.now))

    def _refusals(self) -> list[str]:
        return [f"{host} was refused: {why}" for host, why in dict(self._absent).items() if why]

    def _never_joined(self) -> Failure:
        return Failure(
            self.tie.current_host,
            f"{names.listed(list(self._absent))} did not join within "
            f"{self.tie.settings.join_timeout:g} s (join_timeout)",
            "\n".join(self._refusals()[:3])
            or f"Check that they started, that their names resolve, and that "
            f"{self.tie.conventions.open_firewall} on {self.tie.ports_in_words}.",
            kind=Kind.LOST_HOST,
        )

    def _accept(self) -> None:
        assert self._listener
        with contextlib.suppress(OSError):
            accepted, (address, _) = self._listener.accept()
            connection = Connection(accepted, address, self.now)
            connection.expecting = "hello"
            self._handshakes[connection] = None
            neighbours = self._handshakes_from.setdefault(address, [])
            neighbours.append(connection)
            self.watch(connection)
            if len(neighbours) > _HANDSHAKES_PER_ADDRESS:
                self._refuse(neighbours[0], "")
            elif len(self._handshakes) > len(self.tie.hosts) + _SPARE_HANDSHAKES:
                self._refuse(next(iter(self._handshakes)), "")

    def _shake_hands(self, connection: Connection, frame: wire.Frame) -> None:
        if frame["type"] == "refused" and connection.expecting == "proof" and self._voucher:
            self._unproved.setdefault(connection.host, self.now + _UNPROVED_SECONDS)
            self._refuse(connection, _UNPROVED)
            return
        if frame["type"] != connection.expecting:
            raise wire.WireError("it does not speak trainlaunch's protocol")
        if connection.expecting == "hello":
            host = connection.host = wire.field(frame, "host", str)
            connection.session = wire.field(frame, "session", str)
            connection.knows_job = frame.get("job") == self._job
            if why := self._why_not_now(connection, resumes=bool(frame.get("resumes"))):
                self._refuse(connection, why)
                return
            if self._rendezvous:
                connection.port_shift = wire.field(frame, "port_shift", int)
                connection.terms = wire.field(frame, "terms", str)[:200]
            if wire.field(frame, "signed", bool) != bool(self.tie.secret):
                raise wire.WireError(wire.WRONG_SECRET)
            nonce = os.urandom(16).hex()
            transcript = ascii(
                [self._job, host, connection.session, wire.field(frame, "nonce", str), nonce]
            )
            voucher = self._voucher.text if self._voucher else ""
            connection.send({"type": "challenge", "nonce": nonce, "voucher": voucher})
            connection.codec.protect(self.tie.secret, transcript, leader=True)
            connection.expecting = "proof"
            return
        connection.expecting = ""
        # At a rendezvous an address proves nothing, so a job that hands out keys has a secret.
        if self.tie.secret or self._rendezvous or connection.host in self._peers:
            self._admit(connection)
            return
        host = connection.host
        name = self.tie.network.known_address(host)
        if not name:
            remedy = f"set the variable {setting_key('secret').upper()} on every host"
            self._refuse(connection, f"the address of {host} is not known; {remedy}", final=True)
            return
        # With no secret, a host is who it says it is if DNS agrees.
        waiting = self._lookups.setdefault(connection.host, [])
        waiting.append(connection)
        if len(waiting) == 1:
            self.in_background(partial(names.addresses_of, name), partial(self._looked_up, host))

    def _why_not_now(self, caller: Connection, *, resumes: bool) -> str:
        """Why a caller must look for another leader, or wait for the next. Empty if it need not."""
        peer = self._peers.get(caller.host)
        if self._rendezvous and not caller.knows_job:
            return "the leader runs another job; give all hosts one command, or the same --name"
        if not (caller.knows_job and (peer or caller.host in self._absent)):
            return "the leader belongs to another job, or has given up on us"
        if peer and peer.connection.session == caller.session:
            return ""
        if resumes:
            return "the leader has been replaced"
        is_replaced = self._rendezvous and self._rendezvous.replaces_hosts
        if is_replaced and (peer or self._coordinator.is_ending):
            return "the leader is still ending the last attempt"
        return ""

    def _looked_up(self, host: str, addresses: list[str]) -> None:
        for connection in self._lookups.pop(host):
            if connection not in self._handshakes:
                continue
            if connection.address in addresses:
                self._admit(connection)
            else:
                found = f"resolves to {addresses[0]}" if addresses else "does not resolve"
                self._refuse(connection, f"it called from {connection.address}, but {host} {found}")

    def _admit(self, connection: Connection) -> None:
        peer = self._peers.get(connection.host)
        if peer and peer.connection.session == connection.session:
            if peer.retired:
                self.drop(peer.retired)
            self.unwatch(peer.connection)
            peer.retired, peer.connection, peer.heard = peer.connection, connection, self.now
            peer.redial_by = math.inf
        elif connection.host in self._absent:
            del self._absent[connection.host]
            self._peers[connection.host] = _Peer(connection, self.now)
            if self.tie.is_loose:
                self._coordinator.admit(connection.host)
                if not self._absent:
                    self._coordinator.open_until = 0
        else:
            self._refuse(
                connection, f"another launcher has joined as {connection.host}", final=True
            )
            return
        self._end_handshake(connection)
        for frame in ({"type": "welcome", "n": self._first_for_newcomer()}, *self._said):
            connection.send(frame)
        if not self._rendezvous or peer or self._coordinator.verdict:
            return
        if connection.terms != self.tie.terms:
            summary = f"this host has {connection.terms}, but the leader has {self.tie.terms}"
            self._suspect(Failure(connection.host, summary, "Give every host the same command."))
        elif len(self._peers) + 1 == len(self.tie.hosts):
            self._call_the_roll()

    def _call_the_roll(self) -> None:
        """Tells the hosts, who have all joined, where each is."""
        if self._voucher:
            self._voucher.withdraw()
        callers = [self._peers[host].connection for host in self.tie.hosts[1:]]
        addresses = (callers[0].own_address, *(caller.address for caller in callers))
        first_at: dict[str, str] = {}
        for host, address in zip(self.tie.hosts, addresses):
            other = first_at.setdefault(address, host)
            if other != host and not self.tie.network.shared_address:
                summary = f"this host has the same address as {other}, {address}"
                remedy = "Give each host a machine, or a network, of its own."
                self._suspect(Failure(host, summary, remedy))
                return
        shifts = (self.tie.port_shift, *(caller.port_shift for caller in callers))
        self._announce([Roster(addresses, shifts)])

    def _first_for_newcomer(self) -> int:
        """A loosely tied host has had no part in the restarts before it joined."""
        ends = (frame["n"] for frame in self._said if frame["type"] in ("Stop", "Verdict"))
        return int(next(ends, len(self._said))) if self.tie.is_loose else 0

    def _refuse(self, connection: Connection, why: str, *, final: bool = False) -> None:
        if why:
            # A caller that is trying the ports in turn may well belong with another leader.
            final = final and (connection.knows_job or not self._rendezvous)
            connection.send({"type": "refused", "why": why, "final": final}, signed=False)
            if connection.host in self._absent:
                self._absent[connection.host] = why
        self._end_handshake(connection)
        self.drop(connection)

    def _end_handshake(self, connection: Connection) -> None:
        del self._handshakes[connection]
        self._handshakes_from[connection.address].remove(connection)
        if not self._handshakes_from[connection.address]:
            del self._handshakes_from[connection.address]


def _listen(tie: Tie) -> socket.socket:
    for port in tie.ports:
        try:
            listener = socket.create_server((tie.network.shared_address, port), backlog=4096)
        except OSError as error:
            problem = os.strerror(error.errno or 0)
        else:
            listener.setblocking(False)
            return listener
    raise LaunchError(
        f"Cannot listen for the other hosts on {tie.ports_in_words}: {problem}. "
        f"Choose another with {setting_key('link_port')}."
    )
