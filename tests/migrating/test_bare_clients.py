"""`record_client` on a client of httpx or httpx2 itself."""

import asyncio
import contextvars
import gzip
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventpregel import Command, effect, interrupt, record_client
from tests.migrating.server import HANG_UP, Reply, as_json, refusal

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


def test_a_token_exchange_is_not_recorded(client, server, rig):
    server.will(as_json({"access_token": SECRET}))
    form = {"grant_type": "client_credentials"}
    assert rig.run(lambda: client.post("/", data=form).json()["access_token"] == SECRET)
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


def test_a_thread_of_your_own_records_only_with_the_nodes_context(client, server, rig):
    server.will(as_json({}), as_json({}))

    def node():
        with ThreadPoolExecutor() as pool:
            pool.submit(client.get, "/bare").result()
            pool.submit(contextvars.copy_context().run, client.get, "/copied").result()

    rig.run(node)
    assert [event.args["path"] for event in rig.events("effect_started")] == ["/copied"]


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
