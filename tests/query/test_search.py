from typing import Annotated, TypedDict

import pytest

from eventpregel import StateGraph, migrate
from tests.audit.support import config, line, offset_of
from tests.query.support import answer, rows, say, shop, store

TEXTS = {
    "mail": "Write to Ann.Smith@Example.com\nsoon",
    "longer": "joann.smith@example.com plans C# work",
    "code": 'C++ AND "NEAR" col:umn 100% *',
    "chinese": "客户王伟要求退款",
    "japanese": "山田さんのケトルが割れたorder7",
    "german": "Straße, MÜLLER🥰",
    "data": {"cust_1042": None, "ids": [77123, 5.5]},
}


@pytest.mark.parametrize(
    ("text", "threads"),
    [
        ("ann.smith@example.com", ["mail"]),
        ("ann smith", []),
        (".com  soon", ["mail"]),
        ("plan", []),
        ("c++", ["code"]),
        ('AND "NEAR', ["code"]),
        ("col:umn", ["code"]),
        ("*", ["code"]),
        ("%", ["code"]),
        ("mail OR code", []),
        ("王伟", ["chinese"]),
        ("款", ["chinese"]),
        ("伟王", []),
        ("ｹﾄﾙ", ["japanese"]),
        ("order7", ["japanese"]),
        ("strasse, mu\u0308ller", ["german"]),
        ("🥰", ["german"]),
        ("cust_1042", ["data"]),
        ("77123", ["data"]),
        ("\0\udc80", []),
    ],
)
def test_the_text_is_found_as_it_is_written(memory, text, threads):
    store(memory, **TEXTS)
    assert [found["thread"] for found in memory.search(text)] == threads


def test_prompts_results_answers_state_and_metadata_are_searched(memory):
    app = shop(memory)
    say(app, "t", "I am Zoe", amount=31, actor="desk-4")
    answer(app, "t", "fine by me")

    def kinds(text):
        return [found["kind"] for found in memory.search(text)]

    assert kinds("zoe") == ["run_started", "effect_started"]
    assert kinds("paid 31") == ["effect_finished", "task_wrote"]
    assert kinds("desk-4") == ["run_started"]
    [found] = memory.search("by me")
    assert (found["offset"], found["node"]) == (offset_of(memory, "interrupt_answered"), "settle")
    assert found["text"] == "fine by me actor: manager"
    with pytest.raises(ValueError, match="empty"):
        memory.search(" ")


def test_the_index_grows_with_what_is_new_and_misses_none_of_it(memory):
    def revise(state):
        number = state["b"] + 1
        page = state["a"]["page"].replace(f"ref-{number - 1}.", f"ref-{number}.")
        notes = state["a"]["notes"] | {f"name{number}": "x " * 40}
        return {"a": {"page": page, "notes": notes}, "b": number}

    builder = line(revise=revise).add_conditional_edges(
        "revise", lambda s: "revise" if s["b"] < 90 else []
    )
    page = " ".join(f"w{n}" for n in range(2000))
    given = {"a": {"page": f"{page} ref-0. {page}", "notes": {}}, "b": 0}
    builder.compile(memory).invoke(given, config(recursion_limit=100))
    assert all(memory.search(f"ref-{n}") and memory.search(f"name{n}") for n in (1, 11, 50, 90))
    assert rows(memory, "SELECT sum(length(text)) FROM texts")[0][0] < 200_000


def test_what_only_a_reducer_wrote_is_found(memory):
    class State(TypedDict):
        ticket: Annotated[str, lambda old, new: f"T{new}X"]

    builder = StateGraph(State).add_node("node", lambda state: {"ticket": "9"})
    builder.set_entry_point("node").compile(memory).invoke({"ticket": "1"}, config())
    assert [found["kind"] for found in memory.search("t9x")] == ["versions_bumped"]


def test_what_only_a_migration_wrote_is_found(memory):
    app = shop(memory)
    say(app, "t", amount=5)
    migrate(app, values={"receipt": "pending-88"})
    assert [found["kind"] for found in memory.search("pending-88")] == ["graph_migrated"]
