"""Whatever lanes a writer chooses, the fold gets the values back."""

import hashlib

from hypothesis import given
from hypothesis import strategies as st

from eventpregel.core.packing import Packer, unpack_routes, unpack_writes
from eventpregel.core.projection import Frame
from tests.values.support import stored


def history(who, start, length, as_text):
    lines = [hashlib.shake_128(f"{who} {n}".encode()).hexdigest(150) for n in range(length)]
    return " ".join(lines[start:]) if as_text else lines[start:]


HISTORIES = st.builds(
    history,
    st.integers(0, 2) | st.integers(0, 30),
    st.integers(0, 5),
    st.integers(0, 20),
    st.booleans(),
)


@given(st.lists(st.lists(HISTORIES, max_size=8), max_size=12))
def test_values_that_take_turns_come_back(events):
    recent, frame = {}, Frame("")
    for values in events:
        before, packer = dict(recent), Packer(recent)
        writes = stored(packer.writes([("key", value) for value in values], frame))
        routes = stored(packer.routes([("router", "node", value) for value in values]))
        assert list(recent.items()) == list(before.items())
        assert [value for _, value in unpack_writes(writes, frame, recent)] == values
        assert [value for _, _, value in unpack_routes(routes, recent)] == values


def test_a_slot_never_has_more_than_sixteen_lanes():
    recent = {}
    for who in range(40):
        routes = [("router", "node", history(who, 0, length, False)) for length in (10, 11)]
        unpack_routes(Packer(recent).routes(routes), recent)
    assert len(recent) == 16
