import asyncio
import re

from tests.adoption.agents import Context

CONTEXT = Context("ann")
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def on(thread):
    return {"configurable": {"thread_id": thread}}


def invoke(app, given, thread="t", *, is_async=False):
    run = app.ainvoke if is_async else app.invoke
    result = run(given, on(thread), context=CONTEXT)
    return asyncio.run(result) if is_async else result


def replay(app, log, thread="t", *, is_async=False):
    report = (app.areplay if is_async else app.replay)(log, thread, context=CONTEXT)
    return asyncio.run(report) if is_async else report


def plain(value):
    """What must be the same on both engines: all but ids and times."""
    if isinstance(value, dict):
        return {plain(key): plain(each) for key, each in value.items() if not key.endswith("_at")}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if hasattr(value, "content"):
        fields = "name", "content", "tool_calls", "tool_call_id", "status"
        kind = value.type.removesuffix("MessageChunk").lower()
        return [kind, *(plain(getattr(value, field, None)) for field in fields)]
    if type(value).__name__ == "Interrupt":
        return plain(value.value)
    return _UUID.sub("ID", value) if isinstance(value, str) else repr(value)
