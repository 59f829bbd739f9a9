"""Whatever arrives, the parser gives a valid message or a WireError."""

import contextlib
import json
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainlaunch.cluster import messages as m
from trainlaunch.cluster import wire
from trainlaunch.model.facts import Error, Exit, Frame, Role, Task
from trainlaunch.model.outcome import Doubt, Failure, Kind

pytestmark = pytest.mark.quick

KEY = "ecdsa-sha2-nistp256 AAAA"
failures = st.builds(
    Failure,
    st.text(),
    st.text(),
    st.text(),
    st.none() | st.integers(0),
    st.integers(),
    st.text(),
    st.sampled_from(Kind),
    st.sampled_from(Doubt),
)
errors = st.builds(
    Error, st.text(), st.tuples(st.builds(Frame, st.text(), st.integers(), st.text()))
)
exits = st.builds(
    Exit,
    st.text(),
    st.text(),
    st.integers(),
    st.none() | st.integers(),
    errors=st.tuples(errors),
    role=st.sampled_from(Role),
    task=st.builds(Task),
)
_SPECIAL = {
    m.Failed: st.builds(m.Failed, st.tuples(failures | exits)),
    m.Suspected: st.builds(m.Suspected, exits),
    m.KeyOffered: st.just(m.KeyOffered(KEY)),
    m.LeaderKey: st.just(m.LeaderKey(KEY)),
    m.Ready: st.builds(m.Ready, st.text(), st.sampled_from(["", KEY])),
    m.Stop: st.builds(m.Stop, st.sampled_from([2, 15])),
    m.StopRequested: st.builds(m.StopRequested, st.sampled_from([2, 15])),
    m.Verdict: st.builds(
        lambda f, s: m.Verdict(f is None, f, s), st.none() | failures, st.booleans()
    ),
}
st.register_type_strategy(Failure, failures)
ANY = typing.Union[m.ToCoordinator, m.ToHosts]
messages = st.one_of([_SPECIAL[k] if k in _SPECIAL else st.builds(k) for k in typing.get_args(ANY)])
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


def ends(secret="", other=None, transcript="nonces"):
    leader, follower = wire.Codec(), wire.Codec()
    leader.protect(secret, "nonces", leader=True)
    follower.protect(secret if other is None else other, transcript, leader=False)
    return leader, follower


@given(st.lists(messages, max_size=5), st.integers(1, 300), st.sampled_from(["", "secret"]))
def test_messages_survive_any_splitting(sent, size, secret):
    leader, follower = ends(secret)
    data = b"".join(leader.encode(wire.to_frame(message)) for message in sent)
    frames = [
        frame for at in range(0, len(data), size) for frame in follower.decode(data[at : at + size])
    ]
    assert [wire.from_frame(ANY, frame) for frame in frames] == sent


@given(st.binary(), st.sampled_from(["", "secret"]))
def test_garbage_is_refused(data, secret):
    with pytest.raises(wire.WireError):
        list(ends(secret)[1].decode(data + b"\n"))


@given(messages, anything, st.data())
def test_a_damaged_field_is_refused_or_still_valid(message, value, data):
    frame = wire.to_frame(message)
    part = data.draw(st.sampled_from([frame, frame.get("failure") or frame]))
    name = data.draw(st.sampled_from(sorted(part)))
    part[name] = value
    with contextlib.suppress(wire.WireError):
        parsed = wire.from_frame(ANY, json.loads(json.dumps(frame)))
        assert wire.from_frame(ANY, wire.to_frame(parsed)) == parsed
        if isinstance(parsed, m.Verdict) and parsed.outcome.succeeded:
            assert frame["succeeded"] is True


@given(messages, st.data())
def test_no_changed_byte_passes_the_signature(message, data):
    leader, follower = ends("secret")
    line = bytearray(leader.encode(wire.to_frame(message)))
    line[data.draw(st.integers(0, len(line) - 2))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(wire.WireError):
        list(follower.decode(line))


def test_replays_reflections_and_impostors_are_refused():
    line = ends("secret")[0].encode({"type": "welcome"})
    for receiver, data in [
        (ends("secret")[1], line + line),
        (ends("secret")[0], line),
        (ends("secret", "other")[1], line),
        (ends("secret", transcript="another connection")[1], line),
        (ends("secret")[1], wire.Codec().encode({"type": "welcome"})),
    ]:
        with pytest.raises(wire.WireError, match="secrets differ"):
            list(receiver.decode(data))


@pytest.mark.parametrize(
    "data, message",
    [(b"x" * wire.LONGEST_LINE, "overlong"), (b'{"v":1,"type":"ping"}\n', "another version")],
)
def test_limits(data, message):
    with pytest.raises(wire.WireError, match=message):
        list(wire.Codec().decode(data))


def test_the_longest_failure_fits():
    line = wire.Codec().encode(
        wire.to_frame(m.Failed((Failure("host", "😀" * 9999, "😀" * 9999),)))
    )
    assert len(line) < wire.LONGEST_LINE


@pytest.mark.parametrize("key", [f'command="sh" {KEY}', f"{KEY}\n{KEY}", f"{KEY}\n", ""])
def test_a_key_is_only_a_key(key):
    with pytest.raises(wire.WireError):
        wire.from_frame(m.ToHosts, {"type": "LeaderKey", "key": key})


def test_a_follower_cannot_speak_for_the_coordinator():
    with pytest.raises(wire.WireError, match="not valid"):
        wire.from_frame(m.ToCoordinator, wire.to_frame(m.Verdict(True, None, False)))
