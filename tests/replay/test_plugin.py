import subprocess
import sys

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


@pytest.mark.parametrize("test", [TEST, ON_A_LOOP], ids=["plain", "on an event loop"])
def test_record_then_replay_then_diverge(tmp_path, test):
    def run(*options):
        command = [sys.executable, "-m", "pytest", "-p", "eventpregel.integrations.pytest_plugin"]
        command += ["--disable-plugin-autoload", "--assert=plain", *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout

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


def test_the_plugin_is_installed(pytestconfig):
    assert pytestconfig.getoption("--eventpregel-record") is False
