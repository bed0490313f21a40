"""Building and inspecting a graph, each compared with LangGraph."""

import asyncio
import dataclasses
import operator
import typing
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, Mock, create_autospec

import pytest
from typing_extensions import TypedDict

import eventpregel
from tests.migrating.engines import on_both, thread

pydantic = pytest.importorskip("pydantic")
runnables = pytest.importorskip("langchain_core.runnables")

T = thread()


class State(TypedDict, total=False):
    n: int
    log: typing.Annotated[list[str], operator.add]


def single(lib, node, schema=State, **options):
    return lib.StateGraph(schema).add_node("a", node, **options).set_entry_point("a")


def increment(state):
    return {"n": state["n"] + 1}


async def aincrement(state):
    return increment(state)


@pytest.mark.parametrize(
    "kind", [Mock, MagicMock, AsyncMock, lambda **k: create_autospec(increment, **k)]
)
def test_a_mock_is_called_as_a_function(kind):
    node, router = kind(return_value={"n": 2}), kind(return_value=eventpregel.END)
    app = single(eventpregel, node).add_conditional_edges("a", router).compile()
    assert asyncio.run(app.ainvoke({"n": 1}))["n"] == 2
    assert (node.call_count, router.call_count, list(app.get_subgraphs())) == (1, 1, [])


def test_a_dict_of_runnables_is_a_node():
    node = {"n": runnables.RunnableLambda(lambda s: s["n"] + 1), "log": lambda _: ["x"]}
    assert on_both(lambda lib, _: single(lib, node).compile().invoke({"n": 1}))["log"] == ["x"]


class Blocking(runnables.Runnable):
    def invoke(self, input, config=None):
        return input


def test_a_timeout_is_refused_for_a_runnable_with_a_blocking_part():
    plain, awaited = runnables.RunnableLambda(increment), runnables.RunnableLambda(aincrement)
    blocking = [plain, plain.with_config(tags=["x"]), plain.with_retry(), awaited | plain]
    blocking += [{"n": plain, "log": awaited}, Blocking()]
    fine = [awaited.with_config(tags=["x"]), runnables.RunnableLambda(increment, aincrement)]

    def refused(lib, node):
        try:
            single(lib, node, timeout=1).compile()
        except ValueError:
            return True
        return False

    found = on_both(lambda lib, _: [refused(lib, node) for node in (*blocking, *fine)])
    assert found == [True] * len(blocking) + [False] * len(fine)


@dataclasses.dataclass(slots=True)
class Caller:
    held: typing.Any

    def __call__(self, state):
        return self.held.inner.invoke(state)

    @property
    def invoke_count(self):
        raise AssertionError("Looking for subgraphs must run no code.")


def by_attributes(graph):
    holder = SimpleNamespace(inner=SimpleNamespace(graph=graph))
    return lambda state: holder.inner.graph.invoke(state)


def by_key(graph):
    graphs = {"one": graph}
    return lambda state: graphs["one"].invoke(state)


def past_a_property(graph):
    caller = Caller(graph)
    return lambda state: caller.held.invoke(state) or caller.invoke_count


@pytest.mark.parametrize(
    "wrap",
    [
        by_attributes,
        by_key,
        past_a_property,
        lambda graph: Caller(SimpleNamespace(inner=graph)),
        lambda graph: Caller(SimpleNamespace(inner=graph)).__call__,
        lambda graph: runnables.RunnableLambda(by_attributes(graph)).with_config(tags=["x"]),
        lambda graph: runnables.RunnablePassthrough() | graph,
        lambda graph: graph | runnables.RunnablePassthrough(),
    ],
)
def test_a_subgraph_is_found_however_its_node_holds_it(wrap):
    inner = single(eventpregel, increment).compile(interrupt_before=["a"])
    with eventpregel.EventLog() as log:
        app = single(eventpregel, wrap(inner)).compile(log)
        assert list(app.get_subgraphs()) == [("a", inner)]
        app.invoke({"n": 1}, T)
        app.update_state(app.get_state(T).tasks[0].state, {"n": 10})
        assert app.invoke(None, T)["n"] == 11


def route(state):
    return 1


def wired(lib):
    builder = single(lib, increment, metadata={"k": 1})
    builder.add_node("b", single(lib, increment).compile()).add_node("c", increment, defer=True)
    return builder.add_conditional_edges("a", route, {1: "b", 2: lib.END}).add_edge(["a", "b"], "c")


@pytest.mark.parametrize("xray", [False, True])
def test_a_drawing_has_the_same_shapes(xray):
    def scenario(lib, _):
        app = wired(lib).compile(interrupt_before=["a"], interrupt_after=["a", "c"])
        drawing = app.get_graph(xray=xray)
        shown = drawing.to_json()
        for node in shown["nodes"]:
            node.get("data", {}).pop("id", None)  # the class, which is each library's own
        nodes = {node["id"]: node for node in shown["nodes"]}
        return nodes, shown["edges"], drawing.draw_mermaid(with_styles=False)

    on_both(scenario)


def test_a_builder_shows_what_it_was_told():
    def scenario(lib, _):
        builder = wired(lib)
        assert builder.compile().builder is builder
        nodes = {k: (n.input_schema, n.metadata or {}, n.defer) for k, n in builder.nodes.items()}
        ends = {k: {name: b.ends for name, b in v.items()} for k, v in builder.branches.items()}
        schemas = builder.state_schema, builder.input_schema, builder.output_schema
        return nodes, builder.edges, builder.waiting_edges, ends, schemas, list(builder.channels)

    on_both(scenario)


def test_a_copy_takes_other_parts_and_leaves_the_graph_alone():
    def scenario(lib, log):
        app = single(lib, increment).compile()
        copied = app.copy({"checkpointer": log, "interrupt_before_nodes": ["a"]})
        copied.invoke({"n": 1}, T)
        return copied.get_state(T).next, app.checkpointer, app.invoke({"n": 1})["n"]

    assert on_both(scenario) == (("a",), None, 2)
    with pytest.raises(TypeError, match="cannot set 'nodes'"):
        single(eventpregel, increment).compile().copy({"nodes": {}})


class Model(pydantic.BaseModel):
    n: int = 3


@dataclasses.dataclass
class Context:
    user: str


@pytest.mark.parametrize("schema", [State, Model])
def test_the_schemas_of_a_state_graph(schema):
    def scenario(lib, _):
        builder = lib.StateGraph(schema, Context, output_schema=TypedDict("Out", {"n": int}))
        app = builder.add_node(increment).set_entry_point("increment").compile(name="g")
        models = app.input_schema.model_json_schema(), app.output_schema.model_json_schema()
        return (
            app.get_input_jsonschema(),
            app.get_output_jsonschema(),
            app.get_context_jsonschema(),
            models,
        )

    on_both(scenario)


def test_the_schemas_of_other_graphs():
    def scenario(lib, _):
        def flow(x: int) -> lib.entrypoint.final[str, int]: ...

        pregel = lib.Pregel(
            nodes={"one": lib.NodeBuilder().subscribe_only("a").write_to("b")},
            channels={"a": lib.LastValue(int), "b": lib.LastValue(str)},
            input_channels="a",
            output_channels=["b"],
        )
        apps = [single(lib, lambda s: s, each).compile() for each in (Context, list[int])]
        return [
            (shown["type"], list(shown.get("properties", ())), app.get_context_jsonschema())
            for app in (*apps, pregel, lib.entrypoint()(flow))
            for shown in (app.get_input_jsonschema(), app.get_output_jsonschema())
        ]

    on_both(scenario)


def test_a_standard_typed_dict_has_a_schema_on_every_python():
    class Base(typing.TypedDict):
        n: int

    class Full(Base, total=False):
        word: str
        needed: typing.Required[bool]

    class Counted(eventpregel.MessagesState):
        left: eventpregel.RemainingSteps

    full, counted = (single(eventpregel, increment, each).compile() for each in (Full, Counted))
    assert full.get_input_jsonschema()["required"] == ["n", "needed"]
    assert list(counted.get_input_jsonschema()["properties"]) == ["messages"]


def test_the_chunks_of_version_2_have_the_keys_of_their_types():
    parts = {
        typing.get_args(kind.__annotations__["type"])[0]: kind
        for part in typing.get_args(eventpregel.StreamPart)
        for kind in [typing.get_origin(part) or part]
    }
    modes = typing.get_args(eventpregel.StreamMode)
    assert parts.keys() >= set(modes)
    with eventpregel.EventLog() as log:
        app = single(eventpregel, increment).compile(log)
        chunks = list(app.stream({"n": 1}, T, stream_mode=modes, version="v2"))
    assert all(chunk.keys() == parts[chunk["type"]].__annotations__.keys() for chunk in chunks)
    names = "CheckpointPayload", "DebugPayload", "TaskPayload", "TaskResultPayload"
    shown = {frozenset(c["data"]) for c in chunks if c["type"] in ("checkpoints", "tasks", "debug")}
    assert shown == {frozenset(getattr(eventpregel, name).__annotations__) for name in names}


@pytest.mark.parametrize(
    ("compiled", "called"),
    [({}, {"print_mode": "updates"}), ({}, {"debug": True}), ({"debug": True}, {})],
)
def test_printing_changes_nothing_that_is_returned(compiled, called, capsys):
    def scenario(lib, log):
        app = single(lib, increment).compile(log, **compiled)
        results = app.invoke({"n": 1}, T, **called), list(app.stream({"n": 5}, T, **called))
        return results, capsys.readouterr().out.replace("\x1b[1m", "").replace("\x1b[0m", "")

    assert "[updates] {'a': {'n': 6}}\n" in on_both(scenario)[1]


def test_a_graph_shows_its_keys_channels_and_its_subgraphs_to_async_code():
    app = wired(eventpregel).compile()

    async def names():
        return [name async for name, _ in app.aget_subgraphs()]

    assert (list(app.channels), asyncio.run(names())) == (["n", "log"], ["b"])


def test_pictures_are_left_to_langchain(monkeypatch):
    monkeypatch.setattr("langchain_core.runnables.graph.Graph.draw_ascii", lambda g: [*g.nodes])
    drawing = single(eventpregel, increment).compile().get_graph()
    assert drawing.draw_ascii() == ["__start__", "a", "__end__"]
