"""Fresh copies of a long list that is read again and again, as a conversation is.

Decoding works out what each item is, every time. A *copy plan* keeps the answer: it sorts the items
into batches of one shape, each with a *copier* that only allocates.
"""

from functools import partial
from itertools import repeat
from operator import setitem
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeAlias

from eventpregel.codec.collector import make_room
from eventpregel.codec.decoder import (
    EMPTY_MAKERS,
    SCALARS,
    BatchCopier,
    Decoder,
    Inner,
    Maker,
    call_each,
    copy_each,
    refilled,
)
from eventpregel.core.values.list_cache import KnownList, ListCache, is_long
from eventpregel.core.values.trees import TAG, Tree

if TYPE_CHECKING:
    from eventpregel.codec.layouts import Layout


_READINGS_TO_PAY: Final = 3
"""A plan costs about what so many readings would save, and most lists are read only once."""

_Classes: TypeAlias = set[tuple[str, type | None]]
"""The names in some items, each with the class to which it led."""


class _Batch(NamedTuple):
    positions: list[int]
    sources: list[Any]


class _CopyPlan(NamedTuple):
    batches: dict[BatchCopier, _Batch]
    classes: _Classes

    def copies(self) -> list[Any]:
        values: list[Any] = [None] * sum(len(batch.sources) for batch in self.batches.values())
        for copier, (positions, sources) in self.batches.items():
            if len(sources) == len(values):
                return copier(sources)
            any(map(setitem, repeat(values), positions, copier(sources)))
        return values


class PlanningDecoder(Decoder):
    """Decodes as `plain` does, but copies a long list by a plan once it is read often."""

    __slots__ = ("_lists", "_plain")

    def __init__(self, plain: Decoder, lists: ListCache) -> None:
        super().__init__(plain.reader_for, plain.classes, plain.lenient)
        self._plain, self._lists = plain, lists

    def items(self, tree: Tree) -> list[Any]:
        if not is_long(tree):
            return super().items(tree)
        known = self._lists.find(tree)
        known.readings += 1
        if known.readings > _READINGS_TO_PAY:
            plan = known.accumulate(self._plain, _CopyPlan({}, set()), partial(self._extend, known))
            if all(self.classes.find(name) is cls for name, cls in plan.classes):
                make_room(len(tree))
                return plan.copies()
            known.forget()  # A name leads to another class now, as after a reload.
        return self._plain.items(tree)

    def _extend(self, known: KnownList, last: _CopyPlan, start: int) -> _CopyPlan:
        def plan_item(position: int) -> tuple[BatchCopier, Any, _Classes]:
            planner = _Planner(self._plain, set())
            return *planner.copier(known.items[position]), planner.classes

        batches = {copier: _Batch(*map(list.copy, old)) for copier, old in last.batches.items()}
        classes = last.classes.copy()
        planned = known.each(self._plain, plan_item, start)
        for position, (copier, source, its_classes) in enumerate(planned, start):
            if (batch := batches.get(copier)) is None:
                batch = batches[copier] = _Batch([], [])
            batch.positions.append(position)
            batch.sources.append(source)
            classes |= its_classes
        return _CopyPlan(batches, classes)


class _Planner(NamedTuple):
    """Works out how to copy one item, and notes the classes on which that rests."""

    decoder: Decoder
    classes: _Classes

    def copier(self, tree: Tree) -> tuple[BatchCopier, Any]:
        if layout := self._regular_layout(tree):
            return layout.copier(tree, self._inner_makers(tree["v"]))
        if type(tree) is dict and TAG not in tree and SCALARS.issuperset(map(type, tree.values())):
            return copy_each, tree
        return call_each, self._maker(tree)

    def _maker(self, tree: Tree) -> Maker:
        if type(tree) is list or (type(tree) is dict and TAG not in tree):
            if inner := self._inner_makers(tree):
                return partial(refilled, tree, inner)
            return tree.copy if tree else EMPTY_MAKERS[type(tree)]
        if layout := self._regular_layout(tree):
            return layout.maker(tree, self._inner_makers(tree["v"]))
        return partial(self.decoder.decode, tree)

    def _inner_makers(self, tree: Tree) -> Inner:
        places = tree.items() if type(tree) is dict else enumerate(tree)
        return [(at, self._maker(item)) for at, item in places if type(item) not in SCALARS]

    def _regular_layout(self, tree: Tree) -> "Layout | None":
        if type(tree) is dict and tree.get(TAG) == "object":
            from eventpregel.codec.objects import layout_of

            cls = self.decoder.class_of(tree)
            if "class" not in tree:
                self.classes.add((tree["type"], cls))
            if cls is not None and (layout := layout_of(cls)) and layout.is_regular(tree):
                return layout
        return None
