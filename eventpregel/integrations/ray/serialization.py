"""How values and errors cross between the driver and a worker. None of this is ever stored."""

import io
import pickle
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple, Self
from weakref import WeakKeyDictionary

import attrs
from ray.cloudpickle.cloudpickle import Pickler

from eventpregel.codec import ValueCodec
from eventpregel.core.values.trees import Tree
from eventpregel.runtime.program import Program

_CURE = "Make it picklable, or keep the node on the driver: add_node(..., metadata={'ray': False})."

_is_original: Final[WeakKeyDictionary[type, bool]] = WeakKeyDictionary()


class _Pickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Program:  # Without what it has cached, which belongs to this process.
            return object.__new__, (Program,), attrs.asdict(obj, recurse=False)
        reduced = super().reducer_override(obj)  # type: ignore[no-untyped-call]
        if not isinstance(obj, type) or reduced is NotImplemented or len(reduced) < 6:
            return reduced
        # A class that cannot be imported, such as a script's, is sent whole.
        make, arguments, state, _, _, fill = reduced
        _is_original.setdefault(obj, True)
        return make, arguments, (fill, state, obj.__qualname__), None, None, _fill_class


def _fill_class(cls: type, parts: tuple[Any, Any, str]) -> None:
    """Left to itself, cloudpickle would drop the qualified name, which logs call a class by.

    It would also replace the methods of a class that comes home with copies of them.
    """
    fill, state, qualname = parts
    if not _is_original.setdefault(cls, False):
        fill(cls, state)
        cls.__qualname__ = qualname


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


def try_dumps(value: Any) -> bytes | None:
    with suppress(Exception):
        return pickled(value)
    return None


def dumps(value: Any, node: str, what: str) -> bytes:
    try:
        return pickled(value)
    except Exception as error:
        raise TypeError(
            f"Node {node!r} cannot run on Ray: {what} cannot be shipped ({error}). {_CURE}"
        ) from error


def loads(data: bytes, node: str, what: str) -> Any:
    """A copy of its own for each caller."""
    try:
        return pickle.loads(data)
    except Exception as error:
        raise TypeError(
            f"Node {node!r} cannot run on Ray: {what} was shipped, but cannot be loaded"
            f" ({type(error).__name__}: {error}). The driver and the workers need the same modules."
        ) from error


class RemoteTraceback(Exception):
    """Where an error was raised, in another process."""


class SerializedError(NamedTuple):
    """An error on its way. Many errors do not survive pickling, so the log's form goes too."""

    pickled: bytes | None
    kind: bytes | None  # loading it lets the codec find the class
    tree: Tree
    cause: "SerializedError | None"
    trace: str = ""
    causes: Sequence[str] = ()  # the calls behind it, which only its own process can tell

    @classmethod
    def of(cls, error: BaseException, causes: Sequence[str] = ()) -> Self:
        trace = "".join(traceback.format_exception(error))
        return cls._chain(error, set())._replace(trace=trace, causes=causes)

    @classmethod
    def _chain(cls, error: BaseException, seen: set[int]) -> Self:
        seen.add(id(error))
        cause = error.__cause__
        return cls(
            _faithful_pickle(error),
            try_dumps(type(error)),
            ValueCodec().encode_error(error),
            None if cause is None or id(cause) in seen else cls._chain(cause, seen),
        )

    def error(self) -> BaseException:
        error = self._rebuild()
        if self.cause is not None:
            _link(error, "__cause__", self.cause._replace(trace=self.trace).error())
        else:
            _link(error, "__context__", RemoteTraceback(f"\n{self.trace}"))
        return error

    def _rebuild(self) -> BaseException:
        with suppress(Exception):
            return pickle.loads(self.pickled or b"")  # type: ignore[no-any-return]
        kinds = []
        with suppress(Exception):
            kinds.append(pickle.loads(self.kind or b""))
        return ValueCodec(kinds).decode_error(self.tree)


class WorkerResult(NamedTuple):
    """What a worker returns: the node's result, or else its failure."""

    result: Any = None
    failure: SerializedError | None = None
    is_aborted: bool = False  # no retry or handler may follow that failure


def _link(error: BaseException, name: str, other: BaseException) -> None:
    vars(BaseException)[name].__set__(error, other)  # A frozen error refuses plain assignment.


def _faithful_pickle(error: BaseException) -> bytes | None:
    """Unpickling calls `__init__` with the message, which may fail or make another message."""
    with suppress(Exception):
        if not isinstance(error, BaseExceptionGroup):  # Its members would go unchecked.
            data = pickled(error)
            copy = pickle.loads(data)
            if type(copy) is type(error) and str(copy) == str(error):
                return data
    return None
