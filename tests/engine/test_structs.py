"""The engine's own classes compare, hash and print as attrs would have them do."""

import attrs
import pytest

from eventpregel.core import structs


def classes(library, name, **options):
    @getattr(library, name)(**options)
    class Card:
        owner: str
        number: str = attrs.field(default="4242", repr=False)

    @getattr(library, name)(**options)
    class Other(Card):
        pass

    return Card, Other


def behaviour(card, other):
    try:
        distinct = len({card("a"), card("a"), card("b")})
    except TypeError:
        distinct = None
    rivals = card("a"), card("b"), card("a", "1"), other("a"), "a"
    return repr(card("a")), [card("a") == rival for rival in rivals], distinct


@pytest.mark.parametrize("name", ["define", "frozen"])
@pytest.mark.parametrize("options", [{}, {"eq": False}, {"slots": False}])
def test_a_struct_behaves_as_the_attrs_class_of_the_same_options(name, options):
    ours, theirs = (behaviour(*classes(library, name, **options)) for library in (structs, attrs))
    assert ours == theirs
