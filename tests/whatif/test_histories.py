"""After a change early in a thread, the rest of its history is fed to the branch."""

import asyncio
from operator import add
from typing import Annotated, Any, TypedDict

import pytest

import eventpregel
from eventpregel import (
    START,
    Command,
    EventLog,
    InMemoryStore,
    MessagesState,
    RetryPolicy,
    Send,
    StateGraph,
    effect,
    entrypoint,
    get_store,
    interrupt,
    migrate,
    task,
    what_if,
)
from tests.whatif.claims import MADE, claims, model, on, outcomes

T = on("t")


class State(TypedDict, total=False):
    given: Any
    out: Annotated[list, add]


def after_a_prompt(prompt, *nodes, log=None, state=State, **options):
    """The nodes in a row, after one whose changed prompt has all of them run again."""
    builder = StateGraph(state).add_node("think", lambda s: model(prompt) and None)
    builder.add_sequence(nodes).add_edge(START, "think").add_edge("think", nodes[0].__name__)
    return builder.compile(checkpointer=log, **options)


def one(graph, log, thread="t", **options):
    MADE.clear()
    [found] = what_if(graph, log, thread, **options).threads
    assert all(name == "model" for name, _ in MADE)
    return found


def test_an_answer_and_a_result_stay_in_their_own_turn():
    app = claims(log := EventLog(), limit=0, question="Pay?")
    for amount, answer in (10, False), (80, True):
        app.invoke({"amount": amount}, T)
        app.invoke(Command(resume=answer), T)
    assert one(claims(limit=50, question="Pay?"), log).outcome == "stopped"
    found = one(claims(limit=50, question="Pay?"), log, fake={"pay": "x"}, compare="decision")
    assert found.summary == "decision: review → pay"  # The second turn has overwritten it.
    assert one(claims(limit=50, question="Pay?"), log, into=(into := EventLog()), fake={"pay": 0})
    assert into.state("t-whatif-1")["receipt"] == "paid 80"


def test_an_edit_is_made_at_its_pause_or_else_counted_as_skipped():
    app = claims(log := EventLog())
    app.invoke({"amount": 200}, T)
    app.update_state(T, {"amount": 150})
    app.invoke(None, T)
    app.invoke(Command(resume=True), T)
    assert one(claims(prompt="Weigh"), log).outcome == "same"
    assert one(claims(question="{}?"), log, answer=True).outcome == "same"
    found = one(claims(limit=500), log, fake={"pay": "x"}, compare="amount")
    assert (found.summary, found.skipped_edits) == ("amount: 150 → 200", 1)


def test_sends_that_ask_the_same_thing_get_their_own_answers():
    def build(items, log=None):
        builder = StateGraph(State).add_node(
            "ask", lambda item: {"out": [(item, interrupt("OK?"))]}
        )
        builder.add_conditional_edges(START, lambda s: [Send("ask", item) for item in items])
        return builder.compile(checkpointer=log)

    app = build("ab", log := EventLog())
    app.invoke({}, T)
    for each, answer in zip(app.get_state(T).tasks, "AB", strict=True):
        app.invoke(Command(resume={each.interrupts[0].id: answer}), T)
    assert one(build("ba"), log).changes[0].new == [["b", "B"], ["a", "A"]]
    assert one(build("cb"), log).changes[0].new == [["c", "A"], ["b", "B"]]
    assert one(build("cdb"), log).outcome == "stopped"


def test_a_new_question_in_front_of_an_old_one_leaves_it_its_answer():
    def asking(*questions):
        def ask(state):
            return {"out": [interrupt(question) for question in questions]}

        return ask

    app = after_a_prompt("old", asking("Old?"), log=(log := EventLog()))
    app.invoke({}, T)
    app.invoke(Command(resume="recorded"), T)
    found = one(after_a_prompt("old", asking("New?", "Old?")), log, answer="given")
    assert found.changes[0].new == ["given", "recorded"]


def test_a_call_that_asks_is_not_entered_even_when_its_branch_is_answered_later():
    @effect
    def transfer():
        MADE.append(("transfer", None))
        return interrupt("Sure?")

    def node(state):
        return {"out": [transfer()]}

    app = after_a_prompt("old", node, log=(log := EventLog()))
    app.invoke({}, T)
    found = one(after_a_prompt("new", node), log, into=(into := EventLog()))
    assert found.outcome == "same"
    paused = after_a_prompt("new", node, log=into).invoke(Command(resume=1), on(found.branch))
    assert (paused["__interrupt__"][0].value["effect"], len(MADE)) == ("transfer", 1)
    app.invoke(Command(resume=True), T)
    assert one(after_a_prompt("new", node), log).outcome == "same"


def test_failures_are_served_in_order_and_their_delays_are_not_waited_out():
    errors = [OSError("busy"), OSError("down"), OSError("busy")]

    @effect
    def charge():
        if errors:
            raise errors.pop()

    def build(prompt, wait, log=None):
        builder = StateGraph(State).add_node("think", lambda s: model(prompt) and None)
        retry = RetryPolicy(initial_interval=wait, max_attempts=2, jitter=False, retry_on=OSError)
        builder.add_node("charge", lambda s: charge(), retry_policy=retry)
        return builder.add_edge(START, "think").add_edge("think", "charge").compile(log)

    app = build("old", 0, log := EventLog())
    with pytest.raises(OSError, match="down"):
        app.invoke({}, T)
    assert one(build("new", 1000), log).outcome == "same"
    app.invoke(None, T)
    assert one(build("new", 1000), log).outcome == "same"


def test_a_fix_changes_a_failed_thread():
    with pytest.raises(ZeroDivisionError):
        claims(log := EventLog(), note=lambda s: 1 / 0).invoke({"amount": 200}, T)
    assert one(claims(note=lambda s: 1 / 0), log).outcome == "same"
    assert "(ending): failed → done" in one(claims(), log, answer=False).summary


def test_a_run_that_was_cancelled_or_forked_goes_no_further_in_the_branch():
    app = claims(log := EventLog())
    for chunk in app.stream({"amount": 10}, T):
        if "assess" in chunk:
            break
    assert one(claims(prompt="Weigh"), log).outcome == "same"
    app.invoke({"amount": 20}, T)
    decided = [event for event in log.events("t") if event.node == "decide"][-1]
    log.fork("t", decided.offset, into="fork", live=True)
    app.update_state(on("fork"), {"amount": 30})
    app.invoke(None, on("fork"))
    assert outcomes(what_if(claims(prompt="Weigh"), log)) == {"fork": "same", "t": "same"}


def test_a_rewind_with_another_answer_is_repeated_or_stops_the_thread():
    app = claims(log := EventLog())
    app.invoke({"amount": 200}, T)
    asked = app.get_state(T).config
    app.invoke(Command(resume=False), T)
    app.invoke(Command(resume=True), asked)
    assert one(claims(prompt="Weigh"), log).outcome == "same"
    assert "rewind" in one(claims(limit=500), log, fake={"pay": "x"}).reason


def test_an_edit_that_settled_a_question_about_a_call_is_repeated():
    send = effect(lambda amount: amount, name="send", at_most_once=True)

    def node(state):
        return {"out": [send(state["given"])]}

    app = after_a_prompt("old", node, log=(log := EventLog()))
    app.invoke({"given": 1}, T)
    assert "__interrupt__" in app.invoke(None, list(app.get_state_history(T))[1].config)
    assert app.invoke(Command(update={"given": 2}), T)["out"] == [2]
    assert one(after_a_prompt("new", node), log).outcome == "same"


def test_an_edit_of_a_paused_subgraph_is_repeated():
    inner = claims()

    def claim(state):
        return {"out": [inner.invoke({"amount": 200})["receipt"]]}

    app = after_a_prompt("old", claim, log=(log := EventLog()))
    app.invoke({}, T)
    app.update_state(app.get_state(T).tasks[0].state, {"amount": 150})
    app.invoke(None, T)
    assert app.invoke(Command(resume=True), T)["out"] == ["paid 150"]
    assert one(after_a_prompt("new", claim), log).outcome == "same"


def test_a_paused_thread_s_finished_tasks_and_subgraphs_count():
    def build(given, note, log=None):
        builder = StateGraph(State).add_node("beside", lambda s: {"given": given})
        inner = claims(note=lambda s: note)
        builder.add_node("claim", lambda s: inner.invoke({"amount": 200}) and None)
        return builder.add_edge(START, "beside").add_edge(START, "claim").compile(checkpointer=log)

    build(1, 1, log := EventLog()).invoke({}, T)
    assert one(build(2, 1), log).summary == "given: 1 → 2"
    assert one(build(1, 2), log).summary == "claim|note: 1 → 2"
    assert one(build(1, 2), log, compare="given").outcome == "same"


def test_a_change_to_a_graph_inside_an_effect_is_noticed():
    def build(limit, log=None):
        inner = claims(limit=limit)
        delegate = effect(lambda: inner.invoke({"amount": 80})["decision"], name="delegate")
        builder = StateGraph(State).add_node("boss", lambda s: {"given": delegate()})
        return builder.add_edge(START, "boss").compile(checkpointer=log)

    build(100, log := EventLog()).invoke({}, T)
    assert (one(build(100), log).outcome, MADE) == ("same", [])
    assert one(build(50), log, answer=True).changes[0].summary == "pay → review"


def test_a_new_step_changes_no_message_and_an_edit_finds_the_one_that_it_replaces():
    def reply(state):
        return {"messages": [{"role": "assistant", "content": "Hello."}]}

    def idle(state):
        return None

    app = after_a_prompt("old", reply, log=(log := EventLog()), state=MessagesState)
    last = app.invoke({"messages": "Hi."}, T)["messages"][-1]
    edited = {"role": "assistant", "content": "Edited.", "id": dict(last)["id"]}
    app.update_state(T, {"messages": [edited]})
    assert one(after_a_prompt("old", idle, reply, state=MessagesState), log).outcome == "same"


def test_the_store_is_read_as_it_was_and_never_written():
    def counter(step):
        def count(state, config):
            store, place = get_store(), (("counts",), config["configurable"]["thread_id"])
            old = store.get(*place)
            store.put(*place, {"n": (old.value["n"] if old else 0) + step})
            return {"out": [[item.value["n"] for item in store.search(("counts",), limit=1)]]}

        return count

    app = after_a_prompt(
        "old", counter(1), log=(log := EventLog()), store=(store := InMemoryStore())
    )
    app.invoke({}, T), app.invoke({}, T)
    assert one(after_a_prompt("new", counter(1), store=store), log).outcome == "same"
    assert one(after_a_prompt("old", counter(5), store=store), log).changes[0].new == [[5], [10]]
    assert store.get(("counts",), "t").value == {"n": 2}


def test_an_async_entrypoint_runs_on_one_loop_even_under_the_caller_s():
    loops = set()

    @task(read_only=True)
    async def look(prompt):
        loops.add(asyncio.get_running_loop())
        return 1

    def build(prompt, log=None):
        @entrypoint(checkpointer=log)
        async def flow(given, previous=None):
            return (previous or 0) + given + await look(prompt) + interrupt("More?")

        return flow

    async def main():
        app = build("old", log := EventLog())
        for given in 1, Command(resume=2), 3, Command(resume=4):
            await app.ainvoke(given, T)
        loops.clear()
        return one(build("new"), log)

    found = asyncio.run(main())
    assert (found.outcome, found.calls.live, len(loops)) == ("same", 2, 1)


def test_a_migrated_thread_is_tried_from_its_migration_on():
    def build(name, factor, log=None):
        builder = StateGraph(State).add_node(name, lambda s: {"given": factor * interrupt("?")})
        return builder.add_edge(START, name).compile(checkpointer=log)

    build("old", 1, log := EventLog()).invoke({}, T)
    migrate(build("new", 1), log, rename_nodes={"old": "new"})
    build("new", 1, log).invoke(Command(resume=3), T)
    assert one(build("new", 1), log).outcome == "same"
    assert one(build("new", 2), log).summary == "given: 3 → 6"


def test_an_imported_thread_is_tried_only_once_it_has_run_here(tmp_path):
    savers = pytest.importorskip("langgraph.checkpoint.sqlite")
    from langgraph import graph, types

    def build(factor):
        builder = graph.StateGraph(State).add_edge(START, "ask")
        return builder.add_node("ask", lambda s: {"given": factor * types.interrupt("?")})

    with savers.SqliteSaver.from_conn_string(path := str(tmp_path / "theirs.db")) as saver:
        build(1).compile(saver).invoke({"given": 0}, T)
    eventpregel.import_langgraph(path, log := EventLog(), graph=build(1).compile())
    assert one(build(2).compile(), log).outcome == "stopped"
    eventpregel.adopt(build(1).compile(), log).invoke(Command(resume=3), T)
    assert one(build(1).compile(), log).outcome == "same"
    assert one(build(2).compile(), log).summary == "given: 3 → 6"


def test_a_node_that_asks_for_ever_is_stopped():
    def node(state):
        return None

    def nag(state):
        while not interrupt("Well?"):
            pass

    after_a_prompt("old", node, log=(log := EventLog())).invoke({}, T)
    assert "100 times" in one(after_a_prompt("old", node, nag), log, answer=False).reason
