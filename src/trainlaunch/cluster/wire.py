"""The link's format: versioned, size-capped JSON lines, signed when the job has a secret."""

from __future__ import annotations

import json
from typing import Any, Dict, Iterator

from trainlaunch.cluster.messages import (
    Failed,
    ForLaunch,
    FromLeader,
    Profile,
    Stacks,
    Suspected,
    ToLeader,
)
from trainlaunch.diagnosis.wording import explain
from trainlaunch.model.record import from_json, to_json

VERSION = 8
#: The number of a frame that is not sent again after a reconnection.
UNNUMBERED = -1
LONGEST_LINE = 1 << 16

Frame = Dict[str, Any]


def _line(frame: Frame) -> bytes:
    return json.dumps({"v": VERSION, **frame}, separators=(",", ":")).encode()


#: Nearly every frame of a healthy job is this one, so it is encoded only once.
PING: Frame = {"type": "ping"}
_PING_LINE = _line(PING)


class WireError(Exception):
    """The other side does not speak our protocol, or does not know the secret."""


class Codec:
    """Frames to bytes and back, for one connection."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._keys: tuple[bytes, bytes] | None = None
        self._sent = self._received = 0

    def protect(self, secret: str, transcript: str, *, leader: bool) -> None:
        """Sign every later line. The keys are this connection's own, one for each direction."""
        if secret:
            raw = secret.encode(errors="surrogateescape")
            down, up = (sign(raw, f"{way} {transcript}".encode()) for way in ("down", "up"))
            self._keys = (down, up) if leader else (up, down)

    def encode(self, frame: Frame, *, signed: bool = True) -> bytes:
        line = _PING_LINE if frame is PING else _line(frame)
        if self._keys and signed:
            line = sign(self._keys[0], b"%d %s" % (self._sent, line)) + b" " + line
            self._sent += 1
        return line + b"\n"

    def decode(self, data: bytes) -> Iterator[Frame]:
        self._buffer += data
        while (end := self._buffer.find(b"\n", 0, LONGEST_LINE)) >= 0:
            line = bytes(self._buffer[:end])
            del self._buffer[: end + 1]
            yield self._parse(line)
        if len(self._buffer) >= LONGEST_LINE:
            raise WireError("it sent an overlong line")

    def _parse(self, line: bytes) -> Frame:
        # A leader that does not share our secret can refuse us only in the clear.
        unsigned = self._keys is not None and not self._received and line.startswith(b"{")
        if self._keys and not unsigned:
            signature, _, line = line.partition(b" ")
            if not _is_signed(self._keys[1], b"%d %s" % (self._received, line), signature):
                raise WireError(WRONG_SECRET)
            self._received += 1
        if line == _PING_LINE and not unsigned:
            return PING
        try:
            frame = json.loads(line)
        except (ValueError, RecursionError):
            raise WireError("it does not speak trainlaunch's protocol") from None
        if field(frame, "v", int) != VERSION:
            raise WireError("it runs another version of trainlaunch; use one image on all hosts")
        if field(frame, "type", str) != "refused" and unsigned:
            raise WireError(WRONG_SECRET)
        return dict(frame)


WRONG_SECRET = "the secrets differ; set the same secret on every host"


def sign(key: bytes, data: bytes) -> bytes:
    import hmac  # It loads OpenSSL, 4 MB that a job with no secret does not need.

    return hmac.new(key, data, "sha256").hexdigest().encode()


def _is_signed(key: bytes, data: bytes, signature: bytes) -> bool:
    import hmac

    return hmac.compare_digest(signature, sign(key, data))


def field(frame: object, name: str, kind: type) -> Any:
    value = frame.get(name) if isinstance(frame, dict) else None
    if type(value) is not kind:
        raise WireError(f"it sent a message with no valid {name}")
    return value


def to_frame(message: ToLeader | FromLeader) -> Frame:
    """The message as JSON, shortened if it would not fit in a line."""
    frame: Frame = to_json(message)
    if isinstance(message, ForLaunch) and message.message:
        return {**frame, "message": to_frame(message.message)}
    if isinstance(message, (Failed, Suspected)) and len(json.dumps(frame)) > LONGEST_LINE - 1000:
        # Text that is not ASCII takes up to twelve times its length.
        if isinstance(message, Failed):
            return to_frame(Failed((explain(message.facts)[0],)))
        errors = tuple(error.replace(frames=error.frames[-1:]) for error in message.ended.errors)
        return to_frame(
            message.replace(ended=message.ended.replace(errors=errors, crash_frames=()))
        )
    while isinstance(message, Stacks) and len(json.dumps(frame)) > LONGEST_LINE - 1000:
        del frame["places"][-1]
    while isinstance(message, Profile) and len(json.dumps(frame)) > LONGEST_LINE - 1000:
        # On a host with very many ranks, each gives up its smallest spot.
        for rank in frame["ranks"]:
            rank["spots"].sort(key=lambda spot: -spot["seconds"])
            del rank["spots"][-1:], rank["workers"][1:]
        frame["ranks"] = [rank for rank in frame["ranks"] if rank["spots"]]
    return frame


def from_frame(direction: Any, frame: Frame) -> Any:
    """``direction`` is ToLeader or FromLeader."""
    try:
        return from_json(direction, frame)
    except ValueError as error:
        raise WireError(f"it sent a message that is not valid: {error}") from None
