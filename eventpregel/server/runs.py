"""Runs: starting, following, joining and cancelling them."""

import uuid
from functools import partial
from typing import Any, Final
from urllib.parse import quote, urlencode

from starlette.exceptions import HTTPException
from starlette.responses import Response

from eventpregel.core.ids import uuid_text
from eventpregel.log import checkpoints
from eventpregel.log.records import thread_name
from eventpregel.runs import RunHandle
from eventpregel.server import bodies, shapes, streams, threads
from eventpregel.server.endpoints import Call, as_json, route

_STATUSES: Final = {
    "done": "success",
    "paused": "success",  # It is the thread that is then "interrupted".
    "failed": "error",
    "cancelled": "interrupted",
}
_MODES: Final = "langgraph_stream_mode"
_RESERVED: Final = ("__", "langgraph_")


def _check_rights(call: Call, asked: bodies.NewRun) -> None:
    """An answer needs only the right to answer, unless it brings anything else."""
    command, extras = asked.command, (asked.context, asked.interrupt_before, asked.interrupt_after)
    if command is not None and asked.input is not None:
        raise HTTPException(422, "A run takes an input or a command, not both.")
    if command is not None and (command.update is not None or command.goto):
        call.require("edit")
    is_answer = command is not None and command.resume is not None
    if is_answer:
        call.require("answer")
    cancels = asked.multitask_strategy == "interrupt"
    if not is_answer or cancels or any(extras) or asked.config != bodies.Config():
        call.require("run")
    for key in asked.config.configurable:
        if key.startswith(_RESERVED):
            raise HTTPException(422, f"config.configurable.{key} is the server's. Leave it out.")
    for key in (*asked.config.metadata, *asked.metadata):
        if key.startswith("langgraph_auth") or key == "recovered":
            raise HTTPException(422, f"metadata.{key} is the server's. Leave it out.")


def _check_thread(call: Call, asked: bodies.NewRun, name: str, *, may_be_new: bool) -> None:
    """The rights that depend on what the thread has done so far. It blocks."""
    queues = call.runs.queues
    if may_be_new and not queues.exists(name):
        return
    queue, graph = call.queue_of(name), call.graph(asked.assistant_id)
    if "run" not in call.caller.may and threads.graph_of(call.runs, name, queue) is not graph:
        call.require("run")  # An answer goes to the graph that asked.
    place = {**asked.config.configurable, **asked.place()}
    ns, wanted = place.get("checkpoint_ns") or "", place.get("checkpoint_id")
    if ns or wanted is not None:
        now = queues.repository.latest(name).projection
        # A checkpoint that is the newest now will not be so after the runs that are ahead.
        if queue.open or not checkpoints.is_newest(now, ns, wanted):
            threads.require_right_to_repeat(call, name)


async def _start(call: Call, asked: bodies.NewRun) -> RunHandle:
    _check_rights(call, asked)
    call.graph(asked.assistant_id)
    actor, scope = call.caller.name, call.caller.scope
    key, name = call.request.headers.get("idempotency-key"), call.request.path_params.get("thread")
    may_be_new = name is None or asked.if_not_exists == "create"
    if name is None:  # A repeated request must find the thread that the first one made.
        name = uuid_text(repr((actor, sorted(scope.items()), key))) if key else str(uuid.uuid4())
    if may_be_new:
        call.require("run")
        threads.valid_name(name)
    await call.runs.blocking(_check_thread, call, asked, thread_name(name), may_be_new=may_be_new)
    config = asked.config.model_dump(exclude_none=True, exclude={"configurable", "metadata"})
    own = {"thread_id": name, "langgraph_auth_user_id": actor, _MODES: asked.stream_mode}
    config["configurable"] = {**asked.config.configurable, **asked.place(), **own}
    config["metadata"] = {**asked.config.metadata, **asked.metadata, "actor": actor}
    return await call.runs.start(
        asked.command.native() if asked.command else asked.input,
        config,
        graph=asked.assistant_id,
        if_busy=asked.multitask_strategy,
        idempotency_key=key,
        scope=scope,
        stream_mode=streams.engine_modes(asked.stream_mode),
        subgraphs=asked.stream_subgraphs,
        context=asked.context,
        interrupt_before=asked.interrupt_before,
        interrupt_after=asked.interrupt_after,
    )


def _modes(run: RunHandle) -> list[str]:
    """The protocol's names for the modes that a run was started with."""
    accepted = run.record.accepted
    given = accepted.options.get("config", {}).get("configurable", {}).get(_MODES)
    return list(given or [m.replace("messages", "messages-tuple") for m in accepted.modes])


async def _described(run: RunHandle) -> dict[str, Any]:
    status, record, decode = await run.status(), run.record, shapes.CODEC.decode
    accepted, given = record.accepted, decode(record.accepted.input)
    is_command = hasattr(given, "resume")
    return {
        "run_id": run.id,
        "thread_id": run.thread,
        "assistant_id": run.graph,
        "created_at": record.created_at,
        "updated_at": record.updated_at,
        "status": _STATUSES.get(status, status),
        "metadata": {key: decode(tree) for key, tree in accepted.metadata.items()},
        "multitask_strategy": accepted.if_busy,
        "cancel_reason": None,
        "kwargs": {
            "input": None if is_command else given,
            "stream_mode": _modes(run),
            "subgraphs": accepted.subgraphs,
            "resumable": True,
        },
    }


def _headers(run: RunHandle, again: str | None = None) -> dict[str, str]:
    """Clients add both paths to their own base URL, so they hold no prefix of a mounted app."""
    path = f"/threads/{quote(run.thread, safe='')}/runs/{run.id}"
    return {"Content-Location": path} | ({"Location": f"{path}/{again}"} if again else {})


def _canceller(call: Call, run: RunHandle, is_wanted: bool) -> Any:
    return partial(run.cancel, actor=call.caller.name) if is_wanted else None


def _stream(call: Call, run: RunHandle, modes: list[str], after: str | None, cancels: bool) -> Any:
    headers = _headers(run, "stream?" + urlencode({"stream_mode": modes}, doseq=True))
    events = streams.events(run, modes, after)
    return streams.KeepAliveResponse(
        events, streams.EVENT_STREAM, headers, _canceller(call, run, cancels)
    )


def _outcome(call: Call, run: RunHandle, cancels: bool) -> Any:
    how = _headers(run, "join"), _canceller(call, run, cancels)
    return streams.KeepAliveResponse(streams.outcome(run), "application/json", *how)


async def create(call: Call) -> Any:
    run = await _start(call, await call.body(bodies.NewRun))
    return as_json(await _described(run), headers=_headers(run))


async def stream(call: Call) -> Any:
    call.query(bodies.Streaming)
    run = await _start(call, asked := await call.body(bodies.NewRun))
    after = call.request.headers.get("last-event-id") or None
    return _stream(call, run, _modes(run), after, asked.on_disconnect == "cancel")


async def wait(call: Call) -> Any:
    run = await _start(call, asked := await call.body(bodies.NewRun))
    return _outcome(call, run, asked.on_disconnect == "cancel")


async def _named(call: Call) -> RunHandle:
    name, _ = await call.thread()
    return await call.runs.get(name, call.request.path_params["run"])


async def get(call: Call) -> Any:
    return await _described(await _named(call))


async def list_(call: Call) -> Any:
    asked, (name, queue) = call.query(bodies.RunList), await call.thread()
    found: list[Any] = []
    for record in queue.newest_first():
        run = RunHandle(call.runs, name, record)
        if len(found) == asked.offset + asked.limit:
            break
        if asked.status in (None, (described := await _described(run))["status"]):
            found.append(shapes.selected(described, asked.select))
    return found[asked.offset :]


def _joining(call: Call) -> bodies.Joining:
    asked = call.query(bodies.Joining)
    if asked.cancel_on_disconnect:
        call.require("run")
    return asked


async def join(call: Call) -> Any:
    return _outcome(call, await _named(call), _joining(call).cancel_on_disconnect)


async def join_stream(call: Call) -> Any:
    asked, run = _joining(call), await _named(call)
    after = call.request.headers.get("last-event-id") or None
    if after in (None, "-1") and asked.checkpoint_id.isdecimal():
        after = str(int(asked.checkpoint_id))  # A checkpoint's id is its offset.
    modes = list[str](asked.stream_mode) or _modes(run)
    return _stream(call, run, modes, after, asked.cancel_on_disconnect)


async def cancel(call: Call) -> Any:
    asked, run = call.query(bodies.Cancelling), await _named(call)
    await run.cancel(actor=call.caller.name)
    if asked.wait:
        await run.join()
    return Response(status_code=204 if asked.wait else 202)


_RUN: Final = "/threads/{thread}/runs/{run}"

ROUTES: Final = [
    *(
        route("POST", prefix + path, action, endpoint)  # type: ignore[arg-type]
        for prefix in ("/threads/{thread}/runs", "/runs")
        for path, action, endpoint in [
            ("", None, create),
            ("/stream", "read", stream),
            ("/wait", "read", wait),
        ]
    ),
    route("GET", "/threads/{thread}/runs", "read", list_),
    route("GET", _RUN, "read", get),
    route("GET", _RUN + "/join", "read", join),
    route("GET", _RUN + "/stream", "read", join_stream),
    route("POST", _RUN + "/cancel", "run", cancel),
]
