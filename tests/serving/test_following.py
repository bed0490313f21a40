"""A stream that is read from the log is the one that `astream` gives, from any point on."""

import asyncio
import re

import pytest

from eventpregel import (
    START,
    Command,
    EventLog,
    MessagesState,
    Runs,
    Send,
    StateGraph,
    UnknownOffsetError,
    entrypoint,
    get_stream_writer,
    task,
)
from tests.serving.support import ALL, Gated, State, ask, chain, collect, in_a_loop, on

MODES = ["values", "updates", "tasks", "checkpoints", "debug", "custom", "messages"]


def note(state):
    get_stream_writer()({"noting": True})
    return {"note": "noted"}


def nested():
    builder = StateGraph(State).add_node(note).add_node("inner", chain(note, ask))
    builder.add_node("sent", lambda given: {"trail": [given]}).add_edge("sent", "inner")
    builder.add_conditional_edges("note", lambda _: [Send("sent", "argument")], ["sent"])
    return builder.add_edge(START, "note").compile(), [{"trail": ["in"]}, Command(resume="yes")]


def chat():
    inner = StateGraph(MessagesState).add_node("say", lambda _: {"messages": [("ai", "hello")]})
    builder = StateGraph(MessagesState).add_node("inner", inner.add_edge(START, "say").compile())
    return builder.add_edge(START, "inner").compile(), [{"messages": ["hi"]}] * 2


def functional():
    @task
    def double(number):
        return number * 2

    @entrypoint()
    def main(number):
        return double(number).result() + 1

    return main, [20]


def calls_in_a_subgraph():
    @task(name="note")  # as a node is named
    def double(number):
        return number * 2

    def call(state):
        return {"trail": [double(20).result()]}

    builder = StateGraph(State).add_sequence([note, call, ("inner", chain(note, call))])
    return builder.add_edge(START, "note").compile(), [{}]


def without_ids(chunks):
    """As text, less what differs between two runs of one graph."""
    text = "\n".join(f"{mode} {ns} {data!r}" for mode, ns, data in chunks)
    text = re.sub(r"'run_id': '[^']*', |'langgraph_path': \([^)]*\), ", "", text)
    text = re.sub(r"'interrupts': \((\{[^}]*\},)?\), 'state'", "'state'", text)
    return re.sub(r"[0-9a-f-]{16,36}|\d{4}-\d\d-\d\dT[\d:.+]+", "X", text).splitlines()


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("make", [nested, chat, functional, calls_in_a_subgraph])
@in_a_loop
async def test_each_mode_is_as_astream_gives_it(log, make, subgraphs):
    graph, inputs = make()
    direct, how = graph.copy({"checkpointer": EventLog()}), {"stream_mode": MODES}
    async with Runs(graph, log) as runs:
        for given in inputs:
            stream = direct.astream(given, on("t"), version="v2", subgraphs=subgraphs, **how)
            theirs = [
                (c["type"], c["ns"], {**c["data"], "__interrupt__": c["interrupts"]})
                if c.get("interrupts")
                else (c["type"], c["ns"], c["data"])
                async for c in stream
            ]
            run = await runs.start(given, on("t"), subgraphs=subgraphs, **how)
            ours = [part[1:] for part in await collect(run.follow())]
            for mode in MODES:
                one, other = ([c for c in each if c[0] == mode] for each in (ours, theirs))
                assert without_ids(one) == without_ids(other), mode


@in_a_loop
async def test_going_on_from_any_part_loses_and_repeats_nothing(log):
    graph, [given, _] = nested()
    async with Runs(graph, log) as runs, Runs(graph, log, concurrency=0) as other:
        run = await runs.start(given, on("t"), stream_mode=[*MODES, "events"], subgraphs=True)
        parts, there = await collect(run.follow()), await other.get("t", run.id)
        assert len({part.id for part in parts}) == len(parts) > 60
        offsets = [part.data.offset for part in parts if part.mode == "events"]
        assert offsets == [event.offset for event in log.events("t", start=1)]
        for index, part in enumerate(parts):
            rest = parts[index + 1 :]
            assert await collect(run.follow(after=part.id)) == rest
            values = [each.data for each in await collect(there.follow("values", after=part.id))]
            assert values == [each.data for each in rest if each.mode == "values"]
        assert [p.data.offset for p in await collect(run.follow("events", after=9))] == offsets[9:]
        with pytest.raises(UnknownOffsetError):
            run.follow(after="the last one")


@in_a_loop
async def test_closing_a_stream_leaves_the_run_alone(log):
    gated = Gated()
    async with Runs(gated.graph, log) as runs:
        run = await runs.start({}, on("t"), stream_mode="custom")
        stream = run.follow()
        assert (await anext(stream)).data == "waiting"
        await stream.aclose()
        gated.gate.set()
        assert (await run.join()).value == {"trail": ALL}


@in_a_loop
async def test_a_reader_that_stands_still_holds_up_nothing_and_is_told_of_the_gap(log, monkeypatch):
    monkeypatch.setattr("eventpregel.runs.live.KEPT", 5)

    async def talk(state):
        for number in range(50):
            get_stream_writer()(number)
            await asyncio.sleep(0)
        return {"note": "said"}

    async with Runs(chain(talk), log) as runs:
        run = await runs.start({}, on("t"), stream_mode=["custom", "updates"])
        stream = run.follow()
        await run.join()
        parts = await collect(stream)
    assert [part.mode for part in parts] == ["gap", *["custom"] * 5, "updates"]


@in_a_loop
async def test_a_message_comes_in_tokens_or_whole_and_never_both(log):
    fakes = pytest.importorskip("langchain_core.language_models.fake_chat_models")

    async def reply(state):
        model = fakes.GenericFakeChatModel(messages=iter(["one two three"]))
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()
    async with Runs(graph, log) as runs, Runs(graph, log, concurrency=0) as other:
        run = await runs.start({"messages": ["hi"]}, on("t"), stream_mode="messages")
        tokens = await collect(run.follow())
        assert [part.data[0].content for part in tokens][:5] == ["one", " ", "two", " ", "three"]
        assert "".join(part.data[0].content for part in tokens) == "one two three"
        assert await collect(run.follow(after=tokens[1].id)) == tokens[2:]
        [whole] = await collect((await other.get("t", run.id)).follow(after=tokens[1].id))
        assert (whole.data[0].content, whole.data[0].id) == ("one two three", tokens[0].data[0].id)
