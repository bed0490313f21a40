"""Write a new generation of golden files: `python -m tests.golden.make tests/golden/<name>`.

Every later version must read the generations that exist, so none is ever made again. When the
format gains a kind, a field or a tag, exercise it here and write a new folder beside the others.
"""

import asyncio
import json
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from eventpregel import (
    END,
    Command,
    EventLog,
    InMemoryStore,
    QuestionChangedError,
    Runs,
    UnstorableValueError,
    WhatIf,
    migrate,
)
from tests.golden import graphs
from tests.golden.graphs import LONG, Died
from tests.golden.readings import readings


def on(thread, **config):
    return {"configurable": {"thread_id": thread}, **config}


def by(actor, thread):
    return {**on(thread), "metadata": {"actor": actor}}


def first(log, thread, kind):
    return next(event.offset for event in log.events(thread) if event.kind == kind)


def write_deltas(log):
    app, config = graphs.deltas().compile(log), on("deltas")
    app.invoke({"value": LONG}, by("customer", "deltas"), interrupt_after=["first"])
    app.update_state(by("ops", "deltas"), {"text": LONG + "?"})
    app.invoke(None, config, interrupt_before=["join"])
    app.invoke(Command(update={"value": "commanded"}, goto="join"), config)
    app.invoke({"value": LONG + "again"}, config, interrupt_before=["second"])
    app.update_state(config, None, as_node=END)
    *_, older, _, _ = app.get_state_history(config)
    app.invoke(None, older.config, interrupt_before=["sent"])

    log.fork("deltas", first(log, "deltas", "effect_started"), into="fork", metadata={"why": "try"})
    log.replace_result("fork", "replaced", metadata={"actor": "ops"})
    app.invoke(None, on("fork"), what_if=WhatIf())


def write_failures(log):
    app, config = graphs.failures().compile(log), on("failures")
    app.invoke({}, config)
    with suppress(QuestionChangedError):
        app.invoke(Command(resume="yes"), by("approver", "failures"))
    with suppress(TypeError):
        app.invoke(Command(resume="no"), config)
    app.invoke(None, config)


def write_edits(log):
    app, config = graphs.halves().compile(log), on("edits")
    app.invoke({}, config)
    app.update_state(config, {"text": "edited"})
    app.update_state(config, {"value": "stood in"}, as_node="asks")
    app.update_state(config, None, as_node="twice")
    app.invoke(None, config)


def write_displaced(log):
    app, config = graphs.payees().compile(log), on("displaced")
    app.invoke({"value": ["ann"]}, config)
    app.invoke(Command(resume="yes", update={"value": ["cy", "ann"]}), config)


def write_doubts(log):
    app, config = graphs.doubts().compile(log), on("doubts")
    with suppress(UnstorableValueError):
        app.invoke({}, config)
    for given in None, Command(resume={"result": "locked by hand"}), Command(resume="call"):
        app.invoke(given, config)
    log.fork("doubts", into="live fork", live=True)


def write_second_thoughts(log):
    app = graphs.second_thoughts().compile(log)
    for given in {}, Command(resume="yes"), Command(resume="call"), Command(resume="call"):
        asyncio.run(app.ainvoke(given, on("second thoughts")))


def write_lanes(log):
    app, config = graphs.lanes().compile(log), on("lanes")
    for turn in "12":
        app.invoke({}, config)
        app.invoke(Command(resume=LONG * 10 + turn), config)


def write_payments(log):
    for thread, answers in ("paused", 1), ("in flight", 2), ("once", 2):
        app = graphs.payments([], die=True).compile(log)
        app.invoke({"value": thread}, on(thread))
        with suppress(Died):
            for answer in ["one", "two"][:answers]:
                app.invoke(Command(resume=answer), on(thread))
    app.invoke(None, on("once"))
    app.invoke(Command(resume={"result": "paid by hand"}), on("once"))


def write_outside(log):
    graphs.outside([]).compile(log, store=InMemoryStore()).invoke({}, on("outside"))


def write_served(log):
    app, config = graphs.halves().compile(), by("customer", "served")

    async def serve():
        async with Runs(app, log, concurrency=0) as runs:
            await runs.describe("served", {"topic": "refunds"}, actor="customer")
            for text in "ab", "cd":  # Heavy and unlike, so that the second takes another lane.
                await (await runs.start({"text": text * 2000}, config)).cancel(actor="ops")
        async with Runs(app, log) as runs:
            how = {"subgraphs": True, "context": {"api_key": "k"}}
            for given in {}, Command(goto="nowhere"):
                await (await runs.start(given, config, idempotency_key=str(given), **how)).join()
        async with Runs(graphs.channels(log)) as runs:
            await (await runs.start({"a": 2}, on("served to its end"))).join()

    asyncio.run(serve())


def write_migrated(log, thread="migrated"):
    graphs.renamed("old").compile(log).invoke({"old_value": 1}, on(thread, max_concurrency=1))
    app = graphs.renamed("new").compile(log)
    names = {f"old_{name}": f"new_{name}" for name in ("quick", "inner", "ask")}
    report = migrate(
        app,
        log,
        [thread],
        rename_nodes=names,
        rename_keys={"old_value": "new_value"},
        rename_effects={"old_pay": "new_pay"},
        transform=lambda state: {"new_value": state["new_value"] * 100},
        name="cents",
        actor="ops",
    )
    assert report.ok, str(report)
    app.invoke(Command(resume="yes"), on(thread))


def write_deleted(log):
    """Deleted after it was archived, so the log keeps no path of the machine that wrote it."""
    graphs.channels(log).invoke({"a": 2}, on("deleted"))
    log.fork("deleted", into="deleted too")
    with TemporaryDirectory() as folder:
        log.archive(folder, before=timedelta(0))
        log.delete_thread("deleted", forks=True, actor="ops", reason="the customer asked")


def write(log):
    write_deleted(log)
    with suppress(ExceptionGroup):
        graphs.values().compile(log).invoke({}, on("values"))
    graphs.channels(log).invoke({"a": 2}, on("channels"))
    for _ in range(2):
        graphs.family().compile(log).invoke({}, on("family"))
    asyncio.run(graphs.side_by_side().compile(log).ainvoke({}, on("side by side")))
    for part in (
        write_deltas,
        write_failures,
        write_edits,
        write_displaced,
        write_doubts,
        write_second_thoughts,
        write_lanes,
        write_payments,
        write_outside,
        write_served,
        write_migrated,
    ):
        part(log)


def main(folder):
    folder.mkdir()
    with EventLog(folder / "log.sqlite") as log:
        write(log)
        for thread in log.threads():
            log.export(thread, folder / f"{thread.replace(' ', '-')}.jsonl")
        log.seal(folder / "log.seal")
        lines = [json.dumps(line) for thread in log.threads() for line in readings(log, thread)]
    (folder / "readings.txt").write_text("\n".join(lines) + "\n", encoding="ascii")
    (folder / "log.sqlite-lock").unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
