import operator
from pathlib import Path
from typing import Annotated, Any, TypedDict

from eventpregel import START, Command, StateGraph, effect, interrupt
from eventpregel.log.admin.exports.loading import load
from eventpregel.log.admin.retention.archive import Archive
from eventpregel.log.connect import connect
from eventpregel.query.reading import reading
from eventpregel.query.schema import TABLES
from tests.audit.support import config, line
from tests.support import database_of


class Chat(TypedDict, total=False):
    messages: Annotated[list, operator.add]
    amount: Any
    receipt: str


@effect(read_only=True)
def model(messages):
    usage = {"prompt_tokens": 10 * len(messages), "completion_tokens": 3}
    return {"model": "m-1", "text": f"reply {len(messages)} " + "word " * 60, "usage": usage}


@effect
def pay(amount):
    return f"paid {amount}"


def talk(state):
    return {"messages": [{"role": "assistant", "content": model(state["messages"])["text"]}]}


def settle(state):
    return {"receipt": pay(state["amount"]) if interrupt({"pay": state["amount"]}) else "refused"}


def shop(log):
    """It chats, and if there is an amount, pays it once that is approved."""
    builder = StateGraph(Chat).add_node(talk).add_node(settle).add_edge(START, "talk")
    builder.add_conditional_edges("talk", lambda state: "settle" if state.get("amount") else [])
    return builder.compile(log, name="shop")


def say(app, thread, text="hello", amount=None, actor="customer"):
    given = {"messages": [{"role": "user", "content": text}], "amount": amount}
    return app.invoke(given, config(thread, actor))


def answer(app, thread, value=True, actor="manager"):
    return app.invoke(Command(resume=value), config(thread, actor))


def store(log, **inputs):
    """A thread for each input."""
    app = line(node=lambda state: {}).compile(log)
    for thread, value in inputs.items():
        app.invoke({"a": value}, config(thread))


def rows(log, sql, *parameters, **options):
    return [tuple(row.values()) for row in log.query(sql, parameters, **options)]


def everything(database):
    with reading(database, experiments=True, archived=True) as reader:
        queries = {table: f"SELECT * FROM {table}" for table in TABLES}
        queries["texts"] = "SELECT thread, offset, kind, node, text FROM texts"
        queries["words"] = (
            "SELECT thread, offset FROM texts WHERE id IN (SELECT rowid FROM words('hello'))"
        )
        queries["entries"] = "SELECT count(*) FROM words('hello')"
        return {name: sorted(reader.select(sql).rows, key=repr) for name, sql in queries.items()}


def built_at_once(log):
    """From a copy of the log, which has no tables yet."""
    copy = connect(None)
    with copy.transaction() as execute:
        for thread in log.threads():
            copy.append(execute, list(database_of(log).read(thread)))
    for thread, folder in log.archived().items():
        load(copy, Archive(folder).path(thread))
    return everything(copy)


def on_disk(folder="."):
    return b"".join(path.read_bytes() for path in Path(folder).glob("*-tables*")).lower()
