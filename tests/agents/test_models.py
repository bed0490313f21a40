import asyncio
import pickle
from typing import TypedDict

import pytest

pytest.importorskip("langchain_core")

from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.messages.content import create_text_block
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from pydantic import BaseModel, SecretStr

from eventpregel import Command, RetryPolicy, WhatIf, effect, interrupt, record_model
from tests.agents.fakes import KEY, USAGE, AsyncParrot, Parrot, talker
from tests.agents.support import T, assert_replays, events, invoke, line, stored, stream

HI = {"messages": "hi there"}
RETRY = {"retry_policy": RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)}


class Place(BaseModel):
    """A place."""

    city: str
    password: str = ""


class Box(TypedDict, total=False):
    value: object


def reader(model, is_async, *, most=None, then=lambda: None):
    """A node that adds up the chunks of a stream."""

    def conclude(chunks):
        then()
        return {"messages": [sum(chunks[1:], chunks[0]), ("ai", f"{len(chunks)} chunks")]}

    def read(state):
        chunks = []
        for chunk in model.stream(state["messages"]):
            chunks.append(chunk)
            if len(chunks) == most:
                break
        return conclude(chunks)

    async def aread(state):
        chunks = []
        async for chunk in model.astream(state["messages"]):
            chunks.append(chunk)
            if len(chunks) == most:
                break
        return conclude(chunks)

    return aread if is_async else read


def test_the_log_shows_model_prompt_reply_and_usage(log, is_async):
    model = record_model(Parrot())
    app = line(talk=talker(model, is_async)).compile(checkpointer=log)
    reply = invoke(is_async, app, HI, T)["messages"][-1]
    [started], [finished] = events(log, "effect_started"), events(log, "effect_finished")
    assert started.name == "model"
    assert started.args == {
        "model": "parrot-1",
        "messages": [{"role": "user", "content": "hi there"}],
        "temperature": 0.5,
    }
    assert finished.result == reply
    assert (reply.content, reply.usage_metadata) == ("1: hi there", USAGE)
    assert assert_replays(app, log, is_async).effects == 1
    assert len(model.calls) == 1


def test_it_is_a_copy_of_the_same_kind_and_plain_outside_a_run(log):
    original = Parrot()
    model = record_model(record_model(original, name="first"), name="writer")
    assert isinstance(model, Parrot)
    assert type(original) is Parrot
    assert model.invoke("a").content == "1: a"
    assert "".join(chunk.content for chunk in model.stream("b")) == "2: b"
    app = line(one=talker(original), two=talker(pickle.loads(pickle.dumps(model))))
    app.compile(checkpointer=log).invoke(HI, T)
    assert [event.name for event in events(log, "effect_started")] == ["model", "writer"]


def test_what_is_not_a_chat_model_is_refused():
    with pytest.raises(TypeError, match="Record the model first"):
        record_model(Parrot().with_structured_output(Place))


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda m: record_model(m).bind_tools([Place]) | (lambda r: r.tool_calls[0]["id"]), "c1"),
        (lambda m: record_model(m.bind_tools([Place])) | (lambda r: r.tool_calls[0]["id"]), "c1"),
        (lambda m: record_model(m).with_structured_output(Place), Place(city="Oslo")),
        (lambda m: record_model(m).with_retry() | StrOutputParser() | str.upper, "1: X"),
    ],
    ids=["bind_tools", "bound first", "structured", "with_retry"],
)
def test_whatever_is_built_on_the_model_is_recorded(log, is_async, use, expected):
    model = Parrot()
    prompt = ChatPromptTemplate([("system", "Be brief."), ("user", "{value}")])
    chain = prompt | use(model) | (lambda value: {"value": value})
    app = line(Box, chain=chain).compile(checkpointer=log)
    assert invoke(is_async, app, {"value": "x"}, T) == {"value": expected}
    assert assert_replays(app, log, not is_async).effects == 1
    assert len(model.calls) == 1


def test_a_batch_is_one_effect_for_each_prompt(log, is_async):
    model = record_model(Parrot())

    def ask(state):
        return {"value": [reply.content for reply in model.batch(list("abc"))]}

    async def aask(state):
        return {"value": [reply.content for reply in await model.abatch(list("abc"))]}

    app = line(Box, ask=aask if is_async else ask).compile(checkpointer=log)
    assert [text[-1] for text in invoke(is_async, app, {}, T)["value"]] == list("abc")
    assert assert_replays(app, log, is_async).effects == len(model.calls) == 3


def test_secrets_stay_out_and_schemas_stay_whole(log, tmp_path):
    model = record_model(Parrot()).bind_tools(
        [Place],
        api_key=KEY,
        extra_headers={"X-Anything": KEY},
        extra_body={"access_token": KEY, "signed": SecretStr(KEY), "max_tokens": 5},
        client=Parrot(),
        response_format=Place,
    )
    app = line(talk=talker(model)).compile(checkpointer=log)
    app.invoke(HI, T)
    assert KEY not in stored(log, tmp_path)
    [started] = events(log, "effect_started")
    assert started.args["extra_body"] == {"signed": "<SecretStr>", "max_tokens": 5}
    assert list(started.args["response_format"]["properties"]) == ["city", "password"]
    assert_replays(app, log)


def test_a_changed_prompt_or_setting_diverges(log):
    def graph(system, **settings):
        model = record_model(Parrot(**settings))
        node = lambda s: {"messages": model.invoke([SystemMessage(system), *s["messages"]])}  # noqa: E731
        return line(talk=node).compile(checkpointer=log)

    graph("Be kind.").invoke(HI, T)
    assert_replays(graph("Be kind.", api_key="another"), log)
    assert "Be rude." in str(graph("Be rude.").replay(log, "t"))
    assert "temperature" in str(graph("Be kind.", temperature=1).replay(log, "t"))


def test_content_blocks_and_streamed_structured_output_replay(log):
    model = record_model(Parrot()).with_structured_output(Place, include_raw=True)

    def ask(state):
        first, *rest = model.stream([HumanMessage(content_blocks=[create_text_block("where?")])])
        return {"value": sum(rest, first)}

    app = line(Box, ask=ask).compile(checkpointer=log)
    assert app.invoke({}, T)["value"]["parsed"] == Place(city="Oslo")
    assert_replays(app, log)


def test_a_resume_is_served_and_still_shows_in_the_stream(log, is_async):
    model = record_model(Parrot())

    def talk(state):
        reply = model.invoke([SystemMessage("Be kind."), *state["messages"]])
        interrupt("Send it?")
        return {"messages": [reply]}

    app = line(talk=talk).compile(checkpointer=log)
    tokens = [message for message, _ in stream(is_async, app, HI, T, stream_mode="messages")]
    [(whole, about)] = stream(is_async, app, Command(resume=True), T, stream_mode="messages")
    assert [token.content for token in tokens if token.content] == ["1: ", "hi ", "there"]
    assert (whole.content, about["langgraph_node"]) == ("1: hi there", "talk")
    assert {token.id for token in tokens} == {whole.id} == {log.state("t")["messages"][-1].id}
    assert len(model.calls) == 1
    assert_replays(app, log)


@pytest.mark.parametrize("streams", [False, True])
def test_a_retry_asks_again(log, is_async, streams):
    model = record_model(Parrot())

    def check():
        if len(model.calls) == 1:
            raise ValueError("a bad answer")

    def talk(state):
        reply = model.invoke(state["messages"])
        check()
        return {"messages": [reply]}

    node = reader(model, is_async, then=check) if streams else talk
    app = line(talk=(node, RETRY)).compile(checkpointer=log)
    assert invoke(is_async, app, HI, T)["messages"][1].content == "2: hi there"


@pytest.mark.parametrize("kind", [Parrot, AsyncParrot])
@pytest.mark.parametrize("tools", [[], [Place]], ids=["text", "tool call"])
def test_a_stream_is_served_chunk_for_chunk(log, is_async, kind, tools):
    model = kind()
    recorded = record_model(model).bind_tools(tools)
    app = line(read=reader(recorded, is_async)).compile(checkpointer=log)
    _, reply, count = invoke(is_async, app, HI, T)["messages"]
    _, plain, plain_count = invoke(
        is_async, line(read=reader(kind().bind_tools(tools), is_async)).compile(), HI
    )["messages"]
    assert reply.model_dump(exclude="id") == plain.model_dump(exclude="id")
    assert count.content == plain_count.content
    [finished] = events(log, "effect_finished")
    assert finished.result["reply"] == reply
    assert reply.usage_metadata == USAGE
    assert_replays(app, log, is_async)
    assert len(model.calls) == 1


def test_a_streamed_token_is_stored_as_little_more_than_its_text(log):
    app = line(read=reader(record_model(Parrot()), False)).compile(checkpointer=log)
    app.invoke(HI, T)
    assert events(log, "effect_finished")[0].result["chunks"][1:3] == ["hi ", "there"]


@pytest.mark.parametrize("kind", [Parrot, AsyncParrot])
def test_a_stream_left_early_replays(log, is_async, kind):
    model = record_model(kind())
    app = line(read=reader(model, is_async, most=2)).compile(checkpointer=log)
    assert invoke(is_async, app, HI, T)["messages"][1].content == "1: hi "
    assert_replays(app, log, is_async)
    assert len(model.calls) == 1


def test_a_stream_cut_by_a_question_is_never_passed_off_as_whole(log):
    model = record_model(Parrot())

    def read(state):
        text = ""
        for chunk in model.stream("a b c"):
            text += chunk.content
            if chunk.content == "a ":
                interrupt("Go on?")
        return {"value": text}

    app = line(Box, read=read).compile(checkpointer=log)
    app.invoke({}, T)
    with pytest.raises(RuntimeError, match="left this model's stream after 2 chunks"):
        app.invoke(Command(resume=True), T)
    assert app.invoke(None, T) == {"value": "2: a b c"}


def test_an_error_in_a_stream_is_logged_and_the_call_made_again(log, is_async):
    def drop(word):
        if word == "there" and len(model.calls) == 1:
            raise ConnectionError("dropped")

    model = record_model(AsyncParrot(before_token=drop))
    app = line(read=reader(model, is_async)).compile(checkpointer=log)
    with pytest.raises(ConnectionError):
        invoke(is_async, app, HI, T)
    assert invoke(is_async, app, None, T)["messages"][1].content == "2: hi there"
    assert [event.failed for event in events(log, "effect_finished")] == [True, False]


def test_a_stream_that_broke_is_served_as_far_as_it_came(log):
    def drop(word):
        if word == "there":
            raise ConnectionError("dropped")

    model = AsyncParrot(before_token=drop)

    def read(state):
        words = []
        try:
            words.extend(chunk.content for chunk in model.stream("hi there"))
        except ConnectionError:
            interrupt("".join(words))
        return {"messages": "".join(words)}

    app = line(read=read).compile(checkpointer=log)
    [question] = app.invoke(HI, T)["__interrupt__"]
    assert app.invoke(Command(resume=True), T)["messages"][-1].content == question.value != ""
    assert len(model.calls) == 1


def test_a_cancelled_stream_is_not_served(log):
    model = record_model(AsyncParrot())

    async def read(state):
        text = ""
        async for chunk in model.astream("a b"):
            text += chunk.content
            if len(model.calls) == 1:
                running.cancel()
                await asyncio.Event().wait()
        return {"value": text}

    async def main():
        nonlocal running
        running = asyncio.ensure_future(app.ainvoke({}, T))
        await asyncio.wait([running])
        return await app.ainvoke(None, T)

    app, running = line(Box, read=read).compile(checkpointer=log), None
    assert asyncio.run(main()) == {"value": "2: a b"}


def test_effects_below_a_stream_belong_to_it(log, is_async):
    fetch = effect(lambda word: word, name="fetch")
    model = record_model(AsyncParrot(before_token=fetch))
    app = line(read=reader(model, is_async)).compile(checkpointer=log)
    invoke(is_async, app, HI, T)
    outer, *inner = events(log, "effect_started")
    assert {event.scope for event in inner} == {outer.call}
    assert_replays(app, log, is_async)


def test_a_model_that_cannot_stream_still_cannot(log, is_async):
    model = record_model(FakeMessagesListChatModel(responses=[AIMessage("whole")]))
    app = line(read=reader(model, is_async)).compile(checkpointer=log)
    assert [m.content for m in invoke(is_async, app, HI, T)["messages"][1:]] == [
        "whole",
        "1 chunks",
    ]
    assert_replays(app, log, is_async)


@pytest.mark.parametrize("result", ["instead", AIMessage("instead")], ids=["text", "message"])
@pytest.mark.parametrize("streams", [False, True])
def test_a_fork_can_put_words_in_the_models_mouth(log, result, streams):
    model = record_model(Parrot())
    app = line(talk=reader(model, False) if streams else talker(model)).compile(checkpointer=log)
    app.invoke(HI, T)
    log.fork("t", at=events(log, "effect_finished")[0].offset, into="f")
    log.replace_result("f", result, effect="model")
    chunks = app.stream(None, {"configurable": {"thread_id": "f"}}, stream_mode="messages")
    assert [message.content for message, _ in chunks].count("instead") == 1
    assert log.state("f")["messages"][1].content == "instead"
    assert len(model.calls) == 1


def test_a_fork_reuses_calls_although_its_messages_have_other_ids(log):
    model = record_model(Parrot())
    app = line(a=lambda s: {"messages": "more"}, b=talker(model)).compile(checkpointer=log)
    app.invoke(HI, T)
    log.fork("t", at=events(log, "versions_bumped")[0].offset, into="f", live=True)
    what_if = WhatIf(allow_live=False)
    forked = app.invoke(None, {"configurable": {"thread_id": "f"}}, what_if=what_if)
    assert forked["messages"][1].id != log.state("t")["messages"][1].id
    assert what_if.reused == 1


def test_a_conversation_is_stored_linearly(log, tmp_path):
    app = line(talk=talker(record_model(Parrot()))).compile(checkpointer=log)
    sizes = []
    for turn in range(60):
        app.invoke({"messages": HumanMessage(f"turn {turn} " + "words " * 40)}, T)
        if turn % 20 == 19:
            sizes.append(len(stored(log, tmp_path)))
    assert sizes[2] - sizes[1] < 1.05 * (sizes[1] - sizes[0])
