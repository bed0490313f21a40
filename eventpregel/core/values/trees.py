"""Trees: the JSON form in which events and projections hold every value.

A tree never changes while anybody holds it, so trees share their parts freely. User code only ever
sees what a codec decodes from one, which is always a fresh copy. A dict with a "$" key is a tagged
value; docs/value-format.md lists the tags.
"""

from typing import Any, Final, Protocol, TypeAlias

from eventpregel.core import structs
from eventpregel.core.values.list_cache import ListCache

Tree: TypeAlias = Any

TAG: Final = "$"
SCALARS: Final = frozenset({str, int, float, bool, type(None)})


class Codec(Protocol):
    """Turns values into trees and back."""

    @property
    def lists(self) -> ListCache | None:
        """Where it keeps what it knows of long lists, if anywhere."""

    def caching_in(self, lists: ListCache) -> "Codec":
        """This codec, but quicker with the long lists that it meets more than once."""

    def encode(self, value: Any) -> Tree:
        """A tree that shares nothing mutable with `value`. Raises `UnstorableValueError`."""

    def decode(self, tree: Tree) -> Any:
        """A value that shares nothing mutable with `tree`."""

    def near(self, holder: object) -> "Codec":
        """This codec, preferring the local classes that `holder` refers to."""

    def class_named(self, name: str) -> type | None:
        """The class that `decode` would now make of an object stored under this name."""

    def encode_error(self, error: BaseException) -> Tree:
        """Like `encode`, but never refuses: what cannot be stored is described."""

    def decode_error(self, tree: Tree) -> BaseException:
        """The error again, or a stand-in for one that cannot be rebuilt."""


@structs.frozen(eq=False)
class Encoded:
    """Stands for a value whose tree is at hand, and is encoded as that tree."""

    tree: Tree
    codec: Codec  # that can decode it
