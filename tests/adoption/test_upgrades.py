"""Agents that LangGraph built are checked and migrated like any other graph."""

import pytest

import eventpregel
from tests.adoption.agents import AGENTS, ASK, LOOK, World
from tests.adoption.support import CONTEXT, invoke


@pytest.mark.filterwarnings("ignore:.*(create_react_agent|in beta)")
@pytest.mark.parametrize("name", list(AGENTS)[::6])
def test_an_agent_that_has_not_changed_passes_a_check(name, log, tmp_path):
    world = World(tmp_path)
    graph, inputs = AGENTS[name](world)
    app = eventpregel.adopt(graph, log)
    invoke(app, inputs[0])
    made = list(world.calls)
    report = eventpregel.check(graph, log, context=CONTEXT)
    assert (report.ok, report.skipped, world.calls) == (True, {}, made), str(report)


def test_a_subagent_goes_on_after_its_node_and_a_call_in_its_tool_are_renamed(log, tmp_path):
    from langchain.agents import create_agent
    from langchain.tools import tool
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, interrupt

    world = World(tmp_path)

    def version(node, call):
        @tool
        def refund(order: str) -> str:
            """Refund an order."""
            eventpregel.effect(lambda: world.calls.append("paid"), name=call)()
            return interrupt("Tell the customer?")

        model = world.model([LOOK, ("refund", {"order": "A"})], "Done.")
        agent = create_agent(model, [world.look_up, refund])
        builder = StateGraph(MessagesState).add_node(node, agent).add_edge(START, node)
        return eventpregel.adopt(builder.compile(), log)

    [question] = invoke(version("agent", "charge"), ASK)["__interrupt__"]
    new = version("refunds", "pay")
    assert not eventpregel.check(new).ok
    renames = {"rename_nodes": {"agent": "refunds"}, "rename_effects": {"charge": "pay"}}
    assert (report := eventpregel.migrate(new, allow_unchecked=True, **renames)).ok, str(report)
    assert invoke(new, Command(resume={question.id: "yes"}))["messages"][-1].content == "Done."
    assert sorted(world.calls) == ["look_up A", "model", "model", "paid"]
    assert new.replay(log).ok


def test_an_agent_that_is_only_async_is_checked_and_replayed_from_blocking_code(log, tmp_path):
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_tool_call
    from langchain.tools import tool
    from langgraph.types import interrupt

    @tool
    async def refund(order: str) -> str:
        """Refund an order."""
        return interrupt("Refund?")

    @wrap_tool_call
    async def passing(request, handler):
        return await handler(request)

    model = World(tmp_path).model([("refund", {"order": "A"})], "Done.")
    app = eventpregel.adopt(create_agent(model, [refund], middleware=[passing]), log)
    invoke(app, ASK, is_async=True)
    assert (report := eventpregel.check(app)).ok, str(report)
    assert (report := eventpregel.replay_all(app, log)).ok, str(report)
