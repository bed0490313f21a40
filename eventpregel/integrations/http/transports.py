"""`record_client`: wrap the transports of a client, and leave all else in it as it is."""

import sys
from typing import Any, Final, Self, TypeVar

from eventpregel.integrations.http.exchange import send
from eventpregel.integrations.http.wire import Wire
from eventpregel.runtime.flow import adrive, drive

C = TypeVar("C")

_LIBRARIES: Final = ("httpx2", "httpx")


class RecordingTransport:
    def __init__(self, wire: Wire, fresh_on_retry: bool) -> None:
        self.wire, self._fresh_on_retry = wire, fresh_on_retry

    def handle_request(self, request: Any) -> Any:
        return drive(send(self.wire, request, self._fresh_on_retry))

    async def handle_async_request(self, request: Any) -> Any:
        return await adrive(send(self.wire, request, self._fresh_on_retry))

    def close(self) -> None:
        self.wire.transport.close()

    async def aclose(self) -> None:
        await self.wire.transport.aclose()

    def __enter__(self) -> Self:
        self.wire.transport.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.wire.transport.__exit__(*exc_info)

    async def __aenter__(self) -> Self:
        await self.wire.transport.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.wire.transport.__aexit__(*exc_info)


def record_client(client: C, *, fresh_on_retry: bool = True) -> C:
    """Make each request of this client an effect, and return the client.

    Outside a run, its requests stay plain calls.

    Args:
        client: An `openai` or `anthropic` client, or one of `httpx` or `httpx2`; sync or async.
        fresh_on_retry: Ask a model again after a failed attempt, as its answer may be the cause.
            Other requests that succeeded are never repeated.
    """
    http, library = _find_http_client(client)

    def recorded(transport: Any) -> Any:
        if isinstance(transport, RecordingTransport):
            transport = transport.wire.transport
        wire = Wire(library, transport, isinstance(http, library.AsyncClient))
        return None if transport is None else RecordingTransport(wire, fresh_on_retry)

    # The transports hold the proxies, TLS settings and pools, and no public name reaches them.
    http._transport = recorded(http._transport)
    http._mounts = {pattern: recorded(mounted) for pattern, mounted in http._mounts.items()}
    return client


def _find_http_client(client: Any) -> tuple[Any, Any]:
    for http in (client, getattr(client, "_client", None)):
        for library in filter(None, map(sys.modules.get, _LIBRARIES)):
            if isinstance(http, library.Client | library.AsyncClient):
                return http, library
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise TypeError(
        f"record_client takes a client of openai, anthropic, httpx or httpx2, not {given}."
        " For a LangChain model, use record_model; for any other call, @effect."
    )
