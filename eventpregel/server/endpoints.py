"""What every endpoint shares: knowing the caller, reading the request, and turning errors away."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeAlias

import attrs
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from eventpregel.core import errors
from eventpregel.core.queues import Queue
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.records import thread_name
from eventpregel.log.repository import ThreadRepository
from eventpregel.runs import Runs
from eventpregel.server import bodies, shapes
from eventpregel.server.access import LOCAL, Action, Authenticate, Caller

logger = logging.getLogger("eventpregel")

_STATUSES: Final = (  # The first that fits.
    (errors.QueueFullError, 429),
    (errors.DrainingError, 503),
    ((errors.UnknownRunError, errors.UnknownOffsetError), 404),
    ((errors.RunRefusedError, errors.UnknownInterruptError, errors.ThreadBusyError), 409),
    (errors.LogError, None),
    ((errors.EventPregelError, ValueError, TypeError), 422),
)


@attrs.frozen
class Service:
    """What an app serves. It is kept as `app.state.service`."""

    runs: Runs
    store: Any
    authenticate: Authenticate | None
    largest_body: int

    async def caller_of(self, request: Request) -> Caller:
        if (hook := self.authenticate) is None:
            return LOCAL
        is_async = inspect.iscoroutinefunction(hook)
        found = hook(request) if is_async else await run_in_threadpool(hook, request)
        caller = await found if inspect.isawaitable(found) else found
        if caller is None:
            how = "Send a token that this server knows, as `Authorization: Bearer` or `x-api-key`."
            raise HTTPException(401, how, {"WWW-Authenticate": "Bearer"})
        if not isinstance(caller, Caller):
            raise TypeError(f"The auth hook must return a Caller or None, not {type(caller)}.")
        return caller


@attrs.frozen
class Call:
    """One request, from a known caller."""

    request: Request
    caller: Caller
    service: Service

    @property
    def runs(self) -> Runs:
        return self.service.runs

    @property
    def repository(self) -> ThreadRepository:
        return self.runs.queues.repository

    def require(self, action: Action) -> None:
        if action not in self.caller.may:
            raise HTTPException(403, f"{self.caller.name!r} is not allowed to {action}.")

    async def body(self, model: type[bodies.B]) -> bodies.B:
        largest, data = self.service.largest_body, bytearray()
        too_large = HTTPException(413, f"The body is over the limit of {largest:,} bytes.")
        if int(self.request.headers.get("content-length", 0)) > largest:
            raise too_large
        async for piece in self.request.stream():
            data += piece
            if len(data) > largest:
                raise too_large
        return bodies.validate(model, bodies.parse(bytes(data)))

    async def either(self, model: type[bodies.B]) -> bodies.B:
        """For an endpoint that takes a body with POST, and a query with GET."""
        return await self.body(model) if self.request.method == "POST" else self.query(model)

    def query(self, model: type[bodies.B]) -> bodies.B:
        given = self.request.query_params
        lists = {key: [each for each in given.getlist(key) if each] for key in given}
        return bodies.validate(
            model, {k: v[0] if len(v) == 1 else v for k, v in lists.items() if v}
        )

    def graph(self, name: str) -> CompiledGraph:
        if name not in self.runs.graphs:
            hint = errors.did_you_mean(name, self.runs.graphs)
            raise HTTPException(404, f"There is no assistant {name!r}. {hint}")
        return self.runs.graphs[name]

    async def thread(self, name: str | None = None) -> tuple[str, Queue]:
        """The thread that the path names. One that the caller may not see is not there."""
        name = thread_name(name or self.request.path_params["thread"])
        return name, await self.runs.blocking(self.queue_of, name)

    def queue_of(self, name: str) -> Queue:
        """The queue of a thread that the caller may see. It blocks."""
        queues = self.runs.queues
        queue = queues.read(name)
        exists = queue.offset >= 0 or queues.exists(name)
        if not (exists and self.caller.sees(queue.description)):
            raise HTTPException(404, f"There is no thread {name!r}. Create it first.")
        return queue


Endpoint: TypeAlias = Callable[[Call], Awaitable[Any]]


def as_json(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(shapes.encode(value), status, headers, "application/json")


def route(method: str, path: str, action: Action | None, endpoint: Endpoint) -> Route:
    """A route for known callers who may do `action`. With None, the endpoint asks for itself."""

    async def respond(request: Request) -> Response:
        service: Service = request.app.state.service
        call = None
        try:
            call = Call(request, await service.caller_of(request), service)
            service.runs.open()  # An app that is mounted in another gets no start-up event.
            if action is not None:
                call.require(action)
            result = await endpoint(call)
            return result if isinstance(result, Response) else as_json(result)
        except HTTPException as refusal:
            return as_json({"detail": refusal.detail}, refusal.status_code, refusal.headers)
        except errors.UnknownThreadError:  # Its own message may say where an archive is.
            name = request.path_params.get("thread", "")
            return as_json({"detail": f"There is no thread {name!r} in use here."}, 404)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            status = next((code for kinds, code in _STATUSES if isinstance(error, kinds)), None)
            if call is not None and status is not None:
                return as_json({"detail": shapes.without_secrets(str(error))}, status)
            logger.exception("%s %s failed", method, path)
            status = 503 if isinstance(error, errors.LogError) else 500
            return as_json({"detail": "The server failed. Its own output says why."}, status)

    return Route(path, respond, methods=[method], name=f"{method} {path}")
