"""Logs that earlier versions wrote must open, read the same and go on, for ever."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Literal, get_args, get_origin

import attrs
import pytest

from eventpregel import Command, EventLog, InMemoryStore, what_if, why
from eventpregel.codec import basics, objects, standard
from eventpregel.core.events import KINDS
from eventpregel.viewer import render
from tests.golden import graphs
from tests.golden.make import main, on
from tests.golden.readings import readings
from tests.golden.values import VALUES, Declined

GENERATIONS = sorted(path.parent for path in Path(__file__).parent.glob("*/log.sqlite"))


@pytest.fixture(params=GENERATIONS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(params=["file", "file without snapshots", "exports"])
def log(request, folder, tmp_path):
    path = tmp_path / "log.db"
    if request.param != "exports":
        shutil.copyfile(folder / "log.sqlite", path)
    if request.param == "file without snapshots":
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript("DELETE FROM snapshots")
    with EventLog(path, fsync=False) as log:
        for export in folder.glob("*.jsonl") if request.param == "exports" else ():
            log.load(export)
        yield log


def test_the_file_agrees_with_its_seal(folder):
    with EventLog(folder / "log.sqlite", readonly=True) as log:
        assert log.verify(seal=folder / "log.seal").ok
        assert [event.name for event in log.deletions()] == ["deleted", "deleted too"]


def test_every_event_and_state_reads_as_it_did(folder, log):
    lines = [json.dumps(line) for thread in log.threads() for line in readings(log, thread)]
    assert lines == (folder / "readings.txt").read_text().splitlines()
    assert log.verify().ok


def test_every_value_comes_back_of_its_own_type(log):
    for state in log.state("values"), graphs.values().compile(log).get_state(on("values")).values:
        stored = state["value"]
        assert repr(stored) == repr({key: VALUES[key] for key in stored})
        _, parcel, _, box = stored["object"]
        assert (vars(parcel), box) == ({"weight": 1.5, "volume": 3.0}, VALUES["object"][3])


def test_an_error_comes_back_whole(log):
    [group] = [event.error for event in log.events("values") if event.kind == "task_failed"]
    declined, unstorable, invalid = group.exceptions
    assert (type(declined), declined.code, str(declined)) == (Declined, 51, "declined with 51")
    assert isinstance(unstorable, OSError)
    assert invalid.errors()[0]["input"] == "many"
    assert repr(group.__cause__) == "KeyError('cause')"


SERVED = ["a 1", "twin 2", "twin 3", "keyed 4", 51, "task 6", "one", "nested 7", "two"]


def test_a_paused_thread_goes_on_with_its_calls_served(log):
    calls = []
    app = graphs.payments(calls).compile(log)
    [question] = app.get_state(on("paused")).interrupts
    result = app.invoke(Command(resume={question.id: "two"}), on("paused"))
    assert result["items"] == [*SERVED, "paused 1"]
    assert [what for what, _ in calls] == ["paused"]


def test_a_call_in_flight_is_repeated_with_its_key(log):
    calls = []
    *_, started = (event for event in log.events("in flight") if event.kind == "effect_started")
    result = graphs.payments(calls).compile(log).invoke(None, on("in flight"))
    assert result["items"] == [*SERVED, "in flight 1"]
    assert calls == [("in flight", started.idempotency_key)]


def test_requests_store_calls_and_a_caught_subgraph_are_served(log):
    pytest.importorskip("httpx")
    calls, store = [], InMemoryStore()
    app = graphs.outside(calls).compile(log, store=store)
    assert app.invoke(Command(resume="yes"), on("outside"))["items"] == [2, 1, "declined", "yes"]
    assert (calls, store.search(())) == ([], [])


def test_a_recording_replays(log):
    calls = []
    assert graphs.payments(calls).compile().replay(log, "paused").ok
    assert what_if(graphs.payments(calls, die=True), log, "paused").outcomes["same"] == 1
    assert calls == []


def test_a_thread_at_a_breakpoint_goes_on(log):
    assert graphs.deltas().compile(log).invoke(None, on("deltas"))["items"] == ["left", "join"]


def test_every_thread_can_be_shown_and_explained(log):
    for thread in log.threads():
        assert "<html" in render(log, thread)
        for key in log.state(thread):
            assert why(log, thread, key).key == key


def rows(folders, query):
    for folder in folders:
        uri = f"{(folder / 'log.sqlite').as_uri()}?immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            yield from connection.execute(query)


def features(tree):
    """The tags, references and delta operations in a payload."""
    match tree:
        case {"$": str(tag)}:
            yield tag
            yield from (f"{tag}.{key}" for key in tree)
            yield f"{tag} of {tree.get('of')}"
        case ["set" | "remove" as operation, list(), *_]:
            yield f"{operation} operation"
        case ["splice", list(), _, _, inserted]:
            yield f"splice of {'write' if '$' in inserted else type(inserted).__name__}"
        case [int(), "take" | "extend" | "clear" as change]:
            yield f"{change} change"
    if isinstance(tree, dict | list):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from features(part)


def held_by(folders):
    held = {"snapshot" for _ in rows(folders, "SELECT 1 FROM snapshots")}
    for kind, offset, text in rows(folders, 'SELECT kind, "offset", payload FROM events'):
        payload = json.loads(text)
        held |= {kind, *features(payload), *(f"{kind}.{name}" for name in payload)}
        held |= {f"{kind}.{name}={value}" for name, value in payload.items()}
        held |= {"write with a lane" for each in payload.get("writes", ()) if len(each) == 3}
        held |= {"route with a lane" for each in payload.get("routes", ()) if len(each) == 4}
        held |= {"fork"} if (kind, offset) == ("branched", 0) else set()
    return held


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for part in get_args(annotation) for choice in choices(part)]


def the_format():
    yield from (*basics.READERS, *objects.READERS, *standard.READERS, "error", "numpy")
    for kind, cls in KINDS.items():
        for field in attrs.fields(cls):
            yield f"{kind}.{field.name}"
            yield from (
                f"{kind}.{field.name}={c}" for c in choices(field.type) if c != field.default
            )
    for tag, keys in {
        "datetime": "zone fold",
        "object": "unset attributes given extra private generic",
        "error": "bases args attributes errors cause validation",
        "write": "index path",
    }.items():
        yield from (f"{tag}.{key}" for key in keys.split())
    yield from (f"ref of {base}" for base in ("recent", "channel", "input"))
    yield from (f"splice of {what}" for what in ("list", "str", "dict", "write"))
    yield from ("set operation", "remove operation", "take change", "extend change", "clear change")
    yield from ("snapshot", "fork", "write with a lane", "route with a lane")


def test_the_golden_logs_hold_the_whole_format():
    """If this fails, the format has grown: see `make.py`."""
    assert set(the_format()) - held_by(GENERATIONS) == set()


def test_the_script_still_writes_the_whole_format(tmp_path):
    main(tmp_path / "new")
    only_format_1 = {"run_started.takes_over", "task_failed.reclaimed"}
    assert set(the_format()) - held_by([tmp_path / "new"]) == only_format_1
