"""`record_client` on a client of httpx or httpx2 itself."""

import asyncio
import contextvars
import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventpregel import Command, GraphWarning, effect, interrupt, record_client
from tests.faults.support import AT_ONCE, failing
from tests.migrating.server import HANG_UP, Reply, Server, as_json, refusal

SECRET = "hunter2-hunter2-hunter2"


@pytest.fixture(params=["httpx", "httpx2"])
def httpx(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def client(httpx, server):
    with record_client(httpx.Client(base_url=server.url, follow_redirects=True)) as client:
        yield client


@pytest.mark.parametrize(
    "reply",
    [
        Reply([b'{ "sum": 1.10, "big": 0.12345678901234567890123 }\n']),
        Reply([b'{"$":"\\ud800","n":123456789012345678901234567890}']),
        Reply([b"[" * 500 + b"]" * 500]),
        Reply([b"not json"]),
        Reply(["é".encode("latin-1")], "text/plain; charset=latin-1"),
        Reply([b": ping\r\n\r\ndata: 1\r", b"\n\r\ndata: unfinished"], "text/event-stream"),
        Reply([]),
    ],
    ids=["numbers", "odd", "deep", "mislabelled", "latin", "events", "empty"],
)
def test_a_body_comes_back_byte_for_byte(reply, client, server, rig):
    server.will(reply)
    rig.run(lambda: [client.get("/").content, interrupt("go on?")])
    assert rig.invoke(Command(resume=1)) == [b"".join(reply.parts), 1]
    rig.replays_without(server)


def test_a_payment_is_not_repeated_when_the_node_fails_after_it(client, server, rig):
    server.will(refusal(503), as_json({"paid": 5}), refusal(500), as_json({"sent": True}))

    def node():
        while (paid := client.post("/pay", json={"sum": 5})).is_error:
            pass
        if client.post("/receipt").is_error:
            raise RuntimeError("no receipt")
        return paid.json()

    with pytest.raises(RuntimeError):
        rig.run(node)
    assert rig.invoke(None) == {"paid": 5}
    assert [path for path, _, _ in server.requests] == ["/pay", "/pay", "/receipt", "/receipt"]
    rig.replays_without(server)


@pytest.mark.parametrize("reply", [HANG_UP, Reply([b'{"half', HANG_UP])], ids=["head", "body"])
def test_a_caught_connection_error_comes_back_as_its_class(reply, httpx, client, server, rig):
    server.will(reply)

    def node():
        try:
            return client.get("/")
        except httpx.RemoteProtocolError as error:
            return [error.request.url.path, interrupt("go on?")]

    rig.run(node)
    assert rig.invoke(Command(resume=1)) == ["/", 1]
    rig.replays_without(server)


REQUESTS = {
    "query": lambda client: client.get("/", params={"q": "cats", "api_key": SECRET}),
    "userinfo": lambda client: client.get(
        client.base_url.copy_with(username="me", password=SECRET)
    ),
    "cookie": lambda client: client.get("/", headers={"cookie": f"a=b; visit={SECRET}"}),
    "header": lambda client: client.get("/", headers={"X-Goog-Api-Key": SECRET}),
    "illegal": lambda client: client.get("/", headers={"authorization": f"Bearer {SECRET}\n"}),
    "json": lambda client: client.post("/", json={"tools": [{"authorization_token": SECRET}]}),
    "form": lambda client: client.post("/", data={"password": SECRET}),
    "multipart": lambda client: client.post("/", data={"token": SECRET}, files={"f": b"x"}),
    "graphql": lambda client: client.post("/", json={"variables": {"input": {"password": SECRET}}}),
    "no prompt": lambda client: client.post("/", json={"input": {"api_key": SECRET}}),
    "within": lambda client: client.post("/", json={"secret": {"values": [SECRET]}}),
    "basic user": lambda client: client.get("/", auth=(SECRET, "X")),
    "bare form": lambda client: client.post("/", content=f"user=me&password={SECRET}"),
    "page token": lambda client: client.get("/", params={"page_access_token": SECRET}),
    "one word": lambda client: client.get("/", params={"accesstoken": SECRET}),
    "basic": lambda client: client.get("/", auth=(SECRET, "")),
}


@pytest.mark.parametrize("where", REQUESTS)
def test_a_secret_reaches_the_log_by_no_path(where, httpx, client, server, rig):
    server.will(refusal(403, f"{SECRET} is wrong"))
    with pytest.raises(httpx.HTTPError):
        rig.run(lambda: REQUESTS[where](client).raise_for_status())
    assert len(rig.events("effect_finished")) == len(rig.events("task_failed")) == 1
    assert SECRET.encode() not in rig.stored()
    rig.replays_without(server)


def test_a_short_placeholder_key_does_not_censor_a_reply(client, server, rig):
    server.will(as_json({"says": "lm-studio is an app"}))
    headers = {"authorization": "Bearer lm-studio"}
    assert rig.run(lambda: client.get("/", headers=headers).json()["says"]) == "lm-studio is an app"


@pytest.mark.parametrize("way", ["data", "params", "json", "files"])
def test_a_token_exchange_is_not_recorded(way, client, server, rig):
    server.will(as_json({"access_token": SECRET}))
    form = {"grant_type": (None, "client_credentials") if way == "files" else "client_credentials"}
    assert rig.run(lambda: client.post("/", **{way: form}).json()["access_token"] == SECRET)
    assert rig.results() == []


def test_redirects_and_cookies_work_and_are_not_stored(client, server, rig):
    headers = {"location": f"/file?X-Amz-Signature={SECRET}", "set-cookie": "visit=crumbs"}
    server.will(Reply([], status=302, headers=headers), Reply([b"here"], "text/plain"))
    assert rig.run(lambda: client.get("/").text) == "here"
    path, sent, _ = server.requests[1]
    assert (path, sent["cookie"]) == (headers["location"], "visit=crumbs")
    assert SECRET.encode() not in rig.stored()
    assert b"crumbs" not in rig.stored()
    rig.replays_without(server)


def test_a_compressed_request_is_known_by_its_content(client, server, rig):
    server.will(as_json({}))
    times = iter(range(9))

    def node():
        content = gzip.compress(b'{"a": 1}', mtime=next(times))
        return client.post("/", content=content, headers={"content-encoding": "gzip"}).status_code

    rig.run(node)
    assert rig.events("effect_started")[0].args["json"] == {"a": 1}
    rig.replays_without(server)


def test_the_proxy_and_timeout_are_kept(httpx, server, rig):
    never = threading.Event()
    server.will(Reply([b"x", never], "text/plain"))
    client = record_client(httpx.Client(proxy=server.url, timeout=0.5))
    with pytest.raises(httpx.ReadTimeout):
        rig.run(lambda: client.get(f"{server.url}/far"))
    never.set()
    assert server.requests[0][0] == f"{server.url}/far"  # Only a proxy is sent a whole URL.
    assert rig.results()[0]["text"] == "x"


def test_concurrent_calls_each_get_their_own_response(httpx, server, rig):
    server.will(*(as_json({"n": n}) for n in range(4)))
    client, seen = record_client(httpx.AsyncClient(base_url=server.url)), []

    async def node():
        replies = await asyncio.gather(*(client.get(f"/{n}") for n in range(4)))
        seen.append([reply.json()["n"] for reply in replies])
        return interrupt("go on?")

    rig.run(node)
    rig.invoke(Command(resume=1))
    assert seen[0] == seen[1]
    assert len(server.requests) == 4


def test_a_call_inside_an_effect_is_skipped_with_it(client, server, rig):
    server.will(as_json({"n": 1}))
    look_up = effect(lambda: client.get("/").json(), name="look_up")
    rig.run(look_up)
    assert [event.name for event in rig.events("effect_finished")] == ["HTTP GET", "look_up"]
    rig.replays_without(server)


def test_a_thread_of_your_own_records_with_or_without_the_nodes_context(client, server, rig):
    server.will(as_json({}), as_json({}))

    def node():
        with ThreadPoolExecutor() as pool:
            pool.submit(client.get, "/bare").result()
            pool.submit(contextvars.copy_context().run, client.get, "/copied").result()

    rig.run(node)
    assert [event.args["path"] for event in rig.events("effect_started")] == ["/bare", "/copied"]


def test_recording_twice_records_once(client, server, rig):
    server.will(as_json({}))
    assert record_client(client) is client
    rig.run(lambda: client.get("/").status_code)
    assert len(rig.results()) == 1


def test_what_is_not_a_client_is_refused(httpx):
    with pytest.raises(TypeError, match="not the class Client"):
        record_client(httpx.Client)
    with pytest.raises(TypeError, match="not str"):
        record_client("client")


@pytest.fixture
def other(server):
    other = Server()
    yield other
    other.stop()


def test_one_servers_success_does_not_stand_for_anothers(client, server, other, rig):
    server.will(refusal(503), as_json({}))
    other.will(as_json({}))

    def node():
        replies = [client.post(f"{each.url}/hook", json={"paid": 5}) for each in (server, other)]
        return [reply.raise_for_status().status_code for reply in replies]

    assert rig.run(node, retry_policy=AT_ONCE) == [200, 200]
    assert (len(server.requests), len(other.requests)) == (2, 1)
    rig.replays_without(server)


def test_a_resume_that_turns_to_another_server_asks_and_then_calls_it(client, server, other, rig):
    server.will(as_json({"on": "staging"}))
    other.will(as_json({"on": "prod"}))
    rig.run(lambda: [client.post("/deploy").json(), interrupt("ok?")])
    rig.build(lambda: [client.post(f"{other.url}/deploy").json(), interrupt("ok?")])
    assert rig.invoke(Command(resume=1)) is None
    assert rig.invoke(Command(resume="call")) == [{"on": "prod"}, 1]


@pytest.mark.parametrize("goes_on", [True, False])
def test_an_unanswered_request_is_repeated_only_if_it_may_have_failed_the_node(
    goes_on, httpx, client, server, rig
):
    server.will(HANG_UP, as_json({}))
    fail = failing(RuntimeError("gave up"))

    def node():
        try:
            client.post("/charge")
        except httpx.TransportError:
            if goes_on:
                client.post("/flag")
        fail()

    rig.run(node, retry_policy=AT_ONCE)
    assert [path for path, _, _ in server.requests] == [
        "/charge",
        "/flag" if goes_on else "/charge",
    ]


def test_a_fresh_effect_gets_a_fresh_response(client, server, rig):
    server.will(as_json({"n": "one"}), as_json({"n": "1"}))
    ask = effect(lambda: client.post("/generate").json()["n"], fresh_on_retry=True)
    assert rig.run(lambda: int(ask()), retry_policy=AT_ONCE) == 1


@pytest.mark.parametrize("tail", ["/a%2Bb%3D", "%2bb%3d"])
def test_a_signature_is_hidden_however_it_was_escaped(tail, httpx, client, server, rig):
    server.will(refusal(403))
    with pytest.raises(httpx.HTTPError):
        rig.run(lambda: client.get(f"/?sig={SECRET}{tail}").raise_for_status())
    assert SECRET.encode() not in rig.stored()


def test_a_cookies_name_and_a_schemas_fields_are_no_secrets(client, server, rig):
    server.will(refusal(401, "session_expired"))
    body, headers = {"properties": {"password": {"type": "string"}}}, {"cookie": "session=abc"}
    assert "session_expired" in rig.run(lambda: client.post("/", json=body, headers=headers).text)
    assert rig.events("effect_started")[0].args["json"] == body


def test_a_name_can_be_declared_secret_or_not(client, server, rig):
    name = "reports/2026/q1.pdf"
    server.will(as_json({"name": name}), as_json({"name": name}))

    def node():
        return client.get("/", params={"key": name, "tenant": "acme"}).json()["name"]

    with pytest.warns(GraphWarning, match=r"show=\['key'\]"):
        assert rig.run(node) == "[hidden]"
    record_client(client, show=["Key"], hide="tenant")
    assert rig.run(node) == name
    assert rig.events("effect_started")[1].args["query"].endswith("q1.pdf&tenant=[hidden]")


@pytest.mark.parametrize("header", ["location", "operation-location", "x-csrf-token"])
def test_a_withheld_secret_replays_and_is_never_sent_as_its_placeholder(
    header, client, server, rig
):
    value = SECRET if "token" in header else f"{server.url}/blob?sig={SECRET}"
    server.will(as_json({}, status=201, headers={header: value}))

    def node():
        given = client.post("/uploads").headers[header]
        interrupt("go on?")
        client.post(*["/"] if "token" in header else [given], headers={header: given})

    rig.run(node)
    with pytest.raises(ValueError, match="which the log did not keep"):
        rig.invoke(Command(resume=1))
    assert len(server.requests) == 1
    assert SECRET.encode() not in rig.stored()
    rig.replays_without(server)


def test_a_malformed_location_does_not_undo_a_request(httpx, server, rig):
    server.will(as_json({}, status=201, headers={"location": "http://[bad/x"}))
    client = record_client(httpx.Client(base_url=server.url))
    assert rig.run(lambda: client.post("/").status_code) == 201


@pytest.mark.parametrize("odd", ["\ud83d", 2**70, float("inf")], ids=["half", "huge", "infinite"])
def test_a_models_events_come_back_whatever_json_they_hold(odd, client, server, rig):
    lines = (json.dumps({"pad": "p" * 99, "c": c}, separators=(",", ":")) for c in ([None], [odd]))
    parts = [f"data: {line}\n\n".encode() for line in lines]
    server.will(Reply(parts, "text/event-stream"))
    rig.run(lambda: [client.post("/", json={"model": "m", "messages": []}).content, interrupt(1)])
    assert rig.invoke(Command(resume=1))[0] == b"".join(parts)


def test_the_response_of_an_effects_error_still_gives_its_json(httpx, client, server, rig):
    server.will(as_json({"code": "exists"}, status=409))
    create = effect(lambda: client.post("/").raise_for_status().json())

    def node():
        try:
            create()
        except httpx.HTTPStatusError as error:
            return [error.response.json()["code"], interrupt("go on?")]

    rig.run(node)
    assert rig.invoke(Command(resume=1)) == ["exists", 1]
    assert b"eventpregel." not in rig.stored()


def test_a_post_that_failed_over_is_not_made_on_both_servers(client, server, other, rig):
    server.will(refusal(503))
    other.will(as_json({}, status=201))
    fail = failing(OSError())

    def node():
        for each in server, other:
            if client.post(f"{each.url}/orders").is_success:
                break
        fail()

    rig.run(node, retry_policy=AT_ONCE)
    assert (len(server.requests), len(other.requests)) == (1, 1)


@pytest.mark.parametrize("falls_back", [False, True])
def test_a_failed_request_is_tried_again_unless_the_node_went_on(httpx, rig, falls_back):
    refuse, crash, sent = failing(httpx.ConnectError("refused")), failing(OSError()), []

    def serve(request):
        refuse()
        sent.append(request.url.path)
        return httpx.Response(201)

    transport = httpx.MockTransport(serve)
    client = record_client(httpx.Client(transport=transport, base_url="http://127.0.0.1"))

    def node():
        try:
            client.post("/card")
        except httpx.ConnectError:
            if falls_back:
                client.post("/wire")
        crash()

    rig.run(node, retry_policy=AT_ONCE)
    assert sent == ["/wire" if falls_back else "/card"]


@pytest.mark.filterwarnings("error::eventpregel.GraphWarning")
def test_what_only_looks_like_a_secret_reaches_the_node(client, server, rig):
    link, choice = f"{server.url}/job?sig={SECRET}", "send_a_reset_link_by_email"
    server.will(as_json([link, choice], status=202, headers={"operation-location": link}))
    body, params = {"$defs": {"ResetPassword": {"enum": [choice]}}}, {"css": "p:not([hidden])"}
    assert rig.run(lambda: client.post("/", json=body, params=params).json()) == [link, choice]


def test_a_failure_between_served_tries_does_not_repeat_the_request(client, server, rig):
    server.will(refusal(503), as_json({}))
    wait = failing(None, OSError())

    def node():
        while client.post("/pay").is_error:
            wait()
        return interrupt("go on?")

    rig.run(node, retry_policy=AT_ONCE)
    assert (rig.invoke(Command(resume=1)), len(server.requests)) == (1, 2)


def test_a_fallback_from_a_request_in_an_effect_is_not_undone(client, server, rig):
    server.will(refusal(503), as_json({}))
    charge, fail = effect(lambda: client.post("/card").status_code), failing(OSError())

    def node():
        if charge() != 200:
            client.post("/wire")
        fail()

    rig.run(node, retry_policy=AT_ONCE)
    assert [path for path, _, _ in server.requests] == ["/card", "/wire"]


@pytest.mark.parametrize("header", ["x-tenant", "x-mandate-id"])
def test_a_request_for_another_tenant_is_not_served(httpx, rig, header):
    transport = httpx.MockTransport(
        lambda request: httpx.Response(200, json=request.headers[header])
    )
    client, tenants = record_client(httpx.Client(transport=transport)), iter("abb")

    def node():
        reply = client.post("http://127.0.0.1/debit", headers={header: next(tenants)})
        return [reply.json(), interrupt("mail?")]

    rig.run(node)
    assert rig.invoke(Command(resume=1)) is None
    assert rig.invoke(Command(resume="call")) == ["b", 1]
