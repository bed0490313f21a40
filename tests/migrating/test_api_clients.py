"""The real `openai` and `anthropic` clients, against a local server."""

import asyncio
import gzip
import threading

import pytest

from eventpregel import (
    Command,
    GraphWarning,
    LiveCallError,
    RetryPolicy,
    WhatIf,
    interrupt,
    record_client,
)
from tests.migrating.conftest import CONFIG
from tests.migrating.server import HANG_UP, Anthropic, OpenAI, Reply, Server, event, refusal

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")

KEY = "sk-test-0123456789abcdefghij"
HELLO = [{"role": "user", "content": "Hello?"}]
API_ERRORS = (openai.APIError, anthropic.APIError)


@pytest.fixture(params=[OpenAI(), Anthropic()], ids=["openai", "anthropic"])
def api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def is_async(request):
    return request.param


def connect(api, server, **options):
    return record_client(api.client(server.url, **{"api_key": KEY, "max_retries": 0, **options}))


def asking(api, client, is_async=False, then=lambda text: text):
    async def awaiting():
        return then(api.text(await api.create(client, HELLO)))

    return awaiting if is_async else lambda: then(api.text(api.create(client, HELLO)))


def streaming(api, client, is_async=False, until=lambda token: False, then=lambda text: text):
    """Leaves the stream as most code does: with `break`, and without closing it."""

    def blocking():
        text = ""
        for chunk in api.create(client, HELLO, stream=True):
            text += api.token(chunk)
            if until(api.token(chunk)):
                break
        return then(text)

    async def awaiting():
        text = ""
        async for chunk in await api.create(client, HELLO, stream=True):
            text += api.token(chunk)
            if until(api.token(chunk)):
                break
        return then(text)

    return awaiting if is_async else blocking


def approved(text):
    return [text, interrupt(text)]


def test_a_call_is_made_once_and_shown_readably(api, is_async, server, rig):
    server.will(api.whole("Grüß dich"))
    rig.run(asking(api, connect(api, server, is_async=is_async), is_async, approved))
    assert rig.invoke(Command(resume="yes")) == ["Grüß dich", "yes"]

    assert len(server.requests) == 1
    [started], [result] = rig.events("effect_started"), rig.results()
    assert started.name == f"POST {api.path}"
    assert (started.args["json"]["model"], started.args["json"]["messages"]) == ("m-1", HELLO)
    assert (result["status"], result["json"]["usage"]) == (200, dict([api.usage]))
    rig.replays_without(server)


def test_tokens_arrive_while_the_server_is_still_sending(api, is_async, server, rig):
    seen = threading.Event()
    server.will(api.stream("one ", seen, "twö"))  # It hangs up if the first token is held back.
    client = connect(api, server, is_async=is_async)
    rig.run(streaming(api, client, is_async, lambda t: t == "one " and seen.set(), approved))
    assert rig.invoke(Command(resume="yes")) == ["one twö", "yes"]

    [result] = rig.results()
    assert (result["reply"]["model"], result["reply"]["text"]) == ("m-1", "one twö")
    assert api.usage in result["reply"]["usage"].items()
    assert "abandoned" not in result
    rig.replays_without(server)


def test_a_stream_left_half_way_is_served_as_far_as_it_was_read(api, is_async, server, rig):
    never = threading.Event()
    server.will(api.stream("one ", "two ", never, "three"))
    client = connect(api, server, is_async=is_async)
    rig.run(streaming(api, client, is_async, lambda token: token == "two ", approved))
    never.set()
    assert rig.invoke(Command(resume="yes")) == ["one two ", "yes"]
    assert [result["abandoned"] for result in rig.results()] == [True]
    rig.replays_without(server)


def test_reading_past_an_abandoned_stream_fails_rather_than_truncates(api, server, rig):
    never = threading.Event()
    server.will(api.stream("one ", never), api.stream("one ", "two"))
    client = connect(api, server)
    rig.run(streaming(api, client, until=bool, then=approved))
    never.set()
    with pytest.raises(Exception, match=r"only as far as|Connection error"):
        rig.build(streaming(api, client)).invoke(None)
    assert rig.invoke(None) == "one two"


def test_a_broken_stream_is_asked_afresh_and_breaks_alike_in_replay(api, is_async, server, rig):
    server.will(api.stream("one ", HANG_UP), api.stream("one ", "two"))
    client = record_client(connect(api, server, is_async=is_async), fresh_on_retry=False)
    with pytest.raises(Exception, match=r"peer closed|Connection error"):
        rig.run(streaming(api, client, is_async))
    assert rig.invoke(None) == "one two"
    assert [("error" in r, r["reply"]["text"]) for r in rig.results()] == [
        (True, "one "),
        (False, "one two"),
    ]
    rig.replays_without(server)


def test_a_stream_cut_by_cancellation_is_asked_afresh(api, server, rig):
    never = threading.Event()
    server.will(api.stream("one ", never), api.stream("one ", "two"))
    client, runs = connect(api, server, is_async=True), []
    rig.build(
        streaming(api, client, True, lambda token: token and runs and runs.pop().cancel() and False)
    )

    async def cancelled():
        runs.append(run := asyncio.ensure_future(rig.app.ainvoke({"out": None}, CONFIG)))
        await run

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled())
    never.set()
    assert rig.invoke(None) == "one two"
    rig.replays_without(server)


def test_the_clients_own_retries_are_recorded(api, is_async, server, rig):
    server.will(refusal(429), refusal(500), api.whole("at last"))
    client = connect(api, server, is_async=is_async, max_retries=2)
    rig.run(asking(api, client, is_async, approved))
    assert rig.invoke(Command(resume="yes")) == ["at last", "yes"]
    assert [result["status"] for result in rig.results()] == [429, 500, 200]
    rig.replays_without(server)


@pytest.mark.parametrize(
    "failure", [refusal(429), refusal(500), HANG_UP], ids=["429", "500", "gone"]
)
def test_every_try_that_failed_the_attempt_is_made_afresh(api, failure, server, rig):
    server.will(refusal(503), failure, api.whole("better"))
    client = record_client(connect(api, server, max_retries=1), fresh_on_retry=False)
    with pytest.raises(API_ERRORS):
        rig.run(asking(api, client))
    assert rig.build(asking(api, client.with_options(max_retries=0))).invoke(None) == "better"
    rig.build(asking(api, client)).replays_without(server)


def test_an_error_that_the_node_caught_is_served_again(api, server, rig):
    server.will(refusal(429))
    ask = asking(api, connect(api, server))

    def node():
        try:
            return ask()
        except API_ERRORS as error:
            return approved(error.status_code)

    rig.run(node)
    assert rig.invoke(Command(resume="yes")) == [429, "yes"]
    assert len(server.requests) == 1


@pytest.mark.parametrize(("fresh", "expected"), [(True, "2"), (False, "two")])
def test_a_retry_gets_a_new_answer_unless_told_otherwise(api, fresh, expected, server, rig):
    server.will(api.whole("two"), api.whole("2"))
    client, tries = record_client(connect(api, server), fresh_on_retry=fresh), []

    def fail_once(text):
        tries.append(text)
        return text if len(tries) > 1 else int(text)

    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)
    assert rig.run(asking(api, client, then=fail_once), retry_policy=policy) == expected


def test_another_server_key_and_headers_replay_clean_but_another_prompt_does_not(api, server, rig):
    server.will(api.whole("Hi"))
    rig.run(asking(api, connect(api, server)))
    other = Server()
    client = connect(api, other, api_key="other", default_headers={"x-trace": "7"}, timeout=3)
    rig.build(asking(api, client)).replays_without(other)

    changed = [{"role": "user", "content": "Goodbye?"}]
    report = rig.build(lambda: api.text(api.create(client, changed))).replay()
    assert "Goodbye?" in str(report.divergence)


def test_a_refused_live_call_is_not_mistaken_for_a_connection_error(api, server, rig):
    server.will(api.whole("Hi"))
    client = connect(api, server, max_retries=2)
    rig.run(asking(api, client))
    rig.log.fork("t", at=rig.events("effect_started")[0].offset - 1, into="f")
    rig.build(lambda: api.create(client, [{"role": "user", "content": "Else?"}]))
    with pytest.raises(LiveCallError):
        rig.invoke(None, {"configurable": {"thread_id": "f"}}, what_if=WhatIf(allow_live=False))
    assert len(server.requests) == 1


def test_a_key_that_the_server_echoes_is_not_stored(api, server, rig):
    halves = event({"type": "error", "error": {"message": f"bad {KEY}"}}, "error").partition(
        b"0123"
    )
    echo = Reply([halves[0], b"".join(halves[1:])], "text/event-stream")
    cookie = {"set-cookie": "visit=crumbs-and-more", "x-echo": KEY}
    server.will(refusal(401, f"Wrong key: {KEY}"), echo, api.whole("Hi", headers=cookie))
    client = connect(api, server)
    with pytest.raises(API_ERRORS, match=r"Wrong key: \[hidden\]"):
        rig.run(asking(api, client))
    with pytest.warns(GraphWarning), pytest.raises(API_ERRORS, match=r"bad \[hidden\]"):
        rig.run(streaming(api, client))
    assert rig.run(asking(api, client)) == "Hi"
    assert KEY in str(server.requests[0][1])
    assert KEY.encode() not in rig.stored()
    assert b"crumbs" not in rig.stored()


def test_a_growing_conversation_is_stored_once(api, server, rig):
    client = connect(api, server)
    server.will(*(api.whole("ok") for _ in range(12)))

    def chat():
        messages = []
        for turn in range(12):
            messages.append({"role": "user", "content": f"question {turn} " + "why " * 100})
            api.create(client, messages)

    rig.run(chat)
    rig.log.export("t", rig.folder / "t.jsonl")
    assert (rig.folder / "t.jsonl").read_text().count("question 0 ") == 1
    assert len(rig.events("effect_started")[-1].args["json"]["messages"]) == 12


def test_a_compressed_stream_is_stored_as_text(api, server, rig):
    plain = api.stream("one ", "two")
    packed = gzip.compress(b"".join(plain.parts))
    server.will(Reply([packed[:40], packed[40:]], plain.kind, headers={"content-encoding": "gzip"}))
    assert rig.run(streaming(api, connect(api, server))) == "one two"
    assert rig.results()[0]["reply"]["text"] == "one two"
    rig.replays_without(server)


def test_outside_a_run_it_is_a_plain_call(api, server):
    server.will(api.whole("one"), api.whole("two"))
    with connect(api, server) as client:
        assert [asking(api, client)(), asking(api, client)()] == ["one", "two"]
    assert client.is_closed()


def test_anthropics_stream_helper(server, rig):
    api = Anthropic()
    server.will(api.stream("one ", "two"))
    client = connect(api, server)

    def node():
        with client.messages.stream(model="m-1", max_tokens=9, messages=HELLO) as stream:
            return stream.get_final_message().content[0].text

    assert rig.run(node) == "one two"
    rig.replays_without(server)


def test_streamed_tool_calls_and_responses_are_summarised(server, rig):
    def piece(function):
        delta = {"tool_calls": [{"index": 0, "function": function}]}
        return event({"choices": [{"index": 0, "delta": delta}]})

    def said(kind, **fields):
        return event({"type": f"response.{kind}", **fields}, f"response.{kind}")

    chat = [piece({"name": "pay", "arguments": '{"sum"'}), piece({"arguments": ": 5}"})]
    done = said("completed", response={"model": "m-2", "usage": {"output_tokens": 1}})
    responses = [said("output_text.delta", delta="Hi"), done]
    server.will(*(Reply(parts, "text/event-stream") for parts in (chat, responses)))
    client = connect(OpenAI(), server)

    def node():
        first = OpenAI().create(client, HELLO, stream=True)
        return [
            len(list(first)),
            len(list(client.responses.create(model="m", input="?", stream=True))),
        ]

    assert rig.run(node) == [2, 2]
    assert [result["reply"] for result in rig.results()] == [
        {"tool_calls": [{"name": "pay", "arguments": '{"sum": 5}'}]},
        {"model": "m-2", "text": "Hi", "usage": {"output_tokens": 1}},
    ]
    rig.replays_without(server)


def test_an_upload_and_a_download(server, rig):
    sound = bytes(range(256))
    server.will(Reply([b'{"text":"heard"}']), Reply([sound[:9], sound[9:]], "audio/mpeg"))
    client = connect(OpenAI(), server)

    def node(upload=sound):
        heard = client.audio.transcriptions.create(model="ear", file=("a.mp3", upload)).text
        return [heard, client.audio.speech.create(model="mouth", voice="v", input=heard).content]

    assert rig.run(node) == ["heard", sound]
    assert sound in server.requests[0][2]
    model, file = rig.events("effect_started")[0].args["parts"]
    assert (model, file["size"]) == ({"name": "model", "text": "ear"}, 256)
    rig.replays_without(server)
    assert not rig.build(lambda: node(b"another sound")).replay().ok
