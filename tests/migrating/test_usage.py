"""The model and tokens of calls that the real clients and LangChain's models made."""

import pytest

from eventpregel import effect, record_client
from eventpregel.audit.usage import Usage, spent, usage_of
from eventpregel.core.events import EffectFinished
from eventpregel.log.eventlog import repository_of
from tests.migrating.server import Anthropic, OpenAI, as_json, refusal

pytest.importorskip("openai")
pytest.importorskip("anthropic")

HELLO = [{"role": "user", "content": "Hello?"}]
OPTIONS = {"api_key": "sk-test-0123456789abcdefghij", "max_retries": 0}
COMPLETION = {
    "id": "c1",
    "model": "m-1-2026",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hi"}}],
    "usage": {
        "prompt_tokens": 100,
        "completion_tokens": 7,
        "total_tokens": 107,
        "prompt_tokens_details": {"cached_tokens": 60},
    },
}


def counted(rig):
    events = repository_of(rig.log).scan("t")
    found = [spent(body, after) for _, body, after in events if type(body) is EffectFinished]
    return [usage for usage in found if usage]


@pytest.mark.parametrize(("api", "given"), [(OpenAI(), 0), (Anthropic(), 5)])
def test_a_client_whole_and_streamed(api, given, server, rig):
    client = record_client(api.client(server.url, **OPTIONS))
    server.will(api.whole("Hi"), api.stream("H", "i"))
    rig.run(lambda: [api.create(client, HELLO).id, len([*api.create(client, HELLO, stream=True)])])
    assert counted(rig) == [Usage("m-1", 0, 3, 0, 0), Usage("m-1", given, 3, 0, 0)]


def test_a_refused_request_has_a_model_and_no_tokens(server, rig):
    client = record_client(OpenAI().client(server.url, **OPTIONS | {"max_retries": 1}))
    server.will(refusal(429), as_json(COMPLETION))
    rig.run(lambda: OpenAI().create(client, HELLO).id)
    assert counted(rig) == [Usage("m-1"), Usage("m-1-2026", 100, 7, 60, 0)]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_reply_counts_once_however_many_calls_pass_it_on(is_recorded, server, rig):
    model = pytest.importorskip("langchain_openai").ChatOpenAI(
        model="m-1", base_url=f"{server.url}/v1", **OPTIONS
    )
    client = OpenAI().client(server.url, **OPTIONS)
    if is_recorded:
        client = record_client(client)
        model.client = client.chat.completions

    @effect
    def ask():
        return OpenAI().create(client, HELLO)

    @effect
    def echo():
        return model.invoke("Hello?")

    server.will(as_json(COMPLETION), as_json(COMPLETION), OpenAI().stream("H", "i"))
    rig.run(lambda: [ask().id, echo().text, len([*model.stream("Hello?")])])
    whole = Usage("m-1-2026", 100, 7, 60, 0)
    assert counted(rig) == [whole, whole, Usage("m-1", 0, 3, 0, 0)]


def test_the_cache_is_part_of_the_input_and_other_calls_have_no_usage():
    request = {"method": "POST", "server": "s", "path": "/v1/messages", "json": {"messages": []}}
    used = {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 5}
    reply = {"json": {"model": "claude", "usage": used | {"output_tokens": 2}}}
    assert usage_of(request, reply) == Usage("claude", 100, 2, 90, 5)
    assert usage_of(request | {"json": None}, reply) is None  # fetching a stored reply
    assert usage_of({"model": "Corolla"}, {"usage": "daily"}) is None
