"""After an import, an answer reaches its own question and no other."""

import enum
from typing import Any, TypedDict

import pytest

import eventpregel
from eventpregel import Command, EventLog, QuestionChangedError, import_langgraph
from tests.migrating.engines import LANGGRAPH, saver, thread

pydantic = pytest.importorskip("pydantic")


class Currency(enum.Enum):
    EUR = "EUR"


class Ask(pydantic.BaseModel):
    about: Any
    urgent: bool = False


class State(TypedDict, total=False):
    out: Any


def tool(lib, body):
    """A plain call in LangGraph and an effect here, as with a ToolNode."""
    return getattr(lib, "effect", lambda call: call)(body)()


def imported(tmp_path, body, *answers):
    """A node that runs `body(lib)`, paused in LangGraph after these answers."""

    def build(lib, checkpointer):
        builder = lib.StateGraph(State).add_node("node", lambda _: {"out": body(lib)})
        return builder.add_edge(lib.START, "node").compile(checkpointer)

    with saver(tmp_path / "old.db") as old:
        theirs = build(LANGGRAPH, old)
        for given in {}, *(LANGGRAPH.Command(resume=answer) for answer in answers):
            theirs.invoke(given, thread())
    app = build(eventpregel, EventLog())
    assert import_langgraph(tmp_path / "old.db", app.checkpointer).skipped == []
    return app


def answer_all(app):
    """Answer each question with its number. Gives the questions, and the result."""
    asked = []
    while waiting := app.get_state(thread()).interrupts:
        asked.append(waiting[0].value)
        assert len(asked) < 10
        done = app.invoke(Command(resume={waiting[0].id: len(asked)}), thread())
    report = app.replay(app.checkpointer, "t")
    assert report.ok, str(report)
    return asked, done


SHAPES = pytest.mark.parametrize(
    "shape",
    [str, lambda text: Ask(about=text), lambda text: {"about": text, "in": Currency.EUR}],
    ids=["text", "model", "enum"],
)


@SHAPES
def test_a_task_takes_the_answer_to_its_question(shape, tmp_path):
    def build(lib, checkpointer):
        refund = lib.task(name="refund")(lambda: lib.interrupt(shape("refund?")))
        return lib.entrypoint(checkpointer)(
            lambda _: [refund().result(), lib.interrupt(shape("delete?"))]
        )

    with saver(tmp_path / "old.db") as old:
        build(LANGGRAPH, old).invoke(1, thread())
    app = build(eventpregel, EventLog())
    import_langgraph(tmp_path / "old.db", app.checkpointer)
    assert answer_all(app) == ([shape("refund?"), shape("delete?")], [1, 2])


@SHAPES
def test_an_answer_that_a_tool_took_is_not_given_again(shape, tmp_path):
    def body(lib):
        first = tool(lib, lambda: lib.interrupt(shape("ok?")))
        return [first, lib.interrupt(shape("ok?")), lib.interrupt("sure?")]

    asked, done = answer_all(imported(tmp_path, body))
    assert (asked, done) == ([shape("ok?"), shape("ok?"), "sure?"], {"out": [1, 2, 3]})


def test_a_tools_question_stays_open_under_its_id_until_it_is_answered(tmp_path):
    app = imported(tmp_path, lambda lib: tool(lib, lambda: lib.interrupt(Ask(about="ok?"))))
    before = app.get_state(thread()).interrupts
    app.invoke(None, thread())
    assert app.get_state(thread()).interrupts == before
    assert answer_all(app) == ([Ask(about="ok?")], {"out": 1})


def test_a_tools_answer_that_lost_its_question_does_not_go_to_the_node(tmp_path):
    def body(lib):
        mine = lib.interrupt("begin?")
        tools = tool(lib, lambda: [lib.interrupt("refund?"), lib.interrupt("card?")])
        return [mine, *tools, lib.interrupt("delete?")]

    asked, done = answer_all(imported(tmp_path, body, "begin", "refund"))
    assert (asked, done) == (["card?", "refund?", "delete?"], {"out": ["begin", 2, 1, 3]})


def test_a_nodes_lost_answer_after_a_tools_is_asked_for_again(tmp_path):
    def body(lib):
        first = tool(lib, lambda: lib.interrupt("refund?"))
        return [first, lib.interrupt("card?"), lib.interrupt("delete?")]

    asked, done = answer_all(imported(tmp_path, body, "refund", "card"))
    assert (asked, done) == (["delete?", "refund?", "card?"], {"out": [2, 3, 1]})


@SHAPES
def test_an_approval_is_not_taken_for_another_sum(shape, tmp_path):
    sums = [10]
    app = imported(tmp_path, lambda lib: lib.interrupt(shape(f"pay {sums[-1]}?")))
    sums.append(9000)
    with pytest.raises(QuestionChangedError, match=r"pay 10\?.*pay 9000\?"):
        app.invoke(Command(resume="yes"), thread())
    assert [asked.value for asked in app.get_state(thread()).interrupts] == [shape("pay 9000?")]


def test_an_imported_question_outlives_a_migration(tmp_path):
    log = imported(tmp_path, lambda lib: tool(lib, lambda: lib.interrupt("pay?"))).checkpointer
    builder = eventpregel.StateGraph(State).add_edge(eventpregel.START, "new")
    asking = eventpregel.effect(lambda: eventpregel.interrupt("pay?"))
    app = builder.add_node("new", lambda _: {"out": asking()}).compile(log)
    [question] = eventpregel.status(log, "t").waiting
    assert not eventpregel.check(app).ok
    assert list(eventpregel.migrate(app, rename_nodes={"node": "new"}).migrated) == ["t"]
    assert app.invoke(Command(resume={question.id: "yes"}), thread()) == {"out": "yes"}
