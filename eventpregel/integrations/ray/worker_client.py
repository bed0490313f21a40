"""A worker's end of the broker."""

from concurrent.futures import Future, wait
from typing import Any

from ray.exceptions import RayError

from eventpregel.core.errors import LogError
from eventpregel.integrations.ray.serialization import SerializedError, dumps, loads
from eventpregel.runtime.drivers.flows import Flow, Join, drive
from eventpregel.runtime.recording.activity import Activity


class WorkerClient:
    """Makes requests of the driver's `DriverService`.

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


_ABOUT = {
    "emit": "a chunk that it streams",
    "end_call": "the result of an effect",
    "call_subgraph": "a subgraph that it calls, or that subgraph's input,",
}
