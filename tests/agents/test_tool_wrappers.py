"""`wrap_tool_call` and the `tools` stream, with a log."""

import threading

import pytest

pytest.importorskip("langchain_core")

from langchain_core.tools import tool

from eventpregel import Command, ToolNode, ToolRuntime, idempotency_key, interrupt
from tests.agents.support import T, assert_replays, events, invoke, line, stream
from tests.agents.test_tools import answers, calling, confirm, divide, echo


@pytest.mark.parametrize("how", ["sync", "async", "sync in async"])
def test_each_execution_is_one_effect_and_is_served_after_a_question(log, how):
    keys, is_async = [], how != "sync"

    def pay(amount: int):
        """Fail at first."""
        keys.append(idempotency_key())
        if len(keys) == 1:
            raise ConnectionError
        return f"paid {len(keys)}"

    def wrap(request, execute):
        with pytest.raises(ConnectionError):
            execute(request)
        return [execute(request), execute(request)][interrupt("Which?")]

    async def awrap(request, execute):
        with pytest.raises(ConnectionError):
            await execute(request)
        return [await execute(request), await execute(request)][interrupt("Which?")]

    node = ToolNode([pay], wrap_tool_call=wrap, awrap_tool_call=awrap if how == "async" else None)
    app = line(tools=node).compile(log)
    invoke(is_async, app, calling(("pay", {"amount": 5})), T)
    assert answers(invoke(is_async, app, Command(resume=1), T)) == ["paid 3"]
    assert_replays(app, log, is_async)
    assert len(keys) == len(events(log, "effect_started")) == 3
    assert keys[0] == keys[1] != keys[2]


def test_the_log_has_what_a_wrapper_ran_and_not_what_it_was_asked(log, is_async):
    def wrap(request, execute):
        text = interrupt(request.tool_call["id"])
        call = request.tool_call | {"args": {"text": text}}
        return execute(request.override(tool=tool(echo), tool_call=call))

    app = line(tools=ToolNode([], wrap_tool_call=wrap, handle_tool_errors=True)).compile(log)
    paused = invoke(is_async, app, calling(("a", {}), ("b", {})), T)
    resume = {question.id: question.value.upper() for question in paused["__interrupt__"]}
    assert answers(invoke(is_async, app, Command(resume=resume), T)) == ["C0", "C1"]
    started = sorted((each.name, each.args["text"]) for each in events(log, "effect_started"))
    assert started == [("echo", "C0"), ("echo", "C1")]
    assert_replays(app, log, is_async)


def test_a_wrapper_does_not_widen_the_errors_that_are_handled():
    node = ToolNode([divide], handle_tool_errors=KeyError, wrap_tool_call=lambda r, run: run(r))
    with pytest.raises(ZeroDivisionError):
        node.invoke(calling(("divide", {"a": 1, "b": 0})))


def test_a_pause_is_no_error_and_a_served_call_is_not_streamed(log, is_async):
    def seen(given):
        chunks = stream(is_async, app, given, T, stream_mode="tools")
        return sorted((chunk["tool_call_id"], chunk["event"][5:]) for chunk in chunks)

    app = line(tools=ToolNode([echo, confirm])).compile(log)
    given = calling(("echo", {"text": "x"}), ("confirm", {"what": "a"}))
    assert seen(given) == [("c0", "finished"), ("c0", "started"), ("c1", "started")]
    assert seen(Command(resume="yes")) == [("c1", "finished"), ("c1", "started")]


def test_a_tools_chunks_come_while_it_runs_and_are_the_consumers_own():
    heard = threading.Event()

    def slow(items: list, runtime: ToolRuntime):
        """Wait to be heard."""
        runtime.emit_output_delta(items)
        assert heard.wait(20)
        return items

    app = line(tools=ToolNode([slow])).compile()
    for mode, chunk in app.stream(
        calling(("slow", {"items": [1]})), stream_mode=["tools", "values"]
    ):
        if mode == "tools" and "delta" in chunk:
            chunk["delta"].clear()
            heard.set()
    assert answers(chunk) == ["[1]"]
