import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict

import pytest

from eventpregel import Command, EventLog, RetryPolicy, effect, send_traces
from eventpregel.log.eventlog import repository_of
from eventpregel.tracing.following import Follower
from eventpregel.tracing.spans import Selection
from tests.cli.support import cli, data, error
from tests.replay.shop import THREAD, line, offset_of, recorded, shop

RUN = "invoke_workflow graph"


class State(TypedDict, total=False):
    a: Any


def copy_rows(source, target, start=0, stop=None):
    database = repository_of(target).database
    with database.transaction() as execute:
        database.append(execute, list(repository_of(source).database.read("t", start, stop)))


def test_each_run_is_a_trace_of_its_nodes_and_calls_at_their_own_times(receiver):
    log = recorded()
    assert send_traces(log, endpoint=receiver.url) == 8
    assert receiver.paths() == [
        f"{RUN} > price > execute_tool quote",
        f"{RUN} > price",
        f"{RUN} > approve",
        RUN,
        f"{RUN} > approve",
        f"{RUN} > pay > execute_tool charge",
        f"{RUN} > pay",
        RUN,
    ]
    assert len({span.raw.trace_id for span in receiver.spans}) == 2
    assert [run.about["eventpregel.status"] for run in receiver.named(RUN)] == ["paused", "done"]
    (charge,) = receiver.named("execute_tool charge")
    started = next(log.events("t", start=charge.about["eventpregel.offset"]))
    assert (started.kind, charge.about["gen_ai.conversation.id"]) == ("effect_started", "t")
    when = datetime.fromisoformat(started.at).timestamp()
    assert charge.raw.start_time_unix_nano / 1e9 == pytest.approx(when, abs=1e-5)

    send_traces(log, endpoint=receiver.url)
    assert receiver.bodies[0] == receiver.bodies[1]


def test_content_is_sent_only_if_asked_for(receiver):
    @effect
    def fail(text):
        raise ValueError("secret error")

    app = shop(
        [],
        EventLog(),
        pay=lambda *_: lambda s: fail("secret argument"),
        route=lambda *_: lambda s: "pay",
    )
    config = THREAD | {"metadata": {"actor": "secret actor"}}
    app.invoke({"item": "secret input"}, config)
    with pytest.raises(ValueError, match="secret"):
        app.invoke(Command(resume="secret answer"), config)
    send_traces(app.checkpointer, endpoint=receiver.url)
    assert b"secret" not in receiver.bodies[0]
    failed = [span for span in receiver.spans if span.raw.status.code == 2]
    assert [span.name for span in failed] == ["execute_tool fail", "pay", RUN]
    assert {span.about["error.type"] for span in failed} == {"ValueError"}

    send_traces(app.checkpointer, endpoint=receiver.url, content=True)
    for what in "input", "answer", "actor", "argument", "error":
        assert f"secret {what}".encode() in receiver.bodies[1]
    arguments = receiver.named("execute_tool fail")[1].about["gen_ai.tool.call.arguments"]
    assert json.loads(arguments) == {"text": "secret argument"}


def test_retries_and_subgraphs(receiver):
    tries = iter([0, 1])
    retry = {"retry_policy": RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)}
    inner = line(State, flaky=(lambda s: {"a": 1 / next(tries)}, retry))
    app = line(State, EventLog(), outer=effect(name="delegate")(lambda s: inner.invoke(s)))
    app.invoke({}, THREAD)
    send_traces(app.checkpointer, endpoint=receiver.url)
    assert receiver.paths()[:2] == [f"{RUN} > outer > execute_tool delegate > {RUN} > flaky"] * 2
    first, second = receiver.named("flaky")
    assert (first.about["error.type"], second.about["eventpregel.attempt"]) == (
        "ZeroDivisionError",
        2,
    )


def test_a_run_that_died_ends_at_its_last_event(receiver):
    log, cut = recorded(), EventLog()
    copy_rows(log, cut, stop=offset_of(log, "effect_started", "price"))
    lease = repository_of(cut).database.lock("t")
    assert send_traces(cut, endpoint=receiver.url) == 0  # It is still running.
    lease.release()
    assert send_traces(cut, endpoint=receiver.url) == 3
    assert {span.about["eventpregel.status"] for span in receiver.spans} == {"crashed"}
    shop([], cut).invoke(None, THREAD)
    send_traces(cut, endpoint=receiver.url)
    assert [span.raw for span in receiver.spans[3:6]] == [span.raw for span in receiver.spans[:3]]


def test_which_runs_are_sent(receiver):
    log = recorded()
    second = [e for e in log.events("t") if e.kind == "run_started"][1]
    for name in "live", "experiment":
        log.fork("t", second.offset - 1, into=name, live=name == "live")
        shop([], log).invoke(Command(resume="no"), {"configurable": {"thread_id": name}})

    def runs(*threads, **options):
        receiver.spans.clear()
        send_traces(log, threads, endpoint=receiver.url, **options)
        return [span.about["gen_ai.conversation.id"] for span in receiver.named(RUN)]

    assert runs() == ["live", "t", "t"]
    assert runs("experiment", experiments=True) == ["experiment"]
    time = datetime.fromisoformat(second.at).replace(tzinfo=None)
    assert runs(since=time) == ["live", "t"]
    assert runs(since=time, until=time) == ["t"]


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[1].glob("golden/v[0-9]/*.jsonl")),
    ids=lambda path: path.stem,
)
def test_every_kind_of_thread_gives_whole_traces(receiver, path):
    log = EventLog()
    log.load(path)
    assert send_traces(log, endpoint=receiver.url, content=True, experiments=True)
    assert receiver.paths()


@pytest.mark.parametrize("forgets", [False, True])
def test_following_event_by_event_gives_the_same_spans(forgets):
    def seen(follower):
        spans = follower.new_spans(None, is_last=False)
        return [(s.id, s.parent and s.parent.id, s.start, s.end, s.attributes) for s in spans]

    whole, growing, found = recorded(), EventLog(), []
    with closing(Follower(repository_of(growing), Selection(), ())) as follower:
        for event in whole.events("t"):
            copy_rows(whole, growing, event.offset, event.offset)
            found += seen(follower)
            if forgets:
                follower._builders.clear()
        assert seen(follower) == []
        growing.delete_thread("t")
        shop([], growing).invoke({"item": "tea"}, THREAD)
        assert len(seen(follower)) == 4
    with closing(Follower(repository_of(whole), Selection(), ())) as follower:
        assert found == seen(follower)
        assert len(found) == 8


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_following_sends_a_span_while_its_run_goes_on(receiver, database, request, tmp_path):
    where = tmp_path / "a.db" if database == "sqlite" else request.getfixturevalue("postgres_url")
    stop = threading.Event()
    with EventLog(where, fsync=False) as log, EventLog(where, readonly=True) as reader:
        app = line(State, log, first=lambda s: None, second=lambda s: receiver.wait_for("first"))
        with ThreadPoolExecutor() as pool:
            sent = pool.submit(send_traces, reader, endpoint=receiver.url, follow=stop)
            try:
                app.invoke({}, THREAD)
            finally:
                stop.set()
            assert sent.result() == 3
    assert receiver.paths() == [f"{RUN} > first", f"{RUN} > second", RUN]


def test_the_command(receiver, tmp_path):
    export, to = tmp_path / "t.jsonl", ("--endpoint", receiver.url)
    recorded().export("t", export)
    assert data("trace", export, *to, "--since", "1h") == {"spans": 8}
    assert "Sent 0 spans" in cli("trace", export, *to, "--until", "1h").stdout
    assert "no thread 'u'" in error("trace", export, "u", *to)
    assert "HTTP URL" in error("trace", export, "--endpoint", receiver.url.removeprefix("http://"))
    assert "live log" in error("trace", export, *to, "--follow")
    receiver.status = 401
    assert "did not take" in error("trace", export, *to, code=1)


def test_large_content_goes_in_several_requests(receiver):
    app = line(State, EventLog(), n=lambda s: {"a": "x" * 300_000})
    for _ in range(4):
        app.invoke({}, THREAD)
    assert send_traces(app.checkpointer, endpoint=receiver.url, content=True) == 8
    assert max(map(len, receiver.bodies)) < 700_000
