"""LangGraph's Python SDK, unmodified, against a real server."""

# isort: off
from tests.serving.servers import client_of, serving

import httpx
import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

from eventpregel import EventLog, create_app
from tests.serving.served import GRAPHS

HI = {"messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    with EventLog(tmp_path_factory.mktemp("served") / "log.db", fsync=False) as log:
        yield log


@pytest.fixture(scope="module")
def client(log):
    with serving(create_app(GRAPHS, log, grace=0)) as url, client_of(url) as client:
        yield client


@pytest.fixture
def thread(client):
    return client.threads.create()["thread_id"]


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def until_waiting(stream):
    parts = []
    while not parts or parts[-1].event != "custom":
        parts.append(next(stream))
    return parts


def test_assistants(client):
    assert client.http.get("/ok") == {"ok": True}
    assert client.http.get("/info")["flags"]["strict_resume"]
    assert [each["assistant_id"] for each in client.assistants.search()] == sorted(GRAPHS)
    page = client.assistants.search(limit=2, select=["name"], response_format="object")
    assert page == {"assistants": [{"name": "approval"}, {"name": "chat"}], "next": "2"}
    assert client.assistants.search(graph_id="chat") == [client.assistants.get("chat")]
    schemas = client.assistants.get_schemas("echo")
    assert [*schemas["state_schema"]["properties"]] == ["trail", "note"]
    assert [*schemas["context_schema"]["properties"]] == ["tone"]
    assert "messages" in client.assistants.get_schemas("chat")["input_schema"]["properties"]
    nodes = client.assistants.get_graph("nested", xray=True)["nodes"]
    assert {"in:begin", "in:ask"} < {node["id"] for node in nodes}
    with pytest.raises(NotFoundError, match="Did you mean 'chat'"):
        client.assistants.get("caht")


def test_a_thread_is_made_described_copied_and_deleted(client, log):
    made = client.threads.create(thread_id="made 名", metadata={"topic": "tax"})
    assert (made["status"], made["values"]) == ("idle", None)
    assert client.threads.get_state("made 名")["values"] == {}
    assert client.threads.get_history("made 名") == []
    with pytest.raises(ConflictError):
        client.threads.create(thread_id="made 名")
    assert client.threads.create(thread_id="made 名", if_exists="do_nothing") == made
    client.runs.wait("made 名", "approval", input={})
    metadata = client.threads.update("made 名", metadata={"year": 2024})["metadata"]
    assert metadata == {"topic": "tax", "year": 2024} | dict.fromkeys(
        ("graph_id", "assistant_id"), "approval"
    )
    copy = client.threads.copy("made 名")
    assert (copy["metadata"], copy["status"]) == (metadata, "interrupted")
    answered = client.runs.wait(copy["thread_id"], "approval", command={"resume": "yes"})
    assert answered == {"trail": ["begin", "yes"]}
    assert not next(log.events(copy["thread_id"])).experiment
    with pytest.raises(ConflictError, match="Copies"):
        client.threads.delete("made 名")
    for name in copy["thread_id"], "made 名":
        client.threads.delete(name)
        with pytest.raises(NotFoundError):
            client.threads.get(name)
    assert {event.actor for event in log.deletions()} == {"local"}


def test_threads_are_found_by_metadata_and_status(client, log, gate):
    def found(**how):
        threads = client.threads.search(metadata={"set": "s", **how.pop("metadata", {})}, **how)
        return [each["thread_id"] for each in threads]

    for name, more in {
        "idle": {"n": 1},
        "interrupted": {"n": "1"},
        "error": {},
        "busy": {},
    }.items():
        client.threads.create(thread_id=name, metadata={"set": "s", "a'\".b": [name], **more})
    client.runs.wait("interrupted", "approval", input={})
    client.runs.wait("error", "failing", input={}, raise_error=False)
    run = client.runs.create("busy", "slow", input={"note": str(gate)})
    assert found() == ["busy", "error", "interrupted", "idle"]
    assert found(sort_by="thread_id", sort_order="asc", offset=1, limit=2) == ["error", "idle"]
    for name in found():
        assert found(status=name) == found(ids=[name]) == [name]
        assert found(metadata={"a'\".b": [name]}) == [name]
        assert client.threads.get(name)["status"] == name
    assert found(metadata={"n": 1}) == ["idle"]
    assert found(metadata={"graph_id": "failing"}) == ["error"]
    gate.touch()
    client.runs.join("busy", run["run_id"])
    client.threads.delete("idle")
    assert (found(status="idle"), client.threads.count(metadata={"set": "s"})) == (["busy"], 3)
    GRAPHS["approval"].copy({"checkpointer": log}).invoke({}, {"thread_id": "with no server"})
    [outside] = client.threads.search(ids=["with no server"], status="interrupted")
    assert outside["values"] == {"trail": ["begin"]}


def test_a_chat_streams_in_every_mode(client, thread):
    modes = ["values", "updates", "messages-tuple", "messages", "custom", "tasks", "checkpoints"]
    created, by_name = [], {}
    how = {"stream_mode": [*modes, "debug", "events", "tools"], "on_run_created": created.append}
    for part in client.runs.stream(thread, "chat", input=HI, **how):
        by_name.setdefault(part.event, []).append(part.data)
    assert "hunter2" not in repr(by_name)
    assert by_name["metadata"][0]["run_id"] == created[0]["run_id"]
    said = [(m["type"], m["content"]) for m in by_name["values"][-1]["messages"]]
    assert said == [("human", "hi"), ("ai", "you said hi")]
    assert "".join(piece["content"] for piece, _ in by_name["messages"]) == "you said hi"
    assert {about["langgraph_node"] for _, about in by_name["messages"]} == {"reply"}
    assert [m["content"] for [m] in by_name["messages/partial"]][:3] == ["you", "you ", "you said"]
    assert [*by_name["messages/metadata"][0]] == [by_name["values"][-1]["messages"][1]["id"]]
    assert (by_name["custom"], [*by_name["updates"][0]]) == ([{"thinking": True}], ["reply"])
    assert [task["name"] for task in by_name["tasks"]] == ["reply", "reply"]
    assert len(by_name["debug"]) == len(by_name["tasks"]) + len(by_name["checkpoints"])
    assert [by_name["events"][at]["kind"] for at in (0, -1)] == ["run_started", "run_ended"]


def test_a_question_in_a_subgraph_is_streamed_shown_and_answered_once(client, thread, log):
    how = {"stream_mode": "updates", "stream_subgraphs": True, "version": "v2"}
    _, inner, *_, last = client.runs.stream(thread, "nested", input={}, **how)
    assert (inner["ns"][0][:3], inner["data"]) == ("in:", {"begin": {"trail": ["begin"]}})
    [question] = last["data"]["__interrupt__"]
    assert question == {"id": question["id"], "value": "pay?"}
    state = client.threads.get_state(thread, subgraphs=True)
    assert (state["interrupts"], state["tasks"][0]["state"]["next"]) == ([question], ["ask"])
    inside = client.threads.get_state(thread)["tasks"][0]["checkpoint"]
    assert client.threads.get_state(thread, inside)["values"] == {"trail": ["begin"]}
    assert [*client.threads.get(thread)["interrupts"].values()] == [[question]]
    answer = {"command": {"resume": {question["id"]: False}}, "metadata": {"actor": "the boss"}}
    assert client.runs.wait(thread, "nested", **answer) == {"trail": ["begin", False]}
    assert [e.actor for e in log.events(thread) if e.kind == "interrupt_answered"] == ["local"]
    with pytest.raises(ConflictError, match="no open question"):
        client.runs.create(thread, "nested", **answer)


def test_the_tools_of_an_adopted_agent_wait_for_a_decision(log):
    middleware = pytest.importorskip("langchain.agents.middleware")
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    class Scripted(GenericFakeChatModel):
        disable_streaming: bool = True

        def bind_tools(self, tools, **options):
            return self

    replies = [
        AIMessage("", tool_calls=[{"name": "refund", "args": {"amount": 40}, "id": "1"}]),
        "done",
    ]

    def refund(amount: int) -> str:
        """Pay a customer back."""
        return f"paid {amount}"

    agent = create_agent(
        Scripted(messages=iter(replies)),
        [refund],
        middleware=[middleware.HumanInTheLoopMiddleware({"refund": True})],
    )
    with serving(create_app(agent, log)) as url, client_of(url) as client:
        thread = client.threads.create()["thread_id"]
        [question] = client.runs.wait(thread, "agent", input=HI)["__interrupt__"]
        assert question["value"]["action_requests"][0]["args"] == {"amount": 40}
        command = {"resume": {"decisions": [{"type": "approve"}]}}
        how = {"command": command, "stream_mode": ["tools", "messages-tuple"]}
        _, *parts = client.runs.stream(thread, "agent", **how)
    tools = [part.data["event"] for part in parts if part.event == "tools"]
    assert tools == ["tool-started", "tool-finished"]
    said = "".join(part.data[0]["content"] for part in parts if part.event == "messages")
    assert said == "paid 40done"


def test_history_an_edit_and_regenerating_from_a_checkpoint(client, thread):
    first = client.runs.wait(thread, "chat", input=HI)
    history = client.threads.get_history(thread)
    assert [each["next"] for each in history] == [[], ["reply"], ["__start__"]]
    assert history[0]["parent_checkpoint"] == history[1]["checkpoint"]
    assert client.threads.get_history(thread, before=history[1]["checkpoint"]) == history[2:]
    assert client.threads.get_history(thread, metadata={"step": 0}, limit=1) == history[1:2]
    old = history[1]["checkpoint"]
    assert client.threads.get_state(thread, checkpoint_id=old["checkpoint_id"]) == history[1]
    again = client.runs.wait(thread, "chat", checkpoint=old)["messages"]
    assert [m["content"] for m in again] == ["hi", "you said hi"]
    assert again[1]["id"] != first["messages"][1]["id"]
    edit = {"messages": [{**again[0], "content": "bye"}]}
    edited = client.threads.update_state(thread, edit, checkpoint=old)["checkpoint"]
    result = client.runs.wait(thread, "chat", checkpoint_id=edited["checkpoint_id"])
    assert [m["content"] for m in result["messages"]] == ["bye", "you said bye"]


def test_breakpoints_commands_and_supersteps(client):
    steps = [{"updates": [{"values": {"trail": ["given"]}, "as_node": "begin"}]}]
    thread = client.threads.create(graph_id="approval", supersteps=steps)["thread_id"]
    assert client.threads.get_state(thread, select=["next"]) == {"next": ["ask"]}
    command = {"update": [["trail", ["updated"]]], "goto": {"node": "begin", "input": {}}}
    result = client.runs.wait(thread, "approval", command=command)
    assert result["trail"] == ["given", "updated", "begin"]
    assert client.runs.wait(thread, "approval", input={}, interrupt_before=["ask"]).keys() == {
        "trail"
    }


def test_a_run_outlives_its_stream_and_is_joined_where_that_broke_off(client, thread, gate):
    modes = ["updates", "custom"]
    stream = client.runs.stream(thread, "slow", input={"note": str(gate)}, stream_mode=modes)
    first, paid, waiting = until_waiting(stream)
    stream.close()
    run_id = first.data["run_id"]
    assert client.runs.get(thread, run_id)["status"] == "running"
    gate.touch()
    rest = list(client.runs.join_stream(thread, run_id, last_event_id=waiting.id))
    assert [[*part.data] for part in (paid, *rest)] == [["payment"], ["wait"], ["begin"]]
    assert client.runs.join(thread, run_id)["trail"] == ["paid", "waited", "begin"]
    [run] = client.runs.list(thread, status="success")
    assert run == client.runs.get(thread, run_id)
    assert client.runs.list(thread, status="running") == []


def test_a_closed_stream_cancels_its_run_if_it_asked_for_that(client, thread, gate):
    how = {"stream_mode": "custom", "on_disconnect": "cancel"}
    stream = client.runs.stream(thread, "slow", input={"note": str(gate)}, **how)
    run_id = until_waiting(stream)[0].data["run_id"]
    stream.close()
    assert client.runs.join(thread, run_id)["trail"] == ["paid"]
    assert client.runs.get(thread, run_id)["status"] == "interrupted"


def test_strategies_for_a_second_message_and_cancelling(client, thread, gate):
    def send(strategy):
        how = {"input": {"note": str(gate)}, "multitask_strategy": strategy}
        return client.runs.create(thread, "slow", **how)["run_id"]

    send("reject")
    with pytest.raises(ConflictError, match="busy"):
        send("reject")
    with pytest.raises(ConflictError, match="unfinished run"):
        client.threads.update_state(thread, {})
    with pytest.raises(ConflictError, match="unfinished run"):
        client.threads.copy(thread)
    queued = send("enqueue")
    [pending] = client.runs.list(thread, limit=1, select=["run_id", "status", "kwargs"])
    assert (pending["status"], pending["kwargs"]["input"]) == ("pending", {"note": str(gate)})
    client.runs.cancel(thread, queued, wait=True)
    last = send("interrupt")
    gate.touch()
    client.runs.join(thread, last)
    assert [run["status"] for run in client.runs.list(thread)] == ["success", *["interrupted"] * 2]


def test_a_run_needs_no_thread_and_one_key_starts_one(client):
    how = {"input": HI, "headers": {"Idempotency-Key": "order 7"}}
    run = client.runs.create(None, "chat", **how)
    assert client.runs.wait(None, "chat", **how) == client.runs.join(
        run["thread_id"], run["run_id"]
    )
    assert len(client.runs.list(run["thread_id"])) == 1
    assert list(client.runs.stream(None, "chat", input=HI))[-1].event == "values"
    with pytest.raises(NotFoundError):
        client.runs.create("not yet", "chat", input=HI)
    assert client.runs.wait("not yet", "chat", input=HI, if_not_exists="create")


def test_a_failure_reaches_the_client_without_its_secrets(client, thread, monkeypatch):
    monkeypatch.setenv("A_KEY", "sk-from-the-environment")
    message = "declined by postgresql://bank:[hidden]@db/x for [hidden]"
    modes = ["debug", "events", "tools"]
    parts = list(client.runs.stream(thread, "failing", input={}, stream_mode=modes))
    assert [
        part.data["message"] for part in parts if part.event == "tools" and "message" in part.data
    ] == [message]
    assert parts[-1][:2] == ("error", {"error": "ValueError", "message": message})
    state = client.threads.get_state(thread)
    assert state["tasks"][0]["error"] == f"ValueError: {message}"
    assert not any(secret in repr(parts) for secret in ("hunter2", "sk-from"))
    with pytest.raises(Exception, match="ValueError: declined"):
        client.runs.wait(thread, "failing", input={})


def test_the_store_is_the_one_that_nodes_use(client, thread):
    client.store.put_item(["users"], "ada", {"stars": 5})
    client.store.put_item(["users", "old"], "bob", {"stars": 1})
    how = {"context": {"tone": "dry"}, "config": {"configurable": {"user": "u1"}}}
    seen = client.runs.wait(thread, "echo", input={}, **how)["trail"]
    assert seen == [{"tone": "dry"}, "u1", "local", {"stars": 5}]
    [item] = client.store.search_items(["users"], filter={"stars": 5})["items"]
    assert item == client.store.get_item(["users"], "ada")
    assert client.store.list_namespaces(max_depth=2) == {
        "namespaces": [["users"], ["users", "old"]]
    }
    client.store.delete_item(["users"], "ada")
    assert client.store.get_item(["users"], "ada") is None


@pytest.mark.parametrize(
    ("how", "named"),
    [
        ({"multitask_strategy": "rollback"}, "rollback"),
        ({"webhook": "/hook"}, "webhook"),
        ({"after_seconds": 5}, "after_seconds"),
        ({"on_completion": "delete"}, "on_completion"),
        ({"stream_mode": ["values", "lifecycle"]}, "lifecycle"),
        ({"feedback_keys": ["score"]}, "feedback_keys"),
        ({"config": {"callbacks": ["os.system"]}}, "config.callbacks"),
        ({"config": {"configurable": {"langgraph_auth_user_id": "x"}}}, "langgraph_auth_user_id"),
        ({"interrupt_before": ["nowhere"]}, "nowhere"),
        ({"command": {"resume": 1}}, "not both"),
    ],
)
def test_what_a_run_cannot_have_is_refused_by_name(client, thread, how, named):
    with pytest.raises(UnprocessableEntityError, match=named):
        list(client.runs.stream(thread, "chat", input=HI, **how))
    assert client.runs.list(thread) == []


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda client: client.crons.search(), "POST /runs/crons/search"),
        (lambda client: client.assistants.create("chat"), "POST /assistants"),
        (lambda client: client.runs.delete("t", "r"), "DELETE /threads/t/runs/r"),
        (lambda client: client.runs.cancel("t", "r", action="rollback"), "rollback"),
        (lambda client: client.threads.create(ttl=5), "ttl"),
        (lambda client: client.threads.search(values={"a": 1}), "values"),
        (lambda client: client.store.search_items(["users"], query="kind"), "query"),
        (lambda client: client.store.put_item(["users"], "k", {}, ttl=5), "ttl"),
    ],
)
def test_so_is_anything_else(client, call, named):
    with pytest.raises(httpx.HTTPStatusError, match=named):
        call(client)
