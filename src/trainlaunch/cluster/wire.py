"""The link's format: versioned, size-capped JSON lines, signed when the job has a secret."""

from __future__ import annotations

import json
import re
from typing import Any, Dict, Iterator

from trainlaunch.cluster.messages import (
    Cleared,
    Done,
    Failed,
    Inspect,
    Message,
    Note,
    Offer,
    Quiet,
    Ready,
    Restart,
    Saved,
    Stacks,
    Start,
    Stop,
    Suspect,
    Verdict,
)
from trainlaunch.diagnosis.places import Place
from trainlaunch.model.outcome import REASON_LIMIT, Failure, Outcome

VERSION = 1
LONGEST_LINE = 1 << 16

# One line with no options: this text goes into authorized_keys and known_hosts.
_PUBLIC_KEY = r"ecdsa-sha2-nistp256 [A-Za-z0-9+/]{1,1000}={0,2}"

Frame = Dict[str, Any]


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
            down, up = (_sign(raw, f"{way} {transcript}".encode()) for way in ("down", "up"))
            self._keys = (down, up) if leader else (up, down)

    def encode(self, frame: Frame, *, signed: bool = True) -> bytes:
        line = json.dumps({"v": VERSION, **frame}, separators=(",", ":")).encode()
        if self._keys and signed:
            line = _sign(self._keys[0], b"%d %s" % (self._sent, line)) + b" " + line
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
            import hmac

            signature, _, line = line.partition(b" ")
            expected = _sign(self._keys[1], b"%d %s" % (self._received, line))
            if not hmac.compare_digest(signature, expected):
                raise WireError(WRONG_SECRET)
            self._received += 1
        try:
            frame = json.loads(line)
        except (ValueError, RecursionError):
            raise WireError("it does not speak trainlaunch's protocol") from None
        if field(frame, "v", int) != VERSION:
            raise WireError("it runs another version of trainlaunch; use one image on all hosts")
        if field(frame, "type", str) != "refused" and unsigned:
            raise WireError(WRONG_SECRET)
        return dict(frame)


WRONG_SECRET = "the secrets differ; set the same SAGEMAKER_LAUNCHER_SECRET on every host"


def _sign(key: bytes, data: bytes) -> bytes:
    # Loading OpenSSL costs time and memory that jobs without a secret need not pay.
    import hmac

    return hmac.new(key, data, "sha256").hexdigest().encode()


def field(frame: object, name: str, kind: type, *, optional: bool = False) -> Any:
    value = frame.get(name) if isinstance(frame, dict) else None
    if type(value) is not kind and not (optional and value is None):
        raise WireError(f"it sent a message with no valid {name}")
    return value


def to_frame(message: Message) -> Frame:
    frame: Frame = {"type": type(message).__name__.lower()}
    if isinstance(message, (Failed, Suspect)):
        frame["failure"] = message.failure and _failure_to_frame(message.failure)
    elif isinstance(message, Verdict):
        cause = message.outcome.cause
        frame.update(succeeded=cause is None, stopped=message.outcome.stopped)
        frame["failure"] = cause and _failure_to_frame(cause)
    elif isinstance(message, Restart):
        frame.update(number=message.number, failure=_failure_to_frame(message.cause))
    elif isinstance(message, Stacks):
        frame["places"] = [place._asdict() for place in message.places]
        while len(json.dumps(frame)) > LONGEST_LINE - 1000:
            del frame["places"][-1]
    elif not isinstance(message, Start):
        frame.update(message._asdict())
    return frame


def from_frame(frame: Frame) -> Message:
    kind = frame.get("type")
    if kind == "offer":
        return Offer(_public_key(field(frame, "key", str)))
    if kind == "ready":
        key = field(frame, "host_key", str)
        return Ready(field(frame, "hostname", str), key and _public_key(key))
    for bare in (Start, Cleared, Inspect):
        if kind == bare.__name__.lower():
            return bare()
    if kind == "restart":
        return Restart(field(frame, "number", int), _failure_from_frame(frame))
    if kind == "quiet":
        return Quiet(field(frame, "quiet", bool))
    if kind == "stacks":
        return Stacks(tuple(map(_place_from_frame, field(frame, "places", list))))
    if kind == "note":
        return Note(field(frame, "text", str))
    if kind == "stop" and field(frame, "signal", int) in (2, 9, 15):
        return Stop(frame["signal"])
    if kind == "done":
        counts = (field(frame, name, int) for name in ("ranks", "world_size"))
        return Done(field(frame, "stopping", bool), *counts)
    if kind == "failed":
        return Failed(_failure_from_frame(frame))
    if kind == "suspect":
        return Suspect(None if frame.get("failure") is None else _failure_from_frame(frame))
    if kind == "saved":
        return Saved(field(frame, "ranks", int))
    if kind == "verdict":
        # Success must be stated: a missing cause is not enough.
        cause = None if field(frame, "succeeded", bool) else _failure_from_frame(frame)
        return Verdict(Outcome(cause, field(frame, "stopped", bool)))
    raise WireError("it sent an unknown message")


def _public_key(text: str) -> str:
    if not re.fullmatch(_PUBLIC_KEY, text):
        raise WireError("it sent a malformed SSH key")
    return text


def _place_from_frame(found: object) -> Place:
    texts = (field(found, name, str) for name in Place._fields[2:])
    return Place(field(found, "rank", int, optional=True), field(found, "digest", int), *texts)


def _failure_to_frame(failure: Failure) -> Frame:
    cut = {"summary": failure.summary[:REASON_LIMIT], "details": failure.details[:REASON_LIMIT]}
    return {**vars(failure), **cut}


def _failure_from_frame(frame: Frame) -> Failure:
    found = field(frame, "failure", dict)
    return Failure(
        **{name: field(found, name, str) for name in ("host", "summary", "details", "phase")},
        **{name: field(found, name, int) for name in ("exit_code", "doubt")},
        rank=field(found, "rank", int, optional=True),
    )
