"""What a graph writes comes back exactly, is refused clearly, or (a secret) is never stored."""

import enum
import time
from collections import Counter, deque
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from typing import Annotated, TypedDict
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from eventpregel import (
    START,
    Command,
    EventLog,
    Send,
    StateGraph,
    UnstorableValueError,
    effect,
    interrupt,
    task,
)
from tests.faults.processes import in_new_interpreter
from tests.faults.support import State, T, chain, ending, hashes, marker


class Order:
    class Status(enum.Enum):
        PAID = 1


class Animal(BaseModel):
    name: str


class Dog(Animal):
    tricks: tuple[str, ...]


class Home(BaseModel):
    pet: Animal


AWKWARD = [
    (1, 2),
    {(1, 2)},
    Counter("aa"),
    deque([1], maxlen=2),
    2**70,
    "a\udc80",
    Order.Status.PAID,
    datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    Home(pet=Dog(name="Rex", tricks=("sit",))),
    {1: True, "1": 1.0, "$": -0.0},
]


def relay():
    """Passes its input through each place where a value is stored."""

    def node(given):
        value = effect(lambda value: value)(given)
        return {"out": interrupt(value), "items": [value]}

    inner = StateGraph(State).add_node(node)
    inner.add_conditional_edges(START, lambda state: Send("node", state["value"]))
    return StateGraph(State).add_node("inner", inner.compile()).add_edge(START, "inner")


def answer_and_check(path):
    with EventLog(path) as log:
        app = relay().compile(log)
        [question] = app.get_state(T).interrupts
        app.invoke(Command(resume=question.value), T)
    with EventLog(path) as log:
        for state in log.state("t"), relay().compile(log).get_state(T).values:
            for value in state["value"], state["out"], *state["items"]:
                assert value == AWKWARD
                assert repr(value) == repr(AWKWARD)


def test_awkward_values_come_back_in_a_new_process(path):
    with EventLog(path) as log:
        relay().compile(log).invoke({"value": AWKWARD}, T)
    in_new_interpreter(answer_and_check, path)


def pay_for_a_set(path, given):
    pay = effect(lambda basket: print("paid"), name="pay")
    app = chain(lambda _: {"out": (pay(set("abcdef")), interrupt(set("ghijkl")))})
    app.compile(EventLog(path)).invoke({} if given == "input" else Command(resume=True), T)


def test_calls_and_questions_match_under_another_hash_seed(path):
    first = in_new_interpreter(pay_for_a_set, path, "input", PYTHONHASHSEED="1")
    second = in_new_interpreter(pay_for_a_set, path, "answer", PYTHONHASHSEED="2")
    assert (first.stdout, second.stdout) == ("paid\n", "")


def cyclic():
    value = []
    value.append(value)
    return value


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def doubled(times):
    """Small in memory, and vast when written out."""
    value = ["leaf"]
    for _ in range(times):
        value = [value, value]
    return value


def test_an_unstorable_write_names_its_node_key_and_type(way, log):
    ran = []

    def bad(state):
        return {"items": ["lost"], "value": {"deep": [object()]}}

    app = way.compile(chain(marker("first"), bad, marker("later", ran)), log)
    with pytest.raises(UnstorableValueError, match=r"object at value\['deep'\]\[0\].*'bad'"):
        way.run(app, {})
    assert (ran, ending(log)) == ([], "failed")
    assert "lost" not in app.get_state(T).values["items"]
    assert list(app.get_state_history(T))


@pytest.mark.parametrize(
    "node",
    [
        lambda state: Command(update={"value": object()}),
        lambda state: Command(goto=Send("later", object())),
        lambda state: interrupt(object()),
        lambda state: effect(lambda: object())(),
        lambda state: task(lambda: object())().result(),
    ],
    ids=["command", "send", "question", "effect", "task"],
)
def test_it_is_refused_wherever_a_node_puts_it(way, log, node):
    ran = []
    app = way.compile(chain(node, marker("later", ran)), log)
    with pytest.raises(UnstorableValueError, match=r"object.*<lambda>"):
        way.run(app, {})
    assert (ran, ending(log)) == ([], "failed")
    assert app.get_state(T).next


def test_an_unstorable_input_answer_or_edit_appends_nothing(way, log):
    app = way.compile(chain(lambda state: {"out": interrupt("go on?")}), log)
    way.run(app, {})
    before, bad = hashes(log), {"value": object()}
    for given in bad, Command(resume=object()), Command(resume=True, update=bad):
        with pytest.raises(UnstorableValueError):
            way.run(app, given)
    with pytest.raises(UnstorableValueError):
        app.update_state(T, bad)
    assert hashes(log) == before
    assert way.run(app, Command(resume="yes"))["out"] == "yes"


def test_a_reducer_that_makes_an_unstorable_value_is_refused(flat, log):
    class Reduced(TypedDict):
        value: Annotated[list, lambda old, new: [object()]]

    app = chain(lambda state: {"value": [1]}, state=Reduced).compile(log)
    with pytest.raises(UnstorableValueError, match=r"object at value.*<lambda>"):
        flat.run(app, {})
    assert log.state("t") == {"value": []}


def test_with_no_log_any_object_will_do(way):
    thing = object()
    assert way.run(way.compile(chain(lambda state: {"out": thing})), {})["out"] is thing


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (cyclic, "itself|cycl"),
        (lambda: nested(101), "100"),
        (lambda: nested(20_000), "100"),
        (lambda: "x" * (128 * 2**20 + 1), "128 MiB"),
        (lambda: doubled(60), "128 MiB"),
    ],
    ids=["cycle", "deep", "very deep", "large", "vast"],
)
def test_a_value_past_the_limits_is_refused_and_the_thread_goes_on(log, make, limit):
    makers = [list, make]
    app = chain(lambda state: {"value": makers.pop()()}).compile(log)
    with pytest.raises(UnstorableValueError, match=limit):
        app.invoke({}, T)
    assert ending(log) == "failed"
    assert app.invoke(None, T)["value"] == []


def test_the_deepest_value_survives_every_place_and_a_snapshot(path):
    deep = nested(95)
    with EventLog(path, fsync=False) as log:
        app = relay().compile(log)
        app.invoke({"value": deep, "out": "padding " * 5000}, T)
        app.invoke(Command(resume=deep), T)
    with EventLog(path) as log:
        assert log.state("t") == {"value": deep, "out": deep, "items": [deep]}
        assert log.verify().ok


SECRET = "sk-not-a-real-key"


@dataclass
class Context:
    key: str


def keeper_of_secrets():
    class Client:
        key = SECRET

        @effect(ignore=["token"])
        def call(self, config, runtime, token):
            assert config["configurable"]["api_key"] == runtime.context.key == token

    def node(state, config, runtime):
        Client().call(config, runtime, SECRET)
        task(lambda config: None)(config).result()
        interrupt("padding for a snapshot " * 1000)
        raise OSError("down")

    return chain(node)


def assert_no_secret(folder):
    files = list(folder.iterdir())
    assert any(b"padding for a snapshot" in file.read_bytes() for file in files)
    assert [file.name for file in files if SECRET.encode() in file.read_bytes()] == []


def test_no_secret_of_the_config_or_context_reaches_a_file(way, path):
    config = {"configurable": {"thread_id": "t", "api_key": SECRET}, "token": SECRET}
    with EventLog(path, fsync=False) as log:
        app = way.compile(keeper_of_secrets(), log)
        way.run(app, {}, config, context=Context(SECRET))
        with pytest.raises(OSError, match="down"):
            way.run(app, Command(resume=True), config, context=Context(SECRET))
        app.update_state(config, {"value": 1})
        log.export("t", path.with_name("t.jsonl"))
    assert_no_secret(path.parent)


def test_no_secret_reaches_a_file_when_langchain_passes_the_config_on(flat, path):
    runnables = pytest.importorskip("langchain_core.runnables")
    config = {"configurable": {"thread_id": "t", "api_key": SECRET, "db_password": SECRET}}
    with EventLog(path, fsync=False) as log:
        app = chain(lambda state: {"out": "padding for a snapshot"}).compile(log)
        flat.run(runnables.RunnableLambda(lambda given: given) | app, {}, config)
    assert_no_secret(path.parent)


def test_order_follows_offsets_when_the_clock_goes_backwards(way, log, monkeypatch):
    seconds = count(2_000_000_000, -1000)
    app = way.compile(chain(lambda state: {"out": (state["value"], interrupt("go on?"))}), log)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: next(seconds))
        patch.setattr(time, "time_ns", lambda: next(seconds) * 10**9)
        for turn in range(3):
            way.run(app, {"value": turn})
            way.run(app, Command(resume=turn))
    stamps = [event.at for event in log.events("t")]
    assert stamps == sorted(stamps, reverse=True) != sorted(stamps)
    assert app.get_state(T).values["out"] == (2, 2)
    history = list(app.get_state_history(T))
    assert [snapshot.metadata["step"] for snapshot in history] == list(range(7, -2, -1))
    ids = [snapshot.config["configurable"]["checkpoint_id"] for snapshot in history]
    assert ids == sorted(ids, reverse=True)
