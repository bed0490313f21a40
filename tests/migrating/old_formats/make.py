"""Runs the scenarios in the LangGraph that is installed, and keeps its file and what it does next.

    python -m tests.migrating.old_formats.make

The files here were made with these releases of langgraph, langgraph-checkpoint and
langgraph-checkpoint-sqlite:

    0.2.39  2.0.2   2.0.1    format 1, with no interrupt() and no paths of tasks
    0.2.76  2.0.16  2.0.5    format 1
    0.3.21  2.0.23  2.0.6    format 2
    0.4.8   2.0.26  2.0.10   format 3
"""

import json
import lzma
import sqlite3
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

from tests.migrating.scenarios import SCENARIOS

HERE = Path(__file__).parent

# Where an old release behaves as neither eventpregel nor today's LangGraph does.
UNLIKE = {
    "questions-asked_again": ("0.2", "0.3", "0.4"),  # A rewind reuses the answers.
    "failure-answered": ("0.2", "0.3"),  # A task that fails does not keep its answer as its own.
    "routed-failed": ("0.2.39",),  # The state leaves out the writes of finished siblings.
    "routed-done": ("0.2.39",),  # The writes of Sends come first.
}


def config(name):
    return {"configurable": {"thread_id": name}}


def history(app, name):
    past = app.get_state_history(config(name))
    return [[each.values, sorted(each.next), each.metadata["step"]] for each in past][1:]


def present(app, name):
    state = app.get_state(config(name))
    tasks = [task for task in state.tasks if not task.result]
    asked = [question.value for task in tasks if not task.error for question in task.interrupts]
    return [state.values, sorted(task.name for task in tasks), asked]


def main():
    from langgraph import errors, graph, types
    from langgraph.checkpoint.sqlite import SqliteSaver

    def interrupt(question):
        raise errors.NodeInterrupt(question)

    lib, expected = SimpleNamespace(**{"interrupt": interrupt} | vars(types) | vars(graph)), {}
    kept = SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))
    for name, (build, before, after) in SCENARIOS.items():
        if version("langgraph").startswith(UNLIKE.get(name, ())):
            continue
        try:
            trial, ran = SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False)), []
            app = build(lib, ran, trial)
            before(lib, app, config(name))
            known = {"ran": ran.copy(), "history": history(app, name), "now": present(app, name)}
            after(lib, app, config(name))
        except Exception as error:  # This release lacks something that the scenario uses.
            print(f"{name}: {error!r:.80}")
            continue
        expected[name] = known | {"then": present(app, name), "ran_then": ran}
        before(lib, build(lib, [], kept), config(name))
    made = {"sql": "\n".join(kept.conn.iterdump()), "expected": expected}
    (HERE / f"{version('langgraph')}.json.xz").write_bytes(lzma.compress(json.dumps(made).encode()))


if __name__ == "__main__":
    main()
