"""Unchanged code gives `same` and makes no call, from wherever the thread is run again."""

from contextlib import suppress
from unittest import mock

from hypothesis import event, given
from hypothesis import strategies as st

from eventpregel import Command, Divergence, EventLog, InvalidUpdateError, diff, what_if
from eventpregel.whatif.worker import Worker
from tests.properties.building import World
from tests.properties.driving import Driver, share, timeline
from tests.properties.strategies import expect, programs

picks = st.integers(0, 9999)


def run_again(program, log, thread, at, is_async, config=None):
    """A replay would find no difference, so one is pretended: at the event that `at` picks."""
    events = list(log.events(thread))
    pretended = Divergence(thread, at % len(events), "", 0, None, "write", "pretended")
    today, into = Driver(program, None, World(vandal=True), is_async=is_async), EventLog()
    with mock.patch.object(Worker, "divergence", return_value=pretended):
        [found] = what_if(
            today.app, log, [thread], into=into, max_live_calls=0, config=config
        ).threads
    assert (found.outcome, found.skipped_edits) == ("same", 0), "\n\n".join(
        [timeline(log, thread), timeline(into, found.branch), str(found)]
    )
    assert today.world.calls == []
    assert into.verify().ok
    return into, found.branch


@share(30)
@given(programs(), st.booleans(), st.sampled_from([None, 1]), st.just(0) | picks)
def test_unchanged_code_is_the_same_and_makes_no_call(program, is_async, answers_at_once, at):
    expect(program)
    with EventLog() as log:
        driver = Driver(program, log)
        driver.answers_at_once = answers_at_once
        driver.play("t")
        today = Driver(program, None, is_async=is_async)
        assert what_if(today.app, log).outcomes["same"] == 1
        assert today.world.calls == []
        into, branch = run_again(program, log, "t", at, is_async)
        assert not diff(into, "t", None, branch)  # Not even in a message's id.
        driver.app.checkpointer = into
        driver.check_replay(branch)


def act(driver, what, n):
    app, config, nodes = driver.app, driver.config("t"), driver.program.graph.nodes
    if what == "input":
        driver.call("t", driver.program.turns[0] | {"chain": n % 4})
    elif what == "resume":
        driver.call("t", driver.reply("t"))
    elif what == "command":
        driver.call("t", Command(update={"chain": 7}))
    elif what == "edit":
        with suppress(InvalidUpdateError):
            as_node = nodes[n % len(nodes)].name if n % 2 else None
            app.update_state(config, {"trail": ["edit"]}, as_node)
    else:
        history = list(app.get_state_history(config))
        where = history[n % len(history)].config["configurable"]
        driver.call("t", None, checkpoint_id=where["checkpoint_id"])


acts = st.tuples(st.sampled_from(["input", "resume", "resume", "command", "edit", "rewind"]), picks)


@share(30)
@given(programs(conflicts=False, plain=False, max_tasks=10), st.lists(acts, max_size=5), picks)
def test_so_is_a_thread_with_edits_rewinds_and_abandoned_turns(program, history, at):
    with EventLog() as log:
        # One task at a time, or how far those beside a failed one get would be left to chance.
        driver = Driver(program, log, config={"max_concurrency": 1})
        for what, n in [("input", 0), *history]:
            event(what)
            act(driver, what, n)
        run_again(program, log, "t", at % 2 and at, False, config={"max_concurrency": 1})
