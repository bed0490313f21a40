import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from eventpregel import EventLog
from tests.audit.support import record_refund
from tests.cli.support import GRAPH, cli, data, error, module, out

ROOT = Path(__file__).parents[2]
AGENT = """
    @effect
    def model(prompt):
        return "ok"

    def answer(state):
        return {"b": model(f"%s {state['a']}")}

    graph = side_by_side(answer)
"""


def export(path, approved):
    with EventLog() as log:
        record_refund(log, "t", approved)
        log.export("t", path)


@pytest.fixture(params=["sqlite", "postgres"])
def anywhere(request):
    return "a.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


def test_one_cause_is_shown_once_and_a_mask_lifts_it(anywhere):
    module(AGENT % "On 2026-03-01:", "old.py")
    module(AGENT % "On 2026-03-02:", "new.py")
    for name in "xyz":
        cli("run", "old:graph", anywhere, name, "--input", f'{{"a": "{name}"}}')
    text = out("replay", "new:graph", anywhere, code=1)
    assert text.startswith("3 recordings diverge at node 'answer'")
    assert text.count("2026-03-02") == 1
    found = data("replay", "new:graph", anywhere, code=1)
    assert [name[:4] for name in found["causes"][0]["names"]] == ["x in", "y in", "z in"]
    assert (found["ok"], len(found["replays"])) == (False, 3)
    assert "100%" in out("replay", "new:graph", anywhere, "--mask", r"\d+", "--fail-under", 100)
    assert "not a regular expression" in error("replay", "new:graph", anywhere, "--mask", "(")

    assert 'calls model: {prompt: "On 2026-03-01: y"}' in out("transcript", anywhere, "y")
    assert "Give one THREAD" in error("transcript", anywhere)
    cli("diff", anywhere, "x", "y", "--exit-code", code=1)
    cli("diff", anywhere, "x", "y", "--exit-code", "--ignore", "a")


def test_fail_under():
    export("paid.jsonl", True)
    export("refused.jsonl", False)
    assert "route approve → respond" in out("replay", GRAPH, "paid.jsonl", "--coverage")
    cli("replay", GRAPH, "paid.jsonl", "--fail-under", 90)
    found = data("replay", GRAPH, "paid.jsonl", "--fail-under", 90.1, code=1)
    assert (found["ok"], found["coverage"]["percent"]) == (False, 90)
    cli("replay", GRAPH, "paid.jsonl", "refused.jsonl", "--fail-under", 100)


def test_diff_of_two_recordings():
    for path, approved in ("a.jsonl", False), ("b.jsonl", False), ("c.jsonl", True):
        export(path, approved)
    assert "mean the same" in out("diff", "a.jsonl", "b.jsonl", "--exit-code")
    assert "+ pay calls send_money" in out("diff", "a.jsonl", "c.jsonl", "--exit-code", code=1)
    assert data("diff", "a.jsonl", "b.jsonl")["changes"] == []
    assert "gone.jsonl is not an export" in error("diff", "a.jsonl", "gone.jsonl")
    assert "compared whole" in error("diff", "a.jsonl", "b.jsonl", "--to", 3)


@pytest.mark.skipif(not shutil.which("git") or os.name != "posix", reason="needs git and sh")
def test_the_manuals_git_recipe(folder):
    manual = (ROOT / "docs" / "replay.md").read_text(encoding="utf-8")
    recipe = re.search(r"(?m)^git config .*", manual)[0]
    recipe = recipe.replace("'eventpregel ", f"'{shlex.quote(sys.executable)} -m eventpregel ")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}

    def sh(line):
        return subprocess.check_output(line, shell=True, env=environment, encoding="utf-8")

    path = folder / "tests" / "recordings" / "refund.jsonl"
    path.parent.mkdir(parents=True)
    export(path, False)
    sh(f"git init -q && {recipe} && git add .")
    export(path, True)
    shown = sh("git diff")
    assert "\n+pay calls send_money" in shown
    assert "hash" not in shown
    assert not re.search(r"(?m)^[-+](classify|find_)", shown)
