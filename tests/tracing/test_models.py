import json

import pytest

from eventpregel import (
    START,
    EventLog,
    MessagesState,
    StateGraph,
    effect,
    record_client,
    send_traces,
)
from eventpregel.tracing import messages
from tests.migrating.server import Anthropic, OpenAI, Server, as_json
from tests.replay.shop import THREAD, line

HELLO = [{"role": "user", "content": "secret question"}]


@pytest.fixture
def server():
    server = Server()
    yield server
    server.stop()


def traced(receiver, node):
    """The spans with content, once those without it have been seen to hold none."""
    app = line(MessagesState, EventLog(), n=node)
    app.invoke({"messages": HELLO}, THREAD)
    send_traces(app.checkpointer, endpoint=receiver.url)
    assert b"secret" not in b"".join(receiver.bodies)
    receiver.spans.clear()
    send_traces(app.checkpointer, endpoint=receiver.url, content=True)


def said(span, side):
    found = json.loads(span.about[f"gen_ai.{side}.messages"])
    return [(message["role"], *message["parts"]) for message in found]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("name", "api"), [("openai", OpenAI()), ("anthropic", Anthropic())])
def test_a_recorded_client(receiver, server, name, api, streams):
    pytest.importorskip(name)
    client = record_client(api.client(server.url, api_key="secret-key-0123456789"))
    server.will(api.stream("secret ", "reply") if streams else api.whole("secret reply"))
    traced(receiver, lambda s: list(api.create(client, HELLO, stream=streams)) and None)
    (span,) = receiver.named("chat m-1")
    assert span.raw.kind == span.raw.SPAN_KIND_CLIENT
    assert span.about["gen_ai.provider.name"] == name
    assert span.about["gen_ai.usage.output_tokens"] == 3
    assert span.about["server.port"] == server.server_port
    assert said(span, "input") == [("user", {"type": "text", "content": "secret question"})]
    assert said(span, "output") == [("assistant", {"type": "text", "content": "secret reply"})]
    assert b"secret-key" not in receiver.bodies[-1]


def test_an_effect_around_a_recorded_client_counts_its_tokens_once(receiver, server):
    client = record_client(pytest.importorskip("httpx").Client(base_url=server.url))
    server.will(OpenAI().whole("secret reply"), as_json({}, status=404))

    @effect
    def model(messages):
        return client.post(OpenAI.path, json={"model": "m-1", "messages": messages}).json()

    def node(state):
        model(HELLO)
        client.get("/secret")

    traced(receiver, node)
    assert sum(span.about.get("gen_ai.usage.output_tokens", 0) for span in receiver.spans) == 3
    assert receiver.paths()[0].endswith("n > model > chat m-1")
    assert receiver.named("GET")[0].about["error.type"] == "404"


def test_a_langchain_model_and_its_tool(receiver):
    core = pytest.importorskip("langchain_core.messages")
    from eventpregel import ToolNode
    from eventpregel.examples.chat_models import ScriptedModel

    def weather(city: str) -> str:
        """Look it up."""
        return "rain"

    reply = core.AIMessage(
        "",
        tool_calls=[{"id": "c1", "name": "weather", "args": {"city": "Oslo"}}],
        usage_metadata={"input_tokens": 7, "output_tokens": 2, "total_tokens": 9},
        response_metadata={"model_provider": "openai", "finish_reason": "tool_calls"},
    )
    model = ScriptedModel(script=lambda messages: reply, model="m-2")
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([weather]))
    builder.add_node("ask", lambda s: {"messages": model.invoke(s["messages"])})
    app = builder.add_edge(START, "ask").add_edge("ask", "tools").compile(EventLog())
    app.invoke({"messages": HELLO}, THREAD)
    send_traces(app.checkpointer, endpoint=receiver.url, content=True)
    (chat,), (tool,) = receiver.named("chat m-2"), receiver.named("execute_tool weather")
    assert chat.about["gen_ai.provider.name"] == "openai"
    assert chat.about["gen_ai.usage.input_tokens"] == 7
    assert chat.about["gen_ai.response.finish_reasons"] == ["tool_calls"]
    call = {"type": "tool_call", "id": "c1", "name": "weather", "arguments": {"city": "Oslo"}}
    assert said(chat, "output") == [("assistant", call)]
    assert (tool.about["gen_ai.tool.call.id"], tool.about["gen_ai.tool.call.result"]) == (
        "c1",
        "rain",
    )


@pytest.mark.parametrize(
    "answer",
    [
        {"role": "tool", "tool_call_id": "c", "content": "rain"},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "rain"}],
        },
        {"type": "function_call_output", "call_id": "c", "output": "rain"},
    ],
)
def test_a_tools_answer_in_each_dialect(answer):
    (message,) = messages.inputs({"messages": [answer]})
    assert message["parts"] == [{"type": "tool_call_response", "id": "c", "response": "rain"}]
