"""The run handle: what is accepted, and that each accepted run is finished exactly once."""

import asyncio
import functools
import threading

import pytest

from eventpregel import (
    Command,
    DrainingError,
    EventLog,
    InvalidUpdateError,
    QueueFullError,
    RunRefusedError,
    Runs,
    UnknownInterruptError,
    UnknownOffsetError,
    UnknownRunError,
    UnknownThreadError,
    UnstorableValueError,
    effect,
    interrupt,
    status,
)
from eventpregel.log.encryption.keys import generate_key
from eventpregel.runs import accepting
from tests.serving.support import ALL, Gated, ask, chain, collect, in_a_loop, on
from tests.support import database_of


def copy_up_to(log, count):
    """A log with the first `count` events of `log`, as a kill at that moment would leave it."""
    rows = database_of(log).query("SELECT * FROM events ORDER BY rowid LIMIT ?", (count,))
    cut = EventLog()
    with database_of(cut).transaction() as execute:
        database_of(cut).append(execute, rows)
    return cut


@in_a_loop
async def test_a_run_is_in_the_log_before_start_returns_and_a_later_process_finishes_it(log):
    gated = Gated()
    gated.gate.set()
    async with Runs(gated.graph, log, concurrency=0) as runs:
        run = await runs.start({"trail": ["in"]}, on("t", actor="ada"))
        assert await run.status() == "pending"
    async with Runs(gated.graph, log) as runs:
        result = await (await runs.get("t", run.id)).join()
    assert (result.status, result.value) == ("done", {"trail": ["in", *ALL]})
    [start] = [event for event in log.events("t") if event.kind == "run_started"]
    assert start.metadata == {"actor": "ada", "run_id": run.id}
    assert log.threads() == ["t"]


@in_a_loop
async def test_killed_after_any_commit_each_accepted_run_is_made_once(log):
    paid = []

    @effect
    def pay(count):
        paid.append(count)

    def work(state):
        pay(len(state["trail"]))
        return {"trail": ["paid"]}

    async with Runs(chain(work), log, concurrency=0) as runs:
        ids = [(await runs.start({"trail": [word]}, on("t"))).id for word in "ab"]
    async with Runs(chain(work), log) as runs:
        await (await runs.get("t", ids[1])).join()
    kinds = [kind for (kind,) in database_of(log).query("SELECT kind FROM events ORDER BY rowid")]
    for count in range(2, len(kinds) + 1):
        paid.clear()
        with copy_up_to(log, count) as cut:
            async with Runs(chain(work), cut) as runs:
                results = [await (await runs.get("t", each)).join() for each in ids]
            assert [result.value["trail"] for result in results] == [
                ["a", "paid"],
                ["a", "paid", "b", "paid"],
            ]
            assert len(paid) == 2 - kinds[:count].count("effect_finished")


@in_a_loop
async def test_a_run_that_recover_finished_is_not_made_again(log):
    gated = Gated()
    gated.gate.set()
    async with Runs(gated.graph, log) as runs:
        run = await runs.start({}, on("t"))
        await run.join()
    with copy_up_to(log, 9) as cut:
        await asyncio.to_thread(gated.graph.copy({"checkpointer": cut}).recover)
        async with Runs(gated.graph, cut) as runs:
            assert (await (await runs.get("t", run.id)).join()).value == {"trail": ALL}


@in_a_loop
async def test_a_second_message_waits_is_refused_or_interrupts(log, monkeypatch):
    monkeypatch.setattr(accepting, "LONGEST_QUEUE", 2)
    gated = Gated()
    async with Runs(gated.graph, log) as runs:
        first = await runs.start({"trail": [1]}, on("t"))
        await gated.reached.wait()
        with pytest.raises(RunRefusedError, match="busy"):
            await runs.start({"trail": [0]}, on("t"), if_busy="reject")
        queued = await runs.start({"trail": [2]}, on("t"))
        with pytest.raises(QueueFullError, match="2 unfinished"):
            await runs.start({"trail": [0]}, on("t"))
        assert [await first.status(), await queued.status()] == ["running", "pending"]
        last = await runs.start({"trail": [3]}, on("t"), if_busy="interrupt")
        assert [(await run.join()).status for run in (first, queued)] == ["cancelled"] * 2
        gated.gate.set()
        assert (await last.join()).value == {"trail": [1, "first", 3, *ALL]}


@in_a_loop
async def test_a_run_waits_for_a_thread_that_invoke_holds(log):
    gated = Gated()
    async with Runs(gated.graph, log) as runs:
        direct = asyncio.create_task(runs.graphs["agent"].ainvoke({}, on("t")))
        await gated.reached.wait()
        with pytest.raises(RunRefusedError):
            await runs.start({}, on("t"), if_busy="reject")
        run = await runs.start({}, on("t"))
        gated.gate.set()
        await direct
        assert (await run.join()).value == {"trail": ALL * 2}


@in_a_loop
async def test_one_key_starts_one_run(two_logs):
    gated = Gated()
    gated.gate.set()
    async with Runs(gated.graph, two_logs[0]) as one, Runs(gated.graph, two_logs[1]) as other:
        starts = (runs.start({}, on("t"), idempotency_key="k") for runs in [one, other] * 4)
        handles = await asyncio.gather(*starts)
        assert len({handle.id for handle in handles}) == 1
        await asyncio.gather(*(handle.join() for handle in handles))
        assert gated.calls == ALL
        with pytest.raises(RunRefusedError, match="another request"):
            await one.start({"note": 1}, on("t"), idempotency_key="k")
        theirs = await one.start({}, on("t", actor="bob"), idempotency_key="k")
        assert theirs.id != handles[0].id


@in_a_loop
async def test_another_process_follows_and_cancels_a_run(two_logs):
    gated = Gated()
    async with Runs(gated.graph, two_logs[0]) as one, Runs({}, two_logs[1]) as other:
        here = await one.start({}, on("t"))
        there = await other.get("t", here.id)
        stream = there.follow("updates")
        assert (await anext(stream)).data == {"first": {"trail": ["first"]}}
        await gated.reached.wait()
        await there.cancel(actor="ops")
        assert await collect(stream) == []
        result = await there.join()
    assert (result.status, result.value) == ("cancelled", {"trail": ["first"]})
    assert status(two_logs[0], "t").status == "cancelled"


@in_a_loop
async def test_processes_share_the_work(two_logs):
    full, free = Gated(), Gated()
    free.gate.set()
    async with Runs(full.graph, two_logs[0], concurrency=1, grace=0) as one:
        await one.start({}, on("holds the only place"))
        await full.reached.wait()
        async with Runs(free.graph, two_logs[1]):
            assert (await (await one.start({}, on("t"))).join()).value == {"trail": ALL}
    assert (full.calls, free.calls) == (ALL[:2], ALL)


@pytest.mark.parametrize(("grace", "again"), [(30, []), (0, ["second"])])
@in_a_loop
async def test_draining_stops_at_a_barrier_and_the_next_process_goes_on(log, grace, again):
    gated = Gated()
    runs = Runs(gated.graph, log, grace=grace)
    run = await runs.start({}, on("t"))
    await gated.reached.wait()
    draining = asyncio.create_task(runs.drain())
    await asyncio.sleep(0)
    with pytest.raises(DrainingError):
        await runs.start({}, on("u"))
    if grace:
        gated.gate.set()
    await draining
    with pytest.raises(DrainingError):
        await run.join()
    assert gated.calls == ALL[:2]
    gated.gate.set()
    async with Runs(gated.graph, log) as runs:
        run = await runs.get("t", run.id)
        assert [next(iter(part.data)) for part in await collect(run.follow("updates"))] == ALL
    assert gated.calls == [*ALL[:2], *again, "third"]
    starts = [event for event in log.events("t") if event.kind == "run_started"]
    assert [event.metadata.get("recovered") for event in starts] == [None, True]


@in_a_loop
async def test_a_run_that_keeps_stopping_its_process_is_given_up(log, monkeypatch):
    monkeypatch.setattr("eventpregel.runs.worker.MOST_RESTARTS", 1)
    gated, run = Gated(), None
    for _ in range(2):
        gated.reached.clear()
        async with Runs(gated.graph, log, grace=0) as runs:
            run = run or await runs.start({}, on("t"))
            await gated.reached.wait()
    async with Runs(gated.graph, log) as runs:
        result = await (await runs.get("t", run.id)).join()
    assert "stopped 2 times" in str(result.error)


@in_a_loop
async def test_cancelling_the_run_of_a_dead_process_leaves_nothing_to_recover(log):
    gated = Gated()
    async with Runs(gated.graph, log, grace=0) as runs:
        run = await runs.start({}, on("t"))
        await gated.reached.wait()
    with copy_up_to(log, 9) as cut:
        async with Runs({}, cut) as runs:
            await (run := await runs.get("t", run.id)).cancel()
            assert (await run.join()).status == status(cut, "t").status == "cancelled"


@in_a_loop
async def test_a_stale_or_doubled_answer_is_refused(log):
    def twice(state):
        return {"trail": [interrupt("first?"), interrupt("second?")]}

    async with Runs(chain(twice, ask), log) as runs:
        [question] = (await (await runs.start({}, on("t"))).join()).interrupts
        at = runs.graphs["agent"].get_state(on("t")).config
    by_id, bare = Command(resume={question.id: "yes"}), Command(resume="yes")
    async with Runs(chain(twice, ask), log, concurrency=0) as runs:
        run = await runs.start(bare, at)
        for doubled in by_id, bare:
            with pytest.raises(UnknownInterruptError, match="already accepted"):
                await runs.start(doubled, on("t"))
    async with Runs(chain(twice, ask), log) as runs:
        [second] = (await (await runs.get("t", run.id)).join()).interrupts
        with pytest.raises(UnknownInterruptError, match="no open question"):
            await runs.start(by_id, on("t"))
        with pytest.raises(UnknownInterruptError, match="had an answer at this checkpoint"):
            await runs.start(bare, at)
        await (await runs.start(Command(resume={second.id: "no"}), at)).join()
        with pytest.raises(UnknownInterruptError, match="has left"):
            await runs.start(Command(resume="maybe"), at)
    assert log.state("t") == {"trail": ["yes", "no"]}


@in_a_loop
async def test_an_answer_that_goes_stale_in_the_queue_does_not_take_the_thread_back(log):
    async with Runs(chain(ask), log) as runs:
        await (await runs.start({}, on("t"))).join()
        at = runs.graphs["agent"].get_state(on("t")).config
    async with Runs(chain(ask), log, concurrency=0) as runs:
        await runs.start({"note": "never mind"}, on("t"))
        run = await runs.start(Command(resume="yes"), at)
    async with Runs(chain(ask), log) as runs:
        result = await (await runs.get("t", run.id)).join()
    assert isinstance(result.error, UnknownInterruptError)
    assert log.state("t") == {"trail": [], "note": "never mind"}


@in_a_loop
async def test_an_encrypted_log_shows_nothing_of_a_queue(tmp_path):
    pytest.importorskip("cryptography")
    with EventLog(tmp_path / "log.db", key=generate_key(), fsync=False) as log:
        async with Runs(chain(ask), log, log_context=True) as runs:
            await runs.describe("t", {"about": "private"})
            run = await runs.start({"note": "private"}, on("t"), context={"user": "private"})
            assert (await collect(run.follow()))[0].data["note"] == "private"
        assert "private" in log.query("SELECT metadata FROM queues")[0]["metadata"]
        assert not [file for file in tmp_path.iterdir() if b"private" in file.read_bytes()]


@in_a_loop
async def test_a_failure_is_the_runs_result_and_the_queue_goes_on(log):
    def fragile(state):
        return {"trail": [1 / state["note"]]}

    async with Runs(chain(fragile), log) as runs:
        handles = [await runs.start(given, on("t")) for given in (None, {"note": 0}, {"note": 1})]
        results = [await handle.join() for handle in handles]
        assert [type(result.error).__name__ for result in results] == [
            "EmptyInputError",
            "ZeroDivisionError",
            "NoneType",
        ]
        assert (await (await runs.start(None, on("t"))).join()) == results[2]


@pytest.mark.parametrize(
    ("given", "config", "how", "error"),
    [
        ({"note": threading.Lock()}, {}, {}, UnstorableValueError),
        ("text", {}, {}, InvalidUpdateError),
        ({}, {"checkpoint_id": "7"}, {}, UnknownOffsetError),
        ({}, {"recursion_limit": 0}, {}, ValueError),
        ({}, {"thread_id": "$runs/t"}, {}, ValueError),
        ({}, {}, {"stream_mode": "valeus"}, ValueError),
        ({}, {}, {"interrupt_before": ["nowhere"]}, ValueError),
        ({}, {}, {"if_busy": "rollback"}, ValueError),
        ({}, {}, {"graph": "other"}, ValueError),
    ],
)
@in_a_loop
async def test_a_bad_request_is_refused_and_logs_nothing(log, given, config, how, error):
    runs = Runs(chain(ask), log)
    with pytest.raises(error):
        await runs.start(given, {"thread_id": "t", **config}, **how)
    assert database_of(log).query("SELECT * FROM events") == []


@in_a_loop
async def test_a_credential_reaches_the_run_and_never_the_log(two_logs):
    def use(state, config):
        return {"trail": [len(config["configurable"]["api_key"]), config["configurable"]["user"]]}

    config, gated = {"thread_id": "t", "api_key": "sk-0123456789", "user": "ada"}, Gated()
    graphs = {"use": chain(use), "gated": gated.graph}
    async with Runs(graphs, two_logs[0], grace=0) as one, Runs(graphs, two_logs[1]) as other:
        await other.start({}, on("t"), graph="gated")
        run = await one.start({}, config, graph="use")
        gated.gate.set()
        assert (await run.join()).value == {"trail": [*ALL, 13, "ada"]}
        gated.gate.clear()
        await other.start({}, on("t"), graph="gated")
        lost = await one.start({}, config, graph="use")
        held = [lease for _, lease in one._worker._kept.values()]  # So that none is collected.
        await one.drain()
        assert held
        assert not database_of(two_logs[1]).is_locked(f"$keeper/{lost.id}")
        gated.gate.set()
        assert "only process that had it" in str(
            (await (await other.get("t", lost.id)).join()).error
        )
    assert "sk-0123" not in str(database_of(two_logs[0]).query("SELECT * FROM events"))


def use_context(state, runtime, config):
    return {"trail": [len(str(runtime.context)), config["configurable"].get("user")]}


@in_a_loop
async def test_context_and_configurable_stay_out_of_the_log_as_with_invoke(log):
    async with Runs(chain(use_context), log) as runs:
        run = await runs.start({}, {"thread_id": "t", "user": 7, "x": "private"}, context="private")
        assert (await run.join()).value == {"trail": [7, 7]}
    assert "private" not in str(database_of(log).query("SELECT * FROM events"))
    async with Runs(chain(use_context), log, concurrency=0) as runs:
        with pytest.raises(ValueError, match="log_context=True"):
            await runs.start({}, on("t"), context="private")


@in_a_loop
async def test_a_logged_context_reaches_the_next_process(log):
    context = {"max_tokens": 9, "sort_key": "name"}
    async with Runs(chain(use_context), log, concurrency=0, log_context=True) as runs:
        run = await runs.start({}, {"thread_id": "t", "user": "ada"}, context=context)
    async with Runs(chain(use_context), log) as runs:
        result = await (await runs.get("t", run.id)).join()
    assert result.value == {"trail": [len(str(context)), "ada"]}


@pytest.mark.parametrize(
    "settings",
    [
        {"github_token": "private-0123456789"},
        {"stripeKey": "private-0123456789"},
        {"keys": {"bank": "private-0123456789"}},
        {"servers": [{}] * 40 + [{"url": "https://me:private@example"}]},
        functools.reduce(lambda inner, _: {"in": inner}, range(20), {"password": "private"}),
    ],
)
@in_a_loop
async def test_a_logged_context_has_nothing_that_looks_like_a_credential(log, settings):
    async with Runs(chain(use_context), log, log_context=True) as runs:
        run = await runs.start({}, {"thread_id": "t", **settings}, context=settings)
        assert (await run.join()).value == {"trail": [len(str(settings)), None]}
    assert "private" not in str(database_of(log).query("SELECT * FROM events"))


@in_a_loop
async def test_an_error_does_not_quote_a_credential_of_the_context(log):
    def refuse(state, runtime):
        raise ValueError(f"{runtime.context['api_key']} was refused")

    async with Runs(chain(refuse), log) as runs:
        run = await runs.start({}, on("t"), context={"api_key": "sk-0123456789"})
        assert str((await run.join()).error) == "[hidden] was refused"
    assert "sk-0123" not in str(database_of(log).query("SELECT * FROM events"))


@in_a_loop
async def test_a_scope_is_given_to_a_new_thread_and_asked_of_an_old_one(two_logs):
    async with Runs(chain(ask), two_logs[0]) as one, Runs(chain(ask), two_logs[1]) as other:
        starts = (r.start({}, on("t"), scope={"owner": n}) for r, n in [(one, "a"), (other, "b")])
        outcomes = await asyncio.gather(*starts, return_exceptions=True)
        [refused] = [n for n, each in enumerate(outcomes) if isinstance(each, UnknownThreadError)]
        assert one.queues.read("t").description["owner"] == "ba"[refused]
        with pytest.raises(RunRefusedError, match="outside"):
            await one.start({}, on("u"), scope={"graph_id": "another"})
        assert not one.queues.exists("u")


@in_a_loop
async def test_an_export_hands_no_run_to_the_log_that_imports_it(log, tmp_path):
    async with Runs(chain(ask), log) as runs:
        await (await runs.start({}, on("t"))).join()
    async with Runs(chain(ask), log, concurrency=0) as runs:
        await runs.start(Command(resume="yes"), on("t"))
    log.export("t", tmp_path / "t.jsonl")
    with EventLog() as other:
        other.load(tmp_path / "t.jsonl")
        assert (status(other, "t").status, await Runs({}, other).of("t")) == ("paused", [])


@in_a_loop
async def test_a_queue_is_sealed_verified_and_erased_with_its_thread(log, tmp_path):
    async with Runs(chain(ask), log) as runs:
        await runs.describe("only described", {"about": "private"})
        run = await runs.start({"note": "private"}, on("t"))
        await run.join()
        assert log.query("SELECT thread, unfinished, metadata ->> 'about' AS a FROM queues") == [
            {"thread": "only described", "unfinished": 0, "a": "private"},
            {"thread": "t", "unfinished": 0, "a": None},
        ]
        log.seal(tmp_path / "seal")
        assert "$runs/t" in (tmp_path / "seal").read_text()
        assert log.verify().events == len(database_of(log).query("SELECT * FROM events"))
        assert [log.delete_thread(name) for name in ("t", "only described")] == [
            ["t"],
            ["only described"],
        ]
        assert log.verify(seal=tmp_path / "seal").ok
        assert not [f for f in tmp_path.glob("log.db*") if b"private" in f.read_bytes()]
        with pytest.raises(UnknownRunError):
            await runs.get("t", run.id)


@in_a_loop
async def test_a_conversation_that_is_sent_whole_each_turn_is_stored_once(log):
    lines = [f"line {number} " * 20 for number in range(40)]
    async with Runs(chain(ask), log, concurrency=0) as runs:
        for turn in range(40):
            await runs.start({"note": lines[: turn + 1]}, on("t"))
    [(size,)] = database_of(log).query("SELECT sum(length(payload)) FROM events")
    assert size < 5 * len("".join(lines))
