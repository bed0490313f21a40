"""What holds for every command."""

import json
import os
import re
import shlex
import subprocess
import sys
import tracemalloc
from contextlib import redirect_stdout
from pathlib import Path

import click
import pytest

from eventpregel import START, Command, EventLog, StateGraph, effect, interrupt
from eventpregel.cli import terminal
from eventpregel.cli.main import main
from tests.audit.support import State, config, counter
from tests.cli.support import GRAPH, cli, data, error, module, on_a_terminal, out, spawn

MANUAL = Path(__file__).parents[2] / "docs" / "cli.md"
READERS = [
    "threads",
    "log t",
    "state t",
    "diff t 0",
    "why t a",
    "verify",
    "draw",
    "seal",
    "export t",
]

each_command = pytest.mark.parametrize("name", main.commands)


def with_db(words, db):
    name, *rest = words.split()
    return [name, db, *rest]


@each_command
def test_help_has_examples_that_parse(name):
    text = out(name, "--help")
    examples = re.findall(rf"(?m)^ +eventpregel {name}\b(.*)", text.partition("Example")[2])
    assert examples
    assert "--json" in text
    for example in examples:
        main.commands[name].make_context(name, shlex.split(example))


@each_command
def test_the_manual_has_every_command_and_option(name):
    manual = MANUAL.read_text(encoding="utf-8")
    section = re.search(rf"(?ms)^### `{name}`\n(.*?)(?=^##|\Z)", manual)
    assert section, f"docs/cli.md has no section for {name}"
    options = [p for p in main.commands[name].params if isinstance(p, click.Option)]
    flags = {flag for option in options for flag in option.opts} - {"--json"}
    assert flags <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", section[1]))


@pytest.mark.parametrize(
    "words", [*READERS, "view -o a.html", "delete t", "fork t"], ids=lambda words: words.split()[0]
)
def test_a_wrong_path_is_a_mistake_and_makes_no_file(folder, words):
    (folder / "notes.txt").write_text("not a log " * 100)
    assert "does not exist" in error(*with_db(words, "gone.db"))
    assert "notes.txt" in error(*with_db(words, "notes.txt"))
    assert "folder" in error(*with_db(words, "."))
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("state agent.db piad", "Did you mean 'paid'?"),
        ("state agent.db ''", "thread name '' cannot be used. It is empty"),
        ("state agent.db paid --at -1", "from 0 to 42"),
        ("state agent.db paid --ns x", "no open namespace"),
        ("log agent.db paid --from 99", "from 0 to 42"),
        ("log agent.db paid --from 9 --to 3", "is before"),
        ("log agent.db paid --since yesterday", "is not a time"),
        ("log agent.db paid --kind wrote", "task_wrote"),
        ("log agent.db --follow", "needs a live log and a THREAD"),
        ("why agent.db paid reciept", "Did you mean 'receipt'?"),
        ("export agent.db paid gone/a.jsonl", "Cannot write gone/a.jsonl"),
        ("verify agent.db --seal gone.seal", "Cannot read gone.seal"),
        ("verify agent.db piad", "Did you mean 'paid'?"),
        ("import agent.db gone.jsonl", "no file gone.jsonl"),
        ("import new.db agent.db", "is a log"),
        ("view agent.db piad", "Did you mean 'paid'?"),
        (f"resume {GRAPH} gone.db paid", "does not exist"),
        (f"resume {GRAPH} agent.db piad", "Did you mean 'paid'?"),
        (f"run {GRAPH} agent.db new", "no --input"),
        (f"run {GRAPH} agent.db new --input hello", "is not a state"),
        (f"run {GRAPH} agent.db new --config 3", "not a JSON object"),
        (f"recover {GRAPH} gone.db", "does not exist"),
    ],
)
def test_a_mistake_is_named(db, words, message):
    assert message in error(*shlex.split(words))


def test_reading_leaves_the_folder_as_it_was(folder):
    with EventLog("a.db") as log:
        counter().compile(log).invoke({"a": 0, "b": 3}, config())
    (folder / "a.db-lock").unlink()
    before = (folder / "a.db").read_bytes()
    for words in READERS:
        cli(*with_db(words, "a.db"))
    assert [path.read_bytes() for path in folder.iterdir()] == [before]


def test_a_url_in_the_wrong_place_does_not_show_its_password(db):
    url = "postgresql://ann:hunter2@db.invalid/agents"
    for words in ["threads", db, url], ["state", db, url], ["recover", url, db], [url]:
        message = error(*words)
        assert "ann:***@" in message
        assert "hunter2" not in message


@pytest.fixture
def hostile():
    """A log with escapes in every place where a name or a value can be."""
    evil = "x\x1b]0;owned\x07\x9b2J\u202e\r\nforged"

    @effect(name=evil)
    def call(**arguments):
        return {evil: evil}

    def ask(_):
        return {"a": {evil: call(**{evil: evil})}, "b": interrupt(evil)}

    def fail(_):
        raise ValueError(evil)

    node = evil.replace(":", "")
    builder = StateGraph(State).add_node(node, ask).add_node(fail)
    with EventLog("a.db") as log:
        app = builder.add_edge(START, node).add_edge(node, "fail").compile(log, name=evil)
        for thread in evil, "t":
            app.invoke({"a": {evil: evil}}, config(thread, evil))
        log.fork(evil, into="u")
        with pytest.raises(ValueError, match="forged"):
            app.invoke(Command(resume=evil), config("t", evil))
    return evil


def test_text_from_the_log_cannot_act_on_a_terminal(hostile):
    printed = [cli("state", "a.db", "x", code=2).output]
    for words in *READERS[:-2], "log", "log --full", "diff t u", "fork u", "why u a":
        printed += [cli(*with_db(words, "a.db"), *more).output for more in ([], ["--json"])]
    printed += [on_a_terminal(*with_db(words, "a.db")) for words in READERS[-2:]]
    cli("seal", "a.db", "a.seal")
    cli("export", "a.db", "u", "u.jsonl")
    printed += [
        out("delete", "a.db", hostile, "--forks", "--actor", hostile, "--reason", hostile),
        out("log", "a.db", "--kind", "thread_deleted"),
        error("import", "a.db", "u.jsonl"),
        cli("import", "a.db", "u.jsonl", "--force").output,
        out("verify", "a.db", "--seal", "a.seal"),
    ]
    for text in printed:
        assert_forges_no_line(text)


def assert_forges_no_line(text):
    assert text.replace("\n", "").isprintable(), text
    assert not re.search(r"(?m)^ *forged", text), text


def test_an_error_or_a_warning_that_quotes_the_log_forges_no_line(hostile):
    source = """
        import warnings
        def work(state):
            if state["b"] == "crash" and "RECOVER" not in os.environ: os._exit(9)
            warnings.warn(state["a"])
            raise ValueError(state["a"] + {})
        graph = side_by_side(work)
    """
    module(source.format("''"))
    module(source.format("'!'"), "changed.py")
    run = "run", "agent:graph", "b.db", hostile, "--input", json.dumps({"a": hostile, "b": 0})
    crash = *run[:3], "c", "--input", json.dumps({"a": hostile, "b": "crash"})
    with spawn(*crash) as crashed:
        crashed.communicate()
    printed = []
    for words in [
        run,
        ("--traceback", "resume", *run[1:4]),
        ("recover", "agent:graph", "b.db"),
        ("replay", "changed:graph", "b.db"),
    ]:
        with spawn(*words, env={**os.environ, "RECOVER": "1"}) as process:
            printed.append("\n".join(process.communicate()))
    for text in printed:
        assert "forged" in text
        assert_forges_no_line(text)


@pytest.mark.parametrize("colour", [False, True])
def test_a_command_that_forgets_to_escape_still_prints_one_line(capsys, monkeypatch, colour):
    monkeypatch.setattr(terminal, "_takes_colour", lambda _: colour)
    painted = terminal.paint("ours", "good")
    terminal.say(painted + "\x1b[8m\x1b[1A\r\n\x85\u2028")
    assert capsys.readouterr().out == painted + r"\x1b[8m\x1b[1A\r\n\x85\u2028" + "\n"
    assert ("\x1b" in painted) == colour


def test_colour_and_clipping_only_on_a_terminal(db):
    coloured = on_a_terminal("log", db, "paid")
    assert "\x1b[" in coloured
    assert max(map(len, click.unstyle(coloured).splitlines())) == 80
    assert "… by customer" in click.unstyle(coloured)
    assert "\x1b" not in on_a_terminal("log", db, "paid", NO_COLOR="1")
    assert "\x1b" not in spawn("log", db, "paid").communicate()[0]


def test_long_work_has_a_progress_bar_that_is_erased():
    script = (
        "from eventpregel.cli.terminal import progress\nimport sys, threading\n"
        "drawn, write = threading.Event(), sys.stderr.write\n"
        "sys.stderr.write = lambda text: (write(text), '50%' in text and drawn.set())[0]\n"
        "with progress('Verifying', lambda: 10) as advance:\n advance(5); drawn.wait(60)"
    )
    shown = on_a_terminal("-c", script, program=[sys.executable])
    assert re.search(r"Verifying  \[#+-+\] +50%", shown)
    assert shown.endswith("\r\x1b[K\x1b[?25h")


@pytest.mark.parametrize("words", ["log paid", "export paid", "threads --json"])
def test_a_closed_pipe_ends_quietly(db, words):
    with spawn(*with_db(words, db)) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_an_ascii_terminal_is_no_obstacle(db, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    printed, complaints = spawn("why", db, "paid", "receipt").communicate()
    assert ("by manager" in printed, complaints) == (True, "")


def test_start_up_imports_nothing_heavy():
    script = "import sys, eventpregel.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"asyncio", "langchain_core", "numpy", "psycopg", "pydantic", "sqlite_utils"}
    assert heavy.isdisjoint(loaded)


@pytest.fixture(scope="module")
def long_logs(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("long") / "a.db" for _ in range(2)]
    for path, steps in zip(paths, (900, 2700), strict=True):
        with EventLog(path, fsync=False) as log:
            run = config(recursion_limit=steps + 1)
            counter().compile(log).invoke({"a": 0, "b": steps}, run, durability="exit")
    return paths


@pytest.mark.parametrize("words", ["log t", "why t a", "export t", "verify"])
def test_memory_does_not_grow_with_the_log(long_logs, words):
    def peak(db):
        with open("out.txt", "w", encoding="utf-8") as sink, redirect_stdout(sink):
            tracemalloc.start()
            try:
                main(with_db(words, str(db)), standalone_mode=False)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    short, long = map(peak, long_logs)
    assert long < short * 1.25


def test_the_demo_names_commands_that_work_and_ends_with_the_inbox(folder, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda _: True)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    text = out("demo")
    assert "scripted" in text
    commands = re.findall(r"(?m)^  eventpregel (.*)", text)
    assert commands.pop() == "serve eventpregel.examples.refund:graph demo.db"
    assert text.endswith(" demo.db\n")
    assert "/#view=inbox" in text
    assert [each["thread"] for each in data("threads", "demo.db", "--status", "paused")] == [
        "refund-1-waiting"
    ]
    assert len(commands) > 4
    for command in commands:
        cli(*shlex.split(command))
    assert data("state", "demo.db", "refund-1")["approved"] is True
    assert "receipt" not in data("state", "demo.db", "refund-1-declined")


def test_without_the_server_the_demo_and_the_live_page_name_its_extra(monkeypatch):
    with monkeypatch.context() as patch:
        for name in "starlette", "eventpregel.server.app":
            patch.setitem(sys.modules, name, None)
        assert 'pip install ".[serve]"' in out("demo")
        assert "[serve]" in error("view", "demo.db", "--live")


def test_a_second_demo_adds_to_the_first():
    first, second = data("demo"), data("demo")
    assert second["threads"][0]["thread"] == "refund-2"
    assert data("threads", "demo.db") == first["threads"] + second["threads"]


def test_the_demo_spares_a_foreign_file_and_goes_elsewhere(folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    (folder / "demo.db").write_text("my notes")
    assert len(data("threads", data("demo")["log"])) == 3
    assert (folder / "demo.db").read_text() == "my notes"
