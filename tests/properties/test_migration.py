"""A thread that is cut anywhere and migrated ends as it would have, and does nothing twice."""

from types import SimpleNamespace
from typing import TypedDict

from hypothesis import example, given
from hypothesis import strategies as st

import eventpregel
from eventpregel import START, EventLog, check, migrate, why
from tests.properties import model
from tests.properties.building import Builder
from tests.properties.driving import (
    Driver,
    assert_each_call_is_made_once,
    is_turn,
    restore,
    rows,
    share,
    snapshots_at_every_commit,
)
from tests.properties.model import Graph, Jump, Node, Outcome, Program, Push, number
from tests.properties.strategies import programs
from tests.properties.test_recovery import Recording

EFFECTS = ("fetch", "once", "refused", "flaky", "ask_in_effect", "job")


def first_name(name):
    return name.partition("~")[0]


def as_first_named(state):
    return {first_name(key): value for key, value in state.items()}


class Version(Builder):
    """The same program, in which each version renames most nodes, keys and effects."""

    def __init__(self, program, world, is_async, version, seed):
        self.version, self.seed = version, seed
        api = SimpleNamespace(
            **{name: getattr(eventpregel, name) for name in ("Command", "Send", "Overwrite")},
            **{name: getattr(eventpregel, name) for name in ("interrupt", "idempotency_key")},
            START=START,
            RetryPolicy=eventpregel.RetryPolicy,
            StateGraph=lambda *schema, **ends: Renaming(
                eventpregel.StateGraph(*schema, **ends), self
            ),
        )
        super().__init__(program, world, is_async)
        self.api = api
        self.state, self.input, self.output = (
            TypedDict("State", self.keyed(schema.__annotations__))
            for schema in (self.state, self.input, self.output)
        )
        self.effects = {
            name: eventpregel.effect(
                self._effect(name), name=self.name(name), at_most_once=name == "once"
            )
            for name in self.effects
        }
        self.job = eventpregel.task(name=self.name("job"))(self._effect("job"))

    def name(self, first):
        """The suffix leaves the nodes in their order, on which the order of writes depends."""
        times = sum(number(self.seed, first, each) % 4 > 0 for each in range(self.version))
        return first if first == START else first + "~" * times

    def keyed(self, state):
        return {self.name(key): value for key, value in state.items()}

    def renames_from(self, old):
        nodes = [node.name for node in self.program.graph.walk()]
        groups = {
            "nodes": nodes,
            "keys": (*model.CORE_KEYS, *self.program.keys),
            "effects": EFFECTS,
        }
        return {
            f"rename_{what}": {
                old.name(n): self.name(n) for n in names if old.name(n) != self.name(n)
            }
            for what, names in groups.items()
        }

    def _body(self, node, subgraph, state, config):
        async def ainvoke(given):
            return as_first_named(await subgraph.ainvoke(self.keyed(given)))

        def invoke(given):
            return as_first_named(subgraph.invoke(self.keyed(given)))

        called = subgraph and SimpleNamespace(invoke=invoke, ainvoke=ainvoke)
        return super()._body(node, called, as_first_named(state), config)

    def _handler(self, node):
        handler = super()._handler(node)
        return lambda state: handler(as_first_named(state))

    def _router(self, node):
        router = super()._router(node)
        return lambda state: router(as_first_named(state))

    def _targets(self, chosen):
        return super()._targets(
            Push(self.name(each.node), self.keyed(each.arg))
            if isinstance(each, Push)
            else self.name(each)
            for each in chosen
        )

    def _result(self, outcome):
        return super()._result(Outcome(self.keyed(outcome.update), *outcome[1:]))


class Renaming:
    """Stands in for a `StateGraph`, and gives its nodes a version's names."""

    def __init__(self, builder, version):
        self.builder, self.name = builder, version.name
        self.add_node = lambda name, *a, **k: builder.add_node(self.name(name), *a, **k)
        self.add_conditional_edges = lambda n, to: builder.add_conditional_edges(self.name(n), to)

    def add_edge(self, source, target):
        sources = [*map(self.name, source)] if isinstance(source, list) else self.name(source)
        self.builder.add_edge(sources, self.name(target))

    def compile(self, checkpointer, **stops):
        return self.builder.compile(
            checkpointer, **{k: [*map(self.name, v)] for k, v in stops.items()}
        )


class Deployed(Driver):
    def __init__(self, first, version, seed):
        super().__init__(first.program, None, first.world, is_async=first.is_async)
        self.version = Version(first.program, first.world, first.is_async, version, seed)
        self.app = self.version.compile(None)

    def invoke(self, given, config):
        return super().invoke(self.version.keyed(given) if type(given) is dict else given, config)

    def state(self, thread):
        return model.picture(as_first_named(self.log.state(thread)))


def passing(function, driver, **arguments):
    """Only a call inside `ask_in_effect` is out of a check's reach."""
    report = function(driver.app, config=driver.extra_config, allow_unchecked=True, **arguments)
    assert report.ok, str(report)
    assert all("inside ask_in_effect" in cause.summary for cause in report.causes), str(report)
    return report


def untouched(function, driver, **arguments):
    """The report of something that must make no call and write nothing."""
    before, calls = rows(driver.log, "t"), list(driver.world.calls)
    report = passing(function, driver, **arguments)
    assert (rows(driver.log, "t"), driver.world.calls) == (before, calls)
    return report


def deploy(old, new):
    log = new.app.checkpointer = old.log
    renames, calls = new.version.renames_from(old.version), list(old.world.calls)
    before, state = rows(log, "t"), old.state("t")
    waiting = [question.id for question in eventpregel.status(log, "t").waiting]
    passing(migrate, new, **renames)
    assert (rows(log, "t")[: len(before)], new.world.calls) == (before, calls)
    assert new.state("t") == state
    assert [question.id for question in eventpregel.status(log, "t").waiting] == waiting
    assert not untouched(migrate, new, **renames).migrated
    untouched(check, new)


def cut_and_migrate(recording, versions, offset, pause_between):
    past, world, expected = recording.events[: offset + 1], versions[0].world, recording.expected
    with restore(EventLog(), recording.rows[: offset + 1]) as log:
        versions[0].app.checkpointer = log
        world.forget()
        untouched(check, versions[0])
        deploy(*versions[:2])
        if pause_between and any(map(is_turn, past)):
            versions[1].call("t", versions[1].reply("t"))
        deploy(*versions[1:])
        last = versions[-1]
        assert last.play("t", begun=sum(map(is_turn, past))) == expected.ending
        assert log.verify().ok

        assert_each_call_is_made_once(past, world, expected)
        last.check_replay("t")
        assert why(log, "t", last.version.name("fuel")).causes[-1].kind == "run_started"


def everything(memory):
    inner = Graph(
        (Node("b_a", acts=("once", "spawn", "ask", "ask_in_effect")),), ("b_a",), memory=memory
    )
    nodes = (
        Node("a", acts=("fetch",), router=Jump(sends=("c",))),
        Node("b", graph=inner, wraps=True, acts=("fetch",)),
        Node("c", acts=("once", "ask")),
        Node("d"),
    )
    turn = {"fuel": 0, "chain": 0, "clock": 0, "prompt": []}
    return Program(Graph(nodes, ("a", "b"), ((("b", "c"), "d"),)), (), (turn,))


@share(4)
@example(everything(None), False, 0)
@example(everything(False), True, 1)
@example(everything(True), False, 2)
@given(programs(conflicts=False, max_tasks=10), st.booleans(), st.integers())
def test_a_thread_cut_anywhere_and_migrated_twice_does_nothing_twice(program, is_async, seed):
    with EventLog() as log:
        recording = Recording(program, log, is_async)
    versions = [Deployed(recording.driver, version, seed) for version in range(3)]
    # One cut after each kind of event, or the rare kinds would hardly ever be the last.
    for kind in sorted({event.kind for event in recording.events} - {"graph_declared"}):
        offsets = [event.offset for event in recording.events if event.kind == kind]
        choice = number(seed, kind)
        with snapshots_at_every_commit(choice % 3 == 0):
            cut_and_migrate(recording, versions, offsets[choice % len(offsets)], choice % 5 < 2)
