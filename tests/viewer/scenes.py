"""Logs that between them hold every kind of event and every shape of graph."""

import operator
import time
from contextlib import suppress
from random import Random
from typing import Annotated, Any, TypedDict

from eventpregel import (
    END,
    START,
    Command,
    LastValue,
    MessagesState,
    NodeBuilder,
    Overwrite,
    Pregel,
    RetryPolicy,
    Send,
    StateGraph,
    effect,
    entrypoint,
    interrupt,
    task,
)
from tests.golden.make import write_migrated


def config(thread, actor=None):
    return {"configurable": {"thread_id": thread}, "metadata": {"actor": actor} if actor else {}}


class Notes(TypedDict, total=False):
    topic: str
    notes: Annotated[list, operator.add]
    verdict: Any


def note(name):
    return lambda state: {"notes": [name]}


@effect
def model(messages):
    if messages[-1]["role"] == "tool":
        return {"role": "assistant", "content": f"It is {messages[-1]['content']}."}
    call = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    return {"role": "assistant", "content": "Let me look.", "tool_calls": [call]}


class Chat(TypedDict):
    messages: Annotated[list, operator.add]


def chat_graph(system="Be brief."):
    def agent(state):
        return {"messages": [model([{"role": "system", "content": system}, *state["messages"]])]}

    def tools(state):
        return {"messages": [{"role": "tool", "name": "weather", "content": "4 °C and raining"}]}

    def route(state):
        return "use a tool" if "tool_calls" in state["messages"][-1] else "reply"

    builder = StateGraph(Chat).add_node(agent).add_node(tools)
    builder.add_edge(START, "agent").add_edge("tools", "agent")
    return builder.add_conditional_edges("agent", route, {"use a tool": "tools", "reply": END})


def chat(log, turns=2):
    """A cycle, with a prompt that grows."""
    app = chat_graph().compile(checkpointer=log)
    for turn in range(turns):
        asked = {"role": "user", "content": f"What is the weather in Oslo on day {turn}?"}
        app.invoke({"messages": [asked]}, config("chat", "customer"))


def langchain_chat(log):
    from langchain_core.messages import AIMessage, HumanMessage

    call = {"name": "weather", "args": {"city": "Oslo"}, "id": "c1"}
    reply = AIMessage([{"type": "text", "text": "Let me look."}], tool_calls=[call])
    builder = StateGraph(MessagesState).add_node("agent", lambda state: {"messages": [reply]})
    app = builder.add_edge(START, "agent").compile(checkpointer=log)
    app.invoke({"messages": [HumanMessage("Weather?")]}, config("langchain"))


def fan_out(log, width=9):
    """Sends, then a join over two steps."""

    def read(arg):
        time.sleep(arg["page"] % 4 / 500)
        return {"notes": [f"page {arg['page']}"]}

    builder = StateGraph(Notes).add_node("plan", note("plan")).add_node(read)
    builder.add_node("index", note("index")).add_node("rank", note("rank"))
    builder.add_node("report", lambda state: {"verdict": len(state["notes"])})
    builder.add_edge(START, "plan").add_edge("plan", "index").add_edge("read", "rank")
    builder.add_conditional_edges(
        "plan", lambda state: [Send("read", {"page": page}) for page in range(width)], ["read"]
    )
    builder.add_edge(["index", "rank"], "report")
    builder.compile(checkpointer=log).invoke({"topic": "tides"}, config("fan-out"))


def nested(log):
    """Subgraphs two deep and side by side, with a question in the innermost."""
    check = StateGraph(Notes).add_node("sign", lambda state: {"verdict": interrupt("Publish?")})
    review = StateGraph(Notes).add_node("draft", note("draft"))
    review.add_node("check", check.add_edge(START, "sign").compile())
    review.add_edge(START, "draft").add_edge("draft", "check")
    search = StateGraph(Notes).add_node("fetch", note("fetch")).add_edge(START, "fetch")
    search.add_conditional_edges(
        "fetch", lambda state: END if len(state["notes"]) > 1 else "fetch", ["fetch", END]
    )
    searcher = search.compile()
    builder = StateGraph(Notes).add_node("review", review.compile())
    builder.add_node("search", lambda state: {"notes": searcher.invoke({"notes": []})["notes"]})
    builder.add_node("publish", note("publish"))
    builder.add_edge(START, "review").add_edge(START, "search")
    app = builder.add_edge(["review", "search"], "publish").compile(checkpointer=log)
    app.invoke({"topic": "tides"}, config("nested", "author"))
    app.invoke(Command(resume="yes"), config("nested", "editor"))


def failures(log):
    """Two retries, rejected writes, an edit, and then a failure for good."""
    attempts = iter(range(3))

    @effect
    def charge(amount):
        if next(attempts) < 2:
            raise ConnectionError("the gateway timed out")
        return {"receipt": "r-1"}

    def notify(state):
        raise KeyError("email")

    builder = StateGraph(Notes).add_node(notify)
    builder.add_node(
        "pay",
        lambda state: {"notes": [charge(40)]},
        retry_policy=RetryPolicy(initial_interval=0.001, jitter=False),
    )
    for side in "left", "right":
        builder.add_node(side, lambda state: {"verdict": 1}).add_edge("pay", side)
        builder.add_edge(side, "notify")
    app = builder.add_edge(START, "pay").compile(checkpointer=log)
    with suppress(Exception):
        app.invoke({"topic": "order"}, config("failures"))
    app.update_state(config("failures", "ops"), {"verdict": 2}, as_node="left")
    with suppress(KeyError):
        app.invoke(None, config("failures"))


def approval(log):
    """A question, answered one way, then otherwise in a fork, its fork and a trip back in time."""

    @effect
    def quote(topic):
        return 40

    def ask(state):
        return {"verdict": interrupt({"pay": quote(state["topic"])})}

    builder = StateGraph(Notes).add_node("look", note("looked")).add_node(ask)
    builder.add_node("act", lambda state: {"notes": [f"acted on {state['verdict']}"]})
    builder.add_edge(START, "look").add_edge("look", "ask").add_edge("ask", "act")
    app = builder.compile(checkpointer=log)
    app.invoke({"topic": "refund"}, config("order", "customer"))
    log.fork("order", into="declined")
    app.invoke(Command(resume="yes"), config("order", "manager"))
    app.invoke(Command(resume="no"), config("declined", "auditor"))
    log.fork("declined", into="edited")
    app.update_state(config("edited", "ops"), {"topic": "exchange"})
    earlier = next(s for s in app.get_state_history(config("order")) if s.next == ("act",))
    app.invoke(None, earlier.config)


def steering(log):
    """Undeclared routes, an Overwrite, a breakpoint, a command, and a graph that gains a key."""

    class Later(Notes):
        seen: Annotated[list, operator.add]

    def build(schema):
        inner = StateGraph(Notes).add_node("count", note("count")).add_edge(START, "count")
        escape = StateGraph(Notes).add_edge(START, "leave")
        escape.add_node("leave", lambda state: Command(graph=Command.PARENT, goto="reset"))
        builder = StateGraph(schema).add_edge(START, "pick").add_node("unused", note("unused"))
        builder.add_node("pick", lambda state: Command(update={"notes": ["pick"]}, goto="keep"))
        builder.add_node("keep", inner.compile(checkpointer=True))
        builder.add_node("escape", escape.compile())
        builder.add_node("reset", lambda state: {"notes": Overwrite(["reset"])})
        builder.add_conditional_edges("keep", lambda state: "escape")
        builder.add_conditional_edges("unused", lambda state: END)
        return builder.compile(checkpointer=log, interrupt_before=["reset"])

    app, thread = build(Notes), config("steering")
    app.invoke({"topic": "one"}, thread)
    app.invoke(None, thread)
    app.invoke({"topic": "two"}, thread)
    build(Later).invoke(Command(update={"seen": [1]}, goto="unused"), thread)


def functional(log):
    @task
    def double(number):
        return 2 * number

    @entrypoint(checkpointer=log)
    def total(numbers):
        return sum(future.result() for future in [double(number) for number in numbers])

    total.invoke([1, 2, 3], config("functional"))


def channels(log):
    """A graph with no start node, whose nodes wake on channels."""
    nodes = {
        "double": NodeBuilder().subscribe_only("a").do(lambda n: 2 * n).write_to("b"),
        "spell": NodeBuilder().subscribe_only("b").do(str).write_to("c"),
    }
    keys = {key: LastValue(Any) for key in "abc"}
    app = Pregel(
        nodes=nodes, channels=keys, input_channels="a", output_channels=list(keys), checkpointer=log
    )
    app.invoke(4, config("channels"))


def series(log, values, thread="series"):
    """One run for each value, which becomes the key `verdict`."""
    builder = StateGraph(Notes).add_node("keep", lambda state: {"verdict": state["verdict"]})
    app = builder.add_edge(START, "keep").compile(checkpointer=log)
    for value in values:
        app.invoke({"verdict": value}, config(thread))


HEBREW = "ההזמנה של iPhone הגיעה שבורה"
APPROVER = "Regional head of customer refunds, on behalf of the finance department"


def desk(log, orders=12):
    """Many threads: most are done, order-3 waits, order-7 failed, and order-2 has forks."""

    @effect(read_only=True)
    def ask_model(prompt):
        return {"model": "m", "usage": {"input_tokens": len(prompt), "output_tokens": 5}}

    def decide(state):
        ask_model(state["topic"])
        if state["topic"].endswith("order 7"):
            raise ValueError(HEBREW)
        return {"verdict": interrupt(f"Refund {state['topic']}?")}

    app = StateGraph(Notes).add_node(decide).add_edge(START, "decide").compile(checkpointer=log)
    for number in range(orders):
        thread = f"order-{number}"
        with suppress(ValueError):
            app.invoke({"topic": f"order {number}"}, config(thread))
        if number == 2:
            app.invoke(Command(resume=False), config(log.fork(thread, into="what-if"), "auditor"))
            log.fork("what-if", into="again")
        if number not in (3, 7):
            app.invoke(Command(resume=True), config(thread, APPROVER))


def batch(log, width=200):
    """A fan-out in which document 3 needs a retry, and 137 fails in the first run only."""
    troubles = {3: ConnectionError("the gateway timed out"), 137: ValueError("not a PDF")}

    @effect(read_only=True)
    def fetch(number):
        if number in troubles:
            raise troubles.pop(number)

    def summarize(arg):
        fetch(int(arg["document"].rpartition("/")[2]))

    def scatter(state):
        common = {"instructions": "Summarize this in one line."}
        paths = (f"documents/archive/of/last/year/{number}" for number in range(width))
        return [Send("summarize", {**common, "document": path}) for path in paths]

    builder = StateGraph(Notes).add_conditional_edges(START, scatter)
    builder.add_node(summarize, retry_policy=RetryPolicy(initial_interval=0.001, jitter=False))
    app = builder.compile(checkpointer=log)
    with suppress(ValueError):
        app.invoke({"topic": ""}, config("batch"))
    app.invoke(None, config("batch"))


def prompts(log):
    """Three prompts, which the log stores as changes of one character, and a fork after them."""

    @effect
    def ask_model(prompt):
        return "ok"

    def work(state):
        for order in 1041, 1042, 1043:
            ask_model(f"{'Follow the refund policy. ' * 12}Look up order A-{order} now.")

    app = StateGraph(Notes).add_node(work).add_edge(START, "work").compile(checkpointer=log)
    app.invoke({"topic": ""}, config("prompts"))
    log.fork("prompts", into="prompts-fork")


def twins(log):
    """Two threads whose states differ in ways that are easy to miss."""
    deep = {"a": {"b": {"c": {"d": {"sha256": "9f" * 32, "and": "more"}}}}}
    for thread, amount, keys, mark in ("left", 80, "ab", 1), ("right", "80", "ba", 2):
        value = {
            "amount": amount,
            "items": [-mark if at in (3, 90) else at for at in range(100)],
            "options": dict.fromkeys(keys, 0),
            "text": f"Start {mark}. {'The same words. ' * 60}End {mark}.",
            "deep": deep,
        }
        series(log, [value], thread)


def right_to_left(log):
    builder = StateGraph(Notes).add_node("ask", lambda state: {"verdict": interrupt(HEBREW)})
    app = builder.add_edge(START, "ask").compile(checkpointer=log)
    said = [{"role": "user", "content": HEBREW}, {"role": "assistant", "content": f"Hi\n{HEBREW}"}]
    app.invoke({"topic": HEBREW, "notes": said}, config("hebrew", HEBREW))


def long_right_to_left(log):
    def ask(state):
        return {"verdict": interrupt({"reason": f"{HEBREW} {'מאוד ' * 25}", "amount": 80})}

    app = StateGraph(Notes).add_node(ask).add_edge(START, "ask").compile(checkpointer=log)
    app.invoke({"topic": ""}, config("long"))


def tall(log):
    builder = StateGraph(Notes).add_sequence([(f"n{at}", note(at)) for at in range(20)])
    builder.add_edge(START, "n0").compile(checkpointer=log).invoke({"topic": ""}, config("tall"))


def text(seed):
    return Random(seed).randbytes(100).hex()


def chat_with_a_subgraph(log, size, schema=Chat, is_forking=False):
    def reply(state):
        return {"messages": [{"role": "assistant", "content": text(-len(state["messages"]))}]}

    inner = StateGraph(schema).add_node(reply).add_edge(START, "reply").compile()
    builder = StateGraph(schema).add_edge(START, "agent")
    builder.add_node("agent", lambda state: {"messages": inner.invoke(state)["messages"][-1:]})
    app, thread = builder.compile(checkpointer=log), "t"
    for turn in range(size):
        app.invoke({"messages": [{"role": "user", "content": text(turn)}]}, config(thread))
        if is_forking:
            thread = log.fork(thread, into=turn, live=True)


def everything(log):
    for scene in chat, fan_out, nested, failures, approval, steering, functional, channels:
        scene(log)
    write_migrated(log)
    return log
