"""Carries workers' requests to the driver. Ray cannot call a driver, so both call an actor.

All that the driver does for workers happens on one event loop, on a thread of its own.
"""

import asyncio
import itertools
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import Context
from typing import Any, ClassVar, Final, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from eventpregel.core.errors import LogError
from eventpregel.integrations.ray.serialization import SerializedError, dumps, loads
from eventpregel.runtime.drivers.flows import Flow, Join, drive
from eventpregel.runtime.recording.activity import Activity

T = TypeVar("T")

_UNLIMITED: Final = 1_000_000
_ABOUT: Final = {
    "emit": "a chunk that it streams",
    "end_call": "the result of an effect",
    "call_subgraph": "a subgraph that it calls, or that subgraph's input,",
}


class Broker:
    """The actor. It holds only requests that wait for their replies."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._requests: asyncio.Queue[tuple[int, int, bytes]] = asyncio.Queue()
        self._replies: dict[int, asyncio.Future[bytes | None]] = {}

    async def ask(self, service_id: int, request: bytes) -> bytes | None:
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.Future[bytes | None]()
        self._requests.put_nowait((number, service_id, request))
        return await reply

    async def take(self) -> list[tuple[int, int, bytes]]:
        first = await self._requests.get()
        return [first, *(self._requests.get_nowait() for _ in range(self._requests.qsize()))]

    async def answer(self, number: int, reply: bytes | None) -> None:
        if not (waiting := self._replies.pop(number)).cancelled():
            waiting.set_result(reply)


class BrokerClient:
    """The driver's end of the broker. A request for a service that has closed gets None."""

    _lock: ClassVar = threading.Lock()
    _current: ClassVar["BrokerClient | None"] = None

    def __init__(self, connection: tuple[str, str], loop: asyncio.AbstractEventLoop) -> None:
        self._connection, self.loop = connection, loop
        self.services: dict[int, Callable[[bytes], Awaitable[bytes]]] = {}
        self.service_ids = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()
        beside_driver = NodeAffinitySchedulingStrategy(connection[0], soft=True)
        remote: Any = ray.remote(Broker)
        self.actor = remote.options(
            num_cpus=0, max_concurrency=_UNLIMITED, scheduling_strategy=beside_driver
        ).remote()
        self._listening = self.start(self._listen())

    @classmethod
    def current(cls) -> "BrokerClient":
        """One for the process, made anew if Ray has been restarted or the broker has died."""
        if not ray.is_initialized():  # Else Ray would quietly start a cluster on this machine.
            raise RuntimeError(
                "RayExecutor needs a cluster. Call ray.init() before the graph runs."
            )
        context = ray.get_runtime_context()
        connection = context.get_node_id(), context.get_job_id()
        with cls._lock:
            client = cls._current
            if client is None or client._connection != connection or client._listening.done():
                client = cls._current = cls(connection, client.loop if client else _start_loop())
            return client

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine on the loop, outside the caller's scope."""
        return Context().run(asyncio.run_coroutine_threadsafe, coroutine, self.loop)

    async def _listen(self) -> None:
        while ray.is_initialized():
            for request in await self.actor.take.remote():
                task = asyncio.create_task(self._answer(*request))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _answer(self, number: int, service_id: int, request: bytes) -> None:
        reply = None
        try:
            if (serve := self.services.get(service_id)) is not None:
                reply = await serve(request)
        finally:
            if ray.is_initialized():
                self.actor.answer.remote(number, reply)


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # of a node; its own task reports it
                loop.run_forever()

    threading.Thread(target=serve, name="eventpregel-ray", daemon=True).start()
    return loop


class WorkerClient:
    """A worker's end of the broker, which makes requests of the driver's `DriverService`.

    It waits on futures and not with `ray.get`, which would give up the task's CPUs, and so have
    Ray start one more worker process for each effect that is being logged.
    """

    def __init__(self, broker: Any, service_id: int, node: str) -> None:
        self._broker, self._service_id, self._node = broker, service_id, node
        self._unanswered: set[Future[bytes | None]] = set()
        self.activity: Activity | None = None
        """Is told of the calls behind an error from the driver, such as a subgraph's."""

    def send(self, name: str, *args: Any) -> Future[bytes | None]:
        request = dumps((name, args), self._node, _ABOUT.get(name, "a value that it hands over"))
        reply = self._broker.ask.remote(self._service_id, request)
        return reply.future()  # type: ignore[no-any-return]

    def request(self, name: str, *args: Any) -> Flow[Any]:
        reply = self.send(name, *args)
        self._unanswered.add(reply)
        reply.add_done_callback(self._unanswered.discard)
        yield Join(reply)
        return self.read(reply)

    def call(self, name: str, *args: Any) -> Any:
        return drive(self.request(name, *args))

    def read(self, reply: Future[bytes | None]) -> Any:
        try:
            data = reply.result()
        except RayError as error:
            raise LogError(
                f"Node {self._node!r} has lost touch with the driver. Resume the thread."
            ) from error
        if data is None:
            raise LogError(
                f"The task of node {self._node!r} has ended, so nothing more of it can be logged."
                " Wait for the threads and coroutines that a node starts before it returns."
            )
        value = loads(data, self._node, "the driver's reply")
        if isinstance(value, SerializedError):
            raised = value.error()
            if self.activity is not None:
                self.activity.blame(value.causes, raised)
            raise raised
        return value

    def drain(self) -> None:
        """A cancelled coroutine leaves its request behind, and that may hold an effect's result."""
        wait(self._unanswered.copy())
