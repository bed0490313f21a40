"""How each kind of channel merges a step's writes, and the low-level `Pregel`."""

import threading
from operator import add
from typing import Annotated, TypedDict

import pytest

from eventpregel import (
    MISSING,
    AnyValue,
    BaseChannel,
    BinaryOperatorAggregate,
    Command,
    EmptyChannelError,
    EphemeralValue,
    InvalidUpdateError,
    LastValue,
    NamedBarrierValue,
    NodeBuilder,
    Overwrite,
    Pregel,
    Topic,
    UntrackedValue,
    interrupt,
)
from tests.engine.support import THREAD, graph


def state_with(channel):
    return TypedDict("State", {"key": Annotated[int, channel], "trail": Annotated[list, add]})


def put(value):
    return lambda state: {"key": value}


def look(state):
    return {"trail": [state.get("key", "empty")]}


class Mean(BaseChannel):
    """Shows the mean of all its writes, and saves their sum and number."""

    total = number = 0

    def from_checkpoint(self, checkpoint):
        fresh = Mean(self.typ)
        if checkpoint is not MISSING:
            fresh.total, fresh.number = checkpoint
        return fresh

    def checkpoint(self):
        return self.total, self.number

    def update(self, values):
        self.total += sum(values)
        self.number += len(values)
        return bool(values)

    def get(self):
        if not self.number:
            raise EmptyChannelError
        return self.total / self.number


@pytest.mark.parametrize(
    ("channel", "seen"),
    [
        (add, [7, 7]),
        (BinaryOperatorAggregate(int, max), [4, 4]),
        (AnyValue, [2, "empty"]),
        (EphemeralValue(int, guard=False), [2, "empty"]),
        (UntrackedValue(int, guard=False), [2, 2]),
        (Topic, [[4, 2], "empty"]),
        (Topic(int, accumulate=True), [[1, 4, 2], [1, 4, 2]]),
        (Mean, [7 / 3, 7 / 3]),
    ],
)
def test_two_writes_as_the_next_two_steps_see_them(run, any_log, channel, seen):
    actions = {"a": put(4), "b": put(2), "then": look, "later": look}
    builder = graph("START a then later", "START b", schema=state_with(channel), **actions)
    assert run.invoke(builder.compile(any_log), {"key": 1})["trail"] == seen


@pytest.mark.parametrize("channel", [LastValue, EphemeralValue, UntrackedValue])
def test_a_second_writer_is_an_error_that_names_both_and_the_cure(run, any_log, channel):
    builder = graph("START a", "START b", schema=state_with(channel), a=put(1), b=put(1))
    with pytest.raises(InvalidUpdateError, match=r"'key'.*give it a reducer.*'a' and 'b'"):
        run.invoke(builder.compile(any_log), {})


def test_an_overwrite_replaces_the_value_and_its_siblings_writes(run, any_log):
    reset = {"trail": Overwrite(["reset"])}
    app = graph("START a b z", "a c", "a d", c=lambda state: reset).compile(any_log)
    assert run.invoke(app, {})["trail"] == ["reset", "z"]


def test_two_overwrites_in_a_step_are_an_error(run):
    def reset(state):
        return {"trail": Overwrite([])}

    with pytest.raises(InvalidUpdateError, match=r"one Overwrite a step.*'a' and 'b'"):
        run.invoke(graph("START a", "START b", a=reset, b=reset).compile(), {})


def test_an_untracked_value_is_any_object_for_one_run(run, log):
    lock = threading.Lock()

    def use(state):
        return {"trail": [state["key"] is lock]}

    schema = state_with(UntrackedValue)
    builder = graph("START a use look", schema=schema, a=put(lock), use=use, look=look)
    app = builder.compile(log, interrupt_before=["look"])
    run.invoke(app, {})
    assert run.invoke(app, None) == {"trail": [True, "empty"]}


def test_a_custom_channel_goes_on_from_what_it_saved_and_the_log_shows_its_value(run, log):
    builder = graph("START a", schema=state_with(Mean), a=lambda s: {"key": interrupt("next?")})
    app = builder.compile(log)
    run.invoke(app, {"key": 10})
    assert run.invoke(app, Command(resume=20))["key"] == 15.0
    assert log.state("t")["key"] == 15.0


def pregel(nodes, channels, **options):
    options = {"input_channels": "in", "output_channels": "out", **options}
    channels = {"in": EphemeralValue(int), "out": LastValue(int), **channels}
    return Pregel(nodes=nodes, channels=channels, **options)


def test_pregel_nodes_wake_on_the_channels_that_they_follow(run, any_log):
    nodes = {
        "double": NodeBuilder().subscribe_only("in").do(lambda n: n * 2).write_to("mid", base=100),
        "sum": NodeBuilder()
        .subscribe_to("mid")
        .read_from("base")
        .do(lambda both: both["mid"] + both["base"])
        .do(str)
        .write_to("out"),
    }
    app = pregel(nodes, {"mid": LastValue(int), "base": LastValue(int)}, checkpointer=any_log)
    assert run.invoke(app, 4) == "108"


def test_a_named_barrier_opens_when_every_name_has_come(run, any_log):
    nodes = {
        "quick": NodeBuilder().subscribe_only("in").write_to(gate="quick", relay=lambda n: n),
        "slow": NodeBuilder().subscribe_only("relay").write_to(gate="slow"),
        "last": NodeBuilder().subscribe_to("gate", read=False).write_to(out=1),
    }
    channels = {"gate": NamedBarrierValue(str, {"quick", "slow"}), "relay": LastValue(int)}
    app = pregel(nodes, channels, checkpointer=any_log)
    order = [name for chunk in run.stream(app, 0, stream_mode="updates") for name in chunk]
    assert order == ["quick", "slow", "last"]


def test_a_named_barrier_refuses_another_name(run):
    nodes = {"a": NodeBuilder().subscribe_only("in").write_to(gate="z")}
    with pytest.raises(InvalidUpdateError, match=r"waits for \['a', 'b'\], and got 'z'"):
        run.invoke(pregel(nodes, {"gate": NamedBarrierValue(str, "ab")}), 0)


def test_a_pregel_pauses_and_keeps_its_aggregate_between_turns(run, log):
    nodes = {"add": NodeBuilder().subscribe_only("in").write_to("out")}
    channels = {"out": BinaryOperatorAggregate(int, add)}
    app = pregel(nodes, channels, checkpointer=log, interrupt_before_nodes=["add"])
    assert [run.invoke(app, given) for given in (3, None, 4, None)] == [None, 3, None, 7]
    assert app.get_state(THREAD).values["out"] == 7


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (NodeBuilder().subscribe_only("in").write_to("outt"), "no channel 'outt'. Did you mean"),
        (NodeBuilder().subscribe_only("out"), "No node subscribes to the input 'in'"),
    ],
)
def test_a_broken_pregel_is_refused(node, message):
    with pytest.raises(ValueError, match=message):
        pregel({"a": node}, {})
