import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventpregel.codec import ValueCodec
from eventpregel.core.errors import CorruptLogError
from eventpregel.core.values import text_diff
from eventpregel.core.values.deltas import apply, diff, same, weight
from eventpregel.core.values.shared_objects import SharedObject
from tests.values.strategies import edited, json_trees, values
from tests.values.support import stored

encode = ValueCodec().encode


def check(old, new):
    before = repr((old, new))
    ops = diff(old, new)
    assert repr(apply(old, stored(ops))) == repr(new)
    assert repr((old, new)) == before
    assert (ops == []) == same(old, new) == (repr(old) == repr(new))
    assert weight(ops) <= 1.3 * weight(new) + 64
    return ops


@settings(deadline=None)
@given(json_trees, st.data())
def test_a_delta_makes_the_edited_tree(old, data):
    new = old
    for _ in range(data.draw(st.integers(0, 4))):
        new = data.draw(edited(new))
    check(old, new)
    check(old, stored(new))


@settings(deadline=None, max_examples=50)
@given(values, values)
def test_a_delta_leads_from_any_value_to_any_other(old, new):
    check(encode(old), encode(new))


@pytest.mark.parametrize("seed", range(4))
def test_long_repetitive_sequences(seed):
    rng = random.Random(seed)
    for _ in range(100):
        alphabet = rng.sample([0, 1, True, 1.0, "x" * 70, "y", [1], [True], {"a": 0}], 3)
        old = rng.choices(alphabet, k=rng.randrange(120))
        new, keys = old.copy(), [f"k{n}" for n in range(len(old))]
        moved = keys.copy()
        for _ in range(rng.choice([1, 3, 60])):
            at = rng.randint(0, len(new))
            new[at : at + rng.randrange(4)] = rng.choices(alphabet, k=rng.randrange(4))
            moved[at : at + rng.randrange(2)] = [f"k{rng.randrange(200)}"]
        check(old, new)
        check(old, stored(new))
        check(repr(old), repr(new))
        check(dict.fromkeys(keys, "z" * 200), dict.fromkeys(moved, "z" * 200))


@pytest.mark.parametrize(
    ("a", "b"), [(1, True), (1, 1.0), (0.0, -0.0), (0, False), ({"a": 1, "b": 1}, {"b": 1, "a": 1})]
)
@pytest.mark.parametrize("padding", [0, 40])
def test_what_equality_confuses_is_a_change(a, b, padding):
    assert a == b
    assert check([*range(padding), {"k": a}], [*range(padding), {"k": b}])


def message(n):
    return {"role": "user", "content": random.Random(n).randbytes(250).hex()}


CHAT = [message(n) for n in range(400)]
NAGGING = [part for turn in CHAT for part in (CHAT[0], turn)]
TEXT = json.dumps(CHAT)
BITS = random.Random(0).choices([0, 1], k=5000)
TABLE = {f"k{n:03}": turn for n, turn in enumerate(CHAT)}
NEW = {"role": "ai", "content": "new"}

GROWTH = {
    "append": (CHAT, [*CHAT, NEW]),
    "prepend": (CHAT, [NEW, *CHAT]),
    "window": (CHAT, [*CHAT[2:], NEW, NEW]),
    "long slide": (CHAT, [*CHAT[300:], NEW]),
    "window after a fixed head": (CHAT, [CHAT[0], *CHAT[3:], NEW]),
    "window over repeats": (NAGGING, [*NAGGING[100:], NEW]),
    "window over bits": (BITS, [*BITS[100:], 1, 0]),
    "edit and append": (CHAT, [*CHAT[:200], CHAT[200] | {"role": "ai"}, *CHAT[201:], NEW]),
    "slide and edit the first": (CHAT, [CHAT[5] | {"role": "ai"}, *CHAT[6:]]),
    "scattered removals": (CHAT, [turn for n, turn in enumerate(CHAT) if n % 70]),
    "text append": (TEXT, TEXT + "more"),
    "text window": (TEXT, TEXT[900:] + "more"),
    "text insertions": (TEXT, f"A{TEXT[:5000]}B{TEXT[5000:90000]}C{TEXT[90000:]}D"),
    "key added": (TABLE, TABLE | {"z": NEW}),
    "key added first": (TABLE, {"a": NEW} | TABLE),
    "key added in order": (TABLE, dict(sorted((TABLE | {"k100a": NEW}).items()))),
    "key removed": (TABLE, {key: turn for key, turn in TABLE.items() if key != "k007"}),
    "inside tags": (({1: (CHAT,)},), ({1: ([*CHAT, NEW],)},)),
    "set": (set(range(0, 9000, 2)), {*range(0, 9000, 2), 5, 4001, 8001}),
    "number keys": (dict(enumerate(CHAT)), dict(enumerate([*CHAT, NEW]))),
}


@pytest.mark.parametrize("name", GROWTH)
def test_a_small_change_makes_a_small_delta(name):
    old, new = GROWTH[name]
    assert weight(check(encode(old), encode(new))) < 200
    if type(old) is list:  # Again, with the items shared.
        assert weight(check(old, new)) < 200


def test_many_scattered_changes_do_not_repeat_what_stayed():
    old = [{"n": n, "text": f"{n:400}"} for n in range(3000)]
    assert weight(check(old, old[::2])) < weight(old[::2]) / 10


def test_unrelated_values_are_replaced_in_one_operation():
    assert len(check(TEXT, random.Random(1000).randbytes(9000).hex())) == 1
    assert len(check(list(range(999)), list(range(1000, 2000)))) == 1


def test_colliding_keys_do_not_hide_a_change(monkeypatch):
    monkeypatch.setattr(text_diff, "_CODE_POINTS", 2)
    check(list(range(50)), list(range(100, 150)))
    check(dict.fromkeys("abcdef", CHAT[0]), dict.fromkeys("abxdcy", CHAT[0]))


def test_apply_shares_what_it_leaves_and_never_changes_what_it_inserts():
    old, inserted = {"kept": [1], "changed": [2]}, [3]
    ops = [["set", ["new"], inserted], ["splice", ["new"], 1, 0, [4]], ["remove", ["changed", 0]]]
    new = apply(old, ops)
    assert new == {"kept": [1], "changed": [], "new": [3, 4]}
    assert new["kept"] is old["kept"]
    assert (old["changed"], inserted) == ([2], [3])


def test_text_is_counted_in_code_points():
    assert apply("a😀b", [["splice", [], 2, 1, "c"]]) == "a😀c"


def test_foreign_leaves_are_compared_by_identity():
    class Touchy:
        def __eq__(self, other):
            raise RuntimeError

    one, other = Touchy(), Touchy()
    for wrap in (SharedObject, lambda leaf: leaf):
        old, new = ([[wrap(leaf)] for _ in range(9)] for leaf in (one, other))
        assert same(old, [[wrap(one)] for _ in range(9)])
        assert not same(old, new)
        assert same(apply(old, diff(old, new)), new)


@pytest.mark.parametrize(
    "op",
    [
        None,
        [],
        ["move", [], 1],
        ["set", "list", 1],
        ["set", ["list"]],
        ["set", ["list", 2], 1],
        ["set", ["list", -1], 1],
        ["set", ["list", True], 1],
        ["set", [0], 1],
        ["set", ["text", 0], "x"],
        ["remove", []],
        ["remove", ["absent"]],
        ["splice", ["list"], 1, 2, []],
        ["splice", ["list"], 1, -1, []],
        ["splice", ["list"], 0, 0, "text"],
        ["splice", ["text"], 0.0, 0, ""],
        ["splice", [], 0, 0, {"text": 1}],
    ],
)
def test_a_malformed_operation_is_damage(op):
    with pytest.raises(CorruptLogError, match="operation 0"):
        apply({"list": [1, 2], "text": "ab"}, [op])
