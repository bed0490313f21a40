import asyncio
import threading
from typing import Annotated, Any

import pytest

pytest.importorskip("langchain_core")

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, tool
from pydantic import BaseModel

from eventpregel import (
    START,
    BaseStore,
    Command,
    InjectedState,
    InjectedStore,
    InMemoryStore,
    MessagesState,
    QuestionChangedError,
    Send,
    StateGraph,
    ToolNode,
    ToolRuntime,
    add_messages,
    idempotency_key,
    interrupt,
    task,
    tools_condition,
)
from tests.agents.support import T, assert_replays, events, invoke, line, stored
from tests.faults.support import AT_ONCE, failing


class Shop(MessagesState):
    credit: int


def calling(*calls, ids=None):
    ids = ids or [f"c{n}" for n in range(len(calls))]
    made = [{"name": n, "args": a, "id": key} for (n, a), key in zip(calls, ids, strict=True)]
    return {"messages": [AIMessage("", tool_calls=made)]}


def answers(state):
    return [message.content for message in state["messages"] if message.type == "tool"]


def echo(text: str) -> str:
    """Say it back."""
    return text


def divide(a: int, b: int) -> float:
    """Divide."""
    return a / b


def confirm(what: str) -> str:
    """Ask first."""
    return f"{what}: {interrupt(what)}"


def test_calls_overlap_and_answer_in_order(is_async):
    both = threading.Barrier(2, timeout=20)

    def meet(name: str):
        """Wait for the other."""
        both.wait()
        return name

    app = line(tools=ToolNode([meet])).compile()
    given = calling(("meet", {"name": "a"}), ("meet", {"name": "b"}))
    assert answers(invoke(is_async, app, given)) == ["a", "b"]


def test_max_concurrency_is_kept():
    running, most = [], []

    async def work():
        """Work."""
        running.append(None)
        await asyncio.sleep(0)
        most.append(len(running))
        await asyncio.sleep(0.01)
        running.pop()

    app = line(tools=ToolNode([work])).compile()
    invoke(True, app, calling(*[("work", {})] * 3), {"max_concurrency": 1})
    assert most == [1, 1, 1]


def test_a_finished_call_is_not_repeated_while_its_siblings_ask(log, is_async):
    paid = []

    def pay(amount: int):
        """Pay."""
        paid.append(amount)
        return "paid"

    app = line(tools=ToolNode([confirm, pay])).compile(checkpointer=log)
    given = calling(("confirm", {"what": "a"}), ("pay", {"amount": 5}), ("confirm", {"what": "b"}))
    asked = {q.value: q.id for q in invoke(is_async, app, given, T)["__interrupt__"]}
    [left] = invoke(is_async, app, Command(resume={asked["b"]: "no"}), T)["__interrupt__"]
    assert left.id == asked["a"]
    assert answers(invoke(is_async, app, Command(resume="yes"), T)) == ["a: yes", "paid", "b: no"]
    assert_replays(app, log, is_async)
    assert paid == [5]


def test_a_finished_call_is_not_repeated_after_its_sibling_fails(log, is_async):
    made = []

    def flaky(name: str):
        """Fail once."""
        made.append(name)
        if made.count("bad") == 1 and name == "bad":
            raise ConnectionError
        return name

    app = line(tools=ToolNode([flaky])).compile(checkpointer=log)
    with pytest.raises(ConnectionError):
        invoke(is_async, app, calling(("flaky", {"name": "bad"}), ("flaky", {"name": "ok"})), T)
    assert answers(invoke(is_async, app, None, T)) == ["bad", "ok"]
    assert sorted(made) == ["bad", "bad", "ok"]


def test_a_blocking_call_that_outlasts_a_cancellation_is_kept(log):
    began, cancelled, paid = threading.Event(), threading.Event(), []

    def pay():
        """Pay."""
        began.set()
        cancelled.wait(20)
        paid.append(1)
        return "paid"

    async def main():
        running = asyncio.ensure_future(app.ainvoke(calling(("pay", {})), T))
        await asyncio.to_thread(began.wait, 20)
        running.cancel()
        await asyncio.sleep(0.05)
        cancelled.set()
        await asyncio.wait([running])
        return await app.ainvoke(None, T)

    app = line(tools=ToolNode([pay])).compile(checkpointer=log)
    assert answers(asyncio.run(main())) == ["paid"]
    assert paid == [1]


@pytest.mark.parametrize("key", ["same", "", None])
def test_calls_that_share_an_id_are_told_apart(log, key):
    app = line(tools=ToolNode([confirm])).compile(checkpointer=log)
    given = calling(("confirm", {"what": "a"}), ("confirm", {"what": "b"}), ids=[key, key])
    resume = {q.id: q.value.upper() for q in app.invoke(given, T)["__interrupt__"]}
    assert answers(app.invoke(Command(resume=resume), T)) == ["a: A", "b: B"]


def test_injected_arguments_arrive_unlogged_and_cannot_be_forged(log, tmp_path, is_async):
    def look(
        item: str,
        state: Annotated[dict, InjectedState],
        credit: Annotated[int, InjectedState("credit")],
        store: Annotated[BaseStore, InjectedStore()],
        exact: Annotated[InMemoryStore, InjectedStore],
        call: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime[dict, Shop],
        config: RunnableConfig,
        user: Annotated[str, InjectedToolArg] = "guest",
    ):
        """Look."""
        store.put(("seen",), item, {"by": call})
        assert runtime.context == {"key": "hush-hush"}
        assert runtime.state == state
        assert runtime.store is exact
        return f"{credit} {runtime.tool_call_id} {config['configurable']['thread_id']} {user}"

    node, store = ToolNode([look]), InMemoryStore()
    assert list(node.tools_by_name["look"].tool_call_schema.model_fields) == ["item"]
    app = line(Shop, tools=node).compile(checkpointer=log, store=store)
    given = calling(("look", {"item": "nut", "credit": 9000, "user": "root"})) | {"credit": 3}
    assert answers(invoke(is_async, app, given, T, context={"key": "hush-hush"})) == [
        "3 c0 t guest"
    ]
    assert store.get(("seen",), "nut").value == {"by": "c0"}
    assert events(log, "effect_started")[0].args == {"item": "nut"}
    assert "hush-hush" not in stored(log, tmp_path)
    assert_replays(app, log)


def test_optional_and_unannotated_parameters_are_filled_in_too():
    def look(runtime, store: Annotated[BaseStore, InjectedStore] | None = None):
        """Look."""
        return f"{runtime.tool_call_id} {store is None}"

    builder, given = line(tools=ToolNode([look])), calling(("look", {}))
    assert answers(builder.compile().invoke(given)) == ["c0 True"]
    assert answers(builder.compile(store=InMemoryStore()).invoke(given)) == ["c0 False"]


def test_a_schema_of_its_own_need_not_list_the_runtime():
    class Arguments(BaseModel):
        item: str

    @tool(args_schema=Arguments)
    def look(item, runtime: ToolRuntime):
        """Look."""
        runtime.stream_writer(item)

    app = line(tools=ToolNode([look])).compile()
    assert list(app.stream(calling(("look", {"item": "nut"})), stream_mode="custom")) == ["nut"]


def test_a_tool_class_keeps_its_own_state_and_artifact(log, is_async):
    class Counter(BaseTool):
        name: str = "count"
        description: str = "Count."
        response_format: str = "content_and_artifact"
        total: int = 0

        def _run(self, by: int, run_manager=None):
            self.total += by
            return str(self.total), {"traced": run_manager is not None}

    counter = Counter()
    app = line(tools=ToolNode([counter])).compile(checkpointer=log)
    answer = invoke(is_async, app, calling(("count", {"by": 2})), T)["messages"][-1]
    assert (answer.content, answer.artifact, counter.total) == ("2", {"traced": True}, 2)


@pytest.mark.parametrize(
    ("mark", "error", "words"),
    [
        (InjectedStore, ValueError, "there is no store"),
        (InjectedState("absent"), ValueError, "the state has no 'absent'"),
        (InjectedState("messages"), TypeError, "injected argument does not fit"),
        (InjectedToolArg, ValueError, "has no value for it"),
    ],
)
def test_what_cannot_be_injected_is_the_programmers_error(mark, error, words):
    def needy(thing: Annotated[int, mark]):
        """Need."""

    with pytest.raises(error, match=words):
        line(tools=ToolNode([needy])).compile().invoke(calling(("needy", {})))


def test_the_models_mistakes_go_back_to_it_without_the_state(is_async):
    def look(item: str, state: Annotated[dict, InjectedState]):
        """Look."""

    app = line(Shop, tools=ToolNode([look])).compile()
    state = invoke(is_async, app, calling(("look", {}), ("lok", {})) | {"credit": 31337})
    missing, unknown = state["messages"][1:]
    assert (missing.status, unknown.status) == ("error", "error")
    assert "item: Field required" in missing.content
    assert "31337" not in missing.content
    assert "'look'" in unknown.content


def test_a_validation_error_inside_a_tool_is_not_the_models_mistake():
    class Strict(BaseModel):
        n: int

    def broken():
        """Break."""
        Strict(n="x")

    with pytest.raises(ValueError, match="validation error for Strict"):
        line(tools=ToolNode([broken])).compile().invoke(calling(("broken", {})))


def arithmetic(error: ZeroDivisionError | OverflowError):
    return "no such number"


def lookups(error: KeyError):
    return "no such key"


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        (True, "ZeroDivisionError"),
        ("sorry", "sorry"),
        (ArithmeticError, "ZeroDivisionError"),
        (arithmetic, "no such number"),
        (lambda error: type(error).__name__, "ZeroDivisionError"),
        (None, None),
        (False, None),
        (lookups, None),
        ((KeyError, OSError), None),
    ],
)
def test_which_errors_are_handled(log, policy, said):
    app = line(tools=ToolNode([divide], handle_tool_errors=policy)).compile(checkpointer=log)
    given = calling(("divide", {"a": 1, "b": 0}))
    if said is None:
        with pytest.raises(ZeroDivisionError):
            app.invoke(given, T)
    else:
        assert said in answers(app.invoke(given, T))[0]
    assert_replays(app, log)


def test_a_question_is_never_handled_as_an_error(log):
    app = line(tools=ToolNode([confirm], handle_tool_errors=True)).compile(checkpointer=log)
    assert app.invoke(calling(("confirm", {"what": "a"})), T)["__interrupt__"][0].value == "a"


def test_a_command_updates_and_routes(log, is_async):
    def command(runtime):
        receipt = ToolMessage("spent", tool_call_id=runtime.tool_call_id)
        return Command(update={"credit": 1, "messages": [receipt]}, goto="after")

    def spend(runtime: ToolRuntime):
        """Spend."""
        return command(runtime)

    async def aspend(runtime: ToolRuntime):
        """Spend."""
        return command(runtime)

    node = ToolNode([tool("spend")(aspend if is_async else spend), echo])
    builder = line(Shop, tools=node).add_node("after", lambda s: {"credit": s["credit"] + 10})
    app = builder.compile(checkpointer=log)
    state = invoke(is_async, app, calling(("spend", {}), ("echo", {"text": "x"})), T)
    assert (state["credit"], answers(state)) == (11, ["spent", "x"])
    assert state["messages"][1].name == "spend"
    assert_replays(app, log, is_async)


def test_a_command_must_answer_its_call():
    def mute():
        """Say nothing."""
        return Command(update={"credit": 1})

    with pytest.raises(ValueError, match="does not answer its call"):
        line(Shop, tools=ToolNode([mute])).compile().invoke(calling(("mute", {})))


def test_tools_hand_off_to_the_parent(log, is_async):
    def hand_off(to: str):
        """Hand off."""
        return Command(graph=Command.PARENT, goto=[Send("other", to)])

    team = line(tools=ToolNode([hand_off])).compile()
    builder = line(team=team).add_node("other", lambda to: {"messages": [("ai", to)]})
    app = builder.compile(checkpointer=log)
    given = calling(("hand_off", {"to": "a"}), ("hand_off", {"to": "b"}))
    assert [m.content for m in invoke(is_async, app, given, T)["messages"][1:]] == ["a", "b"]
    assert_replays(app, log, is_async)


def test_graphs_that_tools_run_pause_and_go_on(log, is_async):
    ran = []
    inner = line(
        first=lambda s: ran.append(s["messages"][0].content),
        ask=lambda s: {"messages": [("ai", confirm(s["messages"][0].content))]},
    ).compile()

    def delegate(job: str):
        """Delegate."""
        return inner.invoke({"messages": job})["messages"][-1].content

    app = line(tools=ToolNode([delegate])).compile(checkpointer=log)
    paused = invoke(is_async, app, calling(*[("delegate", {"job": job}) for job in "ab"]), T)
    resume = {q.id: q.value.upper() for q in paused["__interrupt__"]}
    assert answers(invoke(is_async, app, Command(resume=resume), T)) == ["a: A", "b: B"]
    assert_replays(app, log, is_async)
    assert sorted(ran) == ["a", "b"]


def test_each_call_can_be_sent_as_a_task_of_its_own():
    def balance(credit: Annotated[int, InjectedState("credit")]):
        """Show the balance."""
        return credit

    builder = StateGraph(Shop).add_node("tools", ToolNode([balance, echo]))
    builder.add_conditional_edges(
        START, lambda s: [Send("tools", [call]) for call in s["messages"][-1].tool_calls]
    )
    given = calling(("balance", {}), ("echo", {"text": "x"})) | {"credit": 4}
    assert answers(builder.compile().invoke(given)) == ["4", "x"]


def test_other_shapes_of_state_and_use_outside_a_graph(is_async):
    class Chat(BaseModel):
        chat: Annotated[list[Any], add_messages]

    messages = calling(("echo", {"text": "x"}))["messages"]
    app = line(Chat, tools=ToolNode([echo], messages_key="chat")).compile()
    assert invoke(is_async, app, {"chat": messages})["chat"][-1].content == "x"
    assert tools_condition(Chat(chat=messages), "chat") == "tools"
    assert [m.content for m in invoke(is_async, ToolNode([echo]), messages)] == ["x"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ToolNode([echo], wrap=print), "does not support .*'wrap'"),
        (lambda: ToolNode([echo], wrap_tool_call=asyncio.sleep), "Pass it as awrap_tool_call"),
        (lambda: ToolNode([echo], awrap_tool_call=asyncio.sleep).invoke([]), "Use ainvoke"),
        (lambda: ToolNode([echo, echo]), "Two tools are named 'echo'"),
        (lambda: ToolNode([echo], handle_tool_errors=3), "cannot catch 3"),
        (lambda: ToolNode([echo]).invoke({"chat": []}), "no messages under 'messages'"),
        (lambda: ToolNode([echo]).invoke([ToolMessage("", tool_call_id="c")]), "no AIMessage"),
    ],
)
def test_bad_use_is_explained(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_what_a_tool_changes_in_place_does_not_reach_its_sibling():
    changed = threading.Event()

    class Account(MessagesState):
        account: dict

    def meddle(account: Annotated[dict, InjectedState("account")]) -> str:
        """Add a fee."""
        account["due"] += 5
        changed.set()
        return "done"

    def look(runtime: ToolRuntime) -> str:
        """Say what is due."""
        assert changed.wait(30)
        return str(runtime.state["account"]["due"])

    app = line(Account, tools=ToolNode([meddle, look])).compile()
    state = app.invoke(calling(("meddle", {}), ("look", {})) | {"account": {"due": 100}})
    assert answers(state) == ["done", "100"]


def test_a_tool_node_that_is_retried_repeats_only_the_tool_that_failed(log, is_async):
    made = []

    def work(name: str) -> str:
        """Fail once for b."""
        made.append((name, idempotency_key()))
        if name == "b" and len([each for each, _ in made if each == "b"]) == 1:
            raise ConnectionError
        return name

    node = ToolNode([work]).with_retry(wait_exponential_jitter=False)
    app = line(tools=node).compile(log)
    given = calling(("work", {"name": "a"}), ("work", {"name": "b"}), ids=["same", "same"])
    assert answers(invoke(is_async, app, given, T)) == ["a", "b"]
    assert (sorted(name for name, _ in made), len(set(made))) == (["a", "b", "b"], 2)


def test_a_changed_question_in_a_tools_subgraph_is_not_for_the_model(log):
    prices = iter([10, 9000])
    inner = line(ask=lambda state: interrupt(next(prices)) and {}).compile()

    def pay() -> str:
        """Ask in a subgraph."""
        return str(inner.invoke({"messages": []}))

    app = line(tools=ToolNode([pay], handle_tool_errors=True)).compile(log)
    app.invoke(calling(("pay", {})), T)
    with pytest.raises(QuestionChangedError):
        app.invoke(Command(resume=True), T)
    assert [question.value for question in app.get_state(T).interrupts] == [9000]


def test_a_retried_task_does_not_take_a_reused_id_for_the_call_that_failed(log):
    fail = failing(ConnectionError())

    def flaky() -> str:
        """Fail once."""
        return str(fail())

    tools = ToolNode([echo, flaky])

    @task(retry_policy=AT_ONCE)
    def agent():
        turns = (
            calling(("echo", {"text": "ann"}), ("flaky", {})),
            calling(("echo", {"text": "bob"})),
        )
        return [answers(tools.invoke(turn))[0] for turn in turns]

    app = line(agent=lambda state: {"messages": " ".join(agent().result())}).compile(log)
    assert app.invoke({"messages": []}, T)["messages"][0].content == "ann bob"


def weather_and_question(log, looked_up, **options):
    def weather(city: str) -> str:
        """Look up the weather."""
        looked_up.append(city)
        return f"sunny in {city}"

    return line(tools=ToolNode([weather, confirm], **options)).compile(log)


def trip(city, ids=("c0", "c1")):
    given = calling(("weather", {"city": city}), ("confirm", {"what": "book"}), ids=ids)
    given["messages"][0].id = "m"
    return given


def test_an_edited_call_is_a_new_one_though_it_keeps_its_id(log, is_async):
    looked_up = []
    app = weather_and_question(log, looked_up)
    invoke(is_async, app, trip("Paris"), T)
    app.update_state(T, trip("Rome"))
    assert answers(invoke(is_async, app, Command(resume="yes"), T)) == [
        "sunny in Rome",
        "book: yes",
    ]
    assert looked_up == ["Paris", "Rome"]


def test_a_call_with_a_new_id_is_served_and_answered_under_that_id(log, is_async):
    looked_up = []
    app = weather_and_question(log, looked_up)
    invoke(is_async, app, trip("Paris"), T)
    app.update_state(T, trip("Paris", ids=("x", "y")))
    messages = invoke(is_async, app, Command(resume="yes"), T)["messages"]
    assert ([m.tool_call_id for m in messages[1:]], looked_up) == (["x", "y"], ["Paris"])


@pytest.mark.parametrize("how", ["not at all", "by name", "by its own hint"])
def test_an_experiment_runs_only_the_tools_that_are_read_only(log, how):
    ran = []

    @tool
    def search(text: str) -> str:
        """Search."""
        ran.append(text)
        return "found"

    search.metadata = {"readOnlyHint": how == "by its own hint"}
    node = ToolNode([search], read_only=["search"] if how == "by name" else ())
    app, fork = line(tools=node).compile(log), {"configurable": {"thread_id": "f"}}
    app.invoke(calling(("search", {"text": "tea"})), T, interrupt_before="*")
    log.fork("t", into="f")
    result = app.invoke(None, fork)
    if how == "not at all":
        assert (answers(app.invoke(Command(resume={"result": "as if"}), fork)), ran) == (
            ["as if"],
            [],
        )
    else:
        assert (answers(result), ran) == (["found"], ["tea"])


def test_read_only_must_name_a_tool():
    with pytest.raises(ValueError, match="Did you mean 'echo'"):
        ToolNode([echo], read_only=["ecko"])


def test_a_tool_is_in_doubt_once_the_state_that_it_was_given_is_edited(log):
    def spend(credit: Annotated[int, InjectedState("credit")]) -> str:
        """Spend it all."""
        return f"spent {credit}"

    builder = StateGraph(Shop).add_node(ToolNode([spend, confirm])).add_edge(START, "tools")
    app = builder.compile(log)
    app.invoke(calling(("spend", {}), ("confirm", {"what": "ok"})) | {"credit": 5}, T)
    result = app.invoke(Command(resume="yes", update={"credit": 9}), T)
    assert result["__interrupt__"][0].value["effect"] == "spend"
    assert answers(app.invoke(Command(resume="call"), T)) == ["spent 9", "ok: yes"]


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (None, ["asked"]),
        (AIMessage("No.", id="m"), []),
        (ToolMessage("refused", tool_call_id="c0"), ["refused"]),
        (
            calling(("echo", {"text": "edited"}))["messages"][0].model_copy(update={"id": "m"}),
            ["edited"],
        ),
    ],
    ids=["untouched", "removed", "answered", "changed"],
)
def test_a_sent_call_follows_a_reviewers_edit(log, edit, said):
    def agent(state):
        [message] = calling(("echo", {"text": "asked"}))["messages"]
        message.id = "m"
        return Command(update={"messages": [message]}, goto=Send("tools", message.tool_calls))

    builder = StateGraph(MessagesState).add_node(agent, destinations=("tools",))
    builder.add_node(ToolNode([echo])).add_edge(START, "agent")
    app = builder.compile(log, interrupt_before=["tools"])
    app.invoke({"messages": "hi"}, T)
    if edit is not None:
        app.update_state(T, {"messages": [edit]})
    assert answers(app.invoke(None, T)) == said


def test_a_list_of_messages_is_the_state_of_a_sent_call_which_follows_its_edits(log):
    def count(text: str, messages: Annotated[list, InjectedState]):
        """Count."""
        return f"{text} {len(messages)}"

    def asking(text):
        [message] = calling(("count", {"text": text}))["messages"]
        return message.model_copy(update={"id": "m"})

    def agent(state):
        return Command(update=[asking("asked")], goto=Send("tools", asking("asked").tool_calls))

    builder = StateGraph(Annotated[list, add_messages]).add_node(agent, destinations=("tools",))
    builder.add_node(ToolNode([count])).add_edge(START, "agent")
    app = builder.compile(log, interrupt_before=["tools"])
    app.invoke(["hi"], T)
    app.update_state(T, [asking("edited")])
    assert app.invoke(None, T)[-1].content == "edited 2"
