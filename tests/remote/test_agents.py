"""Recorded models, tools and HTTP clients reach the driver's journal from a worker."""

from typing import Annotated

import pytest

import eventpregel
from eventpregel import START, MessagesState, Send, StateGraph
from tests.remote.support import AT_ONCE, CONFIG, events, invoke, side_by_side


def test_a_models_tokens_stream_and_its_call_replays(on_ray, log):
    pytest.importorskip("langchain_core")
    from langchain_core.language_models.fake_chat_models import FakeListChatModel

    model = eventpregel.record_model(FakeListChatModel(responses=["abc"]))
    talk = "talk", lambda state: {"messages": [model.invoke(state["messages"])]}
    builder = side_by_side(talk, state=MessagesState)
    chunks = list(on_ray(builder).stream({"messages": "hi"}, CONFIG, stream_mode="messages"))
    assert [chunk.content for chunk, _ in chunks] == ["a", "b", "c"]
    assert {about["langgraph_node"] for _, about in chunks} == {"talk"}
    report = builder.compile().replay(log, "t")
    assert (report.ok, report.effects) == (True, 1), report


def local_model():
    """Of a class that is shipped whole. Pydantic sends the local names around it along."""
    pytest.importorskip("langchain_core")
    from langchain_core.language_models.fake_chat_models import FakeListChatModel

    class Local(FakeListChatModel):
        def _stream(self, *args, **kwargs):
            yield from super()._stream(*args, **kwargs)

    return Local(responses=["abc"])


def test_a_model_that_the_worker_first_meets_is_recorded(on_ray, log):
    model = local_model()
    talk = "talk", lambda state: {"given": "".join(each.content for each in model.stream("hi"))}
    assert invoke(on_ray(side_by_side(talk)), {"given": ""})["given"] == "abc"
    assert [event.name for event in events(log, "effect_finished")] == ["model"]


def test_a_tool_that_is_sent_one_call_can_read_the_state(on_ray, log):
    pytest.importorskip("langchain_core")

    def greet(word: str, messages: Annotated[list, eventpregel.InjectedState("messages")]):
        """Greet."""
        return f"{word} {messages[0].content}"

    call = {"name": "greet", "args": {"word": "hello"}, "id": "1", "type": "tool_call"}
    builder = StateGraph(MessagesState).add_node("tools", eventpregel.ToolNode([greet]))
    builder.add_conditional_edges(START, lambda _: [Send("tools", [call])], ["tools"])
    assert invoke(on_ray(builder), {"messages": "you"})["messages"][-1].content == "hello you"
    assert [event.name for event in events(log, "effect_finished")] == ["greet"]


@pytest.mark.parametrize("fails_in", ["node", "router"])
def test_a_retry_makes_a_failed_request_again(on_ray, marks, fails_in):
    httpx = pytest.importorskip("httpx")

    def check(state):
        if state["given"] != 200:
            raise ConnectionError
        return []

    def fetch(state):
        mock = httpx.MockTransport(lambda _: httpx.Response(503 if marks.add("GET") == 1 else 200))
        client = eventpregel.record_client(httpx.Client(transport=mock))
        update = {"given": client.get("http://127.0.0.1/mocked").status_code}
        if fails_in == "node":
            check(update)
        return update

    builder = side_by_side(fetch, retry_policy=AT_ONCE).add_conditional_edges("fetch", check)
    assert invoke(on_ray(builder), {"given": 0})["given"] == 200
    assert marks.all() == ["GET", "GET"]
