"""A follower's end of the link."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import socket

from trainlaunch.cluster import link, names, wire
from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import REPORT_SECONDS, partition_patience
from trainlaunch.cluster.link import Connection, Link, Tie
from trainlaunch.cluster.loose import Fallback
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Failure, Kind
from trainlaunch.model.platform import Roster

_CONNECT_SECONDS = 1
# A tick is due this much later than the leader's next ping, which takes its place.
_AFTER_THE_LEADER = 1.1
_CHALLENGE_SECONDS = 5
_FIRST_RETRY_SECONDS = 0.02


class Follower(Link):
    """A follower's end of the link. After a silence or a reset it dials again, and carries on.

    TCP doubles its wait at each retransmission. On the old connection, a partition that ends just
    inside peer_timeout would be followed by as long a silence again. Each direction waits by
    itself, so hearing the leader again does not prove that it hears us.
    """

    def __init__(self, tie: Tie, deliver: link.Deliver) -> None:
        super().__init__(tie, deliver)
        self._leader = tie.hosts[0]
        self._session = os.urandom(16).hex()
        self._nonce, self._secret = "", tie.secret
        #: The last voucher that was redeemed. MUNGE would not take it again.
        self._voucher = ""
        #: The port to try first. Once the leader has been found, it is the only one.
        self._port = tie.port
        self._current: Connection | None = None
        self._attempt: Connection | None = None
        self._dialling = False
        self._needs_connection = True
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._obstacle = "it has not answered"
        self._heard = 0.0
        self._received = 0
        self._said: list[m.ToLeader] = []
        self._started = False
        #: How long the leader may be silent. It gets shorter once the job is known to be ending.
        self._patience = tie.silence_limit
        #: The same, from the failure of a launch until its verdict.
        self._launch_patience = math.inf
        self._join_by = tie.settings.join_timeout
        self._redial_by = math.inf
        self._restarts = 0
        self._fallback = (
            Fallback(tie.current_host, tie.settings, tie.conventions) if tie.is_loose else None
        )

    @property
    def _is_alone(self) -> bool:
        return bool(self._fallback and self._fallback.is_alone)

    def waiting_for(self) -> str:
        if not self._current:
            return f"the leader, {self._leader} ({self._obstacle})"
        return "the other hosts to " + ("finish" if self._started else "be ready")

    def on_own_message(self, message: m.ToLeader) -> None:
        if self._fallback and not isinstance(message, m.ForLaunch):
            self._pass_on(self._fallback.said(message, self.now))
            self.next_tick = self.now
        if self._is_alone:
            return
        number = wire.UNNUMBERED if m.is_passing(message) else len(self._said)
        if number != wire.UNNUMBERED:
            self._said.append(message)
        if self._current:
            self._current.send({**wire.to_frame(message), "n": number})
        # These waits end even when peer_timeout is off.
        if isinstance(message, m.ForLaunch) and isinstance(message.message, m.Failed):
            self._launch_patience = partition_patience(self.tie.settings, self._restarts)
        elif isinstance(message, m.StopRequested):
            grace = message.terms.grace_or(self.tie.settings.stop_grace)
            self._patience = min(self._patience, grace + REPORT_SECONDS)
        elif isinstance(message, m.Failed):
            patience = partition_patience(self.tie.settings, self._restarts)
            self._patience = min(self._patience, patience + link.RECONNECT_SECONDS)
            self._join_by = min(self._join_by, self.now + link.LINGER_SECONDS - link.PING_SECONDS)

    def on_frame(self, connection: Connection, frame: wire.Frame) -> None:
        if connection is self._attempt:
            self._shake_hands(connection, frame)
            return
        self._heard = self.now
        if frame["type"] == "ping":
            # Waking up costs more than the work, so one wake-up serves for both pings.
            self.next_tick = self.now
            return
        if wire.field(frame, "n", int) != self._received:
            return
        self._received += 1
        message = wire.from_frame(m.FromLeader, frame)
        if isinstance(message, (m.FromLaunch, Roster)):
            if isinstance(message, m.FromLaunch) and isinstance(message.message, m.Verdict):
                self._launch_patience = math.inf
            self.deliver(message)
            return
        if isinstance(message, m.Start):
            self._started = True
        elif isinstance(message, m.Restart):
            self._started, self._patience = False, self.tie.silence_limit
            self._restarts, self._launch_patience = message.number, math.inf
        self._pass_on(self._fallback.heard(message) if self._fallback else [message])

    def on_end(self, connection: Connection, error: wire.WireError | None) -> None:
        if connection is self._attempt:
            self._try_again(str(error or "it closed the connection"))
        elif error:
            self._give_up(link.garbled(self._leader, error))
        elif connection.was_reset:
            self._needs_connection, self._redial_by = True, self.now + link.REDIAL_SECONDS
            self.next_tick = self.now
        else:
            self._give_up(link.closed(self._leader))

    def on_tick(self) -> float:
        silence = self.now - self._heard
        is_held_up = self._fallback and self._fallback.awaits_answer
        if self._fallback and self._is_alone:
            self._pass_on(self._fallback.tick(self.now))
        elif not self._current and self.now >= (
            link.LINGER_SECONDS if is_held_up else self._join_by
        ):
            self._give_up(self._never_joined())
        elif self._current and is_held_up and silence > link.QUIET_SECONDS:
            self._give_up(self.tie.silent(self._leader, timed_out=False))
        elif self.now >= self._redial_by:
            self._give_up(link.closed(self._leader))
        elif self._current and silence > min(
            self._patience, self._launch_patience + link.RECONNECT_SECONDS
        ):
            self._give_up(self.tie.silent(self._leader, timed_out=silence > self.tie.silence_limit))
        else:
            if self._current:
                self._current.ping()
            self._needs_connection |= silence > link.QUIET_SECONDS
            attempt = self._attempt
            # Once our proof is out the leader may have adopted the connection: it must stay.
            if attempt and attempt.expecting == "challenge":
                if self.now - attempt.opened > _CHALLENGE_SECONDS:
                    self._try_again("it has not answered")
            elif self._needs_connection and not (attempt or self._dialling):
                self._dialling = True
                self.in_background(self._dial, self._dialled)
        return link.PING_SECONDS * (_AFTER_THE_LEADER if self._current else 1)

    def _give_up(self, failure: Failure) -> None:
        if self.finished or self._is_alone:
            return
        if self._fallback:
            lost = failure if self._current else None
            for connection in filter(None, (self._current, self._attempt)):
                self.drop(connection)
            self.lose_launches(m.LinkLost(failure))
            self._pass_on(self._fallback.go_alone(lost, self.now))
        else:
            self.finished = True
            self.deliver(m.LinkLost(failure))

    def _pass_on(self, news: list[m.ToHosts]) -> None:
        for message in news:
            self.finished |= isinstance(message, m.Verdict)
            self.deliver(message)

    def _never_joined(self) -> Failure:
        limit = self.tie.settings.join_timeout
        timed_out = self.now >= limit
        return Failure(
            self._leader,
            f"this host, the leader, could not be joined on {self.tie.ports_in_words}"
            + (f" within {limit:g} s (join_timeout)" if timed_out else "")
            + f": {self._obstacle}",
            f"Check that it started, and that {self.tie.conventions.open_firewall}.",
            kind=Kind.LOST_HOST,
        )

    def _dial(self) -> tuple[socket.socket, str] | str:
        """A connection and its address, or what stood in the way."""
        if current := self._current:
            addresses, ports = [current.address], [self._port]
        else:
            addresses = names.addresses_of(self.tie.network.address_of(self._leader))
            ports = [port for port in self.tie.ports if port >= self._port]
        obstacle = "its name does not resolve"
        for address in addresses:
            for port in ports:
                dialled = socket.socket()
                try:
                    if not (current or self.tie.network.rendezvous):
                        self._call_from_own_name(dialled, address)
                    dialled.settimeout(_CONNECT_SECONDS)
                    dialled.connect((address, port))
                    self._port = port
                    return dialled, address
                except OSError as error:
                    dialled.close()
                    obstacle = error.strerror or str(error)
                    if error.errno != errno.ECONNREFUSED:
                        break
        if not current and self._port != self.tie.port:
            # What a leader has said at an earlier port tells more than the closed ones after it.
            self._port, obstacle = self.tie.port, self._obstacle
        return obstacle

    def _call_from_own_name(self, dialled: socket.socket, leader: str) -> None:
        """Binds to the address of our name, because the leader compares the two."""
        name = self.tie.network.known_address(self.tie.current_host)
        for own in names.addresses_of(name) if name else []:
            if own.startswith("127.") == leader.startswith("127."):
                with contextlib.suppress(OSError):
                    dialled.bind((own, 0))
                    return

    def _dialled(self, result: tuple[socket.socket, str] | str) -> None:
        self._dialling = False
        if result == os.strerror(errno.ECONNREFUSED) and self._redial_by < math.inf:
            # Its host answers, so it is the launcher that has gone.
            self._give_up(link.closed(self._leader))
        elif isinstance(result, str):
            self._try_again(result)
        elif self.finished or self._is_alone:
            result[0].close()
        else:
            self._attempt = Connection(*result, self.now)
            self._attempt.expecting = "challenge"
            self._nonce = os.urandom(16).hex()
            self.watch(self._attempt)
            identity = {
                "job": self.tie.job,
                "host": self.tie.current_host,
                "session": self._session,
                "resumes": bool(self._current),
                "port_shift": self.tie.port_shift,
                "terms": self.tie.terms,
            }
            signed = bool(self.tie.secret or self.tie.voucher_dir)
            self._attempt.send(
                {"type": "hello", **identity, "nonce": self._nonce, "signed": signed}
            )

    def _try_again(self, obstacle: str) -> None:
        if self._attempt:
            self.drop(self._attempt)
            if not self._current and len(self.tie.ports) > 1:
                self._port += 1
        self._attempt, self._obstacle = None, obstacle
        self.next_tick = min(self.next_tick, self.now + self._retry_seconds)
        self._retry_seconds = min(1.3 * self._retry_seconds, link.PING_SECONDS)

    def _redeem(self, voucher: str) -> bool:
        """Gets the job's secret. Without it this host can never join, and so gives up."""
        from trainlaunch.cluster.vouchers import redeem

        if not (self._secret and (self._current or voucher == self._voucher)):
            try:
                self._secret = redeem(voucher, self.tie.job, self.tie.voucher_dir)
            except LaunchError as error:
                self._give_up(Failure(self.tie.current_host, str(error), phase="link"))
                return False
            self._voucher = voucher
        return True

    def _shake_hands(self, connection: Connection, frame: wire.Frame) -> None:
        host = self.tie.current_host
        if frame["type"] == "refused":
            why = wire.field(frame, "why", str)[:300]
            if frame.get("final") and not self._current:
                self._give_up(Failure(host, f"the leader, {self._leader}, refused us: {why}"))
            else:
                self._try_again(why)
        elif frame["type"] != connection.expecting:
            raise wire.WireError("it does not speak trainlaunch's protocol")
        elif connection.expecting == "challenge":
            if self.tie.voucher_dir and not self._redeem(wire.field(frame, "voucher", str)):
                connection.send({"type": "refused"})
                return
            nonces = [self._nonce, wire.field(frame, "nonce", str)]
            transcript = ascii([self.tie.job, host, self._session, *nonces])
            connection.codec.protect(self._secret, transcript, leader=False)
            connection.send({"type": "proof"})
            connection.expecting = "welcome"
        else:
            if self._current:
                self.drop(self._current)
            else:
                self._received = wire.field(frame, "n", int)
            self._current, self._attempt, self._heard = connection, None, self.now
            self._needs_connection, self._retry_seconds = False, _FIRST_RETRY_SECONDS
            self._redial_by = math.inf
            connection.ping()
            for number, message in enumerate(self._said):
                connection.send({**wire.to_frame(message), "n": number})
