"""A what-if is served the errors that its parent went on from, and no others."""

from operator import add

import pytest

from eventpregel import START, Command, LiveCallError, RetryPolicy, StateGraph, WhatIf, effect
from tests.replay.shop import FORK, THREAD, fork_before_it_ran, state_with


class Card:
    def __init__(self, declines):
        self.declines, self.charges = declines, 0

    @effect
    def charge(self):
        self.charges += 1
        if self.charges <= self.declines:
            raise ConnectionError(f"declined {self.charges}")
        return "paid"

    def pay(self, state):
        return {"notes": [self.charge()]}


def alone(node, tries=1, **options):
    policy = RetryPolicy(max_attempts=tries, initial_interval=0, jitter=False, retry_on=Exception)
    builder = StateGraph(state_with(add)).add_node("a", node, retry_policy=policy, **options)
    return builder.add_edge(START, "a")


def catching(inner):
    def node(state):
        try:
            return inner({})
        except ConnectionError as error:
            return {"notes": [str(error)]}

    return alone(node)


def handled(node, tries=1):
    return alone(node, tries, error_handler=lambda state: {"notes": ["handled"]})


WENT_ON = {
    "caught": (catching, 1),
    "caught from a subgraph": (lambda pay: catching(alone(pay).compile().invoke), 1),
    "caught from two down": (lambda pay: catching(alone(alone(pay).compile()).compile().invoke), 1),
    "caught after retries": (lambda pay: catching(alone(pay, 3).compile().invoke), 3),
    "handled": (handled, 1),
    "handled after retries": (lambda pay: handled(pay, 3), 3),
    "handled from a subgraph": (lambda pay: handled(alone(pay, 2).compile(), 2), 4),
}


@pytest.mark.parametrize("case", WENT_ON)
def test_a_card_whose_refusal_the_parent_accepted_is_not_charged_again(case):
    build, charges = WENT_ON[case]
    card = Card(declines=charges)
    app = fork_before_it_ran(build(card.pay), {})
    what_if = WhatIf()
    assert app.invoke(None, FORK, what_if=what_if) == app.get_state(THREAD).values
    assert (card.charges, what_if.reused, what_if.live) == (charges, charges, 0)
    assert app.replay(app.checkpointer, "f").ok


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_the_attempts_that_led_to_a_handler_are_spent_on_the_same_errors(in_subgraph):
    deposit, balance = Card(declines=2), Card(declines=1)
    first = alone(deposit.pay).compile().invoke if in_subgraph else deposit.pay
    app = fork_before_it_ran(handled(lambda state: first({}) and balance.pay({}), tries=3), {})
    assert app.invoke(None, FORK, what_if=WhatIf())["notes"] == ["handled"]
    assert (deposit.charges, balance.charges) == (3, 1)


@pytest.mark.parametrize("depth", [0, 1, 2])
class TestAnErrorThatFailedTheParentsAttempt:
    def nested(self, card, depth, tries):
        node = card.pay
        for _ in range(depth):
            node = alone(node).compile()
        return alone(node, tries)

    def test_gives_way_to_the_result_of_its_retry(self, depth):
        app, what_if = fork_before_it_ran(self.nested(Card(declines=2), depth, 3), {}), WhatIf()
        assert app.invoke(None, FORK, what_if=what_if)["notes"] == ["paid"]
        assert (what_if.reused, what_if.live) == (1, 0)

    def test_is_not_reused(self, depth):
        app = fork_before_it_ran(
            self.nested(Card(declines=2), depth, 2), {}, failing=[ConnectionError]
        )
        with pytest.raises(LiveCallError):
            app.invoke(None, FORK, what_if=WhatIf(allow_live=False))


def test_an_error_that_has_failed_the_fork_is_used_up():
    card = Card(declines=1)
    log = fork_before_it_ran(catching(card.pay), {}).checkpointer
    careless = alone(card.pay).compile(log)
    with pytest.raises(ConnectionError, match="declined 1"):
        careless.invoke(None, FORK, what_if=WhatIf())
    assert careless.invoke(None, FORK, what_if=WhatIf())["notes"] == []
    assert careless.invoke(Command(resume="call"), FORK)["notes"] == ["paid"]
