"""LangGraph's blobs as values that our codec can write. No class that a blob names is touched.

An instance of a user's class becomes a stand-in, and is rebuilt when a graph reads it.
"""

import datetime as dt
import ipaddress
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, Final, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import ormsgpack
from xxhash import xxh3_128_hexdigest

from eventpregel.codec import StoredObject
from eventpregel.core.commands import MISSING, Command, Interrupt, Overwrite, Send
from eventpregel.core.values.trees import TAG
from eventpregel.integrations.langgraph_import.source import Blob, Loaded, Uncarried

# The codes of the MessagePack extensions.
_ONE_ARGUMENT, _ARGUMENTS, _KEYWORDS, _METHOD, _PYDANTIC_1, _PYDANTIC, _ARRAY, _SNAPSHOT = range(8)

_MESSAGE_FIELDS: Final = frozenset(
    {"content", "additional_kwargs", "response_metadata", "type", "name", "id", "role"}
    | {"tool_calls", "invalid_tool_calls", "usage_metadata", "tool_call_id", "artifact", "status"}
)


class DeltaSnapshot(NamedTuple):
    """The whole value of a `DeltaChannel`, which most checkpoints leave out."""

    value: Any


def _command(graph: Any = None, update: Any = None, resume: Any = None, goto: Any = ()) -> Any:
    resume = MISSING if resume is None else resume
    return Command(graph=graph, update=update, resume=resume, goto=goto or ())


def _interrupt(value: Any, id: str = "", ns: Any = None, **_: Any) -> Interrupt:
    """Before LangGraph 0.6 the id was not saved, but came from where the question arose."""
    return Interrupt(value, id or (xxh3_128_hexdigest("|".join(ns).encode()) if ns else ""))


_BUILDERS: Final[dict[str, Callable[..., Any]]] = {
    "builtins:set": set,
    "builtins:frozenset": frozenset,
    "collections:deque": deque,
    "datetime:date": dt.date,
    "datetime:datetime": dt.datetime.fromisoformat,
    "datetime:time": dt.time,
    "datetime:timedelta": dt.timedelta,
    "datetime:timezone": dt.timezone,
    "decimal:Decimal": Decimal,
    "pathlib:PosixPath": Path,
    "pathlib:WindowsPath": Path,
    "uuid:UUID": UUID,
    "zoneinfo:ZoneInfo": ZoneInfo,
    "langgraph.types:Command": _command,
    "langgraph.types:Interrupt": _interrupt,
    "langgraph.types:Overwrite": lambda value, **_: Overwrite(value),
    "langgraph.types:Send": lambda node, arg, timeout=None: Send(node, arg),
    "langgraph.constants:Interrupt": _interrupt,  # Both were here before LangGraph 0.2.24.
    "langgraph.constants:Send": Send,
    **{
        f"ipaddress:{name}": getattr(ipaddress, name)
        for name in (f"IPv{n}{kind}" for n in "46" for kind in ("Address", "Interface", "Network"))
    },
}


class Unpacker:
    """One for each thread: every checkpoint repeats its messages, which are then read once."""

    def __init__(self) -> None:
        self._extension = lru_cache(maxsize=8192)(self._read_extension)
        self._fault: Uncarried | None = None
        self.askers: dict[str, str] = {}  # by task id: the nodes that old questions have named

    def load(self, blob: Blob | Loaded) -> Any:
        if isinstance(blob, Loaded):
            return blob.value
        match blob.format:
            case "msgpack":
                return self._unpack(blob.data)
            case "null":
                return None
            case "bytes":
                return blob.data
            case "bytearray":
                return bytearray(blob.data)
            case "json":
                raise Uncarried("it is stored as JSON, as LangGraph did before it took up msgpack")
            case "pickle":
                raise Uncarried("it holds a pickle, and loading one would run code")
        raise Uncarried(
            f"it is stored as {blob.format!r}: encrypted, or by a serialiser other than the default"
        )

    def _unpack(self, data: bytes) -> Any:
        try:
            return ormsgpack.unpackb(data, ext_hook=self._hook, option=ormsgpack.OPT_NON_STR_KEYS)
        except ValueError as error:
            raise self._fault or Uncarried(f"a value in it is damaged ({error})") from None

    def _hook(self, code: int, data: bytes) -> Any:
        try:
            return self._extension(code, data)
        except Uncarried as fault:
            self._fault = fault  # ormsgpack replaces whatever a hook raises.
            raise

    def _read_extension(self, code: int, data: bytes) -> Any:
        content = self._unpack(data)
        if code == _SNAPSHOT:
            return DeltaSnapshot(content)
        if code == _ARRAY:
            return _array(*content)
        if code > _SNAPSHOT:
            raise Uncarried("it keeps values outside its checkpoints, as a TranscriptChannel does")
        module, name, given = content[:3]
        if module == "langgraph.types" and name == "Interrupt" and code == _KEYWORDS:
            for node, _, task in (part.partition(":") for part in given.get("ns") or ()):
                self.askers[task] = node
        return _instance(code, f"{module.removesuffix('._local')}:{name}", given)


def _instance(code: int, name: str, given: Any) -> Any:
    if code <= _METHOD and (build := _BUILDERS.get(name)):
        if code == _KEYWORDS:
            return build(**given)
        return build(*given) if code == _ARGUMENTS else build(given)
    if code == _PYDANTIC:
        has_fields = isinstance(given, dict) and all(type(key) is str for key in given)
        fields = given if has_fields else {"root": given}
        is_flat = name.startswith("langchain_core.messages.") and fields.keys() <= _MESSAGE_FIELDS
        return _stand_in("object", name, fields, dumped=not is_flat)
    if code == _KEYWORDS:
        return _stand_in("object", name, given, dumped=False)
    if code == _ONE_ARGUMENT and not name.partition(":")[2].startswith("Secret"):
        return _stand_in("enum", name, {"value": given}, dumped=True)
    raise Uncarried(f"it holds a {name.replace(':', '.')}, which a log cannot store")


def _stand_in(tag: str, name: str, fields: dict[str, Any], *, dumped: bool) -> StoredObject:
    stand_in = StoredObject(name, fields)
    stand_in._tree = {TAG: tag, "type": name} | ({"dumped": True} if dumped else {})
    return stand_in


def _array(dtype: str, shape: list[int], order: Any, data: bytes) -> Any:
    try:
        import numpy
    except ImportError:
        raise Uncarried("it holds a numpy array. Install numpy, and import again") from None
    return numpy.frombuffer(data, dtype).reshape(shape, order=order)
