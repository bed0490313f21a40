import subprocess
import sys
from functools import partial

import pytest

TEST = """
from typing import TypedDict
from eventpregel import START, StateGraph, effect

class State(TypedDict):
    reply: str

@effect
def model(prompt):
    open("calls", "a").write("x")
    return "hello"

builder = StateGraph(State).add_node("chat", lambda s: {"reply": model("Greet.")})
builder.add_edge(START, "chat")

def test_greeting(replay):
    replay(builder, lambda app, config: app.invoke({}, config))
"""


ON_A_LOOP = (
    TEST.partition("def test_")[0]
    + """
def test_greeting(replay):
    async def main():
        replay(builder, lambda app, config: app.ainvoke({}, config))

    __import__("asyncio").run(main())
"""
)


def run_pytest(folder, *options):
    command = [sys.executable, "-m", "pytest", "-p", "eventpregel.integrations.pytest_plugin"]
    command += ["--disable-plugin-autoload", "--assert=plain", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout


@pytest.mark.parametrize("test", [TEST, ON_A_LOOP], ids=["plain", "on an event loop"])
def test_record_then_replay_then_diverge(tmp_path, test):
    run = partial(run_pytest, tmp_path)
    file = tmp_path / "test_agent.py"
    file.write_text(test)
    code, output = run()
    assert code == 1
    assert "Run pytest --eventpregel-record" in output

    assert run("--eventpregel-record")[0] == 0
    assert (tmp_path / "recordings/test_agent/test_greeting.jsonl").exists()
    assert run()[0] == 0

    file.write_text(test.replace("Greet.", "Greet warmly."))
    code, output = run()
    assert code == 1
    assert '+ "Greet warmly."' in output
    assert (tmp_path / "calls").read_text() == "x"


def test_the_flag_updates_a_recording_with_or_without_its_scenario(tmp_path):
    paying = TEST.replace('model("Greet.")', 'model("Greet.") + "!"')
    (tmp_path / "test_agent.py").write_text(paying)
    assert run_pytest(tmp_path, "--eventpregel-record")[0] == 0
    recorded = tmp_path / "recordings/test_agent/test_greeting.jsonl"
    files = [recorded, tmp_path / "export.jsonl", tmp_path / "unchanged.jsonl"]
    for file in files[1:]:
        file.write_bytes(before := recorded.read_bytes())
    more = """
def test_export(replay):
    replay(builder, path="export.jsonl")

def test_unchanged(replay):
    old = StateGraph(State).add_node("chat", lambda s: {"reply": model("Greet.") + "!"})
    old.add_edge(START, "chat")
    replay(old, lambda app, config: app.ainvoke({}, config), path="unchanged.jsonl")
"""
    (tmp_path / "test_agent.py").write_text(TEST + more)
    assert run_pytest(tmp_path, "--eventpregel-record")[0] == 0
    assert [file.read_bytes() == before for file in files] == [False, False, True]
    assert (tmp_path / "calls").read_text() == "x"


def test_the_plugin_is_installed(pytestconfig):
    assert pytestconfig.getoption("--eventpregel-record") is False


MANY = (
    TEST.partition("def test_")[0]
    + """
@__import__("pytest").mark.parametrize("n", range(4))
def test_greeting(replay, n):
    replay(builder, lambda app, config: app.invoke({}, config))
"""
)


def test_one_cause_is_reported_once_with_the_recordings_that_it_breaks(tmp_path):
    (tmp_path / "test_agent.py").write_text(MANY)
    assert run_pytest(tmp_path, "--eventpregel-record")[0] == 0
    (tmp_path / "test_agent.py").write_text(MANY.replace("Greet.", "Greet warmly."))
    code, output = run_pytest(tmp_path, "-rN")
    assert (code, output.count('+ "Greet warmly."')) == (1, 1)
    assert "4 failed" in output
    assert output.partition("one cause breaks 4 recordings")[2].count(".jsonl") == 4
