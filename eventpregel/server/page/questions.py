"""One question, read from its thread as it is now; and its answer."""

import json
from typing import Annotated, Any, Final

from pydantic import Field
from starlette.exceptions import HTTPException

from eventpregel.core.commands import Command
from eventpregel.core.errors import UnknownInterruptError
from eventpregel.core.events import RunAccepted, RunStarted
from eventpregel.core.queues import RUN_ID, Queue
from eventpregel.core.values.plain import plain
from eventpregel.core.values.trees import Tree
from eventpregel.runs.live import lengthy
from eventpregel.server import bodies, threads
from eventpregel.server.endpoints import Call
from eventpregel.server.page.state import thread_of

_PLACE: Final = ("checkpoint_id", "checkpoint_ns")


class Asking(bodies.Body):
    thread: str
    id: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    """Any other key would make the dict of answers an answer itself, to whatever is open."""


class Watching(Asking):
    run: str | None = None
    """The run that the caller's own answer started."""


class Answering(Asking):
    answer: Any = None


async def question(call: Call) -> Any:
    asked = await call.body(Watching)
    name, _ = await thread_of(call, asked.thread)
    # The run comes first: once it has ended, the question is seen as the run left it.
    outcome = asked.run and await _outcome(call, name, asked.run)
    return {"run": outcome, **await lengthy(_standing, call, name, asked.id)}


async def _outcome(call: Call, name: str, run_id: str) -> dict[str, Any]:
    run = await call.runs.get(name, run_id)
    status = await run.status()
    error = (await run.join()).error if status == "failed" else None
    return {"status": status, "error": error}


def _standing(call: Call, name: str, wanted: str) -> dict[str, Any]:
    now = call.repository.latest(name).projection
    waiting = {each.question.id: each for each in now.waiting(now.root)}
    found = waiting.pop(wanted, None)
    return {
        "other": next(iter(waiting), None),
        "question": found
        and {
            "node": found.task.node,
            "ns": found.frame.ns,
            "isConfirmation": found.question.is_confirmation,
            "isExperiment": now.is_experiment,
            "value": _text(found.question.value),
            "plain": _text(plain(found.question.value)),
            "schema": _text(plain(found.question.response_schema)),
        },
    }


def _text(tree: Tree) -> str:
    """As text, since a browser's own parser would round a big integer."""
    return json.dumps(tree, separators=(",", ":"))


async def answer(call: Call) -> Any:
    """Go on as the run that asked would: with its graph, config, context and breakpoints."""
    asked = await call.body(Answering)
    name, queue = await thread_of(call, asked.thread)
    last, actor = await lengthy(_run_that_asked, call, name), call.caller.name
    graph = last.assistant if last else await lengthy(_graph_that_ran, call, name, queue)
    codec = call.graph(graph)._program.codec
    if last and last.partial:
        raise HTTPException(
            409,
            "The run that asked was given a credential, or a value that cannot be logged. Answer"
            " through a client that can give it again.",
        )
    options = codec.decode(last.options) if last else {}
    config = options.pop("config", {})
    own = {"thread_id": name, "langgraph_auth_user_id": actor}
    kept = {k: v for k, v in config.get("configurable", {}).items() if k not in _PLACE}
    config |= {"configurable": kept | own, "metadata": {"actor": actor}}
    if last:
        options |= {"stream_mode": last.modes, "subgraphs": last.subgraphs}
    command: Command[Any] = Command(resume={asked.id: asked.answer})
    try:
        return {"run": (await call.runs.start(command, config, graph=graph, **options)).id}
    except UnknownInterruptError:
        raise HTTPException(
            409, "The question has had an answer already, or was replaced."
        ) from None


def _run_that_asked(call: Call, name: str) -> RunAccepted | None:
    """The latest run in the thread's history, if a server took it. A fork's may be its source's."""
    repository = call.repository
    for part in repository.lineage(name, repository.latest(name).projection.offset):
        for row in repository.database.read(*part, kind=RunStarted.kind, reverse=True):
            if isinstance(started := repository.body(row), RunStarted) and not started.ns:
                run = call.runs.queues.read(part.thread).get(str(started.metadata.get(RUN_ID)))
                return run.accepted if run else None
    return None


def _graph_that_ran(call: Call, name: str, queue: Queue) -> str:
    """For a thread that ran outside any server. Another graph must not be given its answer."""
    now, graphs = call.repository.latest(name).projection, call.runs.graphs
    ran = now.graphs[now.root.graph].outline["name"] if now.root.graph else None
    likeliest = threads.graph_of(call.runs, name, queue)
    for key in sorted(graphs, key=lambda key: graphs[key] is not likeliest):
        if graphs[key]._program.declaration.outline["name"] == ran:
            return key
    raise HTTPException(409, f"This thread ran the graph {ran!r}, which this server does not have.")
