"""Our `ToolNode` beside LangGraph's: the same tools and inputs, and the same results."""

import asyncio
import operator
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any

import pytest

pytest.importorskip("langgraph.prebuilt")

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import ToolException, tool
from langgraph.managed import RemainingSteps
from langgraph.prebuilt import tool_node as prebuilt
from langgraph.store.base import BaseStore
from pydantic import BaseModel
from typing_extensions import TypedDict

import eventpregel
from tests.agents.support import invoke, stream
from tests.migrating.engines import LANGGRAPH

THEIRS = SimpleNamespace(**vars(prebuilt) | vars(LANGGRAPH), RemainingSteps=RemainingSteps)
Messages = Annotated[list, operator.add]
either_way = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


class Chat(TypedDict, total=False):
    messages: Messages
    credit: int


class Model(BaseModel):
    messages: Messages
    credit: int = 0


@dataclass
class Data:
    messages: Messages
    credit: int = 0


def plain(value):
    """Without what differs on purpose: ids, the wording of errors, and whose class it is."""
    if isinstance(value, ToolMessage):
        is_worded = value.status == "error" and value.content.startswith("Error")
        content = "" if is_worded else value.content
        return content, value.name, value.tool_call_id, value.status, value.artifact
    if isinstance(value, BaseMessage):
        return value.type, value.content
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if type(value).__name__ == "Command":
        return plain(["Command", value.graph, value.update, value.goto])
    if type(value).__name__ == "Send":
        return plain(["Send", value.node, value.arg])
    return (type(value), plain(vars(value))) if isinstance(value, Model | Data) else value


def agree(program):
    outcomes = []
    for lib in (eventpregel, THEIRS):
        try:
            outcomes.append(plain(program(lib)))
        except (ValueError, ArithmeticError, ToolException) as error:
            outcomes.append(type(error).__name__)
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def asking(*calls):
    made = [{"name": name, "args": args, "id": f"c{n}"} for n, (name, args) in enumerate(calls)]
    return AIMessage("", tool_calls=made)


def graph(lib, node, state=Chat, **options):
    builder = lib.StateGraph(state).add_node("tools", node)
    return builder.add_edge(lib.START, "tools").compile(**options)


def output_of(lib, node, given, is_async=False):
    """What the node itself returns."""
    outputs = []

    async def awaiting(state):
        outputs.append(await node.ainvoke(given))

    run = awaiting if is_async else lambda state: outputs.append(node.invoke(given))
    invoke(is_async, graph(lib, run), {"messages": []})
    return outputs[0]


def said(call, text="ok", name="act"):
    return ToolMessage(text, tool_call_id=call, name=name)


TEXT = {"type": "text", "text": "hi"}
VALUES = [
    *["", "text", None, 3, {"a": "é"}, TEXT, {1}, (), ("a", "b"), [1, 2], [{"a": 1}]],
    *[[], ["Oslo", "Zürich"], [TEXT], [TEXT, "a"], [{"type": "odd"}], ["a", TEXT | {"x": b"1"}]],
]
RESULTS = {
    **{repr(value): lambda C, S, call, value=value: value for value in VALUES},
    "message": lambda C, S, call: said(call, name="other"),
    "message of strings": lambda C, S, call: said(call, ["a", "b"]),
    "two answers": lambda C, S, call: [said(call), said(call)],
    "answer and another": lambda C, S, call: [said("x", ["a"]), said(call, ["b"])],
    "no answer": lambda C, S, call: [said("x")],
    "command": lambda C, S, call: C(update={"messages": [said(call, name=None)]}, goto="a"),
    "command renames": lambda C, S, call: C(update={"messages": [said(call, name="other")]}),
    "command of dicts": lambda C, S, call: C(
        update={"messages": [{"role": "tool", "content": "ok", "tool_call_id": call}]}
    ),
    "command with a past": lambda C, S, call: C(update={"messages": [said(call), said(call)]}),
    "mute command": lambda C, S, call: C(update={"credit": 1}),
    "goto alone": lambda C, S, call: C(goto="a"),
    "clearing": lambda C, S, call: C(update={"messages": [RemoveMessage("__remove_all__")]}),
    "command and answer": lambda C, S, call: [C(update={"credit": 1}), said(call)],
    "both answer": lambda C, S, call: [C(update={"messages": [said(call)]}), said(call)],
    "mute commands": lambda C, S, call: [C(update={"credit": 1}), C(goto="a")],
    "handoff": lambda C, S, call: C(
        graph=C.PARENT, goto="a", update={"messages": [said(call, name=None)]}
    ),
    "mute handoff": lambda C, S, call: C(graph=C.PARENT, goto="a", update={"credit": 1}),
    "sends": lambda C, S, call: C(graph=C.PARENT, goto=[S("a", call)]),
}


def echo(text: str) -> str:
    """Say it back."""
    return text


def divide(a: int, b: int) -> float:
    """Divide."""
    return a / b


@pytest.mark.parametrize("handled", [False, True])
@pytest.mark.parametrize("kind", RESULTS)
def test_results(kind, handled):
    def program(lib):
        def act(runtime: lib.ToolRuntime):
            """Act."""
            return RESULTS[kind](lib.Command, lib.Send, runtime.tool_call_id)

        node = lib.ToolNode([act, echo], handle_tool_errors=handled)
        given = asking(("act", {}), ("echo", {"text": "x"}), ("act", {}))
        return output_of(lib, node, {"messages": [given]}, is_async=handled)

    agree(program)


def annotated(hint):
    def handler(error: hint):
        return type(error).__name__

    return handler


POLICIES = [
    *[True, False, None, "", "sorry", (), ValueError, ToolException, (KeyError, ArithmeticError)],
    *map(annotated, [Exception, ValueError, ToolException, KeyError | ZeroDivisionError]),
]


@pytest.mark.parametrize("options", [{}, *({"handle_tool_errors": each} for each in POLICIES)])
def test_error_settings(options):
    for call in [("divide", {"a": 1, "b": 0}), ("divide", {"a": "x"}), ("absent", {})]:
        given = [asking(call)]
        agree(lambda lib, given=given: output_of(lib, lib.ToolNode([divide], **options), given))


def test_langgraphs_error_class_stands_for_ours():
    node = eventpregel.ToolNode([divide], handle_tool_errors=annotated(THEIRS.ToolInvocationError))
    assert node.invoke([asking(("divide", {}))])[0].content == "ToolInvocationError"


@pytest.mark.parametrize("marks", [None, THEIRS], ids=["own marks", "langgraph's marks"])
@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # LangGraph's runtime expects a dict.
@pytest.mark.parametrize("arrival", ["edge", "sent", "sent with context"])
@pytest.mark.parametrize("state", [Chat, Model, Data, Messages])
def test_injection_in_each_shape_of_state(state, arrival, marks):
    def program(lib):
        its, seen, message = marks or lib, [], asking(("look", {"messages": "forged"}))

        def look(
            messages: Annotated[list, its.InjectedState("messages")],
            runtime: its.ToolRuntime,
            config: RunnableConfig,
        ):
            """Look."""
            seen.extend([messages, runtime.state, config["metadata"]["lc_tool_call_id"]])

        def whole(state: Annotated[Any, its.InjectedState], runtime: Any):
            """Look at it all."""
            seen.extend([state, runtime.tool_call_id, [each.name for each in runtime.tools]])

        def route(now):
            [call] = message.tool_calls
            with_context = {"__type": "tool_call_with_context", "tool_call": call, "state": now}
            sent = lib.Send("tools", [call] if arrival == "sent" else with_context)
            return "tools" if arrival == "edge" else [sent]

        builder = lib.StateGraph(state).add_node("tools", lib.ToolNode([look, whole]))
        app = builder.add_conditional_edges(lib.START, route).compile()
        for name in ("look", "whole"):
            message.tool_calls[0]["name"] = name
            given = [message] if state is Messages else {"messages": [message], "credit": 3}
            if state is Messages and arrival != "edge" and lib is THEIRS:
                with pytest.raises(TypeError):  # It writes a dict to the list.
                    app.invoke(given)
                seen.append([message, said("c0", "null", name)])
            else:
                seen.append(app.invoke(given))
        return seen

    assert len(agree(program)) == 8


def test_a_sent_call_sees_managed_values():
    def program(lib):
        class Steps(Chat):
            left: lib.RemainingSteps

        def look(left: Annotated[int, lib.InjectedState("left")]):
            """Look."""
            return left

        builder = lib.StateGraph(Steps).add_node("tools", lib.ToolNode([look]))
        send = lib.Send("tools", asking(("look", {})).tool_calls)
        app = builder.add_conditional_edges(lib.START, lambda _: [send]).compile()
        return app.invoke({"messages": []}, {"recursion_limit": 9})

    assert agree(program)["messages"][0][0] == "8"


def test_the_marks_of_langchain_tools_are_honoured():
    marks = pytest.importorskip("langchain.tools")
    store = eventpregel.InMemoryStore()

    @eventpregel.effect
    def note(runtime):
        return runtime.context

    def keep(
        credit: Annotated[int, marks.InjectedState("credit")],
        store: Annotated[BaseStore, marks.InjectedStore()],
        runtime: marks.ToolRuntime[str, Chat],
    ):
        """Keep it."""
        store.put(("a",), "k", {"credit": credit, "by": note(runtime)})

    with eventpregel.EventLog() as log:
        app = graph(eventpregel, eventpregel.ToolNode([keep]), checkpointer=log, store=store)
        given = {"messages": [asking(("keep", {}))], "credit": 3}
        app.invoke(given, {"thread_id": "t"}, context="ann")
    assert store.get(("a",), "k").value == {"credit": 3, "by": "ann"}


def test_a_tool_node_does_not_import_langgraph():
    code = """if True:
        import sys, typing, eventpregel as ep
        def look(state: typing.Annotated[dict, ep.InjectedState], runtime: ep.ToolRuntime):
            "Look."
        node = ep.ToolNode([look], handle_tool_errors=KeyError)
        node.invoke([{"type": "tool_call", "name": "look", "args": {}, "id": "c"}])
        sys.exit("langgraph" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)


@tool
def stranger(text: str, credit: Annotated[int, prebuilt.InjectedState("credit")]):
    """Be no tool of the node's."""
    return f"{text} {credit}"


def with_args(request, **args):
    return request.override(tool_call=request.tool_call | {"args": args})


def swapped(request, **more):
    """LangGraph looks injections up by the call's name."""
    call = request.tool_call | {"name": "stranger"}
    return request.override(tool=stranger, tool_call=call, **more)


WRAPPERS = {
    "unchanged": lambda request: [request],
    "other arguments": lambda request: [with_args(request, text="y")],
    "second try": lambda request: [with_args(request), request],
    "other tool": lambda request: [swapped(request)],
    "other state": lambda request: [swapped(request, state={"credit": 9})],
    "no call": lambda request: [],
    "failing": lambda request: 1 / 0,
}


@pytest.mark.parametrize("how", ["sync", "async", "sync in async"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_wrappers(kind, how):
    def cached(request):
        return said(request.tool_call["id"], f"{request.tool is None} {request.state['credit']}")

    def wrap(request, execute):
        return [cached(request), *map(execute, WRAPPERS[kind](request))][-1]

    async def awrap(request, execute):
        await asyncio.sleep(0)
        return [cached(request), *[await execute(each) for each in WRAPPERS[kind](request)]][-1]

    def program(lib, **options):
        options |= {"awrap_tool_call": awrap} if how == "async" else {"wrap_tool_call": wrap}
        message = asking(("echo", {"text": "x"}), ("absent", {"text": "z"}))
        app = graph(lib, lib.ToolNode([echo], **options))
        return invoke(how != "sync", app, {"messages": [message], "credit": 3})

    agree(program)
    agree(lambda lib: program(lib, handle_tool_errors="sorry"))


@either_way
@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("marks", [None, THEIRS], ids=["own marks", "langgraph's marks"])
def test_the_tools_stream(marks, subgraphs, is_async):
    def program(lib):
        def spell(word: str, runtime: (marks or lib).ToolRuntime):
            """Spell it."""
            for letter in word:
                runtime.emit_output_delta(letter)
            return lib.Command(update={"messages": [said(runtime.tool_call_id, name="spell")]})

        def by_hand(state):
            call = {"type": "tool_call", "name": "echo", "args": {"text": "x"}, "id": "own"}
            tool(echo).invoke(call)
            tool(echo).invoke(call, {"tags": ["nostream"]})
            return {"messages": [asking(("divide", {"a": 1, "b": 0}))]}

        inner = graph(lib, lib.ToolNode([divide], handle_tool_errors=True))
        builder = lib.StateGraph(Chat).add_edge(lib.START, "tools")
        builder.add_sequence([("tools", lib.ToolNode([spell])), by_hand, ("inner", inner)])
        given = {"messages": [asking(("spell", {"word": "hi"}))]}
        options = {"stream_mode": "tools", "subgraphs": subgraphs, "version": "v2"}
        chunks = stream(is_async, builder.compile(), given, **options)
        return [(len(chunk["ns"]), chunk["type"], chunk["data"]) for chunk in chunks]

    assert len(agree(program)) == (8 if subgraphs else 6)


def test_a_wrapper_may_return_langgraphs_command():
    def wrap(request, execute):
        return THEIRS.Command(update={"credit": 1, "messages": [execute(request)]})

    def program(lib):
        app = graph(lib, lib.ToolNode([echo], wrap_tool_call=wrap))
        return app.invoke({"messages": [asking(("echo", {"text": "x"}))]})

    assert agree(program)["credit"] == 1
