"""Every stream mode, and the v2 shapes."""

import asyncio
import dataclasses
import threading

import pytest

from eventpregel import START, Command, GraphOutput, get_stream_writer
from tests.engine.support import PATIENCE, THREAD, ask, failing, graph, kinds


def test_values_gives_the_state_after_each_step_that_changed_it(run, any_log):
    app = graph("START a idle b", idle=lambda state: None).compile(any_log)
    chunks = run.stream(app, {"trail": [0]}, stream_mode="values")
    assert chunks == [{"trail": [0]}, {"trail": [0, "a"]}, {"trail": [0, "a", "b"]}]


def test_updates_is_the_default_and_gives_each_tasks_writes(run, any_log):
    app = graph("START a idle", idle=lambda state: None).compile(any_log)
    assert run.stream(app, {}) == [{"a": {"trail": ["a"]}}, {"idle": None}]


def test_several_modes_are_labelled(run):
    def talk(state, writer):
        writer("one")
        get_stream_writer()("two")

    app = graph("START talk", talk=talk).compile()
    assert run.stream(app, {}, stream_mode=["updates", "custom"]) == [
        ("custom", "one"),
        ("custom", "two"),
        ("updates", {"talk": None}),
    ]


def test_a_custom_chunk_arrives_while_its_node_runs():
    heard = threading.Event()

    def talk(state, writer):
        writer("hello")
        writer(heard.wait(PATIENCE))

    stream = graph("START talk", talk=talk).compile().stream({}, stream_mode="custom")
    assert next(stream) == "hello"
    heard.set()
    assert list(stream) == [True]


def test_a_stream_runs_no_further_than_it_is_read(log):
    stream = graph("START a b c").compile(log).stream({}, THREAD)
    assert log.threads() == []
    assert next(stream) == {"a": {"trail": ["a"]}}
    stream.close()
    assert log.state("t") == {"trail": ["a"]}


def test_tasks_gives_each_start_and_each_end(run, log):
    chunks = []
    with pytest.raises(KeyError):
        run.stream(
            graph("START a b", b=failing("b")).compile(log), {}, into=chunks, stream_mode="tasks"
        )
    began, ended, _, failed = chunks
    task = {"id": began["id"], "name": "a"}
    assert began == {**task, "input": {"trail": []}, "triggers": ("branch:to:a",)}
    assert ended == {**task, "result": {"trail": ["a"]}, "error": None, "interrupts": []}
    assert (failed["name"], repr(failed["error"])) == ("b", "KeyError('b')")


def test_checkpoints_gives_what_history_will(run, log):
    app = graph("START a b").compile(log)
    chunks = run.stream(app, {}, stream_mode="checkpoints")
    assert [chunk["next"] for chunk in chunks] == [[START], ["a"], ["b"], []]
    for chunk, snapshot in zip(chunks, reversed(run.history(app)), strict=True):
        for field in ("config", "parent_config", "values", "metadata"):
            assert chunk[field] == getattr(snapshot, field)


def test_debug_wraps_tasks_and_checkpoints(run, log):
    chunks = run.stream(graph("START a").compile(log), {}, stream_mode="debug")
    assert [(chunk["step"], chunk["type"]) for chunk in chunks] == [
        (-1, "checkpoint"),
        (0, "checkpoint"),
        (1, "task"),
        (1, "task_result"),
        (1, "checkpoint"),
    ]
    assert chunks[3]["payload"]["result"] == {"trail": ["a"]}


def test_events_gives_the_logs_own(run, log):
    app = graph("START a sub", sub=graph("START b", b=ask("ok?")).compile()).compile(log)
    chunks = run.stream(app, {}, stream_mode="events")
    chunks += run.stream(app, Command(resume="yes"), stream_mode="events")
    assert chunks == list(log.events("t"))
    assert [chunk.answer for chunk in chunks if chunk.kind == "interrupt_answered"] == ["yes"]


def test_an_event_is_committed_before_it_is_streamed(log):
    app = graph("START a b").compile(log)
    for event in app.stream({}, THREAD, stream_mode="events", durability="exit"):
        assert len(kinds(log)) > event.offset


def test_a_pause_ends_the_stream_with_its_question(run, log):
    app = graph("START a b", b=ask("ok?")).compile(log)
    chunks = run.stream(app, {}, stream_mode=["updates", "values"])
    asked = run.state(app).interrupts
    assert chunks[-2:] == [
        ("updates", {"__interrupt__": asked}),
        ("values", {"trail": ["a"], "__interrupt__": asked}),
    ]
    resumed = run.stream(app, Command(resume="yes"), stream_mode="values")
    assert resumed == [{"trail": ["a"]}, {"trail": ["a", "yes"]}]


def test_a_breakpoint_is_an_interrupt_with_no_question(run, log):
    app = graph("START a").compile(log, interrupt_before=["a"])
    assert run.stream(app, {}) == [{"__interrupt__": ()}]


def test_subgraph_chunks_come_on_request_with_their_namespace(run, any_log):
    app = graph("START sub", sub=graph("START a").compile()).compile(any_log)
    ((inner,), first), (outer, second) = run.stream(app, {}, subgraphs=True)
    assert (inner.partition(":")[0], first) == ("sub", {"a": {"trail": ["a"]}})
    assert (outer, second) == ((), {"sub": {"trail": ["a"]}})
    assert [list(chunk) for chunk in run.stream(app, {})] == [["sub"]]


def test_a_node_can_stream_a_subgraph(run, any_log):
    inner = graph("START a").compile()
    app = graph("START x", x=lambda state: {"trail": list(inner.stream({}))}).compile(any_log)
    assert run.invoke(app, {}) == {"trail": [{"a": {"trail": ["a"]}}]}


def test_invoke_takes_output_keys_or_another_mode(run):
    app = graph("START a").compile()
    assert run.invoke(app, {"count": 1}, output_keys="trail") == ["a"]
    assert run.invoke(app, {"count": 1}, output_keys=["count"]) == {"count": 1}
    assert run.invoke(app, {}, stream_mode="updates") == [{"a": {"trail": ["a"]}}]


@dataclasses.dataclass
class Order:
    trail: list = dataclasses.field(default_factory=list)


def test_v2_returns_a_typed_value_apart_from_the_questions(run, log):
    app = graph("START a b", schema=Order, b=ask("ok?")).compile(log)
    paused = run.invoke(app, {}, version="v2")
    assert paused == GraphOutput(Order(["a"]), run.state(app).interrupts)
    assert [each.value for each in paused.interrupts] == ["ok?"]
    assert run.invoke(app, Command(resume=1), version="v2") == GraphOutput(Order([1]), ())


def test_v2_chunks_have_one_shape(run):
    app = graph("START a", schema=Order).compile()
    assert run.stream(app, {}, stream_mode=["updates", "values"], version="v2") == [
        {"type": "updates", "ns": (), "data": {"a": {"trail": ["a"]}}},
        {"type": "values", "ns": (), "data": Order(["a"]), "interrupts": ()},
    ]


def test_a_stream_that_is_read_on_under_an_event_loop_keeps_its_nodes_off_it():
    app = graph("START a", a=lambda state: asyncio.run(asyncio.sleep(0, {"trail": ["a"]})))
    chunks = app.compile().stream({"trail": [0]}, stream_mode="values")
    assert next(chunks) == {"trail": [0]}

    async def read_on():
        return list(chunks)

    assert asyncio.run(read_on()) == [{"trail": [0, "a"]}]
