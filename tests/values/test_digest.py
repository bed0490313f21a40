from collections import Counter, OrderedDict, defaultdict
from hashlib import sha256

import pytest
from hypothesis import given, settings

from eventpregel.codec import ValueCodec
from eventpregel.core.values.digest import digest
from tests.values.strategies import values
from tests.values.support import in_new_process, round_trip


def of(value):
    return digest(ValueCodec().encode(value))


def test_the_hashed_text_is_the_documented_one():
    text = '{"a":[1,true,null,"é\\n\\u001f\x7f/"],"b":{"$":"bits","v":"4341c37937e08000"}}'
    value = {"b": 1e16, "a": [1, True, None, "é\n\x1f\x7f/"]}
    assert of(value) == sha256(text.encode()).hexdigest()[:32]


@pytest.mark.parametrize("make", [dict, Counter, lambda pairs: defaultdict(int, pairs)])
@pytest.mark.parametrize("keys", [("a", "b"), (1, "b"), ("$", "b")])
def test_key_order_does_not_count(make, keys):
    forward, backward = ({key: len(str(key)) for key in order} for order in (keys, keys[::-1]))
    assert of([make(forward)]) == of([make(backward)])


def test_types_and_meaningful_order_count():
    distinct = [1, True, 1.0, "1", 0.0, -0.0, [1, 2], [2, 1], (1, 2), {1, 2}, frozenset({1, 2})]
    distinct += [{1: 2}, {2: 1}, {"1": 2}, OrderedDict(a=1, b=1), OrderedDict(b=1, a=1)]
    distinct += [{"$": "bits", "v": "3ff0000000000000"}]
    assert len(set(map(of, distinct))) == len(distinct)


@settings(deadline=None, max_examples=50)
@given(values)
def test_a_value_read_back_has_the_same_digest(value):
    assert of(round_trip(value)) == of(value)


def test_the_hash_seed_changes_neither_tree_nor_digest():
    code = """
from eventpregel.core.values.digest import digest
from eventpregel.codec import ValueCodec
tree = ValueCodec().encode([set("abcdef"), {frozenset("xyz"), ("p", 1.5), "q", None, b"r"}])
print(tree, digest(tree))
"""
    assert in_new_process(code, PYTHONHASHSEED="1") == in_new_process(code, PYTHONHASHSEED="2")


def test_shared_objects_count_by_identity():
    encode, one, other = ValueCodec(mode="volatile").encode, object(), object()
    assert digest(encode({one, 1})) == digest(encode({1, one})) != digest(encode({other, 1}))


def test_only_ids_that_someone_chose_count_in_a_message():
    messages = pytest.importorskip("langchain_core.messages")
    first, second = (f"lc_{digit * 8}-0000-4000-8000-000000000000" for digit in "12")
    assert of(messages.SystemMessage("Be brief.")) == of(messages.SystemMessage("Be brief."))
    assert of(messages.RemoveMessage(id=first)) != of(messages.RemoveMessage(id=second))
