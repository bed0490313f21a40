"""Flows, and the drivers that run them.

Every rule of a run is written once, as a *flow*: a generator that yields a request whenever it
has to wait, and is sent the outcome. A driver carries the requests out, by blocking or by awaiting.
"""

import sys
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from eventpregel.core import structs
from eventpregel.core.errors import LogError
from eventpregel.log.writer import LogWriter, Writer
from eventpregel.runtime.drivers.shared_threads import threads

T = TypeVar("T")


class Request(Protocol):
    def block(self) -> Any: ...

    def wait(self) -> Awaitable[Any]: ...


Flow: TypeAlias = Generator[Request, Any, T]


class Cancelled(BaseException):
    """Thrown into a run whose stream was closed, or whose parent run was cancelled."""


def is_cancellation(error: BaseException) -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and isinstance(error, asyncio.CancelledError)


@structs.define
class Execute:
    """Call a function: a plain one under a blocking driver, an async one under asyncio."""

    function: Callable[[], Any]

    def block(self) -> Any:
        return self.function()

    def wait(self) -> Awaitable[Any]:
        awaitable: Awaitable[Any] = self.function()
        return awaitable


@structs.define
class Sleep:
    seconds: float

    def block(self) -> None:
        time.sleep(self.seconds)

    async def wait(self) -> None:
        import asyncio

        await asyncio.sleep(self.seconds)


@structs.define
class Join:
    """Wait until a future is done, whatever its outcome, or until the seconds have passed."""

    future: Future[Any]
    timeout: float | None = None

    def block(self) -> None:
        wait([self.future], self.timeout)

    async def wait(self) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        self.future.add_done_callback(lambda _: call_on(loop, done.set))
        with suppress(TimeoutError):
            async with asyncio.timeout(self.timeout):
                await done.wait()


@structs.define
class Offload:
    """Make a blocking call that is harmless to abandon, such as a read of the log."""

    function: Callable[[], Any]

    def block(self) -> Any:
        return self.function()

    async def wait(self) -> Any:
        outcome: Future[Any] = Future()

        def call() -> None:
            try:
                outcome.set_result(self.function())
            except BaseException as error:
                outcome.set_exception(error)

        threads.submit(call)
        await Join(outcome).wait()
        return outcome.result()


@structs.define
class Backoff:
    """Sleep, unless `woken` is done first.

    Programs' tests replace `time.sleep` or `asyncio.sleep` to skip such waits, so it uses those.
    """

    seconds: float
    woken: Future[None]

    def block(self) -> None:
        if getattr(time.sleep, "__self__", None) is time:  # The real one cannot be woken.
            wait([self.woken], self.seconds)
        else:
            time.sleep(self.seconds)

    async def wait(self) -> None:
        import asyncio

        nap = asyncio.ensure_future(asyncio.sleep(self.seconds))
        loop = asyncio.get_running_loop()
        self.woken.add_done_callback(lambda _: call_on(loop, nap.cancel))
        try:
            await asyncio.wait([nap])
        finally:
            nap.cancel()


def call_on(loop: Any, function: Callable[[], object]) -> None:
    """Have an event loop call `function`, from any thread, unless the loop is gone."""
    try:
        loop.call_soon_threadsafe(function)
    except RuntimeError:
        if not loop.is_closed():
            raise


@structs.define
class Commit:
    """Wait until all that has been appended is in the log."""

    writer: Writer

    def block(self) -> None:
        if isinstance(self.writer, LogWriter):
            self.writer.commit()

    async def wait(self) -> None:
        if isinstance(self.writer, LogWriter) and (ticket := self.writer.flush()) is not None:
            await self.writer.repository.committer.until(ticket)


@structs.define
class Deliver:
    """Hand chunks to the consumer of a stream. A driver with no consumer drops them."""

    chunks: Sequence[Any]

    def block(self) -> None:
        pass

    async def wait(self) -> None:
        pass


def _step(flow: Flow[T], error: BaseException | None = None, stream: bool = False) -> T | Deliver:
    """Run a flow, by blocking, to its end or (with `stream`) to its next delivery."""
    resume: Callable[[Any], Request] = flow.send if error is None else flow.throw
    value: Any = error
    while True:
        # One handler around the whole loop, so that Ctrl-C reaches the flow wherever it lands.
        try:
            while True:
                request, resume = resume(value), flow.send
                if stream and type(request) is Deliver:
                    return request
                value = request.block()
        except BaseException as raised:
            if flow.gi_frame is not None:  # type: ignore[attr-defined]
                resume, value = flow.throw, raised
            elif isinstance(raised, StopIteration):
                return raised.value  # type: ignore[no-any-return]
            else:
                raise


async def _astep(flow: Flow[T], error: BaseException | None, *, stream: bool) -> T | Deliver:
    resume: Callable[[Any], Request] = flow.send if error is None else flow.throw
    value: Any = error
    while True:
        try:
            request = resume(value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        if stream and type(request) is Deliver:
            return request
        try:
            resume, value = flow.send, await request.wait()
        except BaseException as raised:
            resume, value = flow.throw, raised


if TYPE_CHECKING:

    def drive(flow: Flow[T]) -> T: ...

else:
    drive = _step


async def adrive(flow: Flow[T]) -> T:
    return await _astep(flow, None, stream=False)  # type: ignore[return-value]


def _while_closing() -> AbstractContextManager[None]:
    """At exit, the log may have been closed before the stream that writes to it."""
    return suppress(Cancelled, LogError) if sys.is_finalizing() else suppress(Cancelled)


def iterate(flow: Flow[Any]) -> Generator[Any, None, None]:
    """The chunks that a flow delivers. Closing the iterator cancels the flow."""
    while type(request := _step(flow, None, stream=True)) is Deliver:
        try:
            yield from request.chunks
        except BaseException:
            with _while_closing():
                _step(flow, Cancelled(), stream=False)
            raise


async def aiterate(flow: Flow[Any]) -> AsyncGenerator[Any, None]:
    while type(request := await _astep(flow, None, stream=True)) is Deliver:
        try:
            for chunk in request.chunks:
                yield chunk
        except BaseException:
            with _while_closing():
                await _astep(flow, Cancelled(), stream=False)
            raise


def current_task() -> Any:
    """The asyncio task that is running on this thread, if any."""
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio and asyncio.current_task()
    except RuntimeError:
        return None


def off_the_loop(function: Callable[[], T]) -> T:
    """Call what runs an event loop. It cannot on a thread whose own loop is running the caller."""
    if current_task() is None:
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, even from code that an event loop is running."""
    import asyncio

    return off_the_loop(lambda: asyncio.run(coroutine))
