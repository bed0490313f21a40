"""Who may call, what they may see and do, and the limits. Nothing here opens a socket."""

# isort: off
from tests.serving import servers  # noqa: F401

import asyncio
import sys
from contextlib import asynccontextmanager
from datetime import timedelta

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from eventpregel import Caller, create_app
from tests.serving.served import GRAPHS
from tests.serving.support import ask, begin, chain, in_a_loop
from tests.support import database_of

CALLERS = {
    "ada": Caller("ada", scope={"owner": "ada"}, namespace=["users", "ada"]),
    "bob": Caller("bob", scope={"owner": "bob"}),
    "approver": Caller("approver", may=["read", "answer"]),
    "intern": Caller("intern", may=["read", "run"]),
}
TOKENS = {name * 8: caller for name, caller in CALLERS.items()}
ASK = {"assistant_id": "approval", "input": {}}


@asynccontextmanager
async def calling(app, peer="127.0.0.1", runs=None):
    transport = httpx.ASGITransport(app, client=(peer, 1))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost:2024") as http:
        yield http
    await (runs or app.state.runs).drain()


def by(name):
    return {"headers": {"Authorization": f"Bearer {name * 8}"}}


@pytest.mark.parametrize(
    ("headers", "peer", "status"),
    [
        ({}, "127.0.0.1", 200),
        ({"Host": "[::1]:2024"}, "::ffff:127.0.0.1", 200),
        ({"Origin": "http://localhost:2024"}, "127.0.0.1", 200),
        ({"Origin": "http://localhost:3000"}, "127.0.0.1", 200),
        ({"Origin": "http://localhost:3001"}, "127.0.0.1", 403),
        ({"Origin": "null"}, "127.0.0.1", 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, "127.0.0.1", 403),
        ({"Host": "localhost.example"}, "127.0.0.1", 403),
        ({"Host": "["}, "127.0.0.1", 403),
        ({}, "192.0.2.1", 403),
    ],
)
@in_a_loop
async def test_with_no_authentication_only_this_machine_is_answered(log, headers, peer, status):
    async with calling(create_app(GRAPHS, log, origins=["http://localhost:3000"]), peer) as http:
        reply = await http.post("/threads", headers=headers)
    assert reply.status_code == status
    is_listed = headers.get("Origin") == "http://localhost:3000"
    assert ("access-control-allow-origin" in reply.headers) == is_listed


@pytest.mark.parametrize(
    "how",
    [
        {"hosts": ["agents.example"]},
        {"origins": ["*"]},
        {"origins": ["https://app.example/"]},
        {"auth": {}},
        {"auth": {"short": "ada"}},
    ],
)
def test_an_unsafe_setting_is_refused(log, how):
    with pytest.raises(ValueError, match=r"needs authentication|An origin is|16 characters"):
        create_app(GRAPHS, log, **how)


@in_a_loop
async def test_every_route_with_any_data_needs_a_token(log):
    app = create_app(GRAPHS, log, auth=TOKENS, hosts=["agents.example"])
    async with calling(app, "192.0.2.1") as http:
        for route in app.routes:
            for headers in {}, {"x-api-key": "wrong"}, {"Authorization": b"Bearer \xe9"}:
                reply = await http.request(min(route.methods), route.path, headers=headers)
                assert reply.status_code == (200 if route.path in ("/", "/ok", "/info") else 401)
        for host, status in ("agents.example", 200), ("192.0.2.7", 200), ("other.example", 403):
            reply = await http.post("/threads", headers={"Host": host, "x-api-key": "ada" * 8})
            assert reply.status_code == status


@in_a_loop
async def test_a_caller_sees_only_their_own_threads(log):
    app = create_app(GRAPHS, log, auth=TOKENS)
    async with calling(app) as http:
        made = {"thread_id": "t", "metadata": {"owner": "bob"}}
        assert (await http.post("/threads", json=made, **by("ada"))).json()["metadata"] == {
            "owner": "ada"
        }
        await http.patch("/threads/t", json={"metadata": {"owner": "bob"}}, **by("ada"))
        run = (await http.post("/threads/t/runs", json=ASK, **by("ada"))).json()["run_id"]
        for route in app.routes:
            if "{thread}" in route.path:
                path = route.path.format(thread="t", run=run, checkpoint="0")
                body = ASK | {"if_not_exists": "create"} if "/runs" in path else {}
                reply = await http.request(min(route.methods), path, json=body, **by("bob"))
                assert (reply.status_code, "no thread" in reply.text) == (404, True), route
        again = {"thread_id": "t", "if_exists": "do_nothing"}
        assert (await http.post("/threads", json=again, **by("bob"))).status_code == 409
        for name, count in ("ada", 1), ("bob", 0), ("approver", 1):
            for asked in {}, {"metadata": {"owner": "ada"}}:
                found = await http.post("/threads/search", json=asked, **by(name))
                assert len(found.json()) == count


@in_a_loop
async def test_a_caller_does_only_what_they_may_and_is_the_actor(log):
    answer = {"assistant_id": "approval", "command": {"resume": "yes"}}
    forged = {"metadata": {"actor": "ceo"}}
    async with calling(create_app(GRAPHS, log, auth=TOKENS)) as http:
        await http.post("/threads", json={"thread_id": "t"}, **by("intern"))
        await http.post("/threads/t/runs/wait", json=ASK | {"config": forged}, **by("intern"))
        for name, path, body in [
            ("intern", "runs", answer),
            ("intern", "runs", {"assistant_id": "approval", "command": {"goto": "begin"}}),
            ("intern", "state", {"values": {}, "as_node": "ask"}),
            ("approver", "runs", ASK),
            ("approver", "runs", answer | {"command": {"resume": "yes", "update": {"note": 1}}}),
            ("approver", "runs", answer | {"context": {"limit": 9000}}),
            ("approver", "runs", answer | {"multitask_strategy": "interrupt"}),
            ("approver", "runs", answer | {"assistant_id": "nested"}),
            ("approver", "copy", {}),
        ]:
            assert (await http.post(f"/threads/t/{path}", json=body, **by(name))).status_code == 403
        assert (await http.delete("/threads/t", **by("intern"))).status_code == 403
        await http.post("/threads/t/runs/wait", json=answer | forged, **by("approver"))
    assert [e.actor for e in log.events("t") if e.actor] == ["intern", "approver", "approver"]


@in_a_loop
async def test_only_a_caller_who_may_answer_can_repeat_what_an_answer_allowed(log):
    async def post(name, path, **body):
        body |= {"assistant_id": "agent"} if "runs" in path else {}
        return await http.post(f"/threads/{path}", json=body, **by(name))

    async with calling(create_app(chain(ask, begin), log, auth=TOKENS)) as http:
        await post("intern", "t/runs/wait", input={}, if_not_exists="create")
        first = (await post("intern", "t/history")).json()[-1]["checkpoint"]
        assert (await post("intern", "t/runs/wait", checkpoint=first)).status_code == 200
        assert (await post("intern", "t/copy")).status_code == 200
        await post("approver", "t/runs/wait", command={"resume": "yes"})
        newest, approved, *_ = (e["checkpoint"] for e in (await post("intern", "t/history")).json())
        for how in {"checkpoint": approved}, {"config": {"configurable": approved}, "input": {}}:
            assert (await post("intern", "t/runs/wait", **how)).status_code == 403
        assert (await post("intern", "t/copy")).status_code == 403
        assert (await post("intern", "t/runs/wait", checkpoint=newest, input={})).status_code == 200


@in_a_loop
async def test_a_request_that_is_refused_leaves_no_thread(log):
    async with calling(create_app(GRAPHS, log, auth=TOKENS)) as http:
        for path in "/runs", "/threads/new/runs":
            for wrong in [
                {"interrupt_before": ["nowhere"]},
                {"input": "text"},
                {"input": None, "command": {"resume": True}},
                {"checkpoint_id": "7"},
                {"metadata": {"recovered": True}},
                {"config": {"metadata": {"langgraph_auth_user_id": "ceo"}}},
                {"config": {"configurable": {"__eventpregel_tool_kinds": {}}}},
            ]:
                body = ASK | {"if_not_exists": "create"} | wrong
                assert (await http.post(path, json=body, **by("ada"))).is_client_error
        assert database_of(log).query("SELECT * FROM events") == []
        for node, status in ("nowhere", 422), ("reply", 200):
            made = {"thread_id": "t", "supersteps": [{"updates": [{"as_node": node}]}]}
            assert (await http.post("/threads", json=made, **by("ada"))).status_code == status


@in_a_loop
async def test_the_name_of_an_archived_thread_cannot_be_claimed(log, tmp_path):
    chain(begin).copy({"checkpointer": log}).invoke({}, {"thread_id": "never served"})
    async with calling(create_app(GRAPHS, log, auth=TOKENS)) as http:
        await http.post("/threads", json={"thread_id": "adas"}, **by("ada"))
        log.archive(tmp_path / "archive", before=timedelta(0))
        for name in "never served", "adas":
            made = await http.post("/threads", json={"thread_id": name}, **by("bob"))
            body = ASK | {"if_not_exists": "create"}
            ran = await http.post(f"/threads/{name}/runs", json=body, **by("bob"))
            assert (made.status_code, ran.status_code) == (409, 404)
            assert str(tmp_path) not in made.text + ran.text
    assert list(database_of(log).queues()) == []


@in_a_loop
async def test_a_caller_has_only_their_part_of_the_store(log):
    app = create_app(GRAPHS, log, auth=TOKENS)
    for owner in "ada", "adam":
        app.state.service.store.put(("users", owner), "k", {"of": owner})
    async with calling(app) as http:
        found = (await http.post("/store/items/search", **by("ada"))).json()["items"]
        assert [item["value"] for item in found] == [{"of": "ada"}]
        listed = await http.post("/store/namespaces", **by("ada"))
        assert listed.json() == {"namespaces": [["users", "ada"]]}
        for name, path in ("ada", "users.adam"), ("ada", "users"), ("bob", "users.ada"):
            reply = await http.get(f"/store/items?namespace={path}&key=k", **by(name))
            assert reply.status_code == 403
        assert (await http.post("/store/items/search", **by("bob"))).status_code == 403


@in_a_loop
async def test_a_hook_names_the_caller_in_an_app_that_is_mounted(log):
    def hook(request):
        if (name := request.headers.get("x-user")) == "broken":
            raise ValueError("the directory's password is hunter2")
        return True if name == "truthy" else name and Caller(name)

    inner = create_app(GRAPHS, log, auth=hook)
    async with calling(Starlette(routes=[Mount("/agents", inner)]), runs=inner.state.runs) as http:
        assert (await http.post("/agents/runs/wait", json=ASK)).status_code == 401
        for name in "broken", "truthy":
            reply = await http.post("/agents/runs/wait", json=ASK, headers={"x-user": name})
            assert (reply.status_code, "hunter2" in reply.text) == (500, False)
        reply = await http.post("/agents/runs/wait", json=ASK, headers={"x-user": "cy"})
    assert reply.json()["__interrupt__"][0]["value"] == "pay?"
    assert {event.actor for event in log.events(*log.threads())} == {None, "cy"}


@in_a_loop
async def test_a_body_is_plain_json_within_limits(log):
    async def endless():
        for _ in range(10**6):
            yield b" " * 1000
        pytest.fail("It was read to its end.")

    def run(note):
        return f'{{"assistant_id": "agent", "input": {{"note": {note}}}}}'

    app = create_app(chain(lambda state: None), log, largest_body=300_000)
    async with calling(app) as http:
        for body, status, said in [
            (b" " * 300_001, 413, "300,000 bytes"),
            (endless(), 413, "300,000 bytes"),
            (run("[" * 63 + "]" * 63), 422, "64 deep"),
            (run("[" * 100_000 + "]" * 100_000), 422, "64 deep"),
            (run("NaN"), 400, "NaN"),
            (b"\xff{", 400, "not JSON"),
            (b"[]", 422, "The body"),
        ]:
            reply = await http.post("/runs/wait", content=body)
            assert (reply.status_code, said in reply.text) == (status, True), reply.text
        for note in [
            '{"$": "object", "type": "wave:Error", "v": {}}',
            '{"lc": 1, "type": "constructor", "id": ["wave", "Error"], "kwargs": {}}',
            "[" * 62 + "]" * 62,
            str(2**70),
            '"\\ud800 \\u2028"',
        ]:
            reply = await http.post("/runs/wait", content=run(note))
            assert reply.json()["note"] == httpx.Response(200, content=note).json()
    assert "wave" not in sys.modules


@in_a_loop
async def test_a_client_that_does_not_read_holds_up_no_run(log):
    app, sent = create_app(GRAPHS, log), []
    async with app.state.runs as runs:
        await runs.describe("t", {})
        run = await runs.start({"messages": ["word " * 50]}, {"thread_id": "t"}, graph="chat")

        async def stall(message):
            sent.append(message)
            if "body" in message:
                await asyncio.Future()

        path, headers = f"/threads/t/runs/{run.id}/stream", [(b"host", b"localhost")]
        scope = {"type": "http", "method": "GET", "path": path, "headers": headers}
        reading = asyncio.create_task(app(scope | {"query_string": b""}, asyncio.Future, stall))
        assert (await run.join()).status == "done"
        while len(sent) < 2:
            await asyncio.sleep(0.01)
        assert not reading.done()
        reading.cancel()
