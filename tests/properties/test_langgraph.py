"""LangGraph as a second oracle: the same drawn programs ask and compute the same."""

import importlib

import pytest
from hypothesis import assume, given

from eventpregel import EventLog
from tests.properties import model
from tests.properties.building import World
from tests.properties.driving import Driver, share
from tests.properties.model import picture
from tests.properties.strategies import expect, programs

pytest.importorskip("langgraph")

DIFFERENCES = {
    "a deferred node waits for Sends alone",  # LangGraph runs it beside them, and again after.
    "a subgraph remembers an earlier call",  # In a resumed run, LangGraph skips the later call.
    "a Command goes to the parent beside other tasks",  # LangGraph lets the tasks race.
    "a subgraph with checkpointer=False",  # LangGraph cannot deliver an answer into one.
}


class LangGraph:
    """The names that a program imports, and stand-ins for those that LangGraph lacks."""

    def __getattr__(self, name):
        for module in ("graph", "types", "channels", "errors", "func", "checkpoint.memory"):
            if found := getattr(importlib.import_module(f"langgraph.{module}"), name, None):
                return found
        raise AttributeError(name)

    def effect(self, function, **_):
        return function

    def idempotency_key(self):
        return None


LANGGRAPH = LangGraph()


class CopyingReducers:
    """LangGraph applies an in-place reducer again for a router, and to the checkpoints it holds."""

    chain, highest = model.chain, model.highest

    def pile(old, new):
        return model.pile(list(old), new)

    def table(old, new):
        return model.table(dict(old), new)


class Traveller(Driver):
    """Uses only what both engines offer."""

    def state(self, thread):
        return picture(self.app.get_state(self.config(thread)).values)

    def history(self, thread):
        found = self.app.get_state_history(self.config(thread))
        # At an input's own checkpoint, LangGraph still shows the last turn's fleeting values.
        return [
            (s.metadata["step"], s.metadata["source"] == "input" or picture(s.values), s.next)
            for s in found
        ]


@share(40)
@given(programs(portable=True, conflicts=False))
def test_langgraph_gives_the_same_results(program):
    assume(DIFFERENCES.isdisjoint(expect(program).features))
    world = World(reducers=CopyingReducers)
    theirs = Traveller(program, LANGGRAPH.InMemorySaver(), world, api=LANGGRAPH, durability="sync")
    with EventLog() as log:
        ours = Traveller(program, log)
        assert ours.play("t") == theirs.play("t")
        assert ours.history("t") == theirs.history("t")
    # LangGraph lists an answered question again if its task then fails.
    assert set(ours.answered) == set(theirs.answered)
