"""Cut a run with every feature of effects after each event, and finish it from there."""

from collections import Counter
from contextlib import suppress

import pytest

from eventpregel import (
    START,
    Command,
    EmptyInputError,
    StateGraph,
    effect,
    idempotency_key,
    interrupt,
    task,
)
from tests.faults.support import AT_ONCE, State, chain, events, fan, prefixes


class World:
    """Notes each call. `flaky` fails its first call in a log's life, whichever process makes it."""

    def __init__(self, earlier=()):
        self.calls = []
        self._has_failed = any(e.name == "flaky" and e.outcome == "raised" for e in earlier)

    def call(self, what):
        self.calls.append((what, idempotency_key()))
        if what == "declined":
            raise ValueError(what)
        return what

    def flaky(self):
        self.call("flaky")
        if not self._has_failed:
            self._has_failed = True
            raise ConnectionError
        return "flaky"


def nested_effects(world):
    call = effect(world.call)

    @effect
    def checkout():
        with suppress(ValueError):
            call("declined")
        return [call("a"), interrupt("inside?"), call("b")]

    return chain(lambda state: {"out": [*checkout(), call("c"), interrupt("outside?")]})


def a_retried_node(world):
    call, flaky = effect(world.call), effect(world.flaky, name="flaky")
    return chain(lambda state: {"out": [call("a"), flaky()]}, retry_policy=AT_ONCE)


def a_retried_task(world):
    call, flaky = task(world.call), task(name="flaky", retry_policy=AT_ONCE)(world.flaky)
    return chain(lambda state: {"out": [f.result() for f in (call("a"), flaky(), call("b"))]})


def an_error_handler(world):
    call = effect(world.call)

    def handler(state):
        return {"out": [call("refund"), interrupt("noted?")]}

    return chain(lambda state: call("a") / 0, error_handler=handler)


def siblings_that_ask(world):
    call = effect(world.call)

    def left(state):
        return {"items": [call("a"), interrupt("left?")]}

    def right(state):
        return {"items": [interrupt("right?"), call("b")]}

    return fan(left, right)


def a_router_that_calls(world):
    call = effect(world.call)
    builder = StateGraph(State).add_node("b", lambda state: {"out": call("c")})
    return builder.add_conditional_edges(START, lambda state: call("b"), ["b"])


def finish(way, app):
    try:
        result = way.run(app)
    except EmptyInputError:  # The crash came before the input was logged.
        result = way.run(app, {})
    while asked := result.get("__interrupt__"):
        result = way.run(app, Command(resume={q.id: f"yes to {q.value}" for q in asked}))
    return result


@pytest.mark.parametrize(
    "program",
    [
        nested_effects,
        a_retried_node,
        a_retried_task,
        an_error_handler,
        siblings_that_ask,
        a_router_that_calls,
    ],
)
def test_a_crash_after_any_event_repeats_only_the_calls_in_flight(way, log, program):
    whole = World()
    expected = finish(way, way.compile(program(whole), log))
    for cut in prefixes(log):
        finished = events(cut, "effect_finished")
        started = {event.call: event for event in events(cut, "effect_started")}
        answered = [event.id for event in events(cut, "interrupt_answered")]
        world, length = World(finished), len(list(cut.events("t")))
        assert finish(way, way.compile(program(world), cut)) == expected

        def what(event):
            return event.args.get("what", event.name)

        done = Counter(what(started[event.call]) for event in finished)
        made = Counter(what for what, _ in world.calls)
        assert made == Counter(what for what, _ in whole.calls) - done
        keys = {what(event): event.idempotency_key for event in started.values()}
        assert all(keys.get(what, key) == key for what, key in world.calls)
        asked = events(cut, "interrupt_raised")
        assert not [event for event in asked if event.offset >= length and event.id in answered]
