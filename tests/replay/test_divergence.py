from concurrent.futures import ThreadPoolExecutor

import pytest

from eventpregel import END, Command, EventLog, LogError, effect, interrupt
from tests.faults.support import chain
from tests.replay.shop import THREAD, line, offset_of, recorded, shop, state_with


def test_a_recording_replays_clean_without_a_call_and_is_left_alone(tmp_path):
    log, calls, file = recorded(), [], tmp_path / "run.jsonl"
    log.export("t", file)
    before = file.read_bytes(), list(log.events("t"))
    for report in shop(calls).replay(file), shop(calls, log).replay(log, "t"):
        assert (report.ok, report.thread, report.tasks, report.effects) == (True, "t", 5, 2)
    assert calls == []
    assert (file.read_bytes(), list(log.events("t"))) == before


def test_a_changed_prompt_is_reported_at_its_call():
    log, calls = recorded(), []
    found = shop(calls, prompt="cost of").replay(log).divergence
    assert (found.what, found.node, found.step) == ("effect", "price", 1)
    assert found.offset == offset_of(log, "effect_started")
    assert found.diff.splitlines() == ["prompt:", '  - "price of tea"', '  + "cost of tea"']
    assert (found.expected, found.actual) == ({"prompt": "price of tea"}, {"prompt": "cost of tea"})
    assert calls == []


def fails(state):
    raise KeyError("price")


CHANGES = {
    "write": ("pay", lambda q, c: lambda s: {"notes": [c(s["price"]) + "!"]}, "task_wrote"),
    "route": ("route", lambda q, c: lambda s: END, "task_wrote"),
    "question": ("approve", lambda q, c: lambda s: interrupt({"pay": 1}), "interrupt_raised"),
    "error": ("pay", lambda q, c: fails, "task_wrote"),
}


@pytest.mark.parametrize("what", CHANGES)
def test_each_kind_of_change_is_reported_where_it_shows(what):
    part, make, kind = CHANGES[what]
    log, node = recorded(), "approve" if part == "route" else part
    report = shop([], **{part: make}).replay(log)
    found = report.divergence
    assert not report
    assert (found.what, found.node, found.offset) == (what, node, offset_of(log, kind, node))


@pytest.mark.parametrize(
    ("pay", "summary"),
    [
        (lambda q, c: lambda s: {"notes": ["receipt 40"]}, "it no longer calls charge()"),
        (lambda q, c: lambda s: {"notes": [c(40), c(40)][:1]}, "it now calls charge()"),
        (lambda q, c: lambda s: interrupt("sure?"), "it now asks a question"),
    ],
)
def test_a_call_that_is_new_or_gone_diverges(pay, summary):
    calls = []
    assert shop(calls, pay=pay).replay(recorded()).divergence.summary == summary
    assert calls == []


def test_a_node_cannot_hide_a_divergence_by_catching_everything():
    def swallowing(quote, charge):
        def pay(state):
            try:
                charge(41)
            except BaseException:
                return {"notes": ["receipt 40"]}

        return pay

    assert shop([], pay=swallowing).replay(recorded()).divergence.what == "effect"


def test_a_dropped_question_diverges():
    app = shop([], approve=lambda q, c: lambda s: {"notes": ["yes"]})
    assert app.replay(recorded()).divergence.summary == "it no longer asks"


def test_a_changed_reducer_is_reported_at_the_barrier():
    log = recorded("no")
    app = shop([], reducer=lambda old, new: new + old, route=lambda q, c: lambda s: END)
    found = app.replay(log).divergence
    assert (found.what, found.step, found.actual) == ("reducer", 2, {"notes": ["no", "priced"]})
    assert list(log.events("t"))[found.offset].kind == "versions_bumped"


def test_types_count():
    log, schema = EventLog(), state_with(list.__add__)
    line(schema, log, a=lambda s: {"price": 1}).invoke({}, THREAD)
    assert line(schema, a=lambda s: {"price": True}).replay(log).divergence.what == "write"


def test_a_missing_node_diverges():
    log, schema = EventLog(), state_with(list.__add__)
    line(schema, log, a=lambda s: None).invoke({}, THREAD)
    found = line(schema, b=lambda s: None).replay(log).divergence
    assert (found.expected["next"], found.actual["next"]) == (["a"], ["b"])


def test_turns_edits_rewinds_and_forks_replay(tmp_path):
    log = recorded()
    app = shop([], log)
    asked = next(s for s in app.get_state_history(THREAD) if s.next == ("approve",))
    app.invoke(Command(resume="no"), asked.config)
    app.invoke({"item": "jam"}, THREAD)
    app.update_state(THREAD, {"price": 5})
    log.fork("t", into="f")
    fork = {"configurable": {"thread_id": "f"}}
    for given in None, Command(resume="yes"):
        app.invoke(given, fork)
    assert app.invoke(Command(resume="call"), fork)["notes"][-1] == "receipt 5"
    log.export("f", tmp_path / "f.jsonl")
    assert shop([]).replay(tmp_path / "f.jsonl").ok
    changed = shop([], pay=lambda q, c: lambda s: {"notes": [c(40)]})
    assert changed.replay(tmp_path / "f.jsonl").divergence.thread == "f"


def test_every_prefix_replays():
    log = recorded()
    for at in range(len(list(log.events("t")))):
        assert shop([]).replay(log, log.fork("t", at, into=f"cut{at}")).ok


def test_a_long_prompt_shows_only_the_line_that_changed():
    text = "".join(f"Rule {n}: be kind.\n" for n in range(50))
    log = EventLog()
    shop([], log, prompt=text).invoke({"item": "tea"}, THREAD)
    found = shop([], prompt=text.replace("7: be kind", "7: be \x1bcurt", 1)).replay(log).divergence
    assert found.diff.splitlines()[1:] == [
        '  - "Rule 7: be kind.\\n"',
        '  + "Rule 7: be \\u001bcurt.\\n"',
    ]


def test_mistakes_in_the_call_are_named():
    log = recorded()
    with pytest.raises(ValueError, match="Did you mean 'price'"):
        shop([]).replay(log, stub=["prise"])
    with pytest.raises(TypeError, match="Did you mean 'stub'"):
        shop([]).replay(log, stubs=["price"])
    with pytest.raises(LogError, match="no thread 'u'"):
        shop([]).replay(log, "u")
    with pytest.raises(LogError, match=r"absent\.jsonl"):
        shop([]).replay("absent.jsonl")
    log.fork("t", into="other")
    with pytest.raises(LogError, match="2 threads"):
        shop([]).replay(log)


def replayed(old, new):
    log = EventLog()
    chain(old).compile(log).invoke({}, THREAD)
    return chain(new).compile().replay(log, "t").divergence


def test_calls_that_change_places_diverge():
    charge, ship = (effect(lambda: None, name=name) for name in ("charge", "ship"))
    found = replayed(lambda _: charge() or ship(), lambda _: ship() or charge())
    assert found.summary == "it now calls charge() after ship(), not before"


def test_a_subgraph_and_an_effect_that_change_places_diverge():
    inner, ship = chain(lambda _: None).compile(name="billing"), effect(lambda: None, name="ship")

    def bill():
        inner.invoke({})

    found = replayed(lambda _: bill() or ship(), lambda _: ship() or bill())
    assert found.summary == "it now calls the subgraph 'billing' after ship(), not before"


def test_pool_jobs_that_change_places_do_not():
    note = effect(lambda text: None, name="note")

    def noting(texts):
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(note, texts))

    assert replayed(lambda _: noting("ab"), lambda _: noting("ba")) is None


def test_a_changed_default_diverges():
    yen, dollars = (effect(lambda n, currency=c: None, name="wire") for c in ("JPY", "USD"))
    assert "USD" in replayed(lambda _: yen(100), lambda _: dollars(100)).diff


def test_another_receiver_diverges_and_another_key_does_not():
    class Account:
        def __init__(self, name, api_key):
            self.name, self.api_key = name, api_key

        @effect
        def pay(self):
            return None

    def paying(*about):
        return lambda _: Account(*about).pay()

    assert replayed(paying("ann", "a-key"), paying("ann", None)) is None
    assert "Account.name" in replayed(paying("ann", "a-key"), paying("bob", "a-key")).summary
