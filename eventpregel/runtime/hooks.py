"""The protocols by which integrations plug into a run. Both are handed an `Attempt`.

Its type is left open here, because the options and the run that hold a hook lie below that class.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from eventpregel.runtime.drivers.flows import Flow, Request
from eventpregel.runtime.program import Node, NodeCallable

Config: TypeAlias = Mapping[str, Any]


class Executor(Protocol):
    """Runs nodes somewhere other than this process."""

    def check(self, node: Node) -> None:
        """Raise, naming the node, if it could not be run. Called when the graph is compiled."""

    def call(self, attempt: Any, action: NodeCallable) -> Flow[Any]:
        """What `action` returns for the attempt's input."""


class Observer(Protocol):
    """Follows one run on behalf of another library. A hook may ask the run to wait for it."""

    awaits: bool
    """Whether its requests need the run's event loop, if there is one."""
    reads_output: bool
    """Whether `close` looks at the run's output."""

    def open(self) -> Request | None: ...

    def enter(self, attempt: Any) -> Request | None:
        """An attempt is about to call user code, in the context in which it will."""

    def leave(self, attempt: Any, result: Any, error: BaseException | None) -> Request | None: ...

    def around(self, name: str, given: Callable[[], Any], body: Request, is_async: bool) -> Request:
        """The request to make in place of `body`, which calls a `@task`."""

    def close(self, output: Any, error: BaseException | None) -> Request | None: ...
