"""A model call as the log shows it: who was asked, what, and with which settings.

Some models keep state in their fields, as a fake one counts its calls. State differs between a
call and its repetition, so it must not tell them apart. It is known by changing during a call.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from threading import RLock
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary, finalize

import orjson
from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from eventpregel.core.errors import UnstorableValueError
from eventpregel.core.values.list_cache import LONG_LIST
from eventpregel.core.values.trees import Codec, Encoded, Tree
from eventpregel.integrations.langchain.settings import (
    credentials_in,
    fields_of,
    in_full,
    outline,
    said,
)

# These are arguments of their own, whether they are the model's fields or the call's options.
_SAMPLING: Final = (
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "num_predict",
    "n",
    "seed",
    "stop",
    "stop_sequences",
    "frequency_penalty",
    "presence_penalty",
    "reasoning",
    "reasoning_effort",
    "thinking",
)
_NOT_SENT: Final = frozenset({"stream", "stream_usage", "timeout", "extra_query"})


class Description(NamedTuple):
    args: dict[str, Any]
    implied: frozenset[str]
    """The arguments that format 1 did not log. It logged the others just as they are here."""
    credentials: list[str]


def _prompt(codec: Codec | None, messages: list[BaseMessage]) -> Any:
    """What is said in the messages. In a long conversation, only the new ones are looked into."""
    # What a model does not read, such as a tool's artifact, need not be storable.
    with suppress(UnstorableValueError):
        if codec and codec.lists and len(messages) >= LONG_LIST:
            known = codec.lists.find(codec.encode(list(messages)))

            def add(prompt: list[Tree], start: int) -> list[Tree]:
                new = known.each("said", lambda at: codec.encode(said(messages[at])), start)
                return [*prompt, *new]

            return Encoded(known.accumulate("said", [], add), codec)
    return [said(each) for each in messages]


def _sampling(model: Any) -> dict[str, Any]:
    """Only those that it may have, since pydantic is slow to find that an attribute is missing."""
    own = vars(model).keys() | (model.__pydantic_extra__ or {})
    in_class = _sampling_in(type(model))  # type: ignore[arg-type]
    return {n: getattr(model, n, None) for n in _SAMPLING if n in own or n in in_class}


@lru_cache(maxsize=256)
def _sampling_in(cls: Any) -> Collection[str]:
    forwards = cls.__getattr__ is not vars(BaseModel)["__getattr__"]
    return _SAMPLING if forwards else frozenset(_SAMPLING).intersection(dir(cls))


class _Options(NamedTuple):
    outlined: dict[str, Any]
    in_full: dict[str, Any]
    credentials: list[str]


def _described(options: Mapping[str, Any]) -> _Options:
    sent = {key: value for key, value in options.items() if key not in _NOT_SENT}
    return _Options(outline(sent), in_full(options), credentials_in(options))


@lru_cache(maxsize=32)
def _described_json(text: bytes) -> _Options:
    return _described(orjson.loads(text))


def _remembered(options: Mapping[str, Any]) -> _Options:
    """The schemas of an agent's tools are large, and the same in every call."""
    with suppress(orjson.JSONEncodeError):
        text = orjson.dumps(options, option=orjson.OPT_PASSTHROUGH_SUBCLASS)
        if orjson.loads(text) == options:  # They are nothing but JSON.
            return _described_json(text)
    return _described(options)


def describe_call(
    model: Any, messages: list[BaseMessage], options: Mapping[str, Any], codec: Codec | None = None
) -> Description:
    given = {k: v for k, v in options.items() if v is not None and k != "run_manager"}
    described = _remembered(given)
    name = model._get_ls_params().get("ls_model_name") or type(model).__name__
    sampling = outline({k: v for k, v in _sampling(model).items() if v is not None or k in given})
    args = {"model": name, "messages": _prompt(codec, messages)} | sampling | described.outlined
    # An option replaces the field of its name, though a provider may merge two dicts.
    fields = {
        k: v for k, v in _watch(model).read(model).items() if k not in given or type(v) is dict
    }
    shown = {"model_name": name} | args
    rest = {
        part: more
        for part, settings in (("model_fields", fields), ("call_options", described.in_full))
        if (more := {key: value for key, value in settings.items() if shown.get(key) != value})
    }
    credentials = dict.fromkeys(credentials_in(model) + described.credentials)
    return Description(args | rest, frozenset(rest), list(credentials))


class _Watch:
    """One model's fields. Those that are state keep the value that they had before any call."""

    def __init__(self, counters: set[str]) -> None:
        self._fields: dict[str, Any] = {}
        self._state: set[str] = set()
        self._counters = counters  # state that began empty, which holds for the whole class
        self.calls = 0  # under way

    def _now(self, model: Any) -> dict[str, Any]:
        state = self._state | self._counters
        kept = {name: self._fields[name] for name in self._state if name in self._fields}
        return in_full({k: v for k, v in fields_of(model).items() if k not in state}) | kept

    def read(self, model: Any) -> dict[str, Any]:
        with _LOCK:
            if not self.calls:
                self._fields = self._now(model)
            return self._fields

    def note_changes(self, model: Any) -> None:
        now = self._now(model)
        self._counters.update(now.keys() - self._fields.keys())
        self._state.update(name for name, value in self._fields.items() if now.get(name) != value)


_LOCK: Final = RLock()
_WATCHES: Final[dict[int, _Watch]] = {}  # by id, since a model cannot be hashed
_COUNTERS: Final[WeakKeyDictionary[type, set[str]]] = WeakKeyDictionary()


def _watch(model: Any) -> _Watch:
    with _LOCK:
        if id(model) not in _WATCHES:
            _WATCHES[id(model)] = _Watch(_COUNTERS.setdefault(type(model), set()))
            finalize(model, _WATCHES.pop, id(model))
        return _WATCHES[id(model)]


@contextmanager
def calling(model: Any) -> Iterator[None]:
    """Around a call that has been described, to see which of the model's fields it changes."""
    with _LOCK:
        watch = _watch(model)
        watch.calls += 1
    try:
        yield
    finally:
        with _LOCK:
            watch.calls -= 1
            watch.note_changes(model)
