"""A pydantic state's validators, while a later node has yet to fill a required field."""

from typing import Annotated, TypedDict

import pytest
from pydantic import AfterValidator, BaseModel, ValidationError, field_validator, model_validator

from tests.engine.support import graph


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
