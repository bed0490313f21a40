"""What one attempt has under way in this process. None of it is in the log."""

import threading
from collections.abc import Callable, Collection, Iterator, Sized
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

from eventpregel.runtime.control_flow import Abort, Paused
from eventpregel.runtime.drivers.flows import Flow, Join, current_task
from eventpregel.runtime.drivers.strands import current_strand

OnHoldBack: TypeAlias = Callable[[Paused, Sized], None]
"""Is told that the attempt will pause, and shown the calls that are in flight."""


class _Failure(NamedTuple):
    call: str
    sign: object
    is_indirect: bool


class Activity:
    """`outer` is the activity of the attempt that called this one's subgraph."""

    is_over = False
    is_stopping = False
    aborted: Exception | None = None
    """Fails the attempt, whatever the node goes on to do."""
    unconfirmed: Paused | None = None
    """Pauses it likewise: a call waits for a person, so no result can be right."""
    on_hold_back: OnHoldBack | None = None

    def __init__(self, outer: Self | None = None) -> None:
        self._outer = outer
        self.in_flight: dict[Future[Any], Any] = {}
        """What runs beside the node, each with its asyncio task, or None if it blocks."""
        self.loose_ends: list[Callable[[], Flow[None]]] = []
        """To run when the attempt ends, unless it is cancelled: they log streams left open."""
        self._held: dict[str, Future[None]] = {}
        self._failures: list[_Failure] = []
        self._strands: dict[object, int] = {}
        self._lock = threading.Lock()

    def follow(self, earlier: Self) -> None:
        """An attempt that timed out may have left calls running."""
        self.in_flight, self._held = earlier.in_flight, earlier._held

    def abort(self, error: Exception) -> NoReturn:
        self.aborted = self.aborted or error
        if self._outer is not None:
            self._outer.abort(error)
        raise Abort(error)

    def hold_back(self, pause: Paused) -> None:
        self.unconfirmed = self.unconfirmed or pause
        if self.on_hold_back is not None:
            self.on_hold_back(self.unconfirmed, self.in_flight)

    def suspend(self) -> None:
        """The attempt has paused. If a call waits for a person, its caller cannot go on either."""
        if self.unconfirmed is not None and self._outer is not None:
            self._outer.hold_back(self.unconfirmed)

    def strand(self) -> int:
        """A number for the running coroutine, pool job or thread."""
        with self._lock:
            return self._strands.setdefault(current_strand(), len(self._strands))

    @contextmanager
    def running(self, *, is_async: bool) -> Iterator[None]:
        """Keep the attempt from ending while this runs beside it."""
        done: Future[None] = Future()
        self.in_flight[done] = current_task() if is_async else None
        try:
            yield
        finally:
            del self.in_flight[done]
            done.set_result(None)

    def hold(self, call: str) -> Flow[Callable[[], None]]:
        """Wait until nobody else is making this very call. Returns how to let the next one in."""
        mine: Future[None] = Future()
        while (holder := self._held.setdefault(call, mine)) is not mine:
            yield Join(holder)
        return lambda: self._held.pop(call).set_result(None)

    def blame(self, calls: Collection[str], sign: object, *, indirectly: bool = False) -> None:
        """If the attempt fails by this error, or by one about this response, they are its cause.

        `indirectly`, they also are if it fails by another error while it handles this one.
        """
        self._failures += [_Failure(call, sign, indirectly) for call in calls]

    def causes(self, error: BaseException) -> list[str]:
        behind = {link: _behind(error, indirectly=link) for link in (False, True)}
        return [each.call for each in self._failures if id(each.sign) in behind[each.is_indirect]]


def _behind(error: BaseException, *, indirectly: bool) -> set[int]:
    """The identities of an error, of those behind it, and of the responses that they carry."""
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        cause = stack.pop()
        if cause is not None and id(cause) not in seen:
            seen |= {id(cause), id(vars(cause).get("response"))}
            stack += [cause.__cause__, cause.__context__ if indirectly else None]
            if isinstance(cause, BaseExceptionGroup):
                stack += cause.exceptions
    return seen
