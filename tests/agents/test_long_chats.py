"""A long conversation keeps its trees through user code. That saves work, and changes nothing."""

import gc
import hashlib
from collections import Counter
from typing import Annotated, Any, TypedDict
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eventpregel as ep
from benchmarks import agents
from benchmarks.engines import EventPregel
from eventpregel.codec import ValueCodec
from eventpregel.codec.copy_plans import CopyPlan
from eventpregel.codec.encoder import Encoder
from eventpregel.core import packing
from eventpregel.core.values import deltas, digest, lanes
from eventpregel.log.eventlog import repository_of

messages = pytest.importorskip("langchain_core.messages")
pydantic = pytest.importorskip("pydantic")

THREAD = {"configurable": {"thread_id": "t"}}
POINTS = ["prompt", "after", "write", "reducer", "router", "validator", "effect", "result"]
CHANGES = [
    lambda message: setattr(message, "content", message.content + "!"),
    lambda message: message.additional_kwargs.update(n=1),
    lambda message: message.additional_kwargs.update(n=True),
    lambda message: message.additional_kwargs.setdefault("seen", []).append((1,)),
    lambda message: message.response_metadata.update(kept=[]),
    lambda message: setattr(message, "name", None),
    lambda message: setattr(message, "unforeseen", 1),
]


def converse(shape, changes):
    """What a chat returns and logs, if user code changes messages in place as `changes` says."""
    turn, model = 0, agents.instant_model()

    def at(point, history):
        for when, where, index, change in changes:
            if (when, where) == (turn, point) and history:
                CHANGES[change](history[index % len(history)])
        return history

    def reducer(old, new):
        return at("reducer", ep.add_messages(old, new))

    rule = reducer if "reducer" in shape else ep.add_messages

    class Plain(TypedDict):
        messages: Annotated[list, rule]

    class Checked(pydantic.BaseModel):
        messages: Annotated[Any, pydantic.AfterValidator(lambda v: at("validator", v)), rule]

    @ep.effect
    def count(history):
        return len(at("effect", history))

    def read(state):
        return state.messages if "pydantic" in shape else state["messages"]

    def reply(state):
        history = at("prompt", read(state))
        answer = model.invoke([messages.SystemMessage("Be brief."), *history])
        answer.id = f"answer {turn} of {count(at('after', history))}"
        return {"messages": [*at("write", history), answer] if "whole" in shape else [answer]}

    def around(node):
        builder = ep.StateGraph(Checked if "pydantic" in shape else Plain).add_node("reply", node)
        builder.add_conditional_edges("reply", lambda state: at("router", read(state)) and ep.END)
        return builder.add_edge(ep.START, "reply")

    with ep.EventLog() as log:
        app = around(around(reply).compile() if "subgraph" in shape else reply).compile(log)
        results = []
        for turn in range(5):
            said = [
                messages.HumanMessage(f"{n}", id=f"{turn}.{n}") for n in range(1 if turn else 20)
            ]
            result = app.invoke({"messages": said}, THREAD)["messages"]
            results.append(ValueCodec().encode(result))
            at("result", result)
        calls = [(e.args, e.digest) for e in log.events("t") if e.kind == "effect_started"]
        repository_of(log).drop_cache()
        assert deltas.same(ValueCodec().encode(log.state("t")["messages"]), results[-1])
        return repr(results), repr(calls)


@settings(max_examples=max(settings().max_examples // 5, 12))
@given(
    st.sets(st.sampled_from(["subgraph", "reducer", "pydantic", "whole"])),
    st.lists(
        st.tuples(
            st.integers(2, 4),
            st.sampled_from(POINTS),
            st.integers(5, 7),
            st.integers(0, len(CHANGES) - 1),
        ),
        min_size=3,
        max_size=12,
    ),
)
def test_changes_in_place_have_the_same_outcome_with_and_without_the_cache(shape, changes):
    cached = converse(shape, changes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ValueCodec, "caching_in", lambda codec, lists: codec)
        assert cached == converse(shape, changes)


@pytest.mark.parametrize("shape", [(), ("subgraph",), ("pydantic",), ("subgraph", "pydantic")])
def test_only_a_write_or_a_reducer_changes_the_conversation(shape):
    points = set(POINTS) - {"write", "reducer", "validator"}
    changes = [(turn, point, 6, 0) for turn in range(5) for point in points]
    assert converse(shape, changes)[0] == converse(shape, [])[0]


@pytest.fixture
def work(monkeypatch):
    """Counts the dicts and objects encoded, and the bytes hashed or spelled out for comparing."""
    done = Counter()

    def counted(owner, name, measure):
        function = getattr(owner, name)

        def counting(*args):
            result = function(*args)
            done[name] += measure(result)
            return result

        monkeypatch.setattr(owner, name, counting)

    counted(Encoder, "fields", lambda tree: 1)
    counted(digest, "canonical", len)  # All that a digest hashes comes from here.
    for module in (deltas, lanes, packing):
        counted(module, "spelled", len)
    return done


def agent(log):
    create_agent = pytest.importorskip("langchain.agents").create_agent

    def look_up(order: int) -> str:
        """Look an order up."""
        return hashlib.sha256(b"%d" % order).hexdigest()

    return ep.adopt(create_agent(agents.instant_model(True), [look_up], system_prompt="Hi."), log)


@pytest.mark.parametrize("shape", ["plain", "subgraph", "reducer", "pydantic", "create_agent"])
def test_a_turn_encodes_and_hashes_no_more_as_the_chat_grows(work, shape):
    def turn_after(count):
        with ep.EventLog() as log:
            is_agent = shape == "create_agent"
            app = agent(log) if is_agent else agents.chat_graph(EventPregel(), shape).compile(log)
            history = [messages.HumanMessage(agents.text("old", n)) for n in range(count)]
            app.invoke({"messages": history}, THREAD)
            agents.talk(app, 4)
            work.clear()
            agents.talk(app, 1)
            return work.copy()

    short, long = turn_after(30), turn_after(300)
    assert short.keys() == {"fields", "canonical", "spelled"}
    assert {name: count for name, count in long.items() if count > 1.05 * short[name]} == {}


def test_injected_state_tells_calls_apart_in_the_same_way_in_a_subgraph_with_no_log():
    from langchain_core.tools import tool

    @tool
    def look(state: Annotated[dict, ep.InjectedState]) -> str:
        """Read the state."""
        return "seen"

    look.metadata = {"readOnlyHint": True}
    asking = messages.AIMessage("", id="1", tool_calls=[{"name": "look", "args": {}, "id": "c"}])

    def around(node):
        return ep.StateGraph(ep.MessagesState).add_node("n", node).add_edge(ep.START, "n")

    def traits(checkpointer):
        with ep.EventLog() as log:
            app = around(around(ep.ToolNode([look])).compile(checkpointer)).compile(log)
            app.invoke({"messages": [asking]}, THREAD)
            started = (e for e in log.events("t") if e.kind == "effect_started")
            return [e.traits["state.messages"] for e in started]

    [logged] = traits(None)
    assert traits(False) == [logged]


@pytest.mark.parametrize("shape", ["plain", "subgraph", "pydantic", "create_agent"])
def test_a_turn_leaves_nothing_that_only_the_garbage_collector_can_free(shape):
    with ep.EventLog() as log:
        is_agent = shape == "create_agent"
        app = agent(log) if is_agent else agents.chat_graph(EventPregel(), shape).compile(log)
        agents.talk(app, 2)
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            agents.talk(app, 1)
            gc.collect()
            left = {type(each) for each in gc.garbage}
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    assert {cls for cls in left if cls.__module__.startswith("eventpregel")} == set()


@pytest.mark.parametrize(
    ("shape", "copies", "checks"),
    [("plain", 2, 1), ("subgraph", 2, 1), ("pydantic", 2, 1), ("reducer", 4, 3)],
)
def test_a_turn_copies_and_checks_the_conversation_only_around_user_code(shape, copies, checks):
    def counting(name):
        return mock.patch.object(CopyPlan, name, autospec=True, side_effect=getattr(CopyPlan, name))

    with ep.EventLog() as log:
        app = agents.chat_graph(EventPregel(), shape).compile(log)
        agents.talk(app, 20)
        with counting("copies") as copying, counting("are_copies") as checking:
            agents.talk(app, 1)
    assert (copying.call_count, checking.call_count) == (copies, checks)
