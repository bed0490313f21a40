"""Threads, with their state and history."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from starlette.exceptions import HTTPException
from starlette.responses import Response

from eventpregel.audit.threads import status
from eventpregel.core.commands import StateUpdate
from eventpregel.core.errors import CorruptLogError, UnknownThreadError
from eventpregel.core.events import InterruptAnswered, ThreadDescribed
from eventpregel.core.queues import Queue
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log import checkpoints, sql
from eventpregel.log.records import thread_name
from eventpregel.runs import Runs
from eventpregel.runs.live import lengthy
from eventpregel.runs.manager import described
from eventpregel.server import bodies, searching, shapes
from eventpregel.server.endpoints import Call, route

LONGEST_NAME: Final = 256


def graph_of(runs: Runs, name: str, queue: Queue) -> CompiledGraph:
    """The graph that ran the thread last, or that it was made for; or else the first."""
    projection, graphs = runs.queues.repository.latest(name).projection, runs.graphs
    hinted = [graph for key, graph in graphs.items() if key == queue.description.get("graph_id")]
    candidates = [*hinted, *graphs.values()]
    ran = (g for g in candidates if g._program.declaration.graph == projection.root.graph)
    return next(ran, candidates[0])


def _config(call: Call, name: str, place: Mapping[str, Any] | None = None) -> dict[str, Any]:
    configurable = {**(place or {}), "thread_id": name}
    return {"configurable": configurable, "metadata": {"actor": call.caller.name}}


def _thread(call: Call, name: str) -> dict[str, Any]:
    """A damaged one has only its id and status, so that a search still gives the others. Blocks."""
    thread: dict[str, Any] = {"thread_id": name, "status": "error", "config": {}, "context": {}}
    thread |= {"metadata": {}, "interrupts": {}, "values": None}
    with suppress(CorruptLogError):
        return thread | _standing(call, name)
    return thread | {"created_at": None, "updated_at": None}


def _standing(call: Call, name: str) -> dict[str, Any]:
    runs, repository = call.runs, call.repository
    queue, first = runs.queues.read(name), repository.row(name, 0)
    standing = None if first is None else status(runs.log, name)
    snapshot = graph_of(runs, name, queue).get_state(_config(call, name))
    times = [queue.created_at, queue.updated_at, first and first.at, standing and standing.at]
    return {
        "created_at": min(filter(None, times), default=None),
        "updated_at": max(filter(None, times), default=None),
        "metadata": {key: shapes.CODEC.decode(tree) for key, tree in queue.description.items()},
        "status": "busy" if queue.open else searching.STATUSES[standing and standing.status],
        "values": snapshot.values if first else None,
        "interrupts": {
            t.id: shapes.questions(t.interrupts) for t in snapshot.tasks if t.interrupts
        },
    }


def valid_name(name: str) -> str:
    """For a thread that may be new. A client must be able to put it in a path."""
    if len(name) > LONGEST_NAME or "/" in name:
        raise ValueError(f"A thread's id has no slash, and at most {LONGEST_NAME} characters.")
    return thread_name(name)


def require_right_to_repeat(call: Call, name: str) -> None:
    """A copy or a rewind can do again what an answer allowed, such as a payment. It blocks."""
    if "answer" in call.caller.may:
        return
    for part in checkpoints.ancestry(call.repository, name):
        if next(call.repository.database.read(*part, kind=InterruptAnswered.kind), None):
            raise HTTPException(
                403,
                f"Thread {name!r} has had an answer, which a copy or an earlier checkpoint could"
                f" act on again. {call.caller.name!r} is not allowed to answer.",
            )


def _description(call: Call, metadata: Mapping[str, Any]) -> ThreadDescribed:
    """The caller's scope goes on top, so that no thread of theirs lacks it."""
    return described({**metadata, **call.caller.scope}, call.caller.name)


def _claim(call: Call, name: str, metadata: Mapping[str, Any]) -> bool:
    """Make the thread, unless its name is taken, if only by an archived one. It blocks."""
    queues = call.runs.queues
    with suppress(UnknownThreadError), queues.changing(name) as (queue, writer):
        if queue.offset < 0 and queues.repository.latest(name).projection.offset < 0:
            writer.append(_description(call, metadata))
            return True
    return False


async def create(call: Call) -> Any:
    asked = await call.body(bodies.NewThread)
    name = valid_name(asked.thread_id or str(uuid.uuid4()))
    if asked.supersteps:
        call.require("edit")
    if not await call.runs.blocking(_claim, call, name, asked.metadata):
        queue = await call.runs.blocking(call.runs.queues.read, name)
        if asked.if_exists == "raise" or not call.caller.sees(queue.description):
            raise HTTPException(409, f"Thread {name!r} exists already. Choose another id.")
        call.require("read")
    elif asked.supersteps:
        try:
            await _fill(call, name, asked.supersteps)
        except Exception:  # The request is refused whole, so that it can be mended and sent again.
            await lengthy(call.runs.log.delete_thread, name, actor=call.caller.name)
            raise
    return await call.runs.blocking(_thread, call, name)


async def _fill(call: Call, name: str, supersteps: list[bodies.Superstep]) -> None:
    graph = await call.runs.blocking(graph_of, call.runs, *await call.thread(name))
    steps = [
        [StateUpdate(u.command.native() if u.command else u.values, u.as_node) for u in s.updates]
        for s in supersteps
    ]
    await graph.abulk_update_state(_config(call, name), steps)


async def get(call: Call) -> Any:
    call.query(bodies.Body)
    name, _ = await call.thread()
    return await call.runs.blocking(_thread, call, name)


async def update(call: Call) -> Any:
    asked, (name, _) = await call.body(bodies.Describing), await call.thread()

    def describe() -> None:
        with call.runs.queues.changing(name) as (_, writer):
            call.queue_of(name)  # It may have been deleted since, and made again by another.
            writer.append(_description(call, asked.metadata))

    await call.runs.blocking(describe)
    if call.request.headers.get("prefer") == "return=minimal" or "read" not in call.caller.may:
        return Response(status_code=204)
    return await call.runs.blocking(_thread, call, name)


async def search(call: Call) -> Any:
    asked = await call.body(bodies.ThreadSearch)

    def page() -> list[Any]:
        names = searching.find(call.runs.log, asked, call.caller.scope)
        return [shapes.selected(_thread(call, name), asked.select) for name in names]

    return await lengthy(page)


async def count(call: Call) -> Any:
    asked = await call.body(bodies.ThreadFilter)
    return await lengthy(searching.count, call.runs.log, asked, call.caller.scope)


async def copy(call: Call) -> Any:
    call.require("read")
    (source, queue), name = await call.thread(), str(uuid.uuid4())
    _require_idle(source, queue)  # The copy would pass for a crashed run, and be recovered.

    def fork() -> Any:
        require_right_to_repeat(call, source)
        if call.repository.head(source) is not None:
            call.runs.log.fork(source, into=name, live=True, metadata={"actor": call.caller.name})
        metadata = {key: shapes.CODEC.decode(tree) for key, tree in queue.description.items()}
        with call.runs.queues.changing(name) as (_, writer):
            writer.append(_description(call, metadata))
        return _thread(call, name)

    return await call.runs.blocking(fork)


def _require_idle(name: str, queue: Queue) -> None:
    if queue.open:
        raise HTTPException(409, f"Thread {name!r} has an unfinished run. Join or cancel it first.")


async def delete(call: Call) -> Any:
    name, queue = await call.thread()
    _require_idle(name, queue)

    def erase() -> None:
        forks = sql.forks(call.repository.database.query)
        if any(source.thread == name for _, source in forks):
            raise HTTPException(409, f"Copies share the past of {name!r}. Delete them first.")
        call.runs.log.delete_thread(name, actor=call.caller.name)

    await lengthy(erase)
    return Response(status_code=204)


async def get_state(call: Call) -> Any:
    asked = await call.either(bodies.StateQuery)
    asked.checkpoint_id = call.request.path_params.get("checkpoint", asked.checkpoint_id)
    name, queue = await call.thread()

    def read() -> Any:
        graph, config = graph_of(call.runs, name, queue), _config(call, name, asked.place())
        return shapes.state(graph.get_state(config, subgraphs=asked.subgraphs))

    return shapes.selected(await call.runs.blocking(read), asked.select)


async def update_state(call: Call) -> Any:
    asked, (name, queue) = await call.body(bodies.StateEdit), await call.thread()
    _require_idle(name, queue)
    graph = await call.runs.blocking(graph_of, call.runs, name, queue)
    made = await graph.aupdate_state(
        _config(call, name, asked.place()), asked.values, asked.as_node
    )
    place = made["configurable"]
    return {"checkpoint": place, "checkpoint_id": place["checkpoint_id"], **made}


async def history(call: Call) -> Any:
    asked = await call.either(bodies.HistoryQuery)
    name, queue = await call.thread()
    before = {"checkpoint_id": asked.before} if isinstance(asked.before, str) else asked.before

    def read() -> Any:
        snapshots = graph_of(call.runs, name, queue).get_state_history(
            _config(call, name, asked.place()),
            filter=asked.metadata,
            before=before,
            limit=asked.limit,
        )
        return [shapes.selected(shapes.state(each), asked.select) for each in snapshots]

    return await call.runs.blocking(read)


ROUTES: Final = [
    route("POST", "/threads", "run", create),
    route("POST", "/threads/search", "read", search),
    route("POST", "/threads/count", "read", count),
    route("GET", "/threads/{thread}", "read", get),
    route("PATCH", "/threads/{thread}", "edit", update),
    route("DELETE", "/threads/{thread}", "delete", delete),
    route("POST", "/threads/{thread}/copy", "run", copy),
    route("GET", "/threads/{thread}/state", "read", get_state),
    route("POST", "/threads/{thread}/state", "edit", update_state),
    route("POST", "/threads/{thread}/state/checkpoint", "read", get_state),
    route("GET", "/threads/{thread}/state/{checkpoint}", "read", get_state),
    route("GET", "/threads/{thread}/history", "read", history),
    route("POST", "/threads/{thread}/history", "read", history),
]
