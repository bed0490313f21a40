"""Text is laid out by the columns that it fills, not by its number of characters."""

import unicodedata
from typing import TypedDict

import pytest

from eventpregel import START, EventLog, StateGraph
from eventpregel.core.values.plain import brief
from eventpregel.core.values.widths import clip
from tests.cli.support import on_a_terminal, out

ACCENTED = "e\u0301"
State = TypedDict("State", {"注文の内容": str})  # noqa: UP013


def columns(text):
    wide = sum(unicodedata.east_asian_width(each) in "WF" for each in text)
    return len(text) + wide - sum(unicodedata.combining(each) > 0 for each in text)


@pytest.fixture
def db():
    builder = StateGraph(State).add_node("受付係", lambda state: {"注文の内容": "寿司" * 100})
    with EventLog("agent.db", fsync=False) as log:
        app = builder.add_edge(START, "受付係").compile(log)
        for thread in ("order-1", "注文の一番目", f"caf{ACCENTED}", "two\nlines, spelled"):
            app.invoke({}, {"configurable": {"thread_id": thread}})
    return "agent.db"


def test_the_columns_of_a_table_line_up(db):
    heading, *rows = out("threads", db).splitlines()
    assert [columns(row.partition("done")[0]) for row in rows] == [heading.index("STATUS")] * 4


@pytest.mark.parametrize("command", [["log"], ["why", "注文の内容"]])
def test_lines_are_cut_to_the_terminal(db, command):
    shown = on_a_terminal(command[0], db, "order-1", *command[1:], NO_COLOR="1")
    *_, last = (line for line in shown.splitlines() if "寿司" in line)
    assert columns(last) in (79, 80), shown


@pytest.mark.parametrize(
    ("text", "width", "shown"),
    [
        ("注文", 4, "注文"),
        ("注文a", 4, "注…"),
        ("注文注", 5, "注文…"),
        (ACCENTED * 3, 3, ACCENTED * 3),
        (ACCENTED * 4, 3, ACCENTED * 2 + "…"),
        ("👩\u200d🔬" * 3, 5, "👩\u200d🔬" * 2 + "…"),
    ],
)
def test_text_is_cut_between_whole_characters(text, width, shown):
    assert clip(text, width) == shown


def test_a_value_that_was_cut_says_so_however_narrow_it_is():
    assert brief(ACCENTED * 100, 40).endswith("…")
