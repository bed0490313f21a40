"""The table in docs/migrating.md: each probe runs on both libraries, which must differ as told."""

import asyncio
import contextvars
import operator
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, Any, TypedDict

import pytest

import eventpregel
from tests.migrating import scenarios
from tests.migrating.engines import LANGGRAPH, saver, thread
from tests.migrating.scenarios import State, asks, fails_once

pydantic = pytest.importorskip("pydantic")

T = thread()
PROBES = []


class Bench:
    """One library, with a checkpointer and short ways to use both."""

    def __init__(self, lib, checkpointer):
        self.lib, self.checkpointer, self.ran = lib, checkpointer, []

    def __getattr__(self, name):
        return getattr(self.lib, name)

    def builder(self, edges, **nodes):
        return scenarios.graph(self.lib, self.ran, edges, **nodes)

    def app(self, edges, **nodes):
        return self.builder(edges, **nodes).compile(self.checkpointer)

    def started(self, edges, **nodes):
        app = self.app(edges, **nodes)
        scenarios.begin(self.lib, app, T)
        return app

    def single(self, schema, node, **options):
        builder = self.StateGraph(schema).add_node("a", node, **options)
        return builder.add_edge(self.START, "a")

    def resume(self, app, answer, config=T):
        return app.invoke(self.Command(resume=answer), config)


def outcome(probe, bench):
    """What a probe returns; or the name of what it raises, or of our warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", eventpregel.GraphWarning)
        try:
            return probe(bench)
        except Exception as error:
            return type(error).__name__


def differs(theirs, ours):
    return lambda probe: PROBES.append(pytest.param(probe, theirs, ours, id=probe.__name__))


def schema(annotation):
    return TypedDict("Schema", {"v": annotation}, total=False)


def sources(app):
    return [past.metadata["source"] for past in app.get_state_history(T)][::-1]


# Limits and values


@differs(30, "GraphRecursionError")
def recursion_limit(b):
    loop = b.app(
        ">a", a=lambda s: b.Command(update={"x": s["x"] + 1}, goto="a" if s["x"] < 29 else ())
    )
    return loop.invoke({"x": 0}, T)["x"]


@differs(1, 4)
def durability_exit(b):
    app = b.app(">a a>b")
    app.invoke({"x": 1}, T, durability="exit")
    return len(sources(app))


@differs([list, dict], [tuple, Counter])
def types_are_kept(b):
    app = b.single(schema(Any), lambda _: {"v": [(1, 2), Counter("a")]}).compile(b.checkpointer)
    app.invoke({"v": 0}, T)
    return [type(item) for item in app.get_state(T).values["v"]]


@differs("TypeError", "UnstorableValueError")
def unstorable(b):
    return b.started(">a", a=lambda _: {"x": object()})


@differs(["a", "sly", "c"], ["a", "c"])
def change_in_place(b):
    return b.app(">a a>b b>c", b=lambda s: s["log"].append("sly")).invoke({"x": 1}, T)["log"]


@differs([1, 1], [1])
def reducer_in_place(b):
    builder = b.single(schema(Annotated[list, lambda x, y: x.extend(y) or x]), lambda _: {"v": [1]})
    return builder.add_conditional_edges("a", lambda _: b.END).compile().invoke({"v": []})["v"]


@differs([2], [1, 2])
def reducer_not_last(b):
    app = b.single(schema(Annotated[list, operator.add, "note"]), lambda _: {"v": [2]}).compile()
    return app.invoke({"v": [1]})["v"]


@differs(["a", "edited"], ["a", "b"])
def past_under_a_new_reducer(b):
    def build(reducer):
        kind = (
            b.DeltaChannel(lambda x, ys: reducer(x, ys[-1:][0])) if b.lib is LANGGRAPH else reducer
        )
        return b.single(schema(Annotated[list, kind]), lambda _: {"v": ["b"]}).compile(
            b.checkpointer
        )

    build(operator.add).invoke({"v": ["a"]}, T)
    return build(lambda x, y: ["a", "edited"]).get_state(T).values["v"]


@differs("ada", None)
def configurable_is_not_stored(b):
    app = b.app(">a")
    app.invoke({"x": 1}, {"configurable": {"thread_id": "t", "user": "ada"}})
    return app.get_state(T).metadata.get("user")


# Mistakes


@differs(None, "GraphWarning")
def unknown_key(b):
    b.started(">a", a=lambda _: {"lgo": []})


@differs(None, "InvalidUpdateError")
def unknown_node(b):
    b.started(">a", a=lambda _: b.Command(goto="nowhere"))


@differs(None, "GraphWarning")
def waiting_join(b):
    b.started(">a a+b>c")


@differs("InvalidUpdateError", {"log": [], "x": 1})
def refused_writes(b):
    app = b.app(">a >b", a=lambda _: {"x": 2}, b=lambda _: {"x": 3})
    with suppress(b.InvalidUpdateError):
        app.invoke({"x": 1}, T)
    return app.get_state(T).values


@differs({"v": "many"}, "ValidationError")
def invalid_last_write(b):
    model = pydantic.create_model("Model", v=(int, 0))
    return b.single(model, lambda _: {"v": "many"}).compile().invoke({"v": 1})


@differs(["a"], ["a", "b"])
def router_fails(b):
    fail = fails_once([])
    app = b.builder(">a b>c").add_conditional_edges("a", lambda s: fail(s) and "b")
    app = app.compile(b.checkpointer, interrupt_after=["b"])
    scenarios.begin(b.lib, app, T)
    return app.invoke(None, T)["log"]


@differs(None, "ThreadBusyError")
def second_run(b):
    def node(state):
        if state["x"] == 1:
            with ThreadPoolExecutor() as pool:
                pool.submit(contextvars.Context().run, app.invoke, {"x": 2}, T).result()

    app = b.app(">a", a=node)
    app.invoke({"x": 1}, T)


@differs({}, "UnknownOffsetError")
def unknown_checkpoint(b):
    config = {"configurable": {"thread_id": "t", "checkpoint_id": "nothing"}}
    return b.started(">a").get_state(config).values


@differs([], "GraphChangedError")
def renamed_node(b):
    b.started(">old", old=asks(b, "ok?"))
    return b.app(">new").invoke(None, T)["log"]


@differs(None, "ThreadBusyError")
def delete_while_running(b):
    b.started(">a", a=lambda _: b.checkpointer.delete_thread("t") and None)


@differs(True, "TypeError")
def generator_node(b):
    return bool(b.app(">a", a=lambda _: (yield {})))


# Questions


@differs(["a"], "UnknownInterruptError")
def nothing_to_resume(b):
    return b.resume(b.started(">a"), "yes")["log"]


@differs(["a"], "UnknownInterruptError")
def resume_at_a_breakpoint(b):
    app = b.builder(">a").compile(b.checkpointer, interrupt_before=["a"])
    app.invoke({"x": 1}, T)
    return b.resume(app, "yes")["log"]


@differs([], [{}])
def empty_answer(b):
    return b.resume(b.started(">a", a=asks(b, "ok?")), {})["log"]


@differs(["yes"], "QuestionChangedError")
def changed_question(b):
    sums = iter([10, 9000])
    return b.resume(b.started(">a", a=lambda s: asks(b, next(sums))(s)), "yes")["log"]


@differs(1, 2)
def concurrent_questions(b):
    ask = b.task(name="ask")(b.interrupt)
    flow = b.entrypoint(b.checkpointer)(lambda _: [f.result() for f in [ask(1), ask(2)]])
    return len(flow.invoke(1, T)["__interrupt__"])


@differs(["first"], ["second"])
def another_answer(b):
    app = b.started(">a", a=asks(b, "ok?"))
    asked = app.get_state(T).config
    b.resume(app, "first")
    return b.resume(app, "second", asked)["log"]


@differs(["one?"], ["two?"])
def answers_survive_an_edit(b):
    app = b.started(">z z>a", a=asks(b, "one?", "two?"))
    b.resume(app, "yes")
    app.update_state(T, {"x": 2})
    return [asked.value for asked in app.invoke(None, T)["__interrupt__"]]


@differs(["__interrupt__", "slow"], ["slow", "__interrupt__"])
def pause_is_streamed_last(b):
    seen = threading.Event()
    app = b.app(">a >slow", a=asks(b, "ok?"), slow=lambda _: {"x": int(seen.wait(0.5))})
    return [seen.set() or next(iter(chunk)) for chunk in app.stream({"x": 1}, T)]


# Edits and time travel


@differs((), ("b",))
def edit_keeps_goto(b):
    builder = b.builder(">a b>c", a=lambda _: b.Command(goto="b"))
    app = builder.compile(b.checkpointer, interrupt_before=["b"])
    app.invoke({"x": 1}, T)
    app.update_state(T, {"x": 2})
    return app.get_state(T).next


@differs(["edit"], ["a", "edit", "b"])
def edit_keeps_siblings(b):
    app = b.started(">a a>b >ask", ask=asks(b, "ok?"))
    app.update_state(T, {"log": ["edit"]}, as_node="ask")
    return app.invoke(None, T)["log"]


@differs(["a", "i", "i"], ["a", "i"])
def edit_above_a_subgraph(b):
    inner = b.builder(">i i>ask", ask=asks(b, "ok?")).compile()
    app = b.started(">a a>inner", inner=inner)
    app.update_state(T, {"x": 2})
    app.invoke(None, T)
    return b.ran


@differs(["input", "loop", "fork"], ["input", "loop"])
def newest_checkpoint(b):
    app = b.started(">a", a=asks(b, "ok?"))
    app.invoke(None, app.get_state(T).config)
    return sources(app)


@differs(["u", "u", "a"], ["u", "a"])
def command_on_a_new_thread(b):
    return b.app(">a").invoke(b.Command(update={"log": ["u"]}, goto="a"), T)["log"]


@differs(["a", "b"], ["a"])
def breakpoint_after_a_cut(b):
    app = b.builder(">a a>b").compile(b.checkpointer, interrupt_before=["b"])
    chunks = app.stream({"x": 1}, T, stream_mode="values", durability="sync")
    while "a" not in next(chunks)["log"]:
        pass
    chunks.close()
    if b.lib is LANGGRAPH:
        return app.invoke(None, T)["log"]
    barriers = [e.offset for e in b.checkpointer.events("t") if e.kind == "versions_bumped"]
    return app.invoke(None, thread(b.checkpointer.fork("t", barriers[-1], into="cut")))["log"]


# Running


@differs(["a", "late", "w", "late"], ["a", "w", "late"])
def deferred_after_sends(b):
    builder = b.builder(">a a>late w>late", deferred=["late"])
    builder.add_conditional_edges("a", lambda _: [b.Send("w", {})])
    return builder.compile().invoke({"x": 1})["log"]


@differs(["i", "failed", "i"], ["i", "failed"])
def retried_subgraph(b):
    inner = b.builder(">i i>j", j=fails_once(b.ran)).compile()
    policy = b.RetryPolicy(initial_interval=0, jitter=False, retry_on=RuntimeError)
    b.single(State, inner, retry_policy=policy).compile(b.checkpointer).invoke({"x": 1}, T)
    return b.ran


@differs(True, False)
def error_handler(b):
    builder = b.single(State, fails_once([]), error_handler=lambda _: {"x": 2})
    return "__error_handler__a" in builder.compile().get_graph().nodes


@differs(1, "it asks")
def task_identity(b):
    numbers, echo = iter([1, 2]), b.task(name="echo")(lambda n: n)
    flow = b.entrypoint(b.checkpointer)(lambda _: (echo(next(numbers)).result(), b.interrupt(0))[0])
    flow.invoke(1, T)
    result = b.resume(flow, "yes")
    return "it asks" if isinstance(result, dict) and "__interrupt__" in result else result


@differs(0, 2)
def failed_attempts_are_kept(b):
    tries = iter([0, 0, 1])
    policy = b.RetryPolicy(initial_interval=0, jitter=False, retry_on=ZeroDivisionError)
    builder = b.single(State, lambda _: {"x": 1 // next(tries)}, retry_policy=policy)
    builder.compile(b.checkpointer).invoke({"x": 1}, T)
    if b.lib is LANGGRAPH:
        return sum(w[1] == "__error__" for c in b.checkpointer.list(T) for w in c.pending_writes)
    return sum(event.kind == "task_failed" for event in b.checkpointer.events("t"))


@differs("ParentCommand", "InvalidUpdateError")
def no_parent(b):
    b.started(">a", a=lambda _: b.Command(graph=b.Command.PARENT, goto="a"))


@differs([], ["slow"])
def cancelled_blocking_node(b):
    began, release = threading.Event(), threading.Event()
    app = b.builder(">a", a=lambda _: (began.set(), release.wait(5), {"log": ["slow"]})[2])
    from langgraph.checkpoint.memory import InMemorySaver

    app = app.compile(InMemorySaver() if b.lib is LANGGRAPH else b.checkpointer)

    async def cancel():
        run = asyncio.ensure_future(app.ainvoke({"x": 1}, T))
        await asyncio.to_thread(began.wait)
        run.cancel()
        await asyncio.wait([run], timeout=0.3)
        release.set()
        await asyncio.wait([run])

    asyncio.run(cancel())
    return app.get_state(T).values["log"]


@differs("LangGraph", "graph")
def default_name(b):
    return b.app(">a").name


@differs(None, "ValueError")
def empty_thread_id(b):
    b.app(">a").invoke({"x": 1}, thread(""))


@pytest.mark.parametrize(("probe", "theirs", "ours"), PROBES)
def test_a_listed_difference_is_real(probe, theirs, ours):
    with saver(":memory:") as checkpointer:
        found = outcome(probe, Bench(LANGGRAPH, checkpointer))
    assert (found, outcome(probe, Bench(eventpregel, eventpregel.EventLog()))) == (theirs, ours)
