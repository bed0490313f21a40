"""Makes each call of a LangChain chat model, inside a logged task, an effect.

LangChain's callbacks can watch a call but cannot answer it. So importing this module puts a
descriptor on the few methods in which every call ends, in each class of chat model that exists or
is defined later. Outside a logged task the descriptor hands out the method itself.
"""

from collections.abc import Callable
from functools import partial
from inspect import getattr_static
from typing import Any, Final, TypeVar

from langchain_core.language_models.chat_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableBinding
from langchain_core.runnables.configurable import DynamicRunnable

from eventpregel.integrations.langchain.prompts import calling, describe_call
from eventpregel.integrations.langchain.replies import IN_MODEL, streamed, whole
from eventpregel.runtime.calls.descriptions import Effect
from eventpregel.runtime.calls.effects import recording_scope, unrecorded
from eventpregel.runtime.drivers.flows import Execute, Flow, adrive, aiterate, drive, iterate
from eventpregel.runtime.state.scope import CURRENT, Scope, enclosing

M = TypeVar("M", bound=Runnable[Any, Any])

_NAME: Final = "eventpregel_effect"
"""The key of a model's `metadata` that names its effect. Copies and pickles keep it."""

# These two sit above the model's cache and rate limiter, which a served call has no need of.
_WHOLE: Final = ("_generate_with_cache", "_agenerate_with_cache")
_STREAMS: Final = ("_stream", "_astream")
_SHORTCUTS: Final = ("_stream_chat_model_events", "_astream_chat_model_events")
"""These would go around `_stream`, so a logged task does not see them."""


def record_model(model: M, *, name: str = "model") -> M:
    """A copy of a chat model whose calls have this name in the log.

    Inside a logged task, every chat model is recorded. Without this, its calls are named "model".
    """
    if isinstance(model, RunnableBinding):
        return model.model_copy(update={"bound": record_model(model.bound, name=name)})
    if isinstance(model, DynamicRunnable):
        changes: dict[str, Any] = {"default": record_model(model.default, name=name)}
        if others := getattr(model, "alternatives", None):
            changes["alternatives"] = {key: _other(each, name) for key, each in others.items()}
        return model.model_copy(update=changes)
    if isinstance(model, BaseChatModel):
        return model.model_copy(update=_named(model.metadata, name))
    if "_queued_declarative_operations" in getattr(model, "__dict__", ()):
        # From `init_chat_model`. It builds a model for each call, and applies these steps to it.
        twin: Any = object.__new__(type(model))
        vars(twin).update(vars(model))
        step = "model_copy", (), {"update": _named(twin._default_config.get("metadata"), name)}
        steps = [each for each in twin._queued_declarative_operations if each[0] != step[0]]
        twin._queued_declarative_operations = [step, *steps]
        return twin  # type: ignore[no-any-return]
    raise TypeError(
        f"record_model takes a LangChain chat model, not {type(model).__name__}. Record the"
        " model first and build on that: record_model(model).with_structured_output(...)."
    )


def _named(metadata: dict[str, Any] | None, name: str) -> dict[str, Any]:
    metadata = metadata or {}
    return {} if metadata.get(_NAME, "model") == name else {"metadata": metadata | {_NAME: name}}


def _other(model: Any, name: str) -> Any:
    """An alternative is a model, or a function that makes one."""
    if isinstance(model, Runnable):
        return record_model(model, name=name)
    return lambda: record_model(model(), name=name)


def _is_recording() -> bool:
    scope = CURRENT.get()
    if scope is None or IN_MODEL.get():
        return False
    # Work that a finished node left running is on its own, unless it is an experiment's.
    return scope.recorder.writer.durable and (scope.is_isolated or enclosing(None) is not None)


class _Recorded:
    """Takes the place of a method in a model's class."""

    def __init__(self, name: str, method: Any) -> None:
        self._name, self._method = name, method

    def __get__(self, model: Any, owner: type) -> Any:
        method = self._method.__get__(model, owner)
        if not _is_recording():
            return method
        if self._name in _SHORTCUTS:
            return None
        return method if model is None else partial(_call, self._name, model, method)


def _call(
    name: str,
    model: Any,
    method: Callable[..., Any],
    /,
    messages: list[BaseMessage],
    *args: Any,
    **options: Any,
) -> Any:
    plain = partial(method, messages, *args, **options)
    is_async, streams = name.startswith("_a"), name in _STREAMS
    if (scope := recording_scope()) is None:
        return plain() if streams else (adrive if is_async else drive)(_in_an_edit(plain))
    if _was_logged_as_a_request(scope):
        return plain()
    options = dict(zip(("stop", "run_manager"), args, strict=False)) | options

    def start() -> Any:
        token = IN_MODEL.set(True)  # `_stream` may return that of its base class.
        try:
            return plain()
        finally:
            IN_MODEL.reset(token)

    def flow() -> Flow[Any]:
        described = describe_call(model, messages, options, scope.codec)
        label = (model.metadata or {}).get(_NAME, "model")
        call = Effect(label, fresh_on_retry=True, kind="read_only", is_data=True).call(
            scope,
            (),
            described.args | ({"stream": True} if streams else {}),
            credentials=described.credentials,
            implied=described.implied,
        )
        with calling(model):
            if streams:
                return (yield from streamed(scope, call, start, is_async=is_async))
            return (yield from whole(scope, call, plain, is_async=is_async))

    if streams:
        return (aiterate if is_async else iterate)(flow())
    return (adrive if is_async else drive)(flow())


def _in_an_edit(plain: Callable[[], Any]) -> Flow[Any]:
    with unrecorded("model", "read_only"):
        return (yield Execute(plain))


def _was_logged_as_a_request(scope: Scope) -> bool:
    """Format 1 has no record of a model that nobody wrapped, only of its client's requests."""
    old = [r for r in scope.recorder.task.effects.values() if r.traits is None]
    names = {record.name for record in old if record.scope == scope.path}
    return "model" not in names and any(name.startswith("POST /") for name in names)


def _record_class(cls: type[Any]) -> None:
    for name in (*_WHOLE, *_STREAMS, *_SHORTCUTS):
        method = getattr_static(cls, name, None)
        # LangChain's own `_astream` calls `_stream`, and its own `_stream` only raises.
        is_default = name in _STREAMS and method is vars(BaseChatModel)[name]
        if hasattr(method, "__get__") and not is_default and not isinstance(method, _Recorded):
            setattr(cls, name, _Recorded(name, method))
    for subclass in cls.__subclasses__():
        _record_class(subclass)


def _on_subclass(cls: Any, /, **options: Any) -> None:
    super(BaseChatModel, cls).__init_subclass__(**options)
    _record_class(cls)


BaseChatModel.__init_subclass__ = classmethod(_on_subclass)  # type: ignore[assignment]
_record_class(BaseChatModel)
