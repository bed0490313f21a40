"""Responses that last as long as a run: server-sent events, and the wait for a result."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import aclosing
from typing import Any, Final

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eventpregel.core.errors import DrainingError, LogError, UnknownRunError
from eventpregel.core.values.secrets import hide_credentials
from eventpregel.runs import Part, RunHandle
from eventpregel.runtime.state.streams import INTERRUPT
from eventpregel.runtime.views.messages import message_id
from eventpregel.server import shapes

HEARTBEAT: Final = 5.0
EVENT_STREAM: Final = "text/event-stream"


class KeepAliveResponse(Response):
    """Sends a body as it comes, with a sign of life in the silences so that no proxy hangs up."""

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str],
        on_disconnect: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._pieces, self._on_disconnect = pieces, on_disconnect
        self.media_type, self.status_code, self.background = media_type, 200, None
        self.init_headers({**headers, "Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_stream = self.media_type == EVENT_STREAM

        async def write(piece: bytes) -> None:
            await send({"type": "http.response.body", "body": piece, "more_body": True})

        async def pump() -> None:
            async with aclosing(self._pieces) as pieces:
                async for piece in pieces:
                    await write(piece)

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT)
                await write(b": heartbeat\n\n" if is_stream else b"\n")

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        tasks = [asyncio.create_task(job()) for job in (pump, beat, hang_up)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        error = done.pop().exception() if tasks[0] not in done else tasks[0].exception()
        if tasks[0] not in done or isinstance(error, OSError):
            if self._on_disconnect is not None:
                await self._on_disconnect()
        elif error is not None and not isinstance(error, DrainingError | LogError):
            raise error
        # A client comes back after a stream that ends early, but after JSON only if it breaks off.
        elif error is None or is_stream:
            await send({"type": "http.response.body"})


def event(name: str, data: Any, id: str | None = None) -> bytes:
    """A name may hold a node's, which must not be able to end the line."""
    lines = f"event: {' '.join(name.splitlines())}\n" + (f"id: {id}\n" if id else "")
    return lines.encode(errors="replace") + b"data: " + shapes.encode(data) + b"\n\n"


def engine_modes(modes: Collection[str]) -> Any:
    return list(dict.fromkeys(mode.removesuffix("-tuple") for mode in modes))


def events(
    run: RunHandle, modes: Collection[str], after: str | None
) -> AsyncGenerator[bytes, None]:
    if after is not None and "messages" in modes:
        # Each of its events holds the message so far, so it needs the earlier tokens again.
        after = ".".join(after.split(".")[:3])
    parts, names = run.follow(engine_modes(modes), after=after), _Names(modes)

    async def stream() -> AsyncGenerator[bytes, None]:
        if after in (None, "-1"):
            yield event(
                "metadata", {"run_id": run.id, "thread_id": run.thread, "attempt": 1}, "-1.0.0"
            )
        try:
            async with aclosing(parts):
                async for part in parts:
                    *earlier, last = names.of(part)
                    yield b"".join([*(event(*each) for each in earlier), event(*last, part.id)])
            error = (await run.join()).error if await run.status() == "failed" else None
        except UnknownRunError as deleted:
            error = deleted
        if error is not None:
            yield event("error", shapes.failure(error))

    return stream()


class _Names:
    """Gives a part the protocol's names. Its mode "messages" adds each message's pieces up."""

    def __init__(self, modes: Collection[str]) -> None:
        self._modes = modes
        self._so_far: dict[str | None, Any] = {}
        self._metadata: tuple[Any, Any] = None, None

    def of(self, part: Part) -> Iterator[tuple[str, Any]]:
        suffix = "".join(f"|{name}" for name in part.ns)
        if part.mode != "messages":
            data = part.data
            if part.mode in ("values", "updates") and isinstance(data, dict) and INTERRUPT in data:
                data = data | {INTERRUPT: shapes.questions(data[INTERRUPT])}
            elif part.mode == "tools" and data.get("event") == "tool-error":
                data = data | {"message": shapes.without_secrets(data["message"])}
            yield part.mode + suffix, data
            return
        # LangChain copies a config's settings into the metadata, the graph's own among them.
        if part.data[1] != self._metadata[0]:  # It is the same for each token of a reply.
            self._metadata = part.data[1], hide_credentials(part.data[1])[0]
        message, metadata = part.data[0], self._metadata[1]
        if "messages-tuple" in self._modes:
            yield "messages" + suffix, (message, metadata)
        if "messages" in self._modes:
            if (name := message_id(message)) not in self._so_far:
                yield "messages/metadata" + suffix, {name: {"metadata": metadata}}
            is_piece = str(getattr(message, "type", "")).endswith("Chunk")
            if is_piece and self._so_far.get(name) is not None:
                message = self._so_far[name] + message
            self._so_far[name] = message if is_piece else None
            if is_piece:
                from langchain_core.messages import message_chunk_to_message

                yield "messages/partial" + suffix, [message_chunk_to_message(message)]
            else:
                yield "messages/complete" + suffix, [message]


async def outcome(run: RunHandle) -> AsyncGenerator[bytes, None]:
    result = await run.join()
    value = {} if result.value is None else result.value
    if result.error is not None:
        value = {"__error__": shapes.failure(result.error)}
    elif result.interrupts:
        value = {
            **(value if isinstance(value, dict) else {}),
            INTERRUPT: shapes.questions(result.interrupts),
        }
    yield shapes.encode(value)
