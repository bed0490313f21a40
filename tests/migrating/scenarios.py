"""Threads left in every kind of state. `lib` is either library, and `ran` collects node names."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, NamedTuple, TypedDict


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    x: int


class Scenario(NamedTuple):
    build: Callable  # (lib, ran, checkpointer) -> a compiled graph
    before: Callable  # what happens in LangGraph
    after: Callable  # what happens next, in either


SCENARIOS = {}


def begin(lib, app, config):
    with suppress(RuntimeError):
        app.invoke({"x": 1}, config)


def go_on(lib, app, config):
    return app.invoke(None, config)


def again(lib, app, config):
    return app.invoke({"x": 7}, config)


def answer(*answers):
    def act(lib, app, config):
        return [app.invoke(lib.Command(resume=each), config) for each in answers][-1]

    return act


def answer_all(lib, app, config):
    answers = {asked.id: f"to {asked.value}" for asked in app.get_state(config).interrupts}
    return app.invoke(lib.Command(resume=answers), config)


def edit(values, **options):
    return lambda lib, app, config: app.update_state(config, values, **options)


def rewind(step, values=None):
    def act(lib, app, config):
        history = app.get_state_history(config)
        old = [past for past in history if past.metadata["step"] == step][-1].config
        return app.invoke(None, old if values is None else app.update_state(old, values))

    return act


def steps(*acts):
    return lambda *given: [act(*given) for act in acts][-1]


def scenario(build, **variants):
    for name, (before, after) in variants.items():
        SCENARIOS[f"{build.__name__}-{name}"] = Scenario(build, before, after)


def graph(lib, ran, edges, deferred=(), **nodes):
    """From edges such as "a>b a+b>c". A node that is not given appends its name."""

    def plain(name):
        def node(state):
            ran.append(name)
            return {"log": [name]}

        return node

    builder = lib.StateGraph(State)
    pairs = [edge.split(">") for edge in edges.split()]
    named = (name for sources, to in pairs for name in (*sources.split("+"), to) if name)
    for name in dict.fromkeys([*named, *nodes]):
        options = {"defer": True} if name in deferred else {}  # Old releases lack it.
        builder.add_node(name, nodes.get(name) or plain(name), **options)
    for sources, to in pairs:
        builder.add_edge(sources.split("+") if "+" in sources else sources or lib.START, to)
    return builder


def asks(lib, *questions):
    return lambda state: {"log": [lib.interrupt(question) for question in questions]}


def fails_once(ran):
    def node(state):
        if "failed" not in ran:
            ran.append("failed")
            raise RuntimeError("the bank is closed")
        return {"log": ["mended"]}

    return node


def line(lib, ran, checkpointer):
    return graph(lib, ran, ">a a>b b>c").compile(checkpointer)


scenario(
    line,
    done=(begin, again),
    two_turns=(steps(begin, again), again),
    rewound=(steps(begin, rewind(1)), again),
    edited_in_the_past=(steps(begin, rewind(1, {"x": 5}), rewind(0, {"log": ["e"]})), again),
    rewound_afterwards=(steps(begin, again), rewind(1)),
    edited_when_done=(steps(begin, edit({"x": 3}, as_node="a")), go_on),
    edited_first=(edit({"x": 3}, as_node="a"), go_on),
)


def stops(lib, ran, checkpointer):
    builder = graph(lib, ran, ">a a>b b>c")
    return builder.compile(checkpointer, interrupt_before=["b"], interrupt_after=["b"])


scenario(
    stops,
    before=(begin, go_on),
    after=(steps(begin, go_on), go_on),
    edited=(steps(begin, edit({"x": 9})), go_on),
    edited_afterwards=(begin, steps(edit({"log": ["e"]}), go_on)),
    abandoned=(steps(begin, again), go_on),
)


def questions(lib, ran, checkpointer):
    return graph(lib, ran, ">a a>b b>c", b=asks(lib, "ok?", {"sure": [1.5]}, "ok?")).compile(
        checkpointer
    )


def answer_and_update(lib, app, config):
    return app.invoke(lib.Command(resume="one", update={"log": ["u"]}), config)


scenario(
    questions,
    first=(begin, answer("one", "two", "three")),
    asked_again=(steps(begin, answer("one", "two", "three"), rewind(1)), answer("1", "2", "3")),
    second=(steps(begin, answer("one")), answer("two", "three")),
    same_as_the_first=(steps(begin, answer("one", "two")), answer("three")),
    answered=(steps(begin, answer("one", "two", "three")), again),
    abandoned=(steps(begin, again), answer("one")),
    edited=(steps(begin, edit({"x": 4})), go_on),
    answered_after_edits=(steps(begin, edit({"x": 4}), edit({"log": ["e"]})), answer(1, 2, 3)),
    skipped_afterwards=(begin, steps(edit({"log": ["e"]}, as_node="b"), go_on)),
)


def parallel(lib, ran, checkpointer):
    edges = ">a >p >q a>b a+p+q>z"
    return graph(lib, ran, edges, p=asks(lib, "p?"), q=asks(lib, "q?")).compile(checkpointer)


def answer_one(lib, app, config):
    return app.invoke(lib.Command(resume={app.get_state(config).interrupts[0].id: "y"}), config)


def answer_last(lib, app, config):
    return app.invoke(lib.Command(resume={app.get_state(config).interrupts[-1].id: "n"}), config)


scenario(parallel, open=(begin, answer_all), half=(steps(begin, answer_one), answer_last))


def joins(lib, ran, checkpointer):
    edges = ">b >a a>ask b+ask>z z>end b>late a+b>later"
    builder = graph(lib, ran, edges, deferred=("late", "later"), ask=asks(lib, "ok?"))
    return builder.compile(checkpointer, interrupt_before=["z", "late"])


scenario(
    joins,
    half_filled=(begin, steps(answer("y"), go_on, go_on)),
    filled=(steps(begin, answer("y")), steps(go_on, go_on)),
    deferred=(steps(begin, answer("y"), go_on), go_on),
    done=(steps(begin, answer("y"), go_on, go_on), again),
)


def unused_join(lib, ran, checkpointer):
    return graph(lib, ran, ">ask ask>a ask>b a+b>ask2 >ask2", ask2=asks(lib, "ok?")).compile(
        checkpointer
    )


scenario(unused_join, open=(begin, answer("y", "z")))


def sends(lib, ran, checkpointer):
    def work(state):
        if state["x"] == 1:
            return {"log": [lib.interrupt("one?")]}
        ran.append(f"w{state['x']}")
        return {"log": [state["x"]]}

    builder = graph(lib, ran, ">a w>z", w=work)
    builder.add_conditional_edges("a", lambda _: [lib.Send("w", {"x": n}) for n in range(3)])
    return builder.compile(checkpointer, interrupt_before=["w"])


scenario(
    sends,
    pending=(begin, steps(go_on, answer("y"))),
    half=(steps(begin, go_on), answer("y")),
    done=(steps(begin, go_on, answer("y")), rewind(2)),
)


def commands(lib, ran, checkpointer):
    def jump(state):
        ran.append("jump")
        return lib.Command(update={"log": lib.Overwrite(["new"])}, goto=["b", lib.Send("c", {})])

    return graph(lib, ran, ">a a>jump a>ask b>c", jump=jump, ask=asks(lib, "ok?")).compile(
        checkpointer
    )


scenario(commands, finished_sibling=(begin, answer("y")))


def failure(lib, ran, checkpointer):
    def ask_then_fail(state):
        return {"log": [lib.interrupt("ok?"), *fails_once(ran)(state)["log"]]}

    return graph(lib, ran, ">a a>b b>c", b=ask_then_fail).compile(checkpointer)


def answer_and_fail(lib, app, config):
    with suppress(RuntimeError):
        answer("y")(lib, app, config)


scenario(failure, answered=(steps(begin, answer_and_fail), go_on))


def fails(lib, ran, checkpointer):
    return graph(lib, ran, ">a a>b b>c", b=fails_once(ran)).compile(checkpointer)


scenario(fails, failed=(begin, go_on), mended=(steps(begin, go_on), again))


def routed(lib, ran, checkpointer):
    """Only what the oldest releases have: a router, a Send, a join, and a sibling that fails."""
    builder = graph(lib, ran, ">a p>n n+q>z w>v", q=fails_once(ran))
    builder.add_conditional_edges("a", lambda _: ["p", "q", lib.Send("w", {})], ["p", "q", "w"])
    return builder.compile(checkpointer, interrupt_before=["z"])


scenario(
    routed,
    failed=(begin, steps(go_on, go_on)),
    joined=(steps(begin, go_on), go_on),
    done=(steps(begin, go_on, go_on), again),
)


def handled(lib, ran, checkpointer):
    def handler(state):
        return lib.Command(update={"log": [lib.interrupt("give up?")]}, goto="z")

    builder = graph(lib, ran, ">a z>end")
    builder.add_node("b", fails_once(ran), error_handler=handler).add_edge("a", "b")
    return builder.compile(checkpointer)


scenario(handled, asking=(begin, answer("y")), done=(steps(begin, answer("y")), again))


def edit_inside(lib, app, config):
    middle = app.get_state(config, subgraphs=True).tasks[0].state
    app.update_state(middle.tasks[0].state.config, {"log": ["edit"]})


def nested(lib, ran, checkpointer):
    inner = graph(lib, ran, ">i i>ask ask>j", ask=asks(lib, "one?", "two?")).compile(name="inner")
    middle = graph(lib, ran, ">m m>inner m>n", inner=inner).compile()
    return graph(lib, ran, ">a a>middle middle>z", middle=middle).compile(checkpointer)


scenario(
    nested,
    first=(begin, answer("y", "n")),
    second=(steps(begin, answer("y")), answer("n")),
    done=(steps(begin, answer("y", "n")), again),
    edited_inside=(steps(begin, edit_inside, go_on), answer("y", "n")),
)


def calls(lib, ran, checkpointer):
    first = graph(lib, ran, ">f").compile()
    second = graph(lib, ran, ">s s>ask", ask=asks(lib, "inner?")).compile()

    def both(state):
        found = first.invoke({})["log"], [lib.interrupt("outer?")], second.invoke({})["log"]
        return {"log": [item for part in found for item in part]}

    return graph(lib, ran, ">both", both=both).compile(checkpointer)


scenario(calls, outer=(begin, answer("y", "n")), inner=(steps(begin, answer("y")), answer("n")))


def tool_agent(lib, ran, checkpointer):
    inner = graph(lib, ran, ">i i>ask", ask=asks(lib, "ok?")).compile()
    tool = getattr(lib, "effect", lambda call: call)(lambda: inner.invoke({}))  # as a ToolNode does
    return graph(lib, ran, ">tools", tools=lambda _: tool()).compile(checkpointer)


scenario(tool_agent, paused=(begin, answer("y")))


def inner_stop(lib, ran, checkpointer):
    inner = graph(lib, ran, ">i i>j").compile(interrupt_before=["j"])
    return graph(lib, ran, ">inner inner>z", inner=inner).compile(checkpointer)


scenario(inner_stop, paused=(begin, go_on))


def remembers(lib, ran, checkpointer):
    inner = graph(lib, ran, ">i i>ask", ask=asks(lib, "ok?")).compile(checkpointer=True)
    builder = graph(lib, ran, ">call", call=lambda _: {"x": len(inner.invoke({})["log"])})
    return builder.compile(checkpointer)


scenario(
    remembers,
    between_calls=(steps(begin, answer("y")), steps(again, answer("n"))),
    second_call=(steps(begin, answer("y"), again), answer("n")),
)


def escapes(lib, ran, checkpointer):
    def leave(state):
        return lib.Command(graph=lib.Command.PARENT, update={"x": 5}, goto="ask")

    inner = graph(lib, ran, ">i i>leave", leave=leave).compile()
    return graph(lib, ran, ">inner ask>z", inner=inner, ask=asks(lib, "ok?")).compile(checkpointer)


scenario(escapes, paused=(begin, answer("y")))


def function(lib, ran, checkpointer):
    @lib.entrypoint(checkpointer=checkpointer)
    def tally(given, previous):
        return [*(previous or []), given["x"], lib.interrupt("ok?")]

    return tally


scenario(
    function,
    paused=(begin, answer("y")),
    previous=(steps(begin, answer("y")), steps(again, answer("n"))),
    paused_again=(steps(begin, answer("y"), again), answer("n")),
)
