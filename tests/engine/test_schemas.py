"""What a state can be, and what nodes and callers see of it."""

import dataclasses
import enum
from collections.abc import Sequence
from operator import add, or_
from typing import Annotated, NotRequired, TypedDict

import attrs
import pydantic
import pytest

from eventpregel import (
    END,
    START,
    Command,
    EphemeralValue,
    InvalidUpdateError,
    IsLastStep,
    RemainingSteps,
    Runtime,
    StateGraph,
    get_config,
    get_runtime,
)
from tests.engine.support import ask, graph, on


@dataclasses.dataclass
class DataCart:
    items: Annotated[list, add]
    total: int = 0
    currency: str = "EUR"


@attrs.define
class AttrsCart:
    items: Annotated[list, add]
    total: int = 0
    currency: str = "EUR"


class ModelCart(pydantic.BaseModel):
    items: Annotated[list, add]
    total: int = 0
    currency: str = "EUR"


each_cart = pytest.mark.parametrize("cart", [DataCart, AttrsCart, ModelCart])


@each_cart
def test_a_node_gets_an_instance_and_the_caller_a_dict_of_what_was_written(run, any_log, cart):
    seen = []

    def buy(state):
        seen.append(state)
        return {"items": ["pen"], "total": state.total + 2}

    app = graph("START buy", schema=cart, buy=buy).compile(any_log)
    assert run.invoke(app, {"items": ["ink"]}) == {"items": ["ink", "pen"], "total": 2}
    assert seen == [cart(items=["ink"], total=0, currency="EUR")]


@each_cart
def test_an_instance_serves_as_input_and_as_update(run, any_log, cart):
    builder = graph("START buy", schema=cart, buy=lambda state: cart(items=["pen"], total=2))
    result = run.invoke(builder.compile(any_log), cart(items=["ink"], currency="CHF"))
    assert result == {"items": ["ink", "pen"], "total": 2, "currency": "EUR"}


def test_pydantic_coerces_what_a_node_reads_and_refuses_a_bad_input(run, any_log):
    builder = graph("START buy", schema=ModelCart, buy=lambda cart: {"total": cart.total + 1})
    app = builder.compile(any_log)
    assert run.invoke(app, {"total": "41"})["total"] == 42
    with pytest.raises(pydantic.ValidationError, match="total"):
        run.invoke(app, {"total": "many"})


def test_a_pydantic_field_with_an_alias_is_read_by_its_name(run):
    class Person(pydantic.BaseModel):
        first_name: str = pydantic.Field("", alias="firstName")

    builder = graph("START a", schema=Person, a=lambda p: {"first_name": p.first_name.upper()})
    assert run.invoke(builder.compile(), Person(firstName="ada")) == {"first_name": "ADA"}


def test_a_pydantic_too_old_to_do_that_is_named(run, monkeypatch):
    class Person(pydantic.BaseModel):
        first_name: str = pydantic.Field("", alias="firstName")

    monkeypatch.setattr(pydantic, "VERSION", "2.7.4")
    with pytest.raises(ImportError, match=r"Person .* pydantic 2\.11 or later, and this is 2\.7"):
        run.invoke(graph("START a", schema=Person, a=lambda p: None).compile(), {"first_name": "a"})


def test_a_reducer_starts_from_the_empty_value_of_its_type_or_else_the_first_write(run, any_log):
    class State(TypedDict):
        items: NotRequired[Annotated[Sequence[str], add]]
        seen: Annotated[dict[str, int], or_]
        total: Annotated[int, "any other note", add]
        best: Annotated[int | None, max]
        plain: str

    app = graph("START a", schema=State, a=lambda state: {"best": -9}).compile(any_log)
    assert run.invoke(app, {"best": -5}) == {"items": [], "seen": {}, "total": 0, "best": -5}


class Question(TypedDict):
    question: str


class Answer(TypedDict):
    answer: str


class Draft(TypedDict):
    draft: str


class Exchange(Question, Answer):
    pass


def test_input_output_and_private_schemas_each_narrow_the_state(run, log):
    def think(state: Question):
        return {"draft": f"{sorted(state)}"}

    def reply(state: Draft):
        return {"answer": f"{state}"}

    builder = StateGraph(Exchange, input_schema=Question, output_schema=Answer)
    app = builder.add_sequence([think, reply]).set_entry_point("think").compile(log)
    assert run.invoke(app, {"question": "?"}) == {"answer": """{'draft': "['question']"}"""}
    assert sorted(run.state(app).values) == ["answer", "draft", "question"]


def test_two_schemas_cannot_merge_one_key_differently():
    class Other(TypedDict):
        trail: Annotated[list, max]

    with pytest.raises(ValueError, match=r"'trail' in different ways.*same reducer"):
        graph("START a", options={"a": {"input_schema": Other}})


@pytest.mark.parametrize(
    ("schema", "given", "update", "expected"),
    [
        (Annotated[list, add], [1], [2], [1, 2]),
        (Annotated[list, add], [1], Command(update=[2]), [1, 2]),
        (dict, {"a": 1}, {"b": 2}, {"b": 2}),
        (int, 0, None, 0),
    ],
)
def test_a_state_without_keys_is_one_value(run, any_log, schema, given, update, expected):
    app = graph("START a", schema=schema, a=lambda state: update).compile(any_log)
    assert run.invoke(app, given) == expected


def test_managed_keys_count_down_and_are_not_stored(run, log):
    class State(TypedDict):
        seen: Annotated[list, add]
        left: RemainingSteps
        last: IsLastStep

    builder = graph("START a", schema=State, a=lambda s: {"seen": [(s["left"], s["last"])]})
    builder.add_conditional_edges("a", lambda state: END if state["last"] else "a")
    result = run.invoke(builder.compile(log), {}, on("t", recursion_limit=4))
    assert result == log.state("t") == {"seen": [(3, False), (2, False), (1, True)]}


@dataclasses.dataclass
class Shop:
    name: str


def test_context_reaches_nodes_routers_and_subgraphs_for_one_call(run, log):
    def greet(state, runtime: Runtime[Shop]):
        return {"trail": [runtime.context.name]}

    builder = StateGraph(Annotated[list, add], context_schema=Shop)
    inner = graph("START ask greet", ask=ask("go?"), greet=greet).compile()
    builder.add_node("north", lambda state: inner.invoke({})["trail"])
    builder.add_conditional_edges(START, lambda state: get_runtime().context.name)
    app = builder.compile(log)
    run.invoke(app, [], context={"name": "north"})
    assert run.invoke(app, Command(resume="go"), context=Shop("south")) == ["go", "south"]


def test_a_node_sees_the_merged_config_and_its_own_place(run, log):
    seen = {}

    def look(state, config):
        seen.update(config)
        assert get_config() is config

    builder = graph("START a look", look=look, options={"look": {"metadata": {"team": "x"}}})
    app = builder.compile(log).with_config(tags=["bound"], model="small", region="eu")
    run.invoke(app, {}, on("t", tags=["call"], model="large"))
    assert seen["tags"] == ["bound", "call"]
    assert seen["configurable"].items() >= {"model": "large", "region": "eu"}.items()
    place = {"langgraph_node": "look", "langgraph_step": 2, "thread_id": "t", "team": "x"}
    assert seen["metadata"].items() >= place.items()


@pytest.mark.parametrize("result", ["done", 7, [{"count": 1}]])
def test_a_result_that_is_no_update_names_the_node(run, result):
    app = graph("START a", a=lambda state: result).compile()
    with pytest.raises(InvalidUpdateError, match=r"Node 'a' gave .*Give a dict of state keys"):
        run.invoke(app, {})


def test_an_input_that_is_no_state_is_refused_before_anything_is_logged(run, log):
    with pytest.raises(InvalidUpdateError, match=r"'hello' is not a state\. Give a dict"):
        run.invoke(graph("START a").compile(log), "hello")
    assert log.threads() == []


def test_a_parameter_of_another_type_keeps_its_default(run):
    def sign(state, writer: str = "the clerk", config: int = 3):
        return {"trail": [writer, config]}

    assert run.invoke(graph("START a", a=sign).compile(), {}) == {"trail": ["the clerk", 3]}


def test_a_key_may_be_written_under_an_enum(log):
    key = enum.StrEnum("Key", ["trail"]).trail
    app = graph("START a", a=lambda state: {key: ["a"]}).compile(log)
    assert app.invoke({key: ["given"]}, on("t")) == log.state("t") == {"trail": ["given", "a"]}


@pytest.mark.parametrize("kind", [int, Annotated[int, EphemeralValue]], ids=["kept", "emptied"])
def test_a_wide_state_shows_its_own_keys_in_their_order_as_others_come_and_go(kind):
    keys = {"first": kind, **dict.fromkeys(map("k{}".format, range(40)), int)}
    wide, seen = TypedDict("Wide", keys), []

    class Private(TypedDict):
        secret: int

    def step(update):
        return lambda state: seen.append(list(state)) or update

    builder = StateGraph(wide).add_edge(START, "a")
    builder.add_node("a", step({})).add_node("b", lambda s: {"first": 1}, input_schema=Private)
    builder.add_node("c", step({"secret": 1, "first": 2})).add_node("d", step({}))
    builder.add_edge("a", "b").add_edge("b", "c").add_edge("c", "d")
    builder.compile().invoke(dict.fromkeys(keys, 0))
    assert seen == [list(keys)] * 3
