"""Annotations in every spelling: a reducer is never lost, and a function's hints never needed."""

import dataclasses
import sys
from operator import add
from typing import Annotated, Generic, NewType, NotRequired, Optional, TypedDict, TypeVar

import pydantic
import pytest
from typing_extensions import TypeAliasType

from eventpregel import END, RemainingSteps, StateGraph, effect, entrypoint, task
from tests.engine.support import graph, on

T = TypeVar("T")
Added = Annotated[list, add]
Alias = TypeAliasType("Alias", Added)

SPELLINGS = {
    "alias": Alias,
    "alias of an alias": TypeAliasType("Outer", Alias),
    "alias of a string": TypeAliasType("Quoted", "Added"),
    "generic alias": TypeAliasType("Summed", Annotated[T, add], type_params=(T,))[list],
    "alias under the reducer": Annotated[TypeAliasType("Names", list[str]), add],
    "alias under a note": Annotated[Alias, "a note"],
    "optional": Optional[Added],  # noqa: UP045
    "optional alias": Alias | None,
    "new type": NewType("New", Added),
    "string": "Added | None",
}
KINDS = {
    "typed dict": lambda hint: TypedDict("State", {"trail": NotRequired[hint]}),
    "dataclass": lambda hint: dataclasses.dataclass(
        type("State", (), {"__annotations__": {"trail": hint}})
    ),
    "pydantic": lambda hint: pydantic.create_model("State", trail=(hint, ...), __module__=__name__),
}


def trail(schema):
    return graph("START a b", schema=schema).compile().invoke({})["trail"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_reducer_is_used_however_it_is_spelled(kind, spelling):
    assert trail(KINDS[kind](SPELLINGS[spelling])) == ["a", "b"]


class Early(pydantic.BaseModel):
    trail: "Annotated[list[Late], add]" = []


Late = str


def test_a_reducer_is_used_behind_a_name_that_pydantic_had_to_put_off():
    assert trail(Early) == ["a", "b"]


def test_a_reducer_is_used_as_a_type_argument_and_as_the_whole_state():
    class State(TypedDict, Generic[T]):
        trail: T

    assert trail(State[Added]) == ["a", "b"]
    assert graph("START a", schema=Alias, a=lambda state: [2]).compile().invoke([1]) == [1, 2]


def test_a_node_may_be_annotated_with_pydantics_base_class():
    def node(state: pydantic.BaseModel): ...

    assert StateGraph(Early).add_node(node).set_entry_point("node").compile()


def test_a_managed_key_is_computed_behind_optional():
    class State(TypedDict):
        trail: Added
        left: RemainingSteps | None

    app = graph("START a", schema=State, a=lambda state: {"trail": [state["left"]]}).compile()
    assert app.invoke({}, on("t", recursion_limit=4)) == {"trail": [3]}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hint", ["Nowhere", TypeAliasType("Lost", "Nowhere")])  # noqa: F821
def test_a_key_whose_hint_cannot_be_resolved_is_an_error(kind, hint):
    with pytest.raises(NameError, match=r"annotations of State.*'Nowhere'.*top of its module"):
        StateGraph(KINDS[kind](hint))


def test_a_reducer_on_one_member_of_a_union_is_an_error():
    with pytest.raises(TypeError, match=r"'trail'.*one member of a union.*around the whole"):
        StateGraph(KINDS["typed dict"](Added | str))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_function_may_name_a_type_that_only_checkers_import(log):
    def merge(old: Absent, new: Absent):  # noqa: F821
        return old + new

    class Narrow(TypedDict):
        count: int

    class State(Narrow):
        trail: Annotated[list, merge]

    @effect
    def double(number: Absent) -> Absent:  # noqa: F821
        return number * 2

    def node(state: Narrow, config: Absent, store: Absent = "none") -> Absent:  # noqa: F821
        return {"trail": [*state, double(2), config["configurable"]["thread_id"], store]}

    def route(state: Absent) -> Absent:  # noqa: F821
        return END

    app = graph("START a", schema=State, a=node).add_conditional_edges("a", route).compile(log)
    assert app.invoke({"count": 1}, on("t"))["trail"] == ["count", 4, "t", "none"]

    @task
    def negate(number: Absent):  # noqa: F821
        return -number

    @entrypoint(log)
    def main(number: Absent):  # noqa: F821
        return negate(number).result()

    assert main.invoke(1, on("main")) == -1
