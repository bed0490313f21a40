"""Streams, callback events and results, each compared with LangGraph's."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest

import eventpregel
from tests.migrating.engines import on_both, thread

pydantic = pytest.importorskip("pydantic")

T = thread()


class State(TypedDict, total=False):
    n: int
    log: Annotated[list, operator.add]


def chain(lib, schema=State, **nodes):
    return lib.StateGraph(schema).add_sequence([*nodes.items()]).set_entry_point(next(iter(nodes)))


def events(app, given, **options):
    async def read():
        return [
            (e["event"].removeprefix("on_chain_"), e["name"], len(e["parent_ids"]), e["data"])
            async for e in app.astream_events(given, T, version="v2", **options)
        ]

    return asyncio.run(read())


@pytest.mark.parametrize("mode", ["updates", "values", ["updates", "values"]])
def test_events_have_every_chunk_before_the_end_of_its_run(mode):
    def scenario(lib, log):
        inner = chain(lib, i=lambda _: {"log": ["i"]}).compile(name="inner")
        app = chain(lib, a=lambda _: {"n": 2}, b=inner).compile(log, name="g")
        return events(app, {"n": 1}, stream_mode=mode)

    assert [event[:2] for event in on_both(scenario)[-2:]] == [("stream", "g"), ("end", "g")]


def nested_tasks(lib, log, is_async):
    from langchain_core.runnables import RunnableLambda

    step = RunnableLambda(lambda x: x + 1, name="step")

    @lib.task
    def inner(x):
        return step.invoke(x)

    def outer(x, *, by):
        return inner(x).result() * by

    async def aouter(x, *, by):
        return await inner(x) * by

    task = lib.task(name="outer")(aouter if is_async else outer)

    def flow(x):
        return task(x, by=3).result()

    async def aflow(x):
        return await task(x, by=3)

    app = lib.entrypoint(log)(aflow if is_async else flow)
    app.name = "g"
    return app


@pytest.mark.parametrize("is_async", [False, True])
def test_a_task_is_a_run_under_its_caller(is_async):
    def scenario(lib, log):
        return [e for e in events(nested_tasks(lib, log, is_async), 1) if e[1] != "g"]

    started = [event[1:3] for event in on_both(scenario) if event[0] == "start"]
    assert started[1:] == [("outer", 2), ("inner", 3), ("step", 4)]


def test_a_failed_task_ends_its_run_and_shows_its_error():
    from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

    def scenario(lib, log):
        @lib.task
        def fail():
            raise KeyError("no")

        @lib.entrypoint(log)
        def flow(_):
            return type(fail().exception()).__name__

        runs, errors = RunCollectorCallbackHandler(), []
        try:
            for chunk in flow.stream(0, thread(callbacks=[runs]), stream_mode="tasks"):
                errors += [repr(chunk["error"])] if chunk.get("error") else []
        except KeyError:  # LangGraph raises a failure that was only looked at.
            pass
        [call] = runs.traced_runs[0].child_runs[0].child_runs
        return call.name, call.error.startswith("KeyError"), errors

    assert on_both(scenario) == ("fail", True, ["KeyError('no')"])


def test_the_tasks_mode_shows_task_calls():
    def scenario(lib, log):
        chunks = list(nested_tasks(lib, log, False).stream(1, T, stream_mode="tasks"))
        ids = [chunk["id"] for chunk in chunks]
        return [(ids.index(c["id"]), c["name"], c.get("input"), c.get("result")) for c in chunks]

    assert on_both(scenario)[4] == (1, "outer", None, {"__return__": 6})


@pytest.mark.parametrize(
    ("schema", "given", "updates"),
    [
        (State, {}, [{"log": [1], "n": 1}, {"log": [2]}]),
        (Annotated[str, operator.add], "", ["x", "y"]),
        (Annotated[str, operator.add], "", ["x"]),
    ],
)
def test_every_write_of_a_task_is_shown(schema, given, updates):
    def scenario(lib, log):
        app = chain(lib, schema, a=lambda _: [lib.Command(update=u) for u in updates]).compile(log)
        chunks = dict(app.stream(given, T, stream_mode=["tasks", "updates"]))
        past = list(app.get_state_history(T))[1]
        return chunks["updates"], chunks["tasks"]["result"], past.tasks[0].result

    on_both(scenario)


def test_checkpoint_chunks_of_version_2_hold_the_schema():
    class Model(pydantic.BaseModel):
        n: int

    def scenario(lib, log):
        app = chain(lib, Model, a=lambda _: {"n": 2}).compile(log)
        chunks = app.stream({"n": 1}, T, stream_mode=["checkpoints", "debug"], version="v2")
        return [c["data"].get("payload", c["data"]).get("values") for c in chunks]

    assert on_both(scenario)[-2:] == [Model(n=2)] * 2


def test_values_at_a_subgraphs_breakpoint_have_the_siblings_writes():
    def scenario(lib, log):
        inner = chain(lib, i=lambda _: None).compile(interrupt_before=["i"])
        builder = chain(lib, inner=inner).add_node("side", lambda _: {"log": ["side"]})
        app = builder.set_entry_point("side").compile(log)
        return list(app.stream({"log": []}, T, stream_mode=["values", "updates"]))

    assert ("values", {"log": ["side"]}) in on_both(scenario)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("asker", ["subgraph", "caller"])
def test_a_resume_does_not_stream_a_subgraphs_messages_again(asker, depth):
    from langchain_core.messages import AIMessage

    def scenario(lib, log):
        def ask(state):
            return {"messages": [AIMessage(lib.interrupt("Send?"), id="2")]}

        def call(state):
            return {"messages": drafting.invoke(state)["messages"] + ask(state)["messages"]}

        nodes = {"draft": lambda _: {"messages": [AIMessage("draft", id="1")]}}
        drafting = chain(lib, lib.MessagesState, **nodes).compile()
        node = call
        if asker == "subgraph":
            node = chain(lib, lib.MessagesState, **nodes, ask=ask).compile()
        for level in range(depth, 0, -1):
            node = chain(lib, lib.MessagesState, sub=node).compile(log if level == 1 else None)
        return [
            [m.content for _, (m, _) in node.stream(x, T, stream_mode="messages", subgraphs=True)]
            for x in ({"messages": "Write."}, lib.Command(resume="sent"))
        ]

    if asker == "subgraph":
        assert on_both(scenario) == [["draft"], ["sent"]]
    else:  # Here LangGraph repeats the draft.
        assert scenario(eventpregel, eventpregel.EventLog()) == [["draft"], ["sent"]]


def pregel(lib, log, names, output, **options):
    nodes = {
        name: lib.NodeBuilder().subscribe_only(source).do(lambda x: x + 1).write_to(name.lower())
        for source, name in zip("ab", names, strict=False)
    }
    channels = {key: lib.LastValue(int) for key in "abc"}
    return lib.Pregel(
        nodes=nodes,
        channels=channels,
        input_channels="a",
        output_channels=output,
        checkpointer=log,
        **options,
    )


@pytest.mark.parametrize("output", ["c", ["c"], ["b", "c"]])
def test_an_earlier_turns_output_is_not_returned_at_a_breakpoint(output):
    def scenario(lib, log):
        app = pregel(lib, log, "BC", output, interrupt_after_nodes=["B"])
        return [app.invoke(given, T) for given in (2, None, None, 20, None, 20, None)]

    on_both(scenario)


def test_nor_by_a_turn_that_writes_none():
    def scenario(lib, log):
        builder = lib.StateGraph(State, output_schema=TypedDict("Out", {"n": int}))
        builder.add_node("a", lambda state: None if state["log"][-1] == "skip" else {"n": 1})
        app = builder.set_entry_point("a").compile(log)
        return [app.invoke({"log": [word]}, T) for word in ("go", "skip", "go")]

    assert on_both(scenario) == [{"n": 1}, None, {"n": 1}]


@pytest.mark.parametrize("back", [0, 1])
def test_an_edit_of_a_graph_of_one_node_is_that_nodes_result(back):
    def scenario(lib, log):
        app = pregel(lib, log, "B", "b")
        app.invoke(1, T)
        state = app.get_state(app.update_state(list(app.get_state_history(T))[back].config, 10))
        assert state.next == () or lib is not eventpregel  # The edit stands in for the node.
        return state.values

    assert on_both(scenario) == {"a": 1, "b": 10}


def two_steps(lib, log):
    return chain(lib, a=lambda _: {"log": ["a"]}, b=lambda _: {"log": ["b"]}).compile(log)


def history(app):
    past = app.get_state_history(T)
    return [(h.values, h.next, h.metadata["source"], h.metadata["step"]) for h in past]


@pytest.mark.parametrize("in_bulk", [False, True])
@pytest.mark.parametrize("names", [["__input__"], ["__input__", "__start__", "a"]])
def test_an_edit_as_the_input_begins_a_turn(names, in_bulk):
    def scenario(lib, log):
        app, results = two_steps(lib, log), []
        steps = [[lib.StateUpdate({"log": [name]}, name)] for name in names]
        for _ in range(2):
            for some in [steps] if in_bulk else [[step] for step in steps]:
                app.bulk_update_state(T, some)
            results.append(app.invoke(None, T))
        return results, history(app)

    on_both(scenario)


def test_a_thread_that_was_given_its_input_by_an_edit_waits_and_replays():
    with eventpregel.EventLog() as log:
        app = two_steps(eventpregel, log)
        app.update_state(T, {"log": [0]}, "__input__")
        assert (app.recover(), eventpregel.status(log, "t").status) == ([], "paused")
        assert app.invoke(None, T) == {"log": [0, "a", "b"]}
        assert app.replay(log).ok
        for values, name in (None, "__input__"), ({"n": 1}, "__copy__"):
            with pytest.raises(eventpregel.InvalidUpdateError, match=name):
                app.update_state(T, values, name)


def test_a_copy_takes_updates():
    def scenario(lib, log):
        app = two_steps(lib, log)
        app.invoke({"log": [0]}, T)
        past = list(app.get_state_history(T))[2].config
        edited = app.update_state(past, [[{"log": ["x"]}, "a"]], "__copy__")
        return history(app), app.invoke(None, edited)

    assert on_both(scenario)[1] == {"log": [0, "x", "b"]}


def test_runtimes_merge():
    from langgraph.runtime import Runtime

    for kind in Runtime, eventpregel.Runtime:
        one = kind(context="a", previous=3, stream_writer=print)
        two = one.merge(kind(store="s", previous=0)).override(context="b")
        assert (two.context, two.store, two.previous, two.stream_writer) == ("b", "s", 0, print)
        assert one.context == "a"
