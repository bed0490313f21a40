"""Fresh copies of a long list that is read again and again, as a conversation is.

Decoding works out what each item is, every time. A *copy plan* keeps the answer: it sorts the items
into batches of one shape, each with a *copier* that only allocates. Trees never change, so an item
that is the same object as last time keeps its copier.
"""

from collections.abc import Mapping
from functools import partial
from itertools import repeat
from operator import is_, setitem
from typing import TYPE_CHECKING, Any, NamedTuple

from eventpregel.codec.collector import uncollected
from eventpregel.codec.decoder import (
    EMPTY_MAKERS,
    LONG_LIST,
    SCALARS,
    BatchCopier,
    Inner,
    Maker,
    call_each,
    copy_each,
    refilled,
)
from eventpregel.core.values.trees import TAG, Codec, Tree

if TYPE_CHECKING:
    from eventpregel.codec.layouts import Layout


class _Batch(NamedTuple):
    positions: list[int]
    sources: list[Any]


class _CopyPlan(NamedTuple):
    codec: Codec
    items: list[Tree]
    batches: dict[BatchCopier, _Batch]  # none until the list is read a second time
    classes: dict[str, type | None]  # what the names in the items led to

    def holds(self, codec: Codec) -> bool:
        """Whether each class name still leads to the same class. A reload may change that."""
        return codec is self.codec and all(
            codec.class_named(name) is cls for name, cls in self.classes.items()
        )

    def add(self, position: int, copier: BatchCopier, source: Any) -> None:
        if (batch := self.batches.get(copier)) is None:
            batch = self.batches[copier] = _Batch([], [])
        batch.positions.append(position)
        batch.sources.append(source)

    def copies(self) -> list[Any]:
        values: list[Any] = [None] * len(self.items)
        for copier, (positions, sources) in self.batches.items():
            if len(sources) == len(values):
                return copier(sources)
            any(map(setitem, repeat(values), positions, copier(sources)))
        return values


class CopyPlans:
    """For each graph and key, the plan of the list last read there. Any thread may use them."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], _CopyPlan] = {}

    def decode(self, codec: Codec, graph: str, key: str, tree: Tree) -> Any:
        """The same as `codec.decode(tree)`."""
        if type(tree) is not list or len(tree) < LONG_LIST or type(tree[0]) in SCALARS:
            return codec.decode(tree)
        last = self._last.get((graph, key))
        plan = _follow(last, tree) if last is not None and last.holds(codec) else None
        self._last[graph, key] = plan or _CopyPlan(codec, tree, {}, {})
        return uncollected(_CopyPlan.copies, plan) if plan else codec.decode(tree)

    def within(self, graph: str, values: Mapping[str, Tree]) -> "CopyPlans":
        """The plans for lists that are still in this state. Others would only hold memory."""
        kept = CopyPlans()
        for (its_graph, key), plan in self._last.copy().items():
            now = values.get(key) if its_graph == graph else None
            if type(now) is list and _starts_with(now, plan.items):
                kept._last[graph, key] = plan
        return kept


def _starts_with(items: list[Tree], head: list[Tree]) -> bool:
    return items is head or (len(items) >= len(head) and all(map(is_, items, head)))


def _follow(last: _CopyPlan, items: list[Tree]) -> _CopyPlan | None:
    """A plan for `items`, unless they are mostly new, and so may never be read again."""
    if items is last.items and last.batches:
        return last
    new = _CopyPlan(last.codec, items, {}, last.classes.copy())
    if _starts_with(items, last.items):
        for copier, (positions, sources) in last.batches.items():
            new.batches[copier] = _Batch(positions.copy(), sources.copy())
        for position in range(len(last.items) if last.batches else 0, len(items)):
            new.add(position, *_copier(items[position], new))
    elif 2 * len(set(map(id, last.items)).intersection(map(id, items))) > len(items):
        known = {
            id(last.items[position]): (copier, source)
            for copier, batch in last.batches.items()
            for position, source in zip(*batch, strict=True)
        }
        for position, item in enumerate(items):
            new.add(position, *(known.get(id(item)) or _copier(item, new)))
    else:
        return None
    return new


def _copier(tree: Tree, plan: _CopyPlan) -> tuple[BatchCopier, Any]:
    if layout := _regular_layout(tree, plan):
        return layout.copier(tree, _inner_makers(tree["v"], plan))
    if type(tree) is dict and TAG not in tree and SCALARS.issuperset(map(type, tree.values())):
        return copy_each, tree
    return call_each, _maker(tree, plan)


def _maker(tree: Tree, plan: _CopyPlan) -> Maker:
    if type(tree) is list or (type(tree) is dict and TAG not in tree):
        if inner := _inner_makers(tree, plan):
            return partial(refilled, tree, inner)
        return tree.copy if tree else EMPTY_MAKERS[type(tree)]
    if layout := _regular_layout(tree, plan):
        return layout.maker(tree, _inner_makers(tree["v"], plan))
    return partial(plan.codec.decode, tree)


def _regular_layout(tree: Tree, plan: _CopyPlan) -> "Layout | None":
    if type(tree) is dict and tree.get(TAG) == "object":
        from eventpregel.codec.objects import layout_of

        cls = _class_of(tree, plan)
        if cls is not None and (layout := layout_of(cls)) and layout.is_regular(tree):
            return layout
    return None


def _inner_makers(tree: Tree, plan: _CopyPlan) -> Inner:
    places = tree.items() if type(tree) is dict else enumerate(tree)
    return [(at, _maker(item, plan)) for at, item in places if type(item) not in SCALARS]


def _class_of(tree: Tree, plan: _CopyPlan) -> type | None:
    if "class" in tree:
        return tree["class"].value  # type: ignore[no-any-return]
    if (name := tree["type"]) not in plan.classes:
        plan.classes[name] = plan.codec.class_named(name)
    return plan.classes[name]
