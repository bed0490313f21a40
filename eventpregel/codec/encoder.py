"""One walk from a value to its tree: JSON's own types, the limits, and sharing.

`depth` is always the number of containers around the value in hand.
"""

from collections.abc import Callable, Mapping
from math import isfinite
from typing import Any, Final, TypeAlias

from eventpregel.codec import faults
from eventpregel.codec.classes import ClassFinder
from eventpregel.codec.faults import MAX_DEPTH, MAX_SIZE, NO_STEP, PastLimit, Refusal
from eventpregel.core.values.shared_objects import SharedObject
from eventpregel.core.values.trees import TAG, Tree

Writer: TypeAlias = Callable[["Encoder", Any, int], Tree]

INT_LIMIT: Final = 2**63

# Past either figure the walk remembers what it has met, so that a value which holds one part
# many times over is measured without being unfolded.
_MANY_VISITS: Final = 20_000
_MANY_BYTES: Final = 4_000_000


def is_text(text: str) -> bool:
    """Whether UTF-8 can hold it, which a lone surrogate prevents."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class Encoder:
    """The state of one call of `encode`."""

    __slots__ = ("classes", "met", "open_errors", "sharing", "size", "visits", "writer_for")

    met: dict[tuple[int, int, bool], tuple[Any, Tree, int]]
    has_reused = False  # If it has looked for old trees, `size` may be too high.

    def __init__(
        self, writer_for: Callable[[type], Writer], classes: ClassFinder | None, sharing: bool
    ) -> None:
        self.writer_for = writer_for
        self.classes = classes  # None if the tree carries its classes.
        self.sharing = sharing  # Whether to share what would be refused.
        self.size = 0  # A lower bound on the bytes of the tree so far.
        self.visits = 0
        self.open_errors: tuple[int, ...] = ()

    def encode(self, value: Any, depth: int) -> Tree:
        kind = type(value)
        self.visits += 1
        if self.visits > _MANY_VISITS or self.size > _MANY_BYTES:
            return self._encode_once(value, depth)
        if kind is dict:
            return self.mapping(value, depth)
        if kind is list:
            return self.items(value, depth)
        return self.writer_for(kind)(self, value, depth)

    def _encode_once(self, value: Any, depth: int) -> Tree:
        if not hasattr(self, "met"):
            self.met = {}
        key = (id(value), depth, self.sharing)
        if known := self.met.get(key):
            self.charge(known[2])
            return known[1]
        before = self.size
        tree = self.writer_for(type(value))(self, value, depth)
        self.met[key] = (value, tree, self.size - before)  # Holding `value` keeps its id its own.
        return tree

    def charge(self, size: int) -> None:
        self.size += size
        if self.size > MAX_SIZE:
            raise faults.too_large()

    def mapping(self, value: dict[Any, Any], depth: int) -> Tree:
        size = 0
        for key in value:
            if type(key) is not str or key == TAG or not (key.isascii() or is_text(key)):
                return {TAG: "dict", "v": self.pairs(value, depth)}
            size += len(key)
        self.size += size
        return self.fields(value, depth)

    def fields(self, value: dict[str, Any], depth: int) -> dict[str, Tree]:
        """A dict whose keys are known to be plain strings."""
        if depth >= MAX_DEPTH:
            raise faults.too_deep()
        tree = value.copy()
        size = 4 * len(tree)
        try:
            for key, item in tree.items():
                kind = type(item)
                if kind is str and item.isascii():
                    size += len(item)
                elif item is None or (kind is int and -INT_LIMIT <= item < INT_LIMIT):
                    pass
                elif (kind is dict or kind is list) and not item and depth + 1 < MAX_DEPTH:
                    tree[key] = item.copy()
                else:
                    tree[key] = self.encode(item, depth + 1)
        except Refusal as refusal:
            refusal.under(value, key)
            raise
        self.size += size
        if self.size > MAX_SIZE:
            raise faults.too_large()
        return tree

    def items(self, value: Any, depth: int, indexed: bool = True) -> list[Tree]:
        if depth >= MAX_DEPTH:
            raise faults.too_deep()
        self.charge(2 * len(value))
        tree = list(value)
        size = 0
        try:
            for at, item in enumerate(tree):
                kind = type(item)
                if kind is str and item.isascii():
                    size += len(item)
                elif not (
                    (kind is int and -INT_LIMIT <= item < INT_LIMIT)
                    or (kind is float and isfinite(item))
                ):
                    tree[at] = self.encode(item, depth + 1)
        except Refusal as refusal:
            refusal.under(value, at if indexed else NO_STEP)
            raise
        self.charge(size)
        return tree

    def pairs(self, value: Mapping[Any, Any], depth: int) -> list[Tree]:
        """Keys and values in turn."""
        flat = [part for pair in value.items() for part in pair]
        try:
            return self.items(flat, depth)
        except Refusal as refusal:
            if refusal.trail:
                _, at = refusal.trail.pop()
                refusal.under(value, flat[at - 1] if at % 2 else NO_STEP)
            raise

    def inner(self, owner: Any, value: Any, depth: int) -> Tree:
        """The one value that `owner` wraps."""
        if depth >= MAX_DEPTH:
            raise faults.too_deep()
        try:
            return self.encode(value, depth + 1)
        except Refusal as refusal:
            refusal.under(owner, NO_STEP)
            raise

    def typed(self, tag: str, name: str, carried: SharedObject, content: Tree) -> dict[str, Tree]:
        """The tree of an instance of the class in `carried`."""
        self.size += 24 + len(name)
        if self.classes is None:
            return {TAG: tag, "type": name, "v": content, "class": carried}
        if self.classes.encoded.get(name) is not carried.value:
            self.classes.note(name, carried.value)
        return {TAG: tag, "type": name, "v": content}


def whole(writer: Writer) -> Writer:
    """For an object that, where sharing is allowed, is either copied entirely or shared."""

    def write(encoder: Encoder, value: Any, depth: int) -> Tree:
        if not encoder.sharing:
            return writer(encoder, value, depth)
        size, encoder.sharing = encoder.size, False
        try:
            return writer(encoder, value, depth)
        except Refusal:
            if encoder.has_reused and encoder.size > MAX_SIZE:
                raise  # It may fit after all, and must then be copied.
            encoder.size = size
            return SharedObject(value)
        finally:
            encoder.sharing = True

    return write


def in_parts(writer: Writer) -> Writer:
    """For a container that is copied even if some of what it holds is shared."""

    def write(encoder: Encoder, value: Any, depth: int) -> Tree:
        size = encoder.size
        try:
            return writer(encoder, value, depth)
        except Refusal as refusal:
            if not encoder.sharing or isinstance(refusal, PastLimit):
                raise
            encoder.size = size
            return SharedObject(value)

    return write
