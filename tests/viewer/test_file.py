"""What is in the file. These need no browser."""

import gzip
import json
import re
from base64 import b64decode
from importlib.resources import files
from random import Random

import pytest

from eventpregel import END, START, EventLog, Send, StateGraph, UnknownThreadError
from eventpregel.viewer import render
from tests.viewer import scenes


def unpacked(html):
    return gzip.decompress(b64decode(re.search(r'id="data"[^>]*>([^<]*)', html)[1]))


def threads_in(html):
    return [thread["name"] for thread in json.loads(unpacked(html))["threads"]]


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
    assert json.loads(unpacked(pages[0]))["threads"][0]["status"] == "running"


def test_the_path_of_the_log_is_not_in_the_file(tmp_path):
    with EventLog(tmp_path / "log.db") as log:
        scenes.series(log, [1])
        html = render(log)
    assert tmp_path.name not in html + unpacked(html).decode()


def test_undeclared_routes_are_drawn_where_they_went(full_log):
    drawing = json.loads(unpacked(render(full_log, "steering")))["drawings"][0]
    ends = {(edge["source"], edge["target"]) for edge in drawing["edges"]}
    assert ("pick", "keep:count") in ends
    assert {target for source, target in ends if source == "keep:count"} == {"escape:leave", END}


def test_every_asset_is_in_the_page_and_the_policy_allows_nothing_else(full_page):
    for asset in (files("eventpregel.viewer") / "assets").iterdir():
        assert asset.name == "page.html" or asset.read_text("utf-8") in full_page, asset.name
    policy = re.search(r'Content-Security-Policy" content="([^"]*)', full_page)[1]
    assert policy.startswith("default-src 'none';")
    assert all(source == "none" or "sha256-" in source for source in policy.split("'")[1::2])
    assert "Chris Pettitt" in full_page


def text(seed):
    return Random(seed).randbytes(100).hex()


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


@pytest.mark.parametrize(
    "scene",
    [growing_chat, growing_text, subgraph_on_the_whole_state, sends_of_the_whole_state, many_forks],
)
def test_the_file_grows_linearly(scene):
    def weight(size):
        with EventLog() as log:
            scene(log, size)
            return len(unpacked(render(log)))  # Compression would hide repetition.

    assert weight(60) < 3.3 * weight(20)
