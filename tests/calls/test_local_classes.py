"""A class that is defined inside a node is a new one in each attempt, and results follow it."""

import asyncio
from typing import Generic, TypeVar

import pytest
from pydantic import BaseModel

from eventpregel import Command, effect, interrupt, task
from tests.engine.support import THREAD, graph

T = TypeVar("T")


class Box(BaseModel, Generic[T]):
    item: T


@effect(ignore=["schema"], read_only=True)
def parse(text, schema):
    return schema.model_validate_json(text)


def by_argument(city):
    return parse('{"name": "Oslo"}', city)


def by_field(city):
    class Trip(BaseModel):
        stops: list[city]

    return parse('{"stops": [{"name": "Oslo"}]}', schema=Trip).stops[0]


def by_generic(city):
    box = effect(lambda: Box[city](item=city(name="Oslo")))()
    assert type(box) is Box[city]
    return box.item


def by_closure(city):
    return effect(lambda: city(name="Oslo"))()


def by_task(city):
    return task(lambda: city(name="Oslo"))().result()


def by_model(city, streams=False):
    pytest.importorskip("langchain_core")
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessageChunk
    from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

    class Model(BaseChatModel):
        _llm_type = property(lambda self: "parsing")

        def _stream(self, messages, stop=None, run_manager=None, response_format=None):
            parsed = {"parsed": response_format(name="Oslo")}
            yield ChatGenerationChunk(message=AIMessageChunk("", additional_kwargs=parsed))

        def _generate(self, messages, stop=None, run_manager=None, **options):
            (chunk,) = self._stream(messages, **options)
            return ChatResult(generations=[ChatGeneration(message=chunk.message)])

    model = Model().bind(response_format=city)
    first, *_ = model.stream("Where?") if streams else [model.invoke("Where?")]
    return first.additional_kwargs["parsed"]


def by_stream(city):
    return by_model(city, streams=True)


@pytest.mark.parametrize(
    "get", [by_argument, by_field, by_generic, by_closure, by_task, by_model, by_stream]
)
def test_a_served_result_is_of_this_attempts_class(log, get):
    def node(state):
        class City(BaseModel):
            name: str

        assert get(City) == City(name="Oslo")
        return {"trail": [interrupt("Right?")]}

    app = graph("START a", a=node).compile(log)
    app.invoke({}, THREAD)
    assert app.invoke(Command(resume="yes"), THREAD) == {"trail": ["yes"]}
    assert app.replay(log, "t").ok


def test_a_served_error_is_caught_by_this_attempts_class(log):
    def node(state):
        class Declined(Exception):
            pass

        @effect
        def pay():
            raise Declined

        try:
            pay()
        except Declined:
            effect(lambda: None)()
        return {"trail": [interrupt("Go on?")]}

    app = graph("START a", a=node).compile(log)
    app.invoke({}, THREAD)
    assert app.invoke(Command(resume="yes"), THREAD) == {"trail": ["yes"]}
    assert app.replay(log, "t").ok


def test_parallel_tasks_each_get_their_own_class(log):
    both = asyncio.Barrier(2)

    async def node(state):
        class City(BaseModel):
            name: str

        @effect
        async def find():
            await both.wait()
            return City(name="Oslo")

        return {"trail": [type(await find()) is City]}

    app = graph("START a", "START b", a=node, b=node).compile(log)
    assert asyncio.run(app.ainvoke({}, THREAD)) == {"trail": [True, True]}
