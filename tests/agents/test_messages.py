from typing import Annotated, TypedDict

import pytest

pytest.importorskip("langchain_core")

from hypothesis import example, given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage

from eventpregel import (
    REMOVE_ALL_MESSAGES,
    Command,
    EventLog,
    Overwrite,
    add_messages,
    effect,
    interrupt,
)
from tests.agents.support import T, assert_replays, line


def ids(state):
    return [message.id for message in state["messages"]]


WRITES = {
    "text": lambda: "x",
    "pair": lambda: [("ai", "x")],
    "dict": lambda: {"role": "assistant", "content": "x"},
    "message": lambda: AIMessage("x"),
    "chunk": lambda: [AIMessageChunk("x")],
    "overwrite": lambda: Overwrite([AIMessage("x")]),
    "merged by the node": lambda: add_messages(["x"], [AIMessage("y"), ("ai", "z")]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_ids_are_minted_and_replay(log, write):
    inner = line(say=lambda s: {"messages": write()}).compile()
    app = line(
        say=lambda s: {"messages": write()},
        call=lambda s: inner.invoke({"messages": [HumanMessage("fresh")]}),
        note=lambda s: {"messages": [("ai", " ".join(ids(s)))]},
    ).compile(checkpointer=log)
    state = app.invoke({"messages": "hi"}, T)
    assert len(set(ids(state))) == len(state["messages"])
    assert not any(key.startswith("lc_") for key in ids(state))
    assert_replays(app, log)


def test_the_callers_messages_keep_their_ids(log):
    app = line(reply=lambda s: {"messages": [("ai", "ok")]}).compile(checkpointer=log)
    first, edit = HumanMessage("one"), HumanMessage("edit")
    app.invoke({"messages": [first]}, T)
    state = app.invoke({"messages": [first, "two"]}, T)
    assert [message.content for message in state["messages"]] == ["one", "ok", "two", "ok"]
    app.update_state(T, {"messages": [RemoveMessage(first.id), edit]})
    assert ids(log.state("t")) == [*ids(state)[1:], edit.id]
    assert "id" not in first.model_fields_set
    assert_replays(app, log)


def test_a_subgraph_hands_the_conversation_back_without_doubles(log):
    inner = line(a=lambda s: {"messages": AIMessage("a")}, ask=lambda s: interrupt("?") and None)
    app = line(sub=inner.compile(), same=lambda s: s).compile(checkpointer=log)
    app.invoke({"messages": [HumanMessage("hi")]}, T)
    before = ids(app.get_state(T, subgraphs=True).tasks[0].state.values)
    assert ids(app.invoke(Command(resume=True), T)) == before
    assert len(before) == 2
    assert_replays(app, log)


def test_an_effect_given_new_messages_is_served_on_resume(log):
    calls = []
    ask = effect(calls.append, name="ask")

    def node(state):
        ask(add_messages(state["messages"], [HumanMessage("more"), "and more"]))
        interrupt("?")

    app = line(node=node).compile(checkpointer=log)
    app.invoke({"messages": "hi"}, T)
    app.invoke(Command(resume=True), T)
    assert len(calls) == 1


def test_a_reducer_built_on_it_replays(log):
    class Window(TypedDict):
        messages: Annotated[list, lambda old, new: add_messages(old, new)[-2:]]

    app = line(Window, say=lambda s: {"messages": [AIMessage("a"), "b"]}).compile(checkpointer=log)
    for _ in range(2):
        state = app.invoke({"messages": [HumanMessage("hi")]}, T)
    assert [message.content for message in state["messages"]] == ["a", "b"]
    assert_replays(app, log)


KEYS = st.sampled_from("abcde")
MESSAGES = st.one_of(
    st.builds(lambda text, key: AIMessage(text, id=key), st.text("xy", max_size=2), KEYS),
    (KEYS | st.just(REMOVE_ALL_MESSAGES)).map(RemoveMessage),
)


@given(st.lists(MESSAGES, max_size=6))
def test_the_barrier_agrees_with_the_function(new):
    def outcome(call):
        try:
            return call()
        except ValueError as error:
            return error.args

    old = [HumanMessage("1", id="a"), HumanMessage("2", id="b")]
    app = line(say=lambda s: {"messages": new}).compile()
    direct = outcome(lambda: add_messages(old, new))
    assert outcome(lambda: app.invoke({"messages": old})["messages"]) == direct


def test_a_format_is_refused():
    with pytest.raises(TypeError, match="does not support the argument 'format'"):
        add_messages(format="langchain-openai")


TURNS = st.tuples(
    st.sampled_from(["append", "overwrite", "rewind"]),
    st.lists(st.sampled_from("abcde"), min_size=1, max_size=3, unique=True),
)


@given(st.lists(TURNS, max_size=8))
@example([("append", "a"), ("append", "b"), ("overwrite", "c"), ("append", "c")])
def test_a_known_id_is_found_however_the_conversation_has_changed(turns):
    with EventLog() as log:
        app = line(idle=lambda state: {}).compile(log)
        past = []
        for number, (how, keys) in enumerate(turns):
            new = [AIMessage(str(number), id=key) for key in keys]
            config, old = past[0 if how == "rewind" else -1] if past else (T, [])
            expected = new if how == "overwrite" else add_messages(old, new)
            given = Overwrite(new) if how == "overwrite" else new
            assert app.invoke({"messages": given}, config)["messages"] == expected
            past.append((app.get_state(T).config, expected))
