"""Records LangChain's decision models, which classify where a chat model would reply."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from eventpregel.runtime.calls.descriptions import Effect
from eventpregel.runtime.calls.effects import record, recording_scope
from eventpregel.runtime.drivers.flows import Execute, Flow, adrive, drive

_DECIDE = Effect("decision_model", fresh_on_retry=True, kind="read_only", is_data=True)


def patch(module: ModuleType) -> None:
    cls = module.BaseDecisionModel
    invoke, ainvoke = cls.invoke, cls.ainvoke

    @functools.wraps(invoke)
    def blocking(*args: Any, **options: Any) -> Any:
        return drive(_decide(invoke, False, *args, **options))

    @functools.wraps(ainvoke)
    async def awaited(*args: Any, **options: Any) -> Any:
        return await adrive(_decide(ainvoke, True, *args, **options))

    cls.invoke, cls.ainvoke = blocking, awaited


def _decide(
    method: Callable[..., Any], is_async: bool, model: Any, input: Any, *args: Any, **options: Any
) -> Flow[Any]:
    plain = functools.partial(method, model, input, *args, **options)
    if (scope := recording_scope()) is None:
        return (yield Execute(plain))
    call = _DECIDE.call(scope, (), {"model": model.model, **input})
    return (yield from record(scope, call, plain, is_async=is_async))
