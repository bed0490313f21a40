"""Where a run meets the world: no guessing, and harmless experiments (I11, I12)."""

import asyncio
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from hypothesis import event, example, given, note
from hypothesis import strategies as st

from eventpregel import Command, EventLog, UnknownInterruptError
from tests.properties.driving import share, timeline
from tests.properties.world import (
    ACCOUNTS,
    PRICE_UNIT,
    SOME_TENANT,
    TENANTS,
    Ask,
    Call,
    Crash,
    Declined,
    Fallback,
    Inside,
    Interpreter,
    Luck,
    Outage,
    Program,
    Remember,
    Stumble,
    Together,
    World,
    steps_of,
)

MAX_RUNS = 100
LOOKS = [Call("look", tenant, 1, False) for tenant in TENANTS]
PAYS = tuple(Call("pay", who, 1, False) for who in ACCOUNTS)


def tuples(elements, least, most):
    return st.lists(elements, min_size=least, max_size=most).map(tuple)


@st.composite
def programs(draw, verbs=("pay", "wire", "look")):
    # Few kinds of call in each, since it is calls that look alike which get mixed up.
    some_verbs = draw(tuples(st.sampled_from(verbs), 1, 2))
    receivers = draw(st.sampled_from([ACCOUNTS, TENANTS, ACCOUNTS + TENANTS]))
    bases, priced = st.integers(1, draw(st.integers(1, 2))), st.sampled_from([True, False])
    calls = st.builds(Call, st.sampled_from(some_verbs), st.sampled_from(receivers), bases, priced)
    wrappers = st.sampled_from(["subgraph", "task"])
    leaves = {
        "call": calls,
        "ask": st.builds(Ask, st.sampled_from("xy"), priced),
        "stumble": st.just(Stumble()),
        "fallback": st.builds(
            Fallback, calls | st.builds(Inside, wrappers, tuples(calls, 1, 1)), calls
        ),
        "remember": st.builds(Remember, st.sampled_from("xy")),
    }

    def body(depth, least, most):
        kinds = ["call", "call", "call", *leaves] + ["together", "together", "inside"] * (depth > 0)
        return tuple(
            step(kind, depth) for kind in draw(tuples(st.sampled_from(kinds), least, most))
        )

    def step(kind, depth):
        if kind == "inside":
            return Inside(draw(wrappers), body(depth - 1, 1, 3))
        if kind == "together":
            how = draw(st.sampled_from(["jobs", "settled", "tasks"]))
            return Together(
                how, tuple(body(depth - 1, 1, 2) for _ in range(draw(st.integers(2, 3))))
            )
        return draw(leaves[kind])

    nodes = tuple(body(draw(st.integers(1, 2)), 2, 4) for _ in range(draw(st.integers(1, 2))))
    return Program(nodes, *(draw(st.booleans()) for _ in range(4)))


FATES = [None, None, None, "declined", "outage", "late outage", "crash", "late crash"]
lucks = st.builds(
    Luck,
    tuples(st.sampled_from(FATES), 0, 8),
    tuples(st.sampled_from([None, "outage", "crash"]), 0, 3),
    st.integers(0, 999),
)


def actions(*names):
    return tuples(st.tuples(st.sampled_from(names), st.integers(0, 99)), 2, 8)


def as_shown(who):
    return SOME_TENANT if who in TENANTS else who


def shown_call(question):
    """The verb, receiver and amount of a question of the engine's. None if it is about a task."""
    if "amount" not in question["args"]:
        return None
    owner = re.search(r"owner='(\w+)'", question["receiver"])
    verb = question["effect"].removeprefix("Client.").removeprefix("a")
    return verb, owner[1] if owner else SOME_TENANT, question["args"]["amount"]


def as_read(question):
    return repr({**question.value, "idempotency_key": None})


def fits(wanted, got):
    if "topic" in wanted:
        return wanted["topic"] == got["topic"] and wanted["price"] in got["prices"]
    is_theirs = got["who"] in (wanted["who"], as_shown(wanted["who"]))
    return is_theirs and (got["verb"], got["amount"]) == (wanted["verb"], wanted["amount"])


class Office:
    """The people around one program. Each run that they start is checked against the world.

    One thread is real at a time. A live fork takes over from its parent, which cannot know of it.
    """

    def __init__(self, program, luck, log):
        self.program, self.log, self.world = program, log, World(luck)
        self.app = Interpreter(program, self.world).compile(log)
        self.real = self.thread = "t"
        self.threads = ["t"]
        self.seen = []  # the questions last shown on this thread
        self.is_stale = False  # an edit has come after them
        self.was_edited = self.went_back = False
        self.answers = []
        self.leave = {"t": Counter()}  # by thread, the calls that were answered "call"
        self.made = {"t": []}  # by thread, the requests that its runs sent
        self.vouched = []  # receipts that a person looked up and handed in

    def config(self):
        return {"configurable": {"thread_id": self.thread}}

    def snapshot(self):
        return self.app.get_state(self.config())

    @property
    def is_experiment(self):
        return self.thread.startswith("experiment")

    def real_requests(self):
        return [r for name, made in self.made.items() if name[0] != "e" for r in made]

    def notes(self):
        return [(i.key, i.value, i.updated_at) for i in self.world.store.search(("notes",))]

    def run(self, given, config=None):
        world, config = self.world, config or self.config()
        before, notes = len(world.requests), self.notes()
        note(f"{self.thread}: {given}")
        with suppress(Outage, Declined, Crash):
            if self.program.is_async:
                asyncio.run(self.app.ainvoke(given, config))
            else:
                self.app.invoke(given, config)
        world.restart()
        self.made[self.thread] += world.requests[before:]
        # Not in the order of their ids, which are random, so that a seed reproduces a failure.
        self.seen, self.is_stale = sorted(self.snapshot().interrupts, key=as_read), False
        note(f"  sent {world.requests[before:]}\n  waits on {[q.value for q in self.seen]}")
        self.check_deliveries()
        if self.is_experiment:
            self.check_harmless(notes)
        else:
            self.check_causes()
            self.check_at_most_once()

    # What must hold

    def check_deliveries(self):
        """No result reaches the wrong call, and no answer the wrong question."""
        for wanted, got in self.world.delivered:
            # A new key may be a rotated one, until the call with the old key comes too. The attempt
            # is then thrown away, so tenants are told apart below, in what it writes.
            if wanted.get("who") in TENANTS and got["who"] in TENANTS:
                wanted = wanted | {"who": got["who"]}
            assert fits(wanted, got)
        self.world.delivered.clear()
        trail = self.snapshot().values.get("trail", [])
        assert [pair for pair in trail if not fits(*pair)] == []
        assert len({got["serial"] for _, got in trail}) == len(trail), "one was given out twice"

    def check_harmless(self, notes):
        made = (r for r in self.made[self.thread] if r.verb != "look")
        changes = Counter((r.verb, as_shown(r.who), r.amount) for r in made)
        assert changes <= self.leave[self.thread]
        assert self.notes() == notes

    def check_causes(self):
        requests = self.real_requests()
        for question in (q.value for q in self.seen if "effect" in q.value):
            earlier = [r for r in requests if r.key == question.get("idempotency_key")]
            verb = (shown_call(question) or ["task"])[0]
            has_failed = verb == "wire" and any(r.fault for r in earlier)
            is_repeat = verb == "wire" and self.went_back
            # Until a call has ended on a branch, nothing shows that `sent` is a mere counter.
            is_recounted = self.program.keeps_clients and (self.went_back or self.threads[1:])
            is_unsure = is_recounted and "perhaps for something else" in question["reason"]
            has_cause = (
                has_failed or is_repeat or is_unsure or self.was_edited or self.program.drifts
            )
            assert has_cause, question
            assert verb != "look"

    def check_at_most_once(self):
        """Each place in the program wires once, and again only for each "call"."""

        def what(who, amount):
            # After going back, a wire of another amount is a new one. After a mere edit it is not.
            return as_shown(who), amount if self.went_back else amount % PRICE_UNIT

        wires = [r for r in self.real_requests() if r.verb == "wire"]
        places = [s for s in steps_of(sum(self.program.nodes, ())) if isinstance(s, Call)]
        leave = sum((given for name, given in self.leave.items() if name[0] != "e"), Counter())
        for wire, times in Counter(what(r.who, r.amount) for r in wires).items():
            price = wire[1] // PRICE_UNIT
            allowed = [(s.verb, s.who, s.amount(price)) for s in places] + [*leave.elements()]
            assert times <= sum(verb == "wire" and what(*c) == wire for verb, *c in allowed), wire

    # What people do

    def reply(self, question, number, price=None):
        if "topic" in question:
            prices = [question["price"]] + [price] * (price is not None)
            serial = next(self.world.serials)
            self.answers.append({"topic": question["topic"], "prices": prices, "serial": serial})
            return self.answers[-1]
        if (call := shown_call(question)) is None:
            return "call"
        if self.is_experiment and number % 2:
            return {"result": self.world.receipt(*call)}
        if not (self.is_experiment or self.was_edited or self.went_back):
            for receipt in self.world.receipts(question["idempotency_key"]):
                is_lost = any(r.fault for r in self.world.requests if r.receipt is receipt)
                is_for_it = call == (receipt["verb"], as_shown(receipt["who"]), receipt["amount"])
                if is_lost and is_for_it and receipt not in self.vouched:
                    self.vouched.append(receipt)
                    return {"result": receipt}
        self.leave[self.thread][call] += 1
        return "call"

    def answer(self, number, price=None):
        """Answer one question as it was last shown, whatever has happened since."""
        if not self.seen:
            return self.run(None)
        asked = self.seen[number % len(self.seen)]
        reply = self.reply(asked.value, number, None if self.is_stale else price)
        update = None if price is None else {"price": price}
        self.was_edited |= price is not None and not self.is_experiment
        try:
            return self.run(Command(resume={asked.id: reply}, update=update))
        except UnknownInterruptError:
            assert self.is_stale
            return self.run(None)

    def answer_and_edit(self, number):
        self.answer(number, price=1 + number % 3)

    def resume(self, number):
        self.run(None)

    def edit(self, number):
        if self.snapshot().next:
            note(f"{self.thread}: the price is now {1 + number % 3}")
            self.app.update_state(self.config(), {"price": 1 + number % 3})
            self.is_stale = True
            self.was_edited |= not self.is_experiment

    def edit_then_answer(self, number):
        self.edit(number)
        self.answer(number // 3, price=1 + number // 4 % 3 if number % 4 == 3 else None)

    def rewind(self, number):
        history = list(self.app.get_state_history(self.config()))
        self.went_back |= not self.is_experiment
        self.run(None, history[number % len(history)].config)

    def start_over(self, number):
        if self.snapshot().next:
            self.went_back |= not self.is_experiment
            self.run({"price": 1 + number % 2})

    def _fork(self, number, name, **how):
        offsets = [e.offset for e in self.log.events(self.thread)]
        offsets = [at for at in offsets if "price" in self.log.state(self.thread, at)]
        name, at = f"{name} {len(self.threads)}", offsets[number * len(offsets) // 100]
        note(f"{name} is a fork of {self.thread} at {at}")
        self.thread = self.log.fork(self.thread, at, into=name, **how)
        self.threads.append(name)
        self.leave[name], self.made[name] = Counter(), []
        self.seen, self.is_stale = [], False

    def experiment(self, number):
        self._fork(number, "experiment")
        if number % 2:
            self.edit(number // 2)
        self.run(None)

    def fork_live(self, number):
        self.thread, self.went_back = self.real, True
        self._fork(number, "live", live=True)
        self.real = self.thread
        self.run(None)

    def back_to_work(self, number):
        self.thread, self.seen = self.real, []
        self.run(None)

    def replay(self, number):
        """With today's code, or with code that makes other calls."""
        world, app, is_changed = self.world, self.app, number % 2
        if is_changed:
            extra = (Remember("z"), Call("pay", "ann", 9))
            nodes = tuple(body[:1] + extra[number // 2 % 2 :] for body in self.program.nodes)
            app = Interpreter(replace(self.program, nodes=nodes), world).compile(None)
        before, world.is_calm = (len(world.requests), self.notes()), True
        if self.program.is_async:
            report = asyncio.run(app.areplay(self.log, self.thread))
        else:
            report = app.replay(self.log, self.thread)
        world.is_calm = False
        assert (len(world.requests), self.notes()) == before
        assert report.ok or is_changed or self.may_replay_otherwise(report), str(report)
        self.check_deliveries()

    def may_replay_otherwise(self, report):
        """The log holds neither a failure of the node's own, nor which job won a race.

        That matters if equal calls race, or if the attempt ended before every job was through.
        Nor does it show that `sent` is a counter until a call that counts has ended.
        """
        if self.program.keeps_clients and report.divergence.summary.startswith("Account.sent of"):
            counters = self.log._repository.latest(self.thread).projection.counters
            if "Account.sent" not in counters:
                return True
        groups = (s for s in steps_of(sum(self.program.nodes, ())) if isinstance(s, Together))
        racing = [s for s in steps_of(groups) if isinstance(s, Call | Ask)]
        ends = {e.kind for thread in self.threads for e in self.log.events(thread)}
        was_held_up = racing and ends & {"task_failed", "interrupt_raised"}
        return self.world.has_stumbled or was_held_up or len(set(racing)) < len(racing)

    def finish(self):
        for number in range(MAX_RUNS):
            if not self.snapshot().next:
                return
            self.answer(number)
        raise AssertionError(f"It gets nowhere:\n{timeline(self.log, self.thread)}")

    def live_through(self, history):
        self.run({"price": 1})
        for action, number in history:
            event(action)
            getattr(self, action)(number)
        self.finish()


def serials(receipts):
    return sorted(each["serial"] for each in receipts if each and each.get("verb") != "look")


@share(120)
@given(programs(), lucks, st.integers(0, 3))
@example(
    Program(((Fallback(*PAYS), Stumble()),), retries=True),
    Luck(("declined",), ("outage",)),
    0,
)
@example(
    Program(((Together("settled", ((Ask("x", False), LOOKS[1]), (LOOKS[0],))),),)),
    Luck(orders=2),
    0,
)
@example(
    Program(((Together("jobs", ((Fallback(*PAYS),), PAYS[:1])), Ask("x", False)),)),
    Luck(("declined",), orders=1),
    0,
)
def test_a_deterministic_program_pays_once_and_is_asked_only_with_cause(program, luck, replay):
    with EventLog() as log:
        office = Office(program, luck, log)
        office.live_through([])
        paid = [request.receipt for request in office.world.requests]
        trail = office.snapshot().values["trail"]
        assert serials(paid + office.answers) == serials(got for _, got in trail)
        office.replay(replay)


@share(80)
@given(
    programs(), lucks, actions("edit_then_answer", "answer_and_edit", "edit", "answer", "resume")
)
@example(
    Program(((Inside("subgraph", (Call("look", "ann", 1, True),)), Ask("x", False)),)),
    Luck(),
    [("edit", 1)],
)
def test_no_edit_sends_a_result_or_an_answer_astray(program, luck, history):
    first = (*program.nodes[0], Ask("x", priced=True))  # so that there is time to edit
    with EventLog() as log:
        office = Office(replace(program, nodes=(first, *program.nodes[1:])), luck, log)
        office.live_through(history)
        assert office.snapshot().values["trail"]


@share(60)
@given(
    programs(), lucks, actions("experiment", "answer", "edit", "rewind", "replay", "back_to_work")
)
def test_no_experiment_changes_the_world_unless_a_person_says_so(program, luck, history):
    with EventLog() as log:
        office = Office(program, luck, log)
        office.live_through([("experiment", luck.orders % 100), *history])
        assert log.verify().ok


@share(60)
@given(
    programs(verbs=("wire", "wire", "pay")),
    lucks,
    actions("rewind", "fork_live", "start_over", "answer", "edit_then_answer", "replay"),
)
def test_going_back_never_repeats_an_at_most_once_payment_unasked(program, luck, history):
    with EventLog() as log:
        Office(program, luck, log).live_through(history)
        assert log.verify().ok
