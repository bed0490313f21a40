import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner

from eventpregel import EventLog
from eventpregel.cli.main import main
from tests.audit import support

GRAPH = "eventpregel.examples.refund:graph"
PROGRAM = [sys.executable, "-m", "eventpregel"]

_PRELUDE = """
import os, time
from typing import Any, TypedDict
from eventpregel import *

class State(TypedDict, total=False):
    a: Any
    b: Any

def side_by_side(*nodes):
    builder = StateGraph(State)
    for node in nodes:
        builder.add_node(node).add_edge(START, node.__name__)
    return builder
"""


def cli(*words, code=0, input=None):
    """Run a command in this process. Any exception, which would be a traceback, fails the test."""
    result = CliRunner().invoke(main, list(map(str, words)), input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def out(*words, **options):
    return cli(*words, **options).stdout


def error(*words, code=2):
    return cli(*words, code=code).stderr


def data(*words, **options):
    return json.loads(out(*words, "--json", **options))


def events(*words):
    return [json.loads(line) for line in out("log", *words, "--json").splitlines()]


def module(source, path="agent.py"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(_PRELUDE + dedent(source), encoding="utf-8")


def offset_of(db, thread, kind, **fields):
    with EventLog(db, readonly=True) as log:
        return support.offset_of(log, kind, thread, **fields)


def spawn(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([*PROGRAM, *map(str, words)], encoding="utf-8", **options)


def on_a_terminal(*words, typed="", program=PROGRAM, **environment):
    """All that a command writes to a terminal of 80 columns."""
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "", **environment}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with (
        subprocess.Popen([*program, *words], env=environment, **streams),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        os.write(ours, typed.encode())
        shown = b""
        try:
            while chunk := screen.read(65536):
                shown += chunk
        except OSError:  # how Linux says that the other end has closed
            pass
    return shown.decode().replace("\r\n", "\n")
