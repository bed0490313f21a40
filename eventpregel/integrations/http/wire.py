"""httpx and httpx2, blocking and async, behind one set of requests for a flow to yield."""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, Protocol

import attrs

from eventpregel.runtime.drivers.flows import Execute, Flow, adrive, drive


class Body(Protocol):
    """A response's content, as flows."""

    def read(self) -> Flow[bytes | None]:
        """The next piece, or None after the last."""

    def close(self) -> Flow[None]: ...


@attrs.frozen
class Wire:
    """The transport that a client had before it was recorded."""

    library: Any
    transport: Any
    is_async: bool

    def send(self, request: Any) -> Execute:
        name = "handle_async_request" if self.is_async else "handle_request"
        return Execute(partial(getattr(self.transport, name), request))

    def read(self, message: Any) -> Execute:
        return Execute(message.aread if self.is_async else message.read)

    def close(self, response: Any) -> Execute:
        return Execute(response.aclose if self.is_async else response.close)

    def next_piece(self, response: Any) -> Execute:
        """A request to yield again and again: it gives decompressed bytes, then None."""
        if self.is_async:
            return Execute(partial(anext, response.aiter_bytes(), None))
        return Execute(partial(next, response.iter_bytes(), None))

    def decompress(self, headers: Any, content: bytes) -> bytes:
        plain: bytes = self.library.Response(200, headers=headers, content=content).content
        return plain

    def response(
        self, status: int, body: Body, clean: Callable[[BaseException], None], **parts: Any
    ) -> Any:
        response_class, stream_class = _classes(self.library, self.is_async)
        response = response_class(status, stream=stream_class(body), **parts)
        response._clean = clean
        return response


class _BodyStream:
    def __init__(self, body: Body) -> None:
        self._body = body


class _BlockingStream(_BodyStream):
    def __iter__(self) -> Any:
        return iter(lambda: drive(self._body.read()), None)

    def close(self) -> None:
        drive(self._body.close())


class _AsyncStream(_BodyStream):
    async def __aiter__(self) -> Any:
        while (piece := await adrive(self._body.read())) is not None:
            yield piece

    async def aclose(self) -> None:
        await adrive(self._body.close())


@cache
def _classes(library: ModuleType, is_async: bool) -> tuple[Any, Any]:
    def raise_for_status(self: Any) -> Any:
        try:
            return library.Response.raise_for_status(self)
        except library.HTTPStatusError as error:
            self._clean(error)  # Its text quotes the whole URL.
            raise

    namespace = {"raise_for_status": raise_for_status, "__module__": library.__name__}
    response = type("Response", (library.Response,), namespace)  # A stored error names it.
    if is_async:
        return response, type("RecordedStream", (_AsyncStream, library.AsyncByteStream), {})
    return response, type("RecordedStream", (_BlockingStream, library.SyncByteStream), {})
