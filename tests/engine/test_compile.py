"""What building and compiling refuse or warn of, and drawing."""

import warnings
from typing import Annotated, Literal, TypedDict

import pytest

from eventpregel import END, START, Command, GraphWarning, StateGraph
from tests.engine.support import THREAD, Trail, graph, visit


def streams(state):
    yield {}


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda b: b.add_node("plan", visit("")), ValueError, "already has a node 'plan'"),
        (lambda b: b.add_node(END, visit("")), ValueError, "reserved. Give the node another"),
        (lambda b: b.add_node("a:b", visit("")), ValueError, "namespaces use. Rename it"),
        (lambda b: b.add_node("x", 3), TypeError, "'x' must be a function"),
        (lambda b: b.add_node(streams), TypeError, "generator. Return the result"),
        (lambda b: b.add_node("x", visit(""), retry=3), TypeError, "Use retry_policy"),
        (lambda b: b.add_node("x", visit(""), retry_policy=3), TypeError, "takes a RetryPolicy"),
        (lambda b: b.add_node("x", visit(""), timeout=1), ValueError, "Make it async"),
        (lambda b: b.add_node("x", visit(""), destinations=["pan"]), ValueError, "mean 'plan'"),
        (lambda b: b.add_edge(END, "plan"), ValueError, "cannot start at END"),
        (lambda b: b.add_edge("plan", START), ValueError, "cannot lead to START"),
        (lambda b: b.add_edge("plan", ["a", "b"]), TypeError, "joins node names"),
        (lambda b: b.add_edge("plan", "pan"), ValueError, "'pan', which is not a node. Did you"),
        (lambda b: b.add_edge(["plan", "x"], END), ValueError, "'x', which is not a node yet"),
        (lambda b: b.add_conditional_edges("pan", bool), ValueError, "mean 'plan'"),
        (lambda b: b.add_conditional_edges("plan", bool, ["pan"]), ValueError, "mean 'plan'"),
        (lambda b: b.add_sequence([]), ValueError, "at least one node"),
        (lambda b: b.compile(interrupt_before=["pan"]), ValueError, "interrupt at. Did you"),
        (lambda b: b.compile(checkpointer={}), TypeError, "must be an EventLog, not dict"),
        (lambda b: b.compile(transformers=[1]), TypeError, "Transform the chunks"),
    ],
)
def test_a_broken_graph_is_refused_with_the_cure(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(graph("START plan")).compile()


def test_a_graph_needs_an_entry():
    with pytest.raises(ValueError, match=r"no entry\. Add one with add_edge\(START"):
        graph("a b").compile()


def test_a_schema_must_be_a_class_whose_reducers_take_two_arguments():
    class State(TypedDict):
        total: Annotated[int, lambda new: new]

    with pytest.raises(ValueError, match=r"reducer of 'total'.*must take \(old, new\)"):
        StateGraph(State)
    with pytest.raises(TypeError, match="A state schema is a class"):
        StateGraph({"total": int})


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["START a", "lost"], r"Nothing leads to \['lost'\]\. Add an edge"),
        (["START a b c b"], r"\['b', 'c'\] in a cycle with no way out.*conditional edge"),
    ],
)
def test_a_suspicious_graph_warns_and_under_strict_raises(paths, message):
    with pytest.warns(GraphWarning, match=message) as caught:
        graph(*paths).compile()
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match=message):
        graph(*paths).compile(strict=True)


def choose(state) -> Command[Literal["pay", "__end__"]]:
    return Command(goto="pay")


def again(state) -> Literal["choose", "__end__"]:
    return END


def test_routes_that_annotations_declare_raise_no_warning():
    with warnings.catch_warnings(action="error"):
        builder = graph("START choose", "pay", choose=choose).add_conditional_edges("pay", again)
        assert builder.compile(strict=True).invoke({}) == {"trail": ["pay"]}


@pytest.mark.parametrize(
    ("config", "arguments", "error", "message"),
    [
        (None, {}, ValueError, "needs a thread: pass"),
        ("t", {}, TypeError, "A config is a dict"),
        ({**THREAD, "recursion_limit": 0}, {}, ValueError, "recursion_limit must be a whole"),
        ({**THREAD, "max_concurrency": "2"}, {}, ValueError, "max_concurrency must be a whole"),
        (THREAD, {"durability": "never"}, ValueError, "'sync', 'async' or 'exit'"),
        (THREAD, {"stream_mode": "update"}, ValueError, "Did you mean 'updates'"),
        (THREAD, {"output_keys": "trial"}, ValueError, "Did you mean 'trail'"),
        (THREAD, {"version": "v9"}, ValueError, "'v1' or 'v2'"),
        (THREAD, {"contxt": 1}, TypeError, "Did you mean 'context'"),
    ],
)
def test_a_bad_call_is_refused_and_logs_nothing(run, log, config, arguments, error, message):
    with pytest.raises(error, match=message):
        run.invoke(graph("START a").compile(log), {}, config, **arguments)
    assert log.threads() == []


def test_an_async_node_needs_an_async_call():
    async def fetch(state):
        return {}

    with pytest.raises(TypeError, match=r"'fetch' is async\. Run the graph with ainvoke"):
        graph("START fetch", fetch=fetch).compile().invoke({})


def test_a_compiled_graph_does_not_follow_its_builder():
    builder = graph("START a")
    app = builder.compile()
    builder.add_node("b", visit("b")).add_edge("a", "b")
    assert app.invoke({}) == {"trail": ["a"]}


def test_the_drawing_shows_edges_solid_and_choices_dotted():
    builder = graph("START choose", "pay", choose=choose)
    builder.add_conditional_edges("pay", again, {"more": "choose", "done": END})
    assert sorted(builder.compile().get_graph().draw_mermaid().splitlines()) == [
        '    __end__(["end"])',
        "    __start__ --> choose",
        '    __start__(["start"])',
        "    choose -.-> __end__",
        "    choose -.-> pay",
        '    choose("choose")',
        '    pay -.->|"done"| __end__',
        '    pay -.->|"more"| choose',
        '    pay("pay")',
        "flowchart TD",
    ]


def test_a_name_cannot_break_the_drawing():
    builder = StateGraph(Trail).add_sequence([("end", visit("")), ('say "hi"', visit(""))])
    text = builder.set_entry_point("end").compile().get_graph().draw_mermaid()
    assert 'n1_("end")' in text
    assert 'n2_("say #34;hi#34;")' in text


def test_xray_opens_subgraphs():
    app = graph("START sub z", sub=graph("START a b").compile()).compile()
    assert "sub" in app.get_graph().nodes
    drawing = app.get_graph(xray=True)
    assert "sub" not in drawing.nodes
    assert ("sub:a", "sub:b") in [(edge.source, edge.target) for edge in drawing.edges]
