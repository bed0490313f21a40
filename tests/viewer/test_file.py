"""What is in the file. These need no browser."""

import gzip
import json
import re
from base64 import b64decode
from importlib.resources import files
from pathlib import Path
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from eventpregel import END, START, EventLog, MessagesState, Send, StateGraph, UnknownThreadError
from eventpregel.cli.commands.visualize import view as view_command
from eventpregel.core import fold
from eventpregel.viewer import document, limits, live_page, page, render
from tests.viewer import scenes
from tests.viewer.scenes import chat_with_a_subgraph, text


def unpacked(html):
    return gzip.decompress(b64decode(re.search(r'id="data"[^>]*>([^<]*)', html)[1]))


def threads_in(html):
    return [thread["name"] for each in json.loads(unpacked(html)) for thread in each["threads"]]


def test_a_thread_comes_with_its_family_and_nothing_else(full_log, full_page):
    assert sorted(threads_in(full_page)) == full_log.threads()
    for member in "order", "declined", "edited":
        html = render(full_log, member)
        assert threads_in(html) == ["order", "declined", "edited"]
        assert b"Oslo" not in unpacked(html)


def test_an_unknown_thread_is_named(full_log):
    with pytest.raises(UnknownThreadError, match="order"):
        render(full_log, "ordr")


def test_a_recording_of_a_fork_can_be_shown(full_log, log, tmp_path):
    full_log.export("declined", tmp_path / "run.jsonl")
    log.load(tmp_path / "run.jsonl")
    assert threads_in(render(log, "declined")) == ["order", "declined"]


def test_a_running_thread_can_be_shown(log):
    pages = []
    builder = StateGraph(scenes.Notes).add_node("look", lambda state: pages.append(render(log)))
    app = builder.add_edge(START, "look").compile(checkpointer=log)
    app.invoke({"topic": ""}, scenes.config("t"))
    assert json.loads(unpacked(pages[0]))[0]["threads"][0]["status"] == "running"


def test_the_path_of_the_log_is_not_in_the_file(tmp_path):
    with EventLog(tmp_path / "log.db") as log:
        scenes.series(log, [1])
        html = render(log)
    assert tmp_path.name not in html + unpacked(html).decode()


def test_undeclared_routes_are_drawn_where_they_went(full_log):
    drawing = json.loads(unpacked(render(full_log, "steering")))[0]["drawings"][0]
    ends = {(edge["source"], edge["target"]) for edge in drawing["edges"]}
    assert ("pick", "keep:count") in ends
    assert {target for source, target in ends if source == "keep:count"} == {"escape:leave", END}


def test_every_asset_is_in_the_page_and_the_policy_allows_nothing_else(full_page):
    live = live_page()
    for asset in Path(files("eventpregel.viewer") / "assets").rglob("*.*s"):
        is_live = "live" in (asset.stem, asset.parent.name)
        assert asset.read_text("utf-8") in (live if is_live else full_page), asset.name
    policy = re.search(r'Content-Security-Policy" content="([^"]*)', full_page)[1]
    assert policy.startswith("default-src 'none';")
    assert all(source == "none" or "sha256-" in source for source in policy.split("'")[1::2])
    assert "Chris Pettitt" in full_page


def growing_chat(log, size):
    scenes.chat(log, turns=size)


def growing_text(log, size):
    scenes.series(log, ["".join(map(text, range(n))) for n in range(size)])


def subgraph_on_the_whole_state(log, size):
    def add(state):
        return {"verdict": [*state["verdict"], text(len(state["verdict"]))]}

    inner = StateGraph(scenes.Notes).add_node(add).add_edge(START, "add").compile()
    builder = StateGraph(scenes.Notes).add_node("inner", inner).add_edge(START, "inner")
    builder.add_conditional_edges("inner", lambda s: "inner" if len(s["verdict"]) < size else END)
    config = {**scenes.config("t"), "recursion_limit": size + 5}
    builder.compile(checkpointer=log).invoke({"verdict": []}, config)


def sends_of_the_whole_state(log, size):
    def scatter(state):
        return [Send("work", {**state, "topic": str(n)}) for n in range(size)]

    builder = StateGraph(scenes.Notes).add_node("work", lambda arg: {"notes": [arg["topic"]]})
    app = builder.add_conditional_edges(START, scatter).compile(checkpointer=log)
    app.invoke({"verdict": list(map(text, range(size)))}, scenes.config("t"))


def many_forks(log, size):
    scenes.series(log, [list(map(text, range(size)))])
    app = StateGraph(scenes.Notes).add_node("keep", dict).add_edge(START, "keep")
    for number in range(size):
        fork = scenes.config(log.fork("series", into=number))
        value = [*map(text, range(size)), number]
        app.compile(checkpointer=log).update_state(fork, {"verdict": value})


def chat_that_merges_messages(log, size):
    pytest.importorskip("langchain_core")
    chat_with_a_subgraph(log, size, MessagesState)


def deep_forks(log, size):
    chat_with_a_subgraph(log, size, is_forking=True)


@pytest.mark.parametrize(
    "scene",
    [
        *(growing_chat, growing_text, subgraph_on_the_whole_state, sends_of_the_whole_state),
        *(many_forks, chat_with_a_subgraph, chat_that_merges_messages, deep_forks),
    ],
)
def test_the_file_grows_linearly(scene):
    def weight(size):
        with EventLog() as log:
            scene(log, size)
            return len(unpacked(render(log)))  # Compression would hide repetition.

    assert weight(60) < 3.3 * weight(20)


def test_a_list_that_only_grows_is_not_copied_at_each_step(log, monkeypatch):
    builder = StateGraph(scenes.Notes).add_node("add", scenes.note("a")).add_edge(START, "add")
    builder.add_conditional_edges("add", lambda state: END if len(state["notes"]) > 30 else "add")
    builder.compile(log).invoke({"notes": []}, {**scenes.config("t"), "recursion_limit": 40})
    monkeypatch.setattr(fold, "extended", copying := Mock(wraps=fold.extended))
    render(log)
    assert copying.call_count < 5  # The first list is shared with the graph's declaration.


def test_too_much_for_a_page_is_refused_with_a_filter_that_works(tmp_path, monkeypatch):
    db, file = str(tmp_path / "log.db"), tmp_path / "page.html"
    with EventLog(db, fsync=False) as log:
        scenes.approval(log)
        scenes.failures(log)
        scenes.series(log, [text(n) * 99 for n in range(3)])

    def view(*options):
        return CliRunner().invoke(view_command, [db, "-o", str(file), *options])

    monkeypatch.setattr(limits, "MOST_EVENTS", 50)
    refused = view()
    assert (refused.exit_code, file.exists()) == (2, False)
    assert re.search("up to 50 events.*--status failed", refused.output)
    assert view("--status", "failed", "--since", "1h").exit_code == 0
    assert threads_in(file.read_text("utf-8")) == ["failures"]
    assert "No thread passes" in view("--since", "2999-01-01").output
    monkeypatch.setattr(limits, "MOST_BYTES", 10_000)
    alone = " ".join(view("series").output.split())
    assert re.search("0.01 MB of values.*'series' alone.*log DB THREAD --from 0", alone)
    assert "--status" not in alone  # It would not help.


def test_a_filtered_fork_brings_its_ancestors_only(full_log):
    assert threads_in(page([document(full_log, only=["declined"])])) == ["order", "declined"]
