"""What a graph's code or a shell does to the process must not spoil a command's output."""

import json
import os

import pytest

from tests.cli.support import cli, data, module, spawn

RUN = "run", "agent:graph", "a.db", "t", "--input", "{}", "--json"


def test_a_node_that_exits_fails_the_command():
    module("""
        def leave(state): raise SystemExit(0)
        graph = side_by_side(leave)
    """)
    result = cli(*RUN, code=1)
    assert json.loads(result.stdout)["status"] == "cancelled"
    assert "called sys.exit(0)" in result.stderr


def test_a_node_that_exits_fails_a_replay():
    module("""
        def node(state):
            if os.path.exists("leave"): raise SystemExit(0)
        graph = side_by_side(node)
    """)
    cli(*RUN)
    os.mkdir("leave")
    cli("replay", "agent:graph", "a.db", code=1)


def test_what_a_subprocess_prints_stays_out_of_json():
    module("""
        os.system("echo loading")
        def shell(state): return {"a": os.system("echo running")}
        graph = side_by_side(shell)
    """)
    printed, aside = spawn(*RUN).communicate()
    assert (json.loads(printed)["state"], aside.split()) == ({"a": 0}, ["loading", "running"])


def with_closed(descriptor, *words):
    if os.name != "posix":
        pytest.skip("needs preexec_fn")
    process = spawn(*words, preexec_fn=lambda: os.close(descriptor))
    return *process.communicate(), process.returncode


def test_a_closed_stream_gives_no_traceback(db):
    _, complaint, code = with_closed(1, "state", db, "paid")
    assert (complaint.startswith("Error: Standard output is closed."), code) == (True, 2)
    printed, _, code = with_closed(2, "state", db, "paid", "--json")
    assert (json.loads(printed), code) == (data("state", db, "paid"), 0)
    assert with_closed(0, "delete", db, "paid") == ("Erased paid.\n", "", 0)
