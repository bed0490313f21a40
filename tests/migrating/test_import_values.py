"""What LangGraph stored comes back as the same values, or its thread is listed."""

import dataclasses
import datetime as dt
import enum
import re
import subprocess
import sys
from collections import deque
from decimal import Decimal
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

import eventpregel
from eventpregel import Command, EventLog, QuestionChangedError, import_langgraph
from tests.cli.support import data, out
from tests.migrating.engines import LANGGRAPH, saver, thread

pydantic = pytest.importorskip("pydantic")
messages = pytest.importorskip("langchain_core.messages")


class Colour(enum.Enum):
    RED = "r"


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass
class Box:
    corner: Point
    colour: Colour = Colour.RED


class Customer(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")


class Order(pydantic.BaseModel):
    customers: list[Customer]
    due: dt.date


class Holder(TypedDict, total=False):
    value: Any


def holder(lib, checkpointer, node=lambda state: None, schema=Holder):
    builder = lib.StateGraph(schema).add_node("node", node).add_edge(lib.START, "node")
    return builder.compile(checkpointer)


def carry(tmp_path, value, node=lambda lib: lambda state: None, **options):
    with saver(tmp_path / "old.db", **options) as old:
        holder(LANGGRAPH, old, node(LANGGRAPH)).invoke({"value": value}, thread())
    log = EventLog()
    return import_langgraph(tmp_path / "old.db", log), holder(eventpregel, log, node(eventpregel))


CALL = {"name": "pay", "args": {"sum": 5}, "id": "c1"}


@pytest.mark.parametrize(
    "value",
    [
        {"$": None, 1: [b"\0", 1.5, float("inf"), 2**64 - 1, "é"]},
        [{1, 2}, frozenset("a"), deque([1])],
        [dt.date(2024, 2, 29), dt.datetime(2024, 1, 1, 5, tzinfo=dt.UTC), dt.timedelta(1, 2, 3)],
        [dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=2))), ZoneInfo("UTC")],
        [Decimal("9.90"), UUID(int=5), Path("/a/b"), IPv4Network("10.0.0.0/8")],
        [Colour.RED, Point(1, 2), Box(Point(3, 4))],
        Order(customers=[Customer(fullName="Ada")], due=dt.date(2025, 1, 1)),
        [
            messages.HumanMessage([{"type": "text", "text": "Hi"}], id="1"),
            messages.AIMessage("", tool_calls=[CALL], id="2"),
            messages.ToolMessage("paid", tool_call_id="c1", id="3"),
            messages.SystemMessage("Be brief", id="4", extra_field=1),
        ],
    ],
    ids=["plain", "sets", "dates", "zones", "standard", "classes", "nested models", "messages"],
)
def test_a_value_comes_back_equal_and_of_its_type(value, tmp_path):
    report, app = carry(tmp_path, value)
    assert report.skipped == []
    found = app.get_state(thread()).values["value"]
    assert found == value
    assert [type(item) for item in found] == [type(item) for item in value]


def test_an_array(tmp_path):
    numpy = pytest.importorskip("numpy")
    value = numpy.asfortranarray(numpy.arange(6.0).reshape(2, 3))
    assert carry(tmp_path, value)[1].get_state(thread()).values["value"].tolist() == value.tolist()


class Opaque:
    pass


@pytest.mark.parametrize(
    ("value", "reason"),
    [(re.compile("a"), "re.compile"), (pydantic.SecretStr("s"), "SecretStr"), (Opaque(), "pickle")],
)
def test_a_thread_with_a_value_that_cannot_be_carried_is_listed(value, reason, tmp_path):
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

    report, app = carry(tmp_path, value, serde=JsonPlusSerializer(pickle_fallback=True))
    [(name, what)] = report.skipped
    assert (report.threads, name, app.checkpointer.threads()) == ([], "t", [])
    assert reason in what


def test_neither_langgraph_nor_a_module_that_the_file_names_is_imported(tmp_path):
    value = [Order(customers=[Customer(fullName="Ada")], due=dt.date.min), messages.AIMessage("Hi")]
    carry(tmp_path, value)
    program = f"""
import sys
from eventpregel import EventLog, import_langgraph
print(import_langgraph("old.db", EventLog("new.db")))
assert not {{"langgraph", "langchain_core", "pydantic", {__name__!r}}} & sys.modules.keys()
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("Imported 1 thread.\n", "")
    with EventLog(tmp_path / "new.db") as log:
        assert holder(eventpregel, log).get_state(thread()).values["value"] == value


class Shape(enum.Enum):
    LINE = (1, 2)


class Scores(pydantic.RootModel[dict[int, str]]):
    pass


@pytest.mark.parametrize(
    "value",
    [
        Colour.RED,
        Shape.LINE,
        {Colour.RED: Box(Point(3, 4))},
        Scores({1: "a"}),
        Order(customers=[Customer(fullName="Ada")], due=dt.date.min),
        messages.AIMessage("", tool_calls=[CALL]),
    ],
    ids=["enum", "tuple enum", "enum key", "root model", "model", "message"],
)
def test_every_command_reads_the_shapes_that_only_an_import_writes(value, tmp_path):
    with saver(tmp_path / "old.db") as old:
        holder(LANGGRAPH, old, asking(lambda: value)(LANGGRAPH)).invoke({"value": value}, thread())
    db = tmp_path / "new.db"
    out("import-langgraph", tmp_path / "old.db", db)
    for words in "threads", "state t", "log t --full", "diff t 0", "why t value", "fork t":
        name, *rest = words.split()
        assert out(name, db, *rest)
        assert out(name, db, *rest, "--json")
    assert out("view", db, "t", "-o", "-")
    if isinstance(value, Scores):
        with EventLog(db) as log:
            assert log.state("t") == {"value": value}
    if value is Colour.RED:
        assert data("state", db, "t") == {"value": 'Colour("r")'}


class Doubled(pydantic.BaseModel, extra="forbid"):
    x: int

    @pydantic.computed_field
    def y(self) -> int:
        return self.x * 2


class Open(Doubled, extra="allow"):
    pass


class Nest(pydantic.BaseModel):
    inner: dict[str, list[Doubled | None]]
    other: dict[str, int]


class Strict(pydantic.BaseModel, strict=True):
    pair: tuple[int, int]


class Hidden(pydantic.BaseModel):
    token: str = pydantic.Field(exclude=True)


def paused_on(tmp_path, value):
    def build(lib, checkpointer):
        return holder(lib, checkpointer, lambda state: lib.interrupt("ok?") and state)

    with saver(tmp_path / "old.db") as old:
        build(LANGGRAPH, old).invoke({"value": value}, thread())
    app = build(eventpregel, EventLog())
    return import_langgraph(tmp_path / "old.db", app.checkpointer, graph=app), app


@pytest.mark.parametrize(
    "value",
    [
        Doubled(x=1),
        Open(x=1, more=2),
        Nest(inner={"a": [Doubled(x=1), None]}, other={"x": 1, "y": 2}),
        Strict(pair=(1, 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_model_that_would_refuse_its_own_dump_resumes(value, tmp_path):
    report, app = paused_on(tmp_path, value)
    assert report.skipped == []
    assert app.invoke(Command(resume=True), thread()) == {"value": value}


def test_a_model_that_lost_a_required_field_is_listed(tmp_path):
    report, app = paused_on(tmp_path, [Hidden(token="k")])
    assert (report.left_whole, app.checkpointer.threads()) == (["t"], [])
    assert "give a default to any field that its dumps exclude" in str(report)


def asking(question):
    return lambda lib: lambda state: {"value": lib.interrupt(question())}


def test_an_answer_binds_to_the_imported_question(tmp_path):
    sums = iter([10, 9000])
    _, app = carry(tmp_path, 0, asking(lambda: f"pay {next(sums)}?"))
    with pytest.raises(QuestionChangedError, match="9000"):
        app.invoke(Command(resume="yes"), thread())


def test_a_question_that_holds_a_model_takes_its_answer(tmp_path):
    _, app = carry(tmp_path, 0, asking(lambda: messages.AIMessage("pay?")))
    assert app.invoke(Command(resume="yes"), thread()) == {"value": "yes"}


def test_a_tuple_in_a_question_was_saved_as_a_list_so_it_is_asked_once_more(tmp_path):
    _, app = carry(tmp_path, 0, asking(lambda: ("yes", "no")))
    with pytest.raises(QuestionChangedError):
        app.invoke(Command(resume="yes"), thread())
    assert app.invoke(Command(resume="yes"), thread()) == {"value": "yes"}


def test_an_agent_paused_inside_a_tool_takes_the_answer_under_its_old_id(tmp_path):
    from langchain_core.tools import tool
    from langgraph import prebuilt

    def agent(lib, tool_node, checkpointer):
        @tool
        def pay(sum: int) -> str:
            """Pay."""
            return lib.interrupt({"pay": sum})

        return holder(lib, checkpointer, tool_node([pay]), lib.MessagesState)

    with saver(tmp_path / "old.db") as old:
        given = {"messages": [("user", "Pay"), messages.AIMessage("", tool_calls=[CALL])]}
        paused = agent(LANGGRAPH, prebuilt.ToolNode, old).invoke(given, thread())
    log = EventLog()
    import_langgraph(tmp_path / "old.db", log)
    app = agent(eventpregel, eventpregel.ToolNode, log)
    done = app.invoke(Command(resume={paused["__interrupt__"][0].id: "paid"}), thread())
    assert done["messages"][:2] == paused["messages"]
    assert [message.content for message in done["messages"][2:]] == ["paid"]
    assert app.replay(log, "t").ok


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("every", [2, 1000])
def test_a_delta_channel_is_rebuilt_with_the_graphs_reducer(every, durability, tmp_path):
    def merge(old, writes):
        return old + [item for write in writes for item in write]

    def build(lib, checkpointer, reducer):
        schema = TypedDict("Deltas", {"value": Annotated[list, reducer]})  # noqa: UP013
        return holder(lib, checkpointer, lambda state: {"value": [len(state["value"])]}, schema)

    with saver(tmp_path / "old.db") as old:
        theirs = build(LANGGRAPH, old, LANGGRAPH.DeltaChannel(merge, snapshot_frequency=every))
        theirs.invoke({"value": ["a"]}, thread(), durability=durability)
        theirs.update_state(thread(), {"value": ["edit"]})
        theirs.invoke({"value": ["b"]}, thread(), durability=durability)
        expected = [(past.values, past.next) for past in theirs.get_state_history(thread())]
    log = EventLog()
    ours = build(eventpregel, log, lambda old, new: merge(old, [new]))
    assert "graph=" in str(import_langgraph(tmp_path / "old.db", log))
    assert import_langgraph(tmp_path / "old.db", log, graph=ours).skipped == []
    assert [(past.values, past.next) for past in ours.get_state_history(thread())] == expected
    assert ours.invoke({"value": []}, thread())["value"] == ["a", 1, "edit", "b", 4, 5]


def batch(old, writes):
    return old + [item for write in writes for item in write]


def broken(old, write):
    raise RuntimeError("no")


@pytest.mark.parametrize(
    ("hint", "every", "reason"),
    [
        (list, 1000, "has no reducer for the DeltaChannel 'value'"),
        (Annotated[list, batch], 1000, "takes a list of writes"),
        (Annotated[list, broken], 1000, "raised RuntimeError('no')"),
        (Annotated[list, lambda old, write: write], 2, "does not arrive at the value"),
    ],
    ids=["none", "batch", "raises", "another rule"],
)
def test_a_delta_channel_with_the_wrong_reducer_is_listed(hint, every, reason, tmp_path):
    def build(lib, checkpointer, hint):
        schema = TypedDict("Deltas", {"value": hint})  # noqa: UP013
        return holder(lib, checkpointer, lambda state: {"value": ["reply"]}, schema)

    with saver(tmp_path / "old.db") as old:
        channel = LANGGRAPH.DeltaChannel(batch, snapshot_frequency=every)
        build(LANGGRAPH, old, Annotated[list, channel]).invoke({"value": ["hi"]}, thread())
        build(LANGGRAPH, old, list).invoke({"value": []}, thread("without"))
    app = build(eventpregel, EventLog(), hint)
    report = import_langgraph(tmp_path / "old.db", app.checkpointer, graph=app)
    assert (report.threads, report.left_whole) == (["without"], ["t"])
    assert reason in str(report)
    assert "(state, write)" in str(report)


def test_a_channel_of_your_own_shows_what_its_class_makes_of_the_saved_value(tmp_path):
    def build(lib, checkpointer):
        class Mean(lib.BaseChannel):
            ValueType = UpdateType = float

            def from_checkpoint(self, checkpoint):
                fresh = Mean(float)
                fresh.seen = checkpoint if isinstance(checkpoint, list) else []
                return fresh

            def checkpoint(self):
                return self.seen

            def update(self, values):
                self.seen = [*self.seen, *values]
                return bool(values)

            def get(self):
                return sum(self.seen) / (len(self.seen) or 1)

        schema = TypedDict("Means", {"value": Annotated[float, Mean(float)]})  # noqa: UP013
        return holder(lib, checkpointer, lambda state: {"value": 4}, schema)

    with saver(tmp_path / "old.db") as old:
        build(LANGGRAPH, old).invoke({"value": 2}, thread())
    app = build(eventpregel, EventLog())
    import_langgraph(tmp_path / "old.db", app.checkpointer, graph=app)
    assert app.get_state(thread()).values == {"value": 3}
    assert app.invoke({"value": 10}, thread()) == {"value": 5}
