"""The walk from a tree to a fresh value."""

import gc
from collections.abc import Callable
from itertools import chain, repeat
from operator import contains
from typing import Any, TypeAlias

from eventpregel.codec.classes import ClassFinder
from eventpregel.codec.faults import Misfit, expect
from eventpregel.codec.standins import StoredObject
from eventpregel.core.errors import StoredTypeError
from eventpregel.core.values.list_cache import LONG_LIST
from eventpregel.core.values.shared_objects import SharedObject
from eventpregel.core.values.trees import SCALARS, TAG, Tree

Reader: TypeAlias = Callable[["Decoder", Tree], Any]


class Decoder:
    """Raises whatever a damaged tree happens to cause; `ValueCodec` names it as damage."""

    __slots__ = ("classes", "lenient", "reader_for")

    def __init__(
        self, reader_for: Callable[[str], Reader], classes: ClassFinder, lenient: bool
    ) -> None:
        self.reader_for = reader_for
        self.classes = classes
        self.lenient = lenient  # Whether a stand-in will do for a missing class.

    def decode(self, tree: Tree) -> Any:
        kind = type(tree)
        if kind is dict:
            if TAG not in tree:
                return self.fields(tree)
            try:
                return self.reader_for(tree[TAG])(self, tree)
            except Misfit as misfit:
                return self._without_class(tree, misfit)
        if kind is list:
            return self.items(tree)
        if kind in SCALARS:
            return tree
        return expect(SharedObject, tree).value

    def fields(self, tree: Tree) -> dict[str, Any]:
        value: dict[str, Any] = dict.copy(tree)
        for key, item in tree.items():
            kind = type(item)
            if kind not in SCALARS:
                empty = (kind is dict or kind is list) and not item
                value[key] = item.copy() if empty else self.decode(item)
        return value

    def items(self, tree: Tree) -> list[Any]:
        if type(tree) is not list or len(tree) >= LONG_LIST:
            # The usual long lists are checked and copied without a Python step per item.
            kinds = set(map(type, expect(list, tree)))
            if kinds <= SCALARS:
                return list(tree)
            if kinds == {dict} and _all_flat(tree):
                return list(map(dict.copy, tree))
        decode = self.decode
        return [item if type(item) in SCALARS else decode(item) for item in tree]

    def pairs(self, tree: Tree) -> dict[Any, Any]:
        flat = self.items(tree)
        return dict(zip(flat[::2], flat[1::2], strict=True))

    def class_of(self, tree: Tree) -> type | None:
        if "class" in tree:
            return tree["class"].value  # type: ignore[no-any-return]
        return self.classes.find(tree["type"])

    def stand_in(self, tree: Tree) -> StoredObject:
        content = tree["v"]
        fields = self.fields(content) if has_fields(tree) else {"value": self.decode(content)}
        if tree.get("extra") is not None:
            fields |= expect(dict, self.decode(tree["extra"]))
        stand_in = StoredObject(expect(str, tree.get("type", tree[TAG])), fields)
        stand_in._tree = tree
        return stand_in

    def _without_class(self, tree: Tree, misfit: Misfit) -> StoredObject:
        if self.lenient:
            return self.stand_in(tree)
        name = tree.get("type", tree[TAG])
        raise StoredTypeError(f"Cannot load the stored {name}: {misfit}") from misfit.__cause__


def has_fields(tree: Tree) -> bool:
    """Whether the "v" of this tagged value maps field names to trees."""
    return tree[TAG] in ("object", "command", "enum", "described")


def _all_flat(dicts: list[dict[str, Tree]]) -> bool:
    if any(map(contains, dicts, repeat(TAG))):
        return False
    # A dict that the collector does not track holds no container, which spares a look inside.
    unsure = filter(gc.is_tracked, dicts)
    return SCALARS.issuperset(map(type, chain.from_iterable(map(dict.values, unsure))))
