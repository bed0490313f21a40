"""Equal calls keep their own outcomes, whether they race or come on both sides of an edit."""

from types import SimpleNamespace

import pytest

from eventpregel import Command, effect, interrupt
from tests.faults.support import T, chain

YES = Command(resume=True)


def paying_around_an_edit(log, bank, owners, session, **options):
    """A thread that has paid once before an edit and once after it, and now waits."""

    class Account:
        def __init__(self, owner):
            self._owner, self.session = owner, session

        @effect(**options)
        def pay(self):
            return bank.pay(self._owner)

    def node(state):
        return {"out": [(Account(who).pay(), interrupt(n))[0] for n, who in enumerate(owners)]}

    app = chain(node).compile(log)
    app.invoke({}, T)
    app.invoke(Command(resume=True, update={"value": "edited"}), T)
    return app


@pytest.mark.parametrize("read_only", [False, True])
def test_a_hint_that_outlasted_an_edit_may_change_afterwards(log, bank, read_only):
    session = SimpleNamespace(number=1)
    app = paying_around_an_edit(log, bank, ["ann", "ann"], session, read_only=read_only)
    session.number = 2
    assert app.invoke(YES, T).get("out") == ["receipt 1", "receipt 2"]
    assert app.replay(log, "t").ok


@pytest.mark.parametrize("owners", [["ann", "ann"], ["ann", "bob"]], ids=["one", "two"])
def test_a_replay_with_other_hints_serves_the_calls_around_an_edit_in_order(log, bank, owners):
    session = SimpleNamespace(number=1)
    app = paying_around_an_edit(log, bank, owners, session)
    assert app.invoke(YES, T)["out"] == ["receipt 1", "receipt 2"]
    session.number = 2
    assert app.replay(log, "t").ok
