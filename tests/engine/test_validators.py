"""A pydantic state's validators at the barrier: on a half-filled state, and on a long list."""

from operator import add
from typing import Annotated, TypedDict

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from tests.engine.support import THREAD, graph


class Request(TypedDict):
    wanted: int


def within(wanted, free):
    if wanted > free:
        raise ValueError("too many")
    return wanted


class Seats(BaseModel):
    free: int
    wanted: int


class Indexing(Seats):
    @field_validator("wanted")
    @classmethod
    def fits(cls, wanted, info):
        return within(wanted, info.data["free"])


class Guessing(Seats):
    wanted: Annotated[int, AfterValidator(lambda n, info: within(n, info.data.get("free", 0)))]


class Beforehand(Seats):
    @model_validator(mode="before")
    @classmethod
    def fits(cls, given):
        within(given["wanted"], given.get("free", 0))
        return given


def booking(schema, wanted=2):
    return graph(
        "START look_up book",
        schema=schema,
        options={"look_up": {"input_schema": Request}},
        look_up=lambda request: {"free": 3},
        book=lambda seats: {"wanted": wanted},
    )


@pytest.mark.parametrize("schema", [Indexing, Guessing, Beforehand])
def test_a_validator_that_reads_other_fields_waits_for_them(run, any_log, schema):
    assert run.invoke(booking(schema).compile(any_log), {"wanted": 1}) == {"free": 3, "wanted": 2}
    with pytest.raises(ValidationError, match="too many"):
        run.invoke(booking(schema, wanted=4).compile(), {"wanted": 1})


class Positive(Seats):
    @field_validator("wanted")
    @classmethod
    def is_positive(cls, wanted):
        return -within(-wanted, -1)


@pytest.mark.parametrize(("schema", "wanted"), [(Seats, "many"), (Positive, 0)])
def test_a_field_that_stands_alone_is_checked_at_once(run, schema, wanted):
    builder = graph("START a", schema=schema, options={"a": {"input_schema": Request}}, a=dict)
    with pytest.raises(ValidationError, match="wanted"):
        run.invoke(builder.compile(), {"wanted": wanted})
    assert run.invoke(builder.compile(), {"wanted": 1}) == {"wanted": 1}


def adding_to_many(schema, added):
    """A thread with 20 rows, which then runs a node that adds some."""
    app = graph("START a", schema=schema, a=lambda state: {"rows": added})
    return lambda: app.compile().invoke({"rows": [[n] for n in range(20)]})


def test_only_the_new_items_of_a_long_list_are_checked_at_the_barrier():
    seen = []

    class Rows(BaseModel):
        rows: Annotated[list[Annotated[list, AfterValidator(seen.append)]], add]

    adding_to_many(Rows, [[20]])()
    assert [n for [n] in seen] == [*range(20), *range(20), 20]  # the input, the node, its write


def test_a_fault_in_a_new_item_is_reported_at_its_place_in_the_whole_list():
    class Rows(BaseModel):
        rows: Annotated[list[list[int]], add]

    with pytest.raises(ValidationError) as refused:
        adding_to_many(Rows, [[20], ["x"]])()
    assert [error["loc"] for error in refused.value.errors()] == [("rows", 21, 0)]


def at_most_20(rows):
    if len(rows) > 20:
        raise ValueError("too many")
    return rows


class Bounded(BaseModel):
    rows: Annotated[list, Field(max_length=20), add]


class Marked(BaseModel):
    rows: Annotated[list, AfterValidator(at_most_20), add]


class FieldChecked(BaseModel):
    rows: Annotated[list, add]
    _check = field_validator("rows")(at_most_20)


class ModelChecked(BaseModel):
    rows: Annotated[list, add]

    @model_validator(mode="after")
    def _check(self):
        return at_most_20(self.rows) and self


class CheckedFirst(BaseModel):
    rows: Annotated[list, add]

    @model_validator(mode="before")
    @classmethod
    def _check(cls, given):
        return at_most_20(given["rows"]) and given


class CheckedAfterInit(BaseModel):
    rows: Annotated[list, add]

    def model_post_init(self, context):
        at_most_20(self.rows)


class CheckedInItsSchema(BaseModel):
    rows: Annotated[list, add]

    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        from pydantic_core.core_schema import no_info_after_validator_function as after

        return after(lambda state: at_most_20(state.rows) and state, handler(source))


@pytest.mark.parametrize(
    "schema",
    [
        Bounded,
        Marked,
        FieldChecked,
        ModelChecked,
        CheckedFirst,
        CheckedAfterInit,
        CheckedInItsSchema,
    ],
)
def test_a_rule_about_a_whole_list_sees_all_of_it(schema):
    with pytest.raises(ValidationError):
        adding_to_many(schema, [[20]])()


def test_a_validator_deep_in_another_field_sees_all_of_a_long_list():
    def is_new(name, info):
        if [name] in info.data["rows"]:
            raise ValueError("taken")
        return name

    class Rows(BaseModel):
        rows: Annotated[list, add]
        names: list[Annotated[int, AfterValidator(is_new)]] = []

    app = graph("START a", schema=Rows, a=lambda state: {"names": [3]}).compile()
    with pytest.raises(ValidationError, match="taken"):
        app.invoke({"rows": [[n] for n in range(20)]})


def test_items_that_were_written_under_a_laxer_schema_are_checked(log):
    class Lax(BaseModel):
        rows: Annotated[list, add]

    class Strict(BaseModel):
        rows: Annotated[list[list[int]], add]

    old, new = (graph("START a", schema=s, a=lambda state: {}).compile(log) for s in (Lax, Strict))
    old.invoke({"rows": [["x"]] * 20}, THREAD)
    with pytest.raises(ValidationError):
        new.update_state(THREAD, {"rows": [[1]]})
