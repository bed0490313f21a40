"""The one retry loop, for nodes and for `@task` calls."""

from collections.abc import Callable
from typing import TypeVar

from eventpregel.runtime.drivers.flows import Cancelled, Flow
from eventpregel.runtime.state.run import Run

T = TypeVar("T")


def with_retries(
    run: Run, once: Callable[[], Flow[T]], after: Callable[[Exception], Flow[float | None]]
) -> Flow[T]:
    """Try until it succeeds. `after` each error says how long to wait, or None to give up."""
    while True:
        try:
            return (yield from once())
        except Exception as error:
            if (delay := (yield from after(error))) is None:
                raise
            if not (yield from run.sleep(delay)):
                raise Cancelled from error
