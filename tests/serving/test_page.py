"""What the page at `/` is told, and by whom it may be asked. tests/viewer has it in a browser."""

# isort: off
from tests.serving import servers  # noqa: F401

import json
import threading
from importlib import import_module

import pytest

from eventpregel import START, Command, EventLog, StateGraph, create_app, interrupt

from eventpregel.server.app import create_viewer
from eventpregel.server.page import lists, state
from tests.cli.support import cli, error
from tests.serving.support import State, ask, begin, chain, in_a_loop, on
from tests.serving.test_access import TOKENS, by, calling
from tests.support import database_of

APPROVAL = chain(begin, ask)


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(state, "PATIENCE", 60)


async def page(http, path, who="approver", code=200, **body):
    reply = await http.post(f"/page/{path}", json=body, **by(who))
    assert reply.status_code == code, reply.text
    return reply.json()


async def asked(http, thread, who="ada", assistant="agent", **more):
    """Starts a thread, and returns the id of its question."""
    body = {"assistant_id": assistant, "input": {"note": f"of {who}"}, "if_not_exists": "create"}
    reply = await http.post(f"/threads/{thread}/runs/wait", json=body | more, **by(who))
    return reply.json()["__interrupt__"][0]["id"]


async def answered(app, http, thread, question, answer):
    run = (await page(http, "answer", thread=thread, id=question, answer=answer))["run"]
    return await (await app.state.runs.get(thread, run)).join()


def ids(found):
    return [row["id"] for row in found["rows"]]


@in_a_loop
async def test_the_page_holds_no_data_and_all_else_needs_a_caller(log):
    app = create_app(APPROVAL, log, auth=TOKENS)
    async with calling(app) as http:
        await asked(http, "order-77")
        html = await http.get("/")
        assert "order-77" not in html.text
        assert html.headers["content-security-policy"] == "frame-ancestors 'none'"
        assert (await http.get("/", headers={"Host": "other.example"})).status_code == 403
        paths = [route.path for route in app.routes if route.path.startswith("/page/")]
        assert len(paths) == 6
        foreign = by("ada")["headers"] | {"Origin": "http://other.example"}
        for path in paths:
            assert (await http.post(path)).status_code == 401
            assert (await http.post(path, headers=foreign)).status_code == 403


@in_a_loop
async def test_a_caller_learns_nothing_of_threads_outside_their_scope(log):
    app = create_app(APPROVAL, log, auth=TOKENS)
    async with calling(app) as http:

        async def all_that_ada_sees():
            queries = [{}, {"q": "bob"}, {"q": "secret"}, {"q": "begin"}, {"sort": "tokens"}]
            found = [await page(http, "overview", "ada", **query) for query in queries]
            found += [await page(http, "inbox", "ada", q=q) for q in ("", "secret")]
            thread = await page(http, "thread", "ada", thread="mine")
            found += [thread["threads"], thread["events"], thread["texts"]]
            for path, body in ("thread", {}), ("question", {"id": mine}), ("answer", {"id": mine}):
                found.append(await page(http, path, "ada", 404, thread="secret", **body))
            return found

        mine = await asked(http, "mine")
        before = await all_that_ada_sees()
        await asked(http, "secret", "bob")
        log.fork("mine", into="secret-experiment")
        assert await all_that_ada_sees() == before
        assert ids(before[0]) == ids(before[3]) == ["mine"]
        assert (await page(http, "overview"))["total"] == 3
        assert len((await page(http, "thread", thread="mine"))["threads"]) == 2

        log.fork("secret", into="given", live=True)
        await app.state.runs.describe("given", {"owner": "ada"})
        told = [await page(http, path, "ada") for path in ("overview", "inbox")]
        told.append(await page(http, "thread", "ada", 403, thread="given"))
        assert ids(told[0]) == ["given", "mine"]
        assert "secret" not in json.dumps(told)
        assert ids(await page(http, "overview", "ada", q="secret")) == []

        # Nor from a document that another caller has loaded.
        theirs = await page(http, "thread", thread="given")
        await page(http, "thread", "ada", 403, thread="given", edition=theirs["edition"])


@in_a_loop
async def test_an_answer_is_the_callers_and_only_the_first_counts(log):
    app = create_app(APPROVAL, log, auth=TOKENS)
    async with calling(app) as http:
        question = await asked(http, "t")
        await page(http, "answer", "intern", 403, thread="t", id=question, answer=1)
        await page(http, "answer", code=422, thread="t", id="any", answer=1)
        await page(http, "answer", code=409, thread="t", id="0" * 32, answer=1)
        assert (await answered(app, http, "t", question, None)).value["trail"] == ["begin", None]
        await page(http, "answer", code=409, thread="t", id=question, answer=2)
        assert (await page(http, "inbox"))["total"] == 0
    [event] = [event for event in log.events("t") if event.kind == "interrupt_answered"]
    assert event.metadata["actor"] == "approver"


@in_a_loop
async def test_an_answer_goes_on_with_the_graph_and_settings_of_the_run_that_asked(log):
    def pay(state, config, runtime):
        interrupt("pay?")
        given = config["configurable"]
        return {"trail": [runtime.context, given["shop"], given["langgraph_auth_user_id"]]}

    outside = StateGraph(State).add_node(ask).add_edge(START, "ask").compile(log, name="outside")
    app = create_app({"first": APPROVAL, "second": chain(pay), "third": outside}, log, auth=TOKENS)
    async with calling(app) as http:
        how = {"context": {"currency": "EUR"}, "config": {"configurable": {"shop": "north"}}}
        result = await answered(app, http, "t", await asked(http, "t", "ada", "second", **how), 1)
        assert result.value["trail"] == [{"currency": "EUR"}, "north", "approver"]

        # The run that asked may be that of a copy's source, and need not be the last served one.
        question = await asked(http, "source", "ada", "second", **how)
        copy = (await http.post("/threads/source/copy", **by("ada"))).json()["thread_id"]
        assert (await answered(app, http, copy, question, 1)).value["trail"] == result.value[
            "trail"
        ]
        [later] = outside.invoke({}, on("t"))["__interrupt__"]
        assert (await answered(app, http, "t", later.id, "yes")).value["trail"][-1] == "yes"

        question = await asked(http, "keyed", "ada", "second", context={"api_key": "k" * 20})
        refusal = await page(http, "answer", code=409, thread="keyed", id=question, answer=1)
        assert "credential" in refusal["detail"]

        builder = StateGraph(State).add_node(ask).add_edge(START, "ask")
        [other] = builder.compile(log, name="payroll").invoke({}, on("other"))["__interrupt__"]
        refusal = await page(http, "answer", code=409, thread="other", id=other.id, answer=1)
        assert "'payroll'" in refusal["detail"]


@in_a_loop
async def test_a_lone_surrogate_is_found_or_refused_and_is_no_failure_of_the_server(log):
    async with calling(create_app(APPROVAL, log)) as http:

        async def post(path, **body):
            return await http.post(path, content=json.dumps(body))

        for at, metadata in enumerate([{"k": "a\udc80"}, {"k": ["\udc80"]}]):
            await post("/threads", thread_id=str(at), metadata=metadata)
            found = await post("/threads/search", metadata=metadata)
            assert [each["thread_id"] for each in found.json()] == [str(at)]
            assert (await post("/threads/count", metadata=metadata)).json() == 1
        assert (await post("/threads/search", metadata={"\udc80": 1})).json() == []
        for field in "q", "status":
            assert (await post("/page/overview", **{field: "\udc80"})).status_code == 422


@pytest.mark.filterwarnings("ignore:The result is incomplete")
@in_a_loop
async def test_a_damaged_thread_hides_no_other(log, tmp_path):
    for name in "ab":
        APPROVAL.copy({"checkpointer": log}).invoke({}, on(name))
    with database_of(log).transaction() as execute:
        execute("DROP TRIGGER events_no_update")
        execute("DELETE FROM snapshots")
        execute("UPDATE events SET payload = '{' WHERE thread = 'a' AND offset = 4")
    with EventLog(tmp_path / "log.db") as anew:
        async with calling(create_app(APPROVAL, anew)) as http:
            found = (await http.post("/threads/search")).json()
            assert {t["thread_id"]: t["status"] for t in found} == {
                "a": "error",
                "b": "interrupted",
            }
            assert [row["thread"] for row in (await page(http, "inbox"))["rows"]] == ["b"]


@in_a_loop
async def test_lists_come_a_page_at_a_time(log, monkeypatch):
    monkeypatch.setattr(lists, "ROWS", 2)
    graph = APPROVAL.copy({"checkpointer": log})
    for name in "abcde":
        graph.invoke({"note": f"100% of {name}{name}"}, on(f"t/{name}"))
    graph.invoke(Command(resume=1), on("t/b"))
    async with calling(create_app(APPROVAL, log)) as http:
        first = await page(http, "overview")
        assert (ids(first), first["total"]) == (["t/b", "t/e"], 5)
        assert first["counts"] == [["done", 1], ["paused", 4]]
        assert ids(await page(http, "overview", sort="-name", start=4)) == ["t/a"]
        assert ids(await page(http, "overview", sort="status", status="done")) == ["t/b"]
        assert ids(await page(http, "overview", q="T/D")) == ["t/d"]
        assert ids(await page(http, "overview", q="' OR \"%")) == []
        [found] = (await page(http, "overview", q="of cc"))["rows"]
        assert [*log.events("t/c")][found["first"]].kind == "run_started"
        inbox = await page(http, "inbox", start=2)
        assert ([row["thread"] for row in inbox["rows"]], inbox["total"]) == (["t/d", "t/e"], 4)


@pytest.mark.filterwarnings("ignore:.*PostgreSQL keeps")
@in_a_loop
async def test_following_sends_only_what_is_new(two_logs):
    log, served = two_logs
    graph = APPROVAL.copy({"checkpointer": log})
    graph.invoke({}, on("t"))
    async with calling(create_app(APPROVAL, served)) as http:

        def after(had):
            return {
                "thread": "t",
                "stamp": had["threads"][0]["stamp"],
                "edition": had["edition"],
                "events": had["threads"][0]["count"],
                "values": len(had["texts"]),
            }

        first = await page(http, "thread", thread="t")
        assert await page(http, "thread", **after(first)) is None
        graph.invoke(Command(resume=1), on("t"))
        news = await page(http, "thread", **after(first))
        hashes = [event["hash"] for event in first["events"] + news["events"]]
        assert hashes == [event.hash for event in log.events("t")]

        # A thread of the same name has nothing in common with one that was erased.
        log.delete_thread("t")
        await page(http, "thread", code=404, **after(news))
        graph.invoke({"note": "anew"}, on("t"))
        again = await page(http, "thread", **after(news))
        assert again["edition"] != news["edition"]
        assert [each["hash"] for each in again["events"]] == [e.hash for e in log.events("t")]


@in_a_loop
async def test_the_page_opens_while_the_tables_are_built(log, monkeypatch):
    APPROVAL.copy({"checkpointer": log}).invoke({}, on("t"))
    reading = import_module("eventpregel.query.reading")
    go, catch_up = threading.Event(), reading.catch_up
    monkeypatch.setattr(reading, "catch_up", lambda *a, **k: (go.wait(60), catch_up(*a, **k)))
    monkeypatch.setattr(state, "PATIENCE", 0)
    async with calling(create_app(APPROVAL, log, auth=TOKENS)) as http:
        assert await page(http, "overview") == {"building": True, "read": 0}
        assert await page(http, "inbox", "ada") == {"building": True, "read": None}
        assert (await page(http, "thread", thread="t"))["threads"][0]["status"] == "paused"
        go.set()
        monkeypatch.setattr(state, "PATIENCE", 60)
        assert ids(await page(http, "overview")) == ["t"]


@in_a_loop
async def test_only_the_logs_owner_sees_errors_whole(log, monkeypatch):
    def fail(state):
        raise ValueError("bad key sk-0123456789abcdef")

    with pytest.raises(ValueError, match="bad key"):
        chain(fail).copy({"checkpointer": log}).invoke({}, on("t"))
    monkeypatch.setenv("SHOP_API_KEY", "sk-0123456789abcdef")
    for app, is_whole in (
        (create_app(APPROVAL, log), False),
        (create_viewer(log, "log", None), True),
    ):
        async with calling(app) as http:
            for told in await page(http, "overview"), await page(http, "thread", thread="t"):
                assert "bad key" in json.dumps(told)
                assert ("sk-0123" in json.dumps(told)) is is_whole
            assert ("attributes" in json.dumps(told)) is is_whole


def test_view_live_serves_the_page_alone_and_changes_nothing(log, tmp_path, monkeypatch):
    [question] = APPROVAL.copy({"checkpointer": log}).invoke({}, on("a b"))["__interrupt__"]
    path, before, opened = tmp_path / "log.db", [*log.events("a b")], threading.Event()

    @in_a_loop
    async def listen(app, host, port, announce):
        assert host == "127.0.0.1"
        announce(f"http://{host}:{port}")
        async with calling(app) as http:
            assert (await page(http, "about"))["answers"] is False
            assert ids(await page(http, "inbox")) == [question.id]
            await page(http, "answer", code=404, thread="a b", id=question.id, answer=1)
            assert (await http.post("/threads")).status_code == 404

    monkeypatch.setattr("eventpregel.server.listening.listen", listen)
    monkeypatch.setattr("webbrowser.open", lambda _: opened.set())
    said = cli("view", path, "a b", "--live", "--port", 81)
    assert "http://127.0.0.1:81/#thread=a+b" in said.stdout
    assert opened.wait(10)
    assert [*log.events("a b")] == before
    assert "no option but --port" in error("view", path, "--live", "-o", "page.html", code=2)
    assert "nope" in error("view", path, "nope", "--live")
