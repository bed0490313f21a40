"""A later attempt on Ray repeats the calls that it would repeat in one process, and no others."""

import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eventpregel
from eventpregel import Command, EventLog, InMemoryStore, effect, get_store, interrupt, task
from tests.remote.support import AT_ONCE, CONFIG, Marks, invoke, side_by_side

SEATS = ("seats",)


class Step(NamedTuple):
    kind: str
    fails_at: tuple[int, ...] = ()  # the times, from 1, at which its body runs and raises
    on_error: str = "raise"


def perform(marks, name, step):
    """Bodies leave marks, so the marks are what has reached the outside world."""

    def body():
        if marks.add(name) in step.fails_at:
            raise ConnectionError(name)

    match step.kind:
        case "code":
            body()
        case "effect":
            effect(body, name=name)()
        case "task":
            task(name=name)(body)().result()
        case "subgraph":
            inner = side_by_side((name, lambda _: effect(body, name=name)()))
            inner.compile(name=name).invoke({"given": name})
        case "refused" | "unanswered":
            post(name, body, is_answered=step.kind == "refused")
        case "question":
            interrupt(name)
        case "seat":
            get_store().put(SEATS, "1", {"by": name})
        case "look":
            effect(marks.add, name=name)(f"{name} {held(get_store())}")


def post(name, body, is_answered):
    import httpx

    def reply(request):
        try:
            body()
        except ConnectionError:
            if is_answered:
                return httpx.Response(503)
            raise httpx.ReadTimeout(name) from None
        return httpx.Response(200, json={})

    client = eventpregel.record_client(httpx.Client(transport=httpx.MockTransport(reply)))
    with suppress(httpx.ReadTimeout):
        if client.post(f"http://127.0.0.1/{name}").is_success:
            return
    raise ConnectionError(name)


def program(marks, steps):
    errors = []
    for number, step in enumerate(steps):
        act = partial(perform, marks, f"{step.kind}{number}", step)
        try:
            act()
        except ConnectionError as error:
            match step.on_error:
                case "again":
                    perform(marks, f"wait{number}", Step("code", (2,)))
                    act()
                case "gather":
                    errors.append(error)
                case "stumble":
                    perform(marks, f"stumble{number}", Step("code", (2,)))
                case "replace":
                    raise OSError from None
                case "undo":
                    get_store().delete(SEATS, "1")
                    raise
                case "raise":
                    raise
    if errors:
        raise ExceptionGroup("left undone", errors)


def held(store):
    return [item.value["by"] for item in store.search(SEATS)]


def outcome(steps, retried, executor):
    """The marks, the store, and whether the run got to its end."""
    with tempfile.TemporaryDirectory() as folder, EventLog() as log:
        marks, store = Marks(Path(folder, "marks")), InMemoryStore()

        def node(state):
            if retried == "task":
                return task(name="all", retry_policy=AT_ONCE)(
                    lambda: program(marks, steps)
                )().result()
            return program(marks, steps)

        builder = side_by_side(node, retry_policy=AT_ONCE if retried == "node" else None)
        app, given_now = builder.compile(log, store=store, executor=executor), {"given": 1}
        for _ in range(6):
            with suppress(OSError, ExceptionGroup):
                invoke(app, given_now)
            if not (state := app.get_state(CONFIG)).next:
                break
            given_now = Command(resume=1) if state.interrupts else None
        return " ".join(marks.all()), held(store), not state.next


@pytest.fixture(scope="module")
def executor(cluster):
    pytest.importorskip("httpx")
    return eventpregel.RayExecutor()


CASES = {
    "a failure short of a paid fallback": (
        [Step("effect", (1,), "stumble"), Step("effect"), Step("question")],
        "effect0 stumble0 effect1 stumble0 stumble0",
    ),
    "a failure between two served tries": (
        [Step("refused", (1,), "again"), Step("question")],
        "refused0 wait0 refused0 wait0 wait0",
    ),
    "a request with no reply, and no call after it": (
        [Step("unanswered", (1,), "pass"), Step("code", (1,))],
        "unanswered0 code1 unanswered0 code1",
    ),
    "a group of subgraphs' errors": (
        [Step("subgraph", (1,), "gather"), Step("subgraph", (1,), "gather"), Step("subgraph")],
        "subgraph0 subgraph1 subgraph2 subgraph0 subgraph1",
    ),
    "an undone write": (
        [Step("seat"), Step("effect", (1,), "undo"), Step("look")],
        "effect1 effect1 look2 ['seat0']",
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("retried", ["node", "task", "thread"])
def test_the_same_calls_are_repeated_in_a_worker(executor, case, retried):
    steps, marks = CASES[case]
    here = outcome(steps, retried, None)
    assert here[::2] == (marks, True)
    assert outcome(steps, retried, executor) == here


KINDS = ["code", "effect", "task", "subgraph", "refused", "unanswered", "question", "seat", "look"]
STEPS = st.builds(
    Step,
    st.sampled_from(KINDS),
    st.sampled_from([(1,), (), (2,), (1, 2)]),
    st.sampled_from(["raise", "pass", "again", "gather", "stumble", "replace", "undo"]),
)


@settings(max_examples=max(settings().max_examples // 10, 10))
@given(st.lists(STEPS, min_size=2, max_size=5), st.sampled_from(["node", "task", "thread"]))
def test_no_program_can_tell_where_it_ran(executor, steps, retried):
    assert outcome(steps, retried, executor) == outcome(steps, retried, None)
