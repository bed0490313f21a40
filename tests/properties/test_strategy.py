"""The other properties are only as good as the programs that they are given."""

from hypothesis import given, settings

from tests.properties import model
from tests.properties.oracle import interpret
from tests.properties.strategies import features, programs

FEATURES = {
    *(f"act {act}" for act in model.ACTS),
    *(f"a write to {key}" for key in ("prompt", *model.EXTRA_KEYS)),
    *(f"a subgraph with checkpointer={memory}" for memory in (None, True, False)),
    "a Command goes to the parent",
    "a Command routes",
    "a Send",
    "a breakpoint",
    "a conflict of writes",
    "a deferred node waits",
    "a join opens",
    "a node runs again",
    "a router runs",
    "a subgraph in a subgraph",
    "a wide state",
    "an Overwrite",
    "an error handler runs",
    "no reducers",
    "tasks run side by side",
    "the recursion limit",
    "two turns",
}


def test_drawn_programs_reach_every_feature_when_they_run():
    reached = set()

    @settings(max_examples=300, derandomize=True)
    @given(programs())
    def draw(program):
        reached.update(features(program, interpret(program)))

    draw()
    assert not FEATURES - reached
