"""docs/log-format.md lists every field, and a reader that follows it agrees with the engine."""

import json
import re
from operator import add, or_
from pathlib import Path
from typing import Annotated, TypedDict

import attrs
import pytest

from eventpregel import (
    END,
    Command,
    EphemeralValue,
    EventLog,
    InvalidUpdateError,
    Send,
    effect,
    entrypoint,
    interrupt,
    task,
)
from eventpregel.core import fold
from eventpregel.core.events import EMPTY, KINDS
from eventpregel.log.eventlog import repository_of
from eventpregel.log.repository import shown
from tests.engine import reader
from tests.engine.support import AT_ONCE, THREAD, checkpoint_before, failing, graph, on
from tests.engine.test_channels import Mean
from tests.golden.make import write_migrated, write_served

PAGE = (Path(__file__).parents[2] / "docs" / "log-format.md").read_text(encoding="utf-8")
LONG = "".join(f"sentence {number} 🙂 " for number in range(30))
THREADS = ["t", "fork", "fork of fork", "clash", "function", "$deleted", "$runs/served", "moved"]


def test_the_fold_has_a_rule_for_each_kind():
    assert set(fold.RULES) == set(KINDS.values())


@pytest.mark.parametrize("kind", KINDS)
def test_the_page_has_each_field_with_its_default(kind):
    section = PAGE.split(f"### `{kind}`")[1].split("\n#")[0]
    table = section.split("| field | default | holds |\n|---|---|---|\n")[1].split("\n\n")[0]
    documented = {}
    for names, default in re.findall(r"(?m)^\| (.*?) \|(.*?)\|", table):
        documented |= dict.fromkeys(re.findall(r"\w+", names), default.strip(" `"))
    assert documented == {
        field.name: ""
        if field.default is attrs.NOTHING
        else json.dumps({} if field.default is EMPTY else field.default)
        for field in attrs.fields(KINDS[kind])
    }


class Rich(TypedDict, total=False):
    trail: Annotated[list, add]
    text: str
    notes: Annotated[dict, or_]
    recent: Annotated[list, lambda old, new: [*old, new][-3:]]
    mean: Annotated[int, Mean]
    flash: Annotated[tuple, EphemeralValue]


class Richer(Rich):
    added: Annotated[list, add]


@effect(fresh_on_retry=True)
def model(prompt):
    return f"{prompt}!"


def rich_graph(log, schema=Rich):
    hiccup = failing("drafted", 1, ConnectionError)

    def draft(state):
        text = model(state["text"])
        notes = {f"{len(state['trail'])}": LONG}
        return {**hiccup(state), "text": text, "notes": notes, "recent": LONG, "flash": (1.0, b"")}

    def work(given):
        return {"trail": [given["text"][-1]], "mean": 3, "recent": given["recent"] + "?"}

    def review(state):
        return {"trail": [interrupt(model(state["text"]))]}

    def leave(state):
        return Command(graph=Command.PARENT, update={"trail": ["left"]})

    def spread(state):
        return [Send("work", {"text": state["text"] + end, "recent": LONG}) for end in "12"]

    memory = graph("START remember").compile(checkpointer=True)
    inner = graph("START review leave", schema=Rich, review=review, leave=leave).compile()
    builder = graph(
        "START draft sub",
        "draft side last",
        "join",
        schema=schema,
        draft=draft,
        work=work,
        sub=inner,
        side=lambda state: {"trail": [len(memory.invoke({})["trail"]) + len(memory.invoke({}))]},
        options={"draft": {"retry_policy": AT_ONCE}, "last": {"defer": True}},
    )
    builder.add_conditional_edges("draft", spread, ["work"]).add_edge(["sub", "work"], "join")
    return builder.compile(log, interrupt_before=["join"])


def live_a_rich_life(log):
    app, alone = rich_graph(log), on("t", max_concurrency=1)
    app.invoke({"text": LONG}, alone)
    app.update_state(THREAD, {"text": f"Dear {LONG}"})
    app.update_state(app.get_state(THREAD).tasks[0].state, {"text": f"{LONG} Bye"})
    app.invoke(None, THREAD)
    app.invoke(Command(resume="yes", update={"mean": 9}), THREAD)
    app.update_state(THREAD, None, END)
    app.invoke({"text": f"{LONG} again"}, alone)
    app.invoke({"text": f"{LONG} anew"}, alone)
    app.invoke(None, checkpoint_before(app, "draft") | {"max_concurrency": 1})
    app.invoke(Command(resume="no"), THREAD)
    app.invoke(None, THREAD)

    call = next(e for e in log.events("t") if e.kind == "effect_started" and e.ns)
    log.fork("t", at=call.offset, into="fork")
    log.replace_result("fork", f"{LONG} replaced", effect=call.call)
    rich_graph(log, Richer).invoke(None, on("fork"))
    log.fork("fork", into="fork of fork")
    app.invoke(Command(resume="maybe", goto="side"), on("fork of fork"))


def clash_and_recover(log):
    app = graph("START a", "START b", a=lambda _: {"count": 1}, b=lambda _: {"count": 2})
    with pytest.raises(InvalidUpdateError):
        app.compile(log).invoke({}, on("clash"))
    graph("START a", "START b").compile(log).invoke(None, on("clash"))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("format") / "log.db"
    with EventLog(path, fsync=False) as log:
        live_a_rich_life(log)
        clash_and_recover(log)
        write_migrated(log, "moved")
        main = entrypoint(log)(lambda text: task(model)(text).result())
        for name in ("function", "function", "gone"):
            main.invoke(LONG, on(name))
        log.delete_thread("gone")
        write_served(log)
    return path


def engines_view(frame):
    def task(t):
        calls = {key: [c.args, c.status, c.value] for key, c in t.effects.items()}
        return [
            t.arg,
            t.writes,
            calls,
            {key: [q.status, q.value] for key, q in t.questions.items()},
        ]

    agenda = [[due.node, due.arg] if due.sent else [due.node] for due in frame.agenda]
    tasks = {key: task(each) for key, each in frame.tasks.items()}
    return [frame.values, frame.saved, frame.versions, agenda, tasks]


def readers_view(frame):
    tasks = {key: [t.arg, t.writes, t.calls, t.questions] for key, t in frame.tasks.items()}
    return [frame.values, frame.saved, frame.versions, frame.agenda, tasks]


@pytest.mark.parametrize("name", THREADS)
def test_a_second_reader_agrees_at_every_offset(path, name):
    with EventLog(path, readonly=True) as log:
        both = zip(repository_of(log).scan(name), reader.read(path, name), strict=True)
        for (row, _, ours), (theirs, _) in both:
            expected = {ns: engines_view(frame) for ns, frame in ours.frames.items()}
            found = {ns: readers_view(frame) for ns, frame in theirs.frames.items()}
            # As text, since == overlooks the order of keys and takes 1 for 1.0.
            assert json.dumps(found) == json.dumps(expected), row[:3]
            assert list(theirs.waiting()) == [w.question.id for w in ours.waiting(ours.root)]
            assert not ours.root.graph or theirs.state() == shown(ours)


def test_the_threads_use_all_of_the_format(path):
    rows = [row for name in THREADS for row in reader.rows(path, name)]
    assert {kind for kind, _, _ in rows} == set(KINDS)
    text = json.dumps([payload for _, payload, _ in rows])
    marks = [
        *(f'"of": "{base}"' for base in ("channel", "input", "recent")),
        *(f'"source": "{source}"' for source in ("partial", "input", "command", "update", "fork")),
        *(f'"{change}"]' for change in ("take", "extend", "clear")),
        *(f'["{operation}", [' for operation in ("set", "splice")),
        *(f'"{field}":' for field in ("saved", "woke", "cancelled", "unscheduled", "forget")),
        *(f'"{field}":' for field in ("to_parent", "persistent", "breakpoint", "replaces", "path")),
        '"$": "write"',
    ]
    assert [mark for mark in marks if mark not in text] == []


def test_the_reader_applies_the_delta_in_the_value_format():
    page = (Path(__file__).parents[2] / "docs" / "value-format.md").read_text(encoding="utf-8")
    delta = json.loads(page.split("```json")[1].split("```")[0])
    old = {"log": ["a", "b"], "note": "paid", "tmp": 1}
    assert reader.patch(old, delta) == {"log": ["b", "c"], "note": "not paid"}
