"""`record_model`: makes a LangChain chat model's calls effects.

The copy that it returns is of a subclass of the model's own class. So the provider's `bind_tools`
and `with_structured_output` bind to the recording model, and every call ends in a method below.
"""

import copy
from collections.abc import AsyncIterator, Iterator
from functools import cache, partial
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableBinding

from eventpregel.integrations.langchain.prompts import describe_call
from eventpregel.integrations.langchain.replies import IN_MODEL, streamed, whole
from eventpregel.runtime.calls import EffectCall
from eventpregel.runtime.effects import Effect, recording_scope
from eventpregel.runtime.flow import Call, Flow, adrive, aiterate, drive, iterate
from eventpregel.runtime.scope import Scope

M = TypeVar("M", bound=Runnable[Any, Any])

_ORIGINAL = "_eventpregel_original"


def record_model(model: M, *, name: str = "model") -> M:
    """A copy of a chat model whose calls, inside a run, are logged and then served from the log.

    A task that fails asks again when it is retried. `name` is the effect's name in the log.
    """
    if isinstance(model, RunnableBinding):
        return model.model_copy(update={"bound": record_model(model.bound, name=name)})
    if not isinstance(model, BaseChatModel):
        raise TypeError(
            f"record_model takes a LangChain chat model, not {type(model).__name__}. Record the"
            " model first and build on that: record_model(model).with_structured_output(...)."
        )
    return _as(_recording(getattr(type(model), _ORIGINAL, type(model)), name), model)


def _as(cls: type, model: M) -> M:
    twin = copy.copy(model)
    object.__setattr__(twin, "__class__", cls)
    return twin


@cache
def _recording(original: Any, name: str) -> type:
    effect = Effect(name, fresh_on_retry=True)

    def identify(
        model: Any, messages: list[BaseMessage], options: dict[str, Any], **more: Any
    ) -> tuple[Scope, EffectCall] | None:
        scope = None if IN_MODEL.get() else recording_scope()
        if scope is None:
            return None
        return scope, effect.call(scope, (), describe_call(model, messages, options) | more)

    def generate(
        method: str, model: Any, messages: list[BaseMessage], options: dict[str, Any]
    ) -> Flow[Any]:
        plain = partial(getattr(original, method), model, messages, **options)
        if (found := identify(model, messages, options)) is None:
            return (yield Call(plain))
        return (yield from whole(*found, plain, is_async=method == "_agenerate_with_cache"))

    def stream(
        method: str, model: Any, messages: list[BaseMessage], options: dict[str, Any]
    ) -> Any:
        plain = partial(getattr(original, method), model, messages, **options)
        if (found := identify(model, messages, options, stream=True)) is None:
            return plain()
        is_async = method == "_astream"
        return (aiterate if is_async else iterate)(streamed(*found, plain, is_async=is_async))

    # These two sit above the model's cache and rate limiter, which a served call has no need of.

    def _generate_with_cache(self: Any, messages: list[BaseMessage], **options: Any) -> Any:
        return drive(generate("_generate_with_cache", self, messages, options))

    async def _agenerate_with_cache(self: Any, messages: list[BaseMessage], **options: Any) -> Any:
        return await adrive(generate("_agenerate_with_cache", self, messages, options))

    def _stream(
        self: Any,
        messages: list[BaseMessage],
        stop: Any = None,
        run_manager: Any = None,
        **more: Any,
    ) -> Iterator[Any]:
        return stream("_stream", self, messages, _options(stop, run_manager, more))  # type: ignore[no-any-return]

    def _astream(
        self: Any,
        messages: list[BaseMessage],
        stop: Any = None,
        run_manager: Any = None,
        **more: Any,
    ) -> AsyncIterator[Any]:
        return stream("_astream", self, messages, _options(stop, run_manager, more))  # type: ignore[no-any-return]

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return partial(record_model, name=name), (_as(original, self),)

    methods: list[Any] = [_generate_with_cache, _agenerate_with_cache, __reduce__]
    # LangChain takes an override to mean that the model can stream.
    methods += [
        method
        for method in (_stream, _astream)
        if getattr(original, method.__name__) is not getattr(BaseChatModel, method.__name__)
    ]
    # Under the original's name, from which LangChain derives the provider's.
    namespace = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    namespace |= {method.__name__: method for method in methods}
    cls: type = type(original)(original.__name__, (original,), namespace)
    setattr(cls, _ORIGINAL, original)
    for native in ("_stream_chat_model_events", "_astream_chat_model_events"):
        setattr(cls, native, None)  # They would go around `_stream`.
    return cls


def _options(stop: Any, run_manager: Any, more: dict[str, Any]) -> dict[str, Any]:
    return {"stop": stop, **({} if run_manager is None else {"run_manager": run_manager}), **more}
