"""`ValueCodec` starts the encoder and the decoder, and turns their faults into public errors."""

from collections.abc import Iterable
from dataclasses import fields
from math import isfinite
from typing import Any, Final, Literal

from eventpregel.codec.classes import ClassFinder, NearbyFinder
from eventpregel.codec.copy_plans import PlanningDecoder
from eventpregel.codec.decoder import Decoder
from eventpregel.codec.dispatch import reader_for, writer_for
from eventpregel.codec.encoder import Encoder
from eventpregel.codec.faults import MAX_SIZE, Refusal
from eventpregel.codec.reuse import ReusingEncoder
from eventpregel.core.commands import Command, Interrupt, Overwrite, Send
from eventpregel.core.errors import CorruptLogError, LogError, StoredTypeError
from eventpregel.core.values.list_cache import ListCache
from eventpregel.core.values.shared_objects import SharedObject
from eventpregel.core.values.trees import SCALARS, TAG, Tree

_FEW: Final = 8
_SHORT_TEXT: Final = MAX_SIZE // _FEW


def is_own_tree(value: Any) -> bool:
    """A quick yes for the commonest values, which spares setting up a walk."""
    kind = type(value)
    if kind is str:
        return len(value) < _SHORT_TEXT and str.isascii(value)
    if kind is int:
        return int.bit_length(value) < 64
    return value is None or kind is bool or (kind is float and isfinite(value))


class ValueCodec:
    """Turns values into trees and back. One codec can serve many threads at once.

    `schemas` are annotations whose classes are preferred when a stored name is looked up. `mode`:

    - "run": a class that is missing or has drifted raises `StoredTypeError`.
    - "read": such a value becomes a `StoredObject`.
    - "volatile": for trees that are never stored. What would be refused is shared instead.
    """

    __slots__ = ("_classes", "_decoder", "_volatile", "lists")

    def __init__(
        self, schemas: Iterable[Any] = (), mode: Literal["run", "read", "volatile"] = "run"
    ) -> None:
        self._volatile = mode == "volatile"
        classes = ClassFinder(schemas, needed=mode != "read")
        self._classes = None if self._volatile else classes
        self._decoder = Decoder(reader_for, classes, lenient=mode == "read")
        self.lists: ListCache | None = None

    def caching_in(self, lists: ListCache) -> "ValueCodec":
        """This codec, but quicker with the long lists that it meets more than once."""
        return self._twin(self._decoder, lists)

    def _twin(self, decoder: Decoder, lists: ListCache | None) -> "ValueCodec":
        twin = object.__new__(ValueCodec)
        twin._volatile, twin._classes = self._volatile, self._classes
        twin._decoder, twin.lists = decoder, lists
        return twin

    def encode(self, value: Any) -> Tree:
        """A tree that shares nothing mutable with `value`. Raises `UnstorableValueError`."""
        if is_own_tree(value):
            return value
        kind = type(value)
        if kind is list and len(value) <= _FEW and all(map(is_own_tree, copy := value.copy())):
            return copy
        if kind is dict and len(value) <= _FEW:
            for key, item in value.items():
                if type(key) is not str or key == TAG or not (key.isascii() and is_own_tree(item)):
                    break
            else:
                return value.copy()
        encoder = ReusingEncoder(writer_for, self._classes, self._decoder, self.lists)
        try:
            return encoder.encode(value, 0)
        except Exception as error:
            if not encoder.has_reused:
                if self._volatile:  # Whatever went wrong: say, another thread was changing a dict.
                    return self._share(value)
                if isinstance(error, Refusal):
                    raise error.explain(value) from error.__cause__
                raise
        # Only a walk without the cache is exact. Out here, its error is not chained to the first.
        return self._twin(self._decoder, None).encode(value)

    def _share(self, value: Any) -> Tree:
        """Share a value that is past the limits, but leave a command around it readable."""
        if not any(type(value) is cls for cls in (Command, Interrupt, Overwrite, Send)):
            return SharedObject(value)
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        tree = self.encode(type(value)(**dict.fromkeys(parts, 0)))
        # An inner command is not opened: it may lead back to this one.
        trees = {name: self._encode_or_share(part) for name, part in parts.items()}
        return tree | {"v": trees["value"] if type(value) is Overwrite else trees}

    def _encode_or_share(self, value: Any) -> Tree:
        try:
            return Encoder(writer_for, None, True).encode(value, 1)
        except Exception:
            return SharedObject(value)

    def decode(self, tree: Tree) -> Any:
        """A value that shares nothing mutable with `tree`."""
        if type(tree) in SCALARS:
            return tree
        decoder = PlanningDecoder(self._decoder, self.lists) if self.lists else self._decoder
        try:
            return decoder.decode(tree)
        except (StoredTypeError, LogError, MemoryError):
            raise
        except Exception as error:
            raise _damaged(f"{type(error).__name__}: {error}") from error

    def near(self, holder: object) -> "ValueCodec":
        """This codec, but among local classes of one name it decodes to the one `holder` has."""
        if self._volatile:  # Its trees carry their classes.
            return self
        usual = self._decoder
        nearby = Decoder(reader_for, NearbyFinder(usual.classes, holder), usual.lenient)
        return self._twin(nearby, self.lists)

    def class_named(self, name: str) -> type | None:
        """The class that `decode` would now make of an object stored under this name."""
        return self._decoder.classes.find(name)

    def encode_error(self, error: BaseException) -> Tree:
        """Like `encode`, but never refuses: what cannot be stored is described."""
        from eventpregel.codec import exceptions

        return exceptions.write(Encoder(writer_for, self._classes, False), error, 0)

    def decode_error(self, tree: Tree) -> BaseException:
        """The error again, or a `StoredError` for one that cannot be rebuilt."""
        if type(tree) is not dict or tree.get(TAG) != "error":
            raise _damaged("it should be an error")
        return self.decode(tree)  # type: ignore[no-any-return]


def _damaged(fault: str) -> CorruptLogError:
    return CorruptLogError(f"A stored value is damaged ({fault}). Run `eventpregel verify`.")
