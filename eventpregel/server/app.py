"""`create_app`."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any, Final

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from eventpregel.log.eventlog import EventLog
from eventpregel.log.stores import LogStore
from eventpregel.runs import Runs
from eventpregel.runs.live import lengthy
from eventpregel.server import assistants, page, runs, store, threads
from eventpregel.server.access import Authenticate, Caller, Gate, by_token, is_loopback
from eventpregel.server.endpoints import Service, as_json

LARGEST_BODY: Final = 10 * 2**20


def create_app(
    graphs: Any,
    log: EventLog | None = None,
    *,
    auth: Authenticate | Mapping[str, Caller | str] | None = None,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    concurrency: int = 256,
    grace: float = 25.0,
    largest_body: int = LARGEST_BODY,
) -> Starlette:
    """An ASGI app that serves graphs to LangGraph's clients. `app.state.runs` is its `Runs`.

    Args:
        graphs: A graph, which is then the assistant "agent", or several by name.
        log: Where all is kept. By default, the log that the first graph was compiled with.
        auth: Callers by their token; or a function from a request to its `Caller`, or to None if
            it is refused. Without either, the app answers only this machine.
        hosts: The names, besides localhost, under which it is reached. These need `auth`.
        origins: The origins of other web pages that may call it.
        concurrency: How many runs this process executes at once.
        grace: How many seconds a shutdown waits for the runs to reach a barrier.
        largest_body: The most bytes that a request may send.
    """
    _check(auth, hosts, origins)
    served = Runs(graphs, log, concurrency=concurrency, grace=grace, log_context=True)
    stores = (graph.store for graph in served.graphs.values() if graph.store is not None)
    shared = next(stores, LogStore(served.log))
    for graph in served.graphs.values():
        graph.store = shared if graph.store is None else graph.store

    authenticate = by_token(auth) if isinstance(auth, Mapping) else auth
    routes = [
        Route("/ok", _ok),
        Route("/info", _info),
        *(route for part in (assistants, threads, runs, store) for route in part.ROUTES),
        *page.ANSWERING,
    ]
    return _app(Service(served, shared, authenticate, largest_body), routes, hosts, origins)


def create_viewer(log: EventLog, source: str, tokens: Mapping[str, str] | None) -> Starlette:
    """An app with the page alone, which only reads the log that `source` names."""
    authenticate = None if tokens is None else by_token(tokens)
    service = Service(Runs({}, log, concurrency=0), None, authenticate, LARGEST_BODY)
    return _app(service, [], (), (), source)


def _app(
    service: Service,
    routes: Sequence[Route],
    hosts: Collection[str],
    origins: Collection[str],
    source: str | None = None,
) -> Starlette:
    state = page.PageState(service.runs.queues.repository.database, source)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with service.runs:
            yield
        await lengthy(state.tables.close)

    authenticates = service.authenticate is not None
    exposed = ["Location", "Content-Location", "X-Pagination-Next"]
    app = Starlette(
        routes=[*routes, *page.READING],
        middleware=[
            Middleware(Gate, [host.lower() for host in hosts], origins, authenticates),
            Middleware(CORSMiddleware, origins, ["*"], ["*"], True, expose_headers=exposed),
        ],
        exception_handlers={404: _unsupported, 405: _unsupported},
        lifespan=lifespan,
    )
    app.state.runs, app.state.service, app.state.page = service.runs, service, state
    return app


def _check(auth: object, hosts: Collection[str], origins: Collection[str]) -> None:
    if isinstance(hosts, str) or isinstance(origins, str):
        raise TypeError("`hosts` and `origins` are lists, not text.")
    if not (auth is None or isinstance(auth, Mapping) or callable(auth)):
        raise TypeError("`auth` is a dict of callers by their token, or a function.")
    for host in hosts:
        if auth is None and not is_loopback(host):
            raise ValueError(f"A server that is reached as {host!r} needs authentication.")
    for origin in origins:
        if "*" in origin or origin.count("/") != 2:
            raise ValueError(f"An origin is as in 'https://app.example:8443', not {origin!r}.")


async def _ok(_: Request) -> Response:
    return as_json({"ok": True})


async def _info(_: Request) -> Response:
    flags = {"assistants": True, "crons": False, "langsmith": False, "strict_resume": True}
    return as_json({"server": "eventpregel", "version": version("eventpregel"), "flags": flags})


async def _unsupported(request: Request, error: Any) -> Response:
    what = f"{request.method} {request.url.path}"
    return as_json({"detail": f"{what} is not supported by this server."}, error.status_code)
