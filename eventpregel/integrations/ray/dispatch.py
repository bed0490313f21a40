"""One attempt on Ray, seen from the driver: submitted, served, and submitted again if it is lost.

A worker asks before it begins. So a task that is still waiting for resources can be withdrawn for
certain, and one that has begun is never interrupted in the middle of an effect.
"""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Final

import ray
from ray import exceptions

from eventpregel.integrations.ray.broker import BrokerClient
from eventpregel.integrations.ray.driver_service import DriverService
from eventpregel.integrations.ray.job_payload import callers
from eventpregel.integrations.ray.worker import work, work_then_exit
from eventpregel.runtime.drivers.flows import call_on
from eventpregel.runtime.drivers.scheduler import Slots
from eventpregel.runtime.recording.protocol import Recorder
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.run import Run

# Ray's own retries are off: it would start the node again without the recorder knowing.
WORK: Final[Any] = ray.remote(max_retries=0)(work)
# Only a worker's exit is sure to free its GPU memory. Ray sees to that if `num_gpus` is given to
# `remote`, but not if it is given to `options`, which does not take `max_calls` either.
_GPU_WORK: Final[Any] = ray.remote(max_retries=0, max_calls=1)(work_then_exit)

_LOST: Final = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.OutOfMemoryError,
)

_lenders: Final[dict[Recorder, Slots]] = {}
"""A task that waits for a subgraph lends its CPUs to one of that subgraph's tasks at a time.

Otherwise a cluster full of such callers would wait for ever.
"""


class Dispatch:
    def __init__(
        self,
        broker: BrokerClient,
        attempt: Attempt,
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        max_restarts: int,
    ) -> None:
        self._broker, self._attempt = broker, attempt
        self._arguments, self._options, self._restarts = arguments, options, max_restarts
        self._stop: asyncio.Future[None] = broker.loop.create_future()
        self._abandon: asyncio.Future[None] = broker.loop.create_future()
        self.outcome: Future[bytes | None] = broker.start(self._run())
        """What the worker returned; None if it was stopped before it could."""

    def stop(self) -> None:
        """Withdraw the task, or cancel its node if that is async. A blocking one runs on."""
        self._signal(self._stop)

    def abandon(self) -> None:
        """Interrupt the node as Ctrl-C would, and do not wait for it."""
        self._signal(self._abandon)

    def _signal(self, signal: asyncio.Future[None]) -> None:
        def give() -> None:
            if not signal.done():
                signal.set_result(None)

        call_on(self._broker.loop, give)

    @property
    def was_stopped(self) -> bool:
        return self._stop.done() or self._abandon.done()

    async def _run(self) -> bytes | None:
        attempt = self._attempt
        siblings = (_stop_watchers.get(attempt.run) or _StopWatcher(attempt.run)).dispatches
        siblings.add(self)
        _lenders[attempt.recorder] = Slots(1)
        try:
            return await self._until_not_lost()
        finally:
            del _lenders[attempt.recorder]
            siblings.remove(self)

    async def _until_not_lost(self) -> bytes | None:
        lost = 0
        while True:
            try:
                return await self._place()
            except _LOST as error:
                if (lost := lost + 1) > self._restarts:
                    error.add_note(
                        f"Node {self._attempt.node.name!r} lost its worker {lost} time(s). Give it"
                        " more memory, or raise RayExecutor's max_restarts."
                    )
                    raise

    async def _place(self) -> bytes | None:
        """Run on the task's own CPUs or on those of its caller, whichever are free first."""
        lender = next((_lenders[a] for a in callers(self._attempt.run) if a in _lenders), None)
        if lender is None:
            return await self._submit(self._options)
        loan = lender.take()
        try:
            outcome = None if loan.done() else await self._submit(self._options, loan)
            return outcome or await self._submit({**self._options, "num_cpus": 0})
        finally:
            if not loan.cancel():
                lender.give()

    async def _submit(
        self, options: Mapping[str, Any], unless: Future[None] | None = None
    ) -> bytes | None:
        """What one Ray task returns. It is withdrawn if `unless` is done before it has begun."""
        if self.was_stopped:
            return None
        broker, name = self._broker, self._attempt.node.name
        service_id, service = next(broker.service_ids), DriverService(self._attempt, self._stop)
        function = _GPU_WORK if options.get("num_gpus") else WORK
        task = function.options(name=name, **options).remote(
            broker.actor, service_id, name, *self._arguments
        )
        broker.services[service_id] = service.serve
        done = asyncio.wrap_future(task.future())
        done.add_done_callback(lambda _: done.exception())  # A withdrawn task's is of no interest.
        try:
            rivals = [] if unless is None else [asyncio.wrap_future(unless)]
            await _first(done, service.begun, self._stop, self._abandon, *rivals)
            if service.begun.done():
                if unless is not None:
                    unless.cancel()
                await _first(done, self._abandon)
        finally:
            del broker.services[service_id]
            if not (has_ended := done.done()):
                ray.cancel(task)
            await service.close()
        if has_ended and isinstance(done.exception(), _LOST):
            service.rewind()
        return done.result() if has_ended else None


class _StopWatcher:
    """Stops a run's dispatches when the run stops: threads that wait on them cannot be told."""

    def __init__(self, run: Run) -> None:
        self.dispatches: set[Dispatch] = set()
        self._task = asyncio.create_task(self._watch(run))
        _stop_watchers[run] = self

    async def _watch(self, run: Run) -> None:
        while self.dispatches:
            for dispatch in self.dispatches if run.is_stopping() else ():
                dispatch.stop()
            await asyncio.sleep(0.05)
        del _stop_watchers[run]


_stop_watchers: Final[dict[Run, _StopWatcher]] = {}


async def _first(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
