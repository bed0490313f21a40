"""Fresh copies of a long list that is read again and again, as a conversation is.

Decoding works out what each item is, every time. A stencil keeps the answer, as one function for
each item that only allocates. Trees never change, so an item that is the same object as last time
keeps its function.
"""

import gc
from collections.abc import Hashable
from functools import partial
from operator import call, is_
from typing import Any, Final, NamedTuple, TypeAlias

from eventpregel.core.errors import StoredTypeError
from eventpregel.core.trees import TAG, Codec, Tree
from eventpregel.log.codec.decoder import EMPTY_MAKERS, SCALARS, Inner, Maker, refilled

_LONG_LIST: Final = 16
_ONLY_FIELDS: Final = frozenset({TAG, "type", "class", "v", "given"})

_Samples: TypeAlias = dict[Hashable, tuple[Tree, type]]
"""For each class that a stencil makes: one tree that names it, and the class that was found."""


class _Stencil(NamedTuple):
    codec: Codec
    items: list[Tree]
    makers: list[Maker]  # empty until the list is read a second time
    samples: _Samples

    def holds(self, codec: Codec) -> bool:
        """Not once a name leads to another class, as after a reload or a `register_type`."""
        try:
            return codec is self.codec and all(
                type(codec.decode(tree)) is cls for tree, cls in self.samples.values()
            )
        except StoredTypeError:  # The list in hand may no longer need that class.
            return False


class Stencils:
    """The stencil of the list that was last read in each place. Any thread may use them."""

    def __init__(self) -> None:
        self._last: dict[Hashable, _Stencil] = {}

    def decode(self, codec: Codec, place: Hashable, tree: Tree) -> Any:
        """The same as `codec.decode(tree)`."""
        if type(tree) is not list or len(tree) < _LONG_LIST or type(tree[0]) in SCALARS:
            return codec.decode(tree)
        last = self._last.get(place)
        stencil = _follow(last, tree) if last is not None and last.holds(codec) else None
        self._last[place] = stencil or _Stencil(codec, tree, [], {})
        return codec.decode(tree) if stencil is None else _make_all(stencil.makers)


def _follow(last: _Stencil, items: list[Tree]) -> _Stencil | None:
    """A stencil for `items`, unless they are mostly new, and so may never be read again."""
    if items is last.items and last.makers:
        return last
    codec, samples = last.codec, last.samples.copy()
    if all(map(is_, last.items, items)):
        makers = last.makers[: len(items)]
        makers += [_maker(item, codec, samples) for item in items[len(makers) :]]
    elif 2 * len(set(map(id, last.items)).intersection(map(id, items))) > len(items):
        known = dict(zip(map(id, last.items), last.makers, strict=False))
        makers = [known.get(id(item)) or _maker(item, codec, samples) for item in items]
    else:
        return None
    return _Stencil(codec, items, makers, samples)


def _make_all(makers: list[Maker]) -> list[Any]:
    # Each few hundred objects would set off a collection that can free none of them, and those
    # bring on full collections, which took longer than the copying.
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return list(map(call, makers))
    finally:
        if was_enabled:
            gc.enable()


def _maker(tree: Tree, codec: Codec, samples: _Samples) -> Maker:
    if type(tree) is list or (type(tree) is dict and TAG not in tree):
        if inner := _inner_makers(tree, codec, samples):
            return partial(refilled, tree, inner)
        return tree.copy if tree else EMPTY_MAKERS[type(tree)]
    if type(tree) is dict and tree[TAG] == "object" and _ONLY_FIELDS.issuperset(tree):
        from eventpregel.log.codec.objects import layout_of

        name = tree["type"], tree.get("class")
        if name not in samples:
            samples[name] = tree, type(codec.decode(tree))
        layout = layout_of(samples[name][1])
        if layout is not None and layout.is_regular(tree):
            return layout.maker(tree, _inner_makers(tree["v"], codec, samples))
    return partial(codec.decode, tree)


def _inner_makers(tree: Tree, codec: Codec, samples: _Samples) -> Inner:
    places = tree.items() if type(tree) is dict else enumerate(tree)
    return [(at, _maker(item, codec, samples)) for at, item in places if type(item) not in SCALARS]
