"""`record_client`: wrap the transports of a client, and leave all else in it as it is."""

import sys
from collections.abc import Collection
from typing import Any, Final, Self, TypeVar

from eventpregel.integrations.http.exchange import Settings, send
from eventpregel.integrations.http.wire import Wire
from eventpregel.runtime import bridge
from eventpregel.runtime.drivers.flows import Flow, adrive, drive

C = TypeVar("C")

_LIBRARIES: Final = ("httpx2", "httpx")


class RecordingTransport:
    def __init__(self, wire: Wire, settings: Settings) -> None:
        self.wire, self._settings = wire, settings

    def handle_request(self, request: Any) -> Any:
        return drive(self._send(request))

    async def handle_async_request(self, request: Any) -> Any:
        return await adrive(self._send(request))

    def _send(self, request: Any) -> Flow[Any]:
        if bridge.is_in_model():  # The model's call is recorded, and this is part of it.
            return (yield self.wire.send(request))
        return (yield from send(self.wire, request, self._settings))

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


def record_client(
    client: C,
    *,
    fresh_on_retry: bool = True,
    hide: Collection[str] = (),
    show: Collection[str] = (),
) -> C:
    """Make each request of this client an effect, and return the client.

    Outside a run, its requests stay plain calls.

    Args:
        client: An `openai` or `anthropic` client, or one of `httpx` or `httpx2`; sync or async.
        fresh_on_retry: Ask a model again after a failed attempt, as its answer may be the cause.
        hide: Headers, parameters and fields that hold a secret, although their names do not say so.
        show: Those that hold none, although their names suggest it.
    """
    http, library = _find_http_client(client)
    settings = Settings(fresh_on_retry, _marked(show, False) | _marked(hide, True))

    def recorded(transport: Any) -> Any:
        if isinstance(transport, RecordingTransport):
            transport = transport.wire.transport
        wire = Wire(library, transport, isinstance(http, library.AsyncClient))
        return None if transport is None else RecordingTransport(wire, settings)

    # The transports hold the proxies, TLS settings and pools, and no public name reaches them.
    http._transport = recorded(http._transport)
    http._mounts = {pattern: recorded(mounted) for pattern, mounted in http._mounts.items()}
    return client


def _marked(names: Collection[str], is_secret: bool) -> dict[str, bool]:
    return dict.fromkeys(map(str.lower, [names] if isinstance(names, str) else names), is_secret)


def _find_http_client(client: Any) -> tuple[Any, Any]:
    for http in (client, getattr(client, "_client", None)):
        for library in filter(None, map(sys.modules.get, _LIBRARIES)):
            if isinstance(http, library.Client | library.AsyncClient):
                return http, library
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise TypeError(
        f"record_client takes a client of openai, anthropic, httpx or httpx2, not {given}."
        " A LangChain model is recorded as it is. For any other call, use @effect."
    )
