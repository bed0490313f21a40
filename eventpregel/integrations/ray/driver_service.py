"""What the driver does at the request of one worker, on the real attempt and its recorder."""

import asyncio
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from eventpregel.core.calls.decision import Call
from eventpregel.core.projection import EffectRecord
from eventpregel.core.values.trees import Tree
from eventpregel.integrations.ray.serialization import SerializedError, dumps, loads
from eventpregel.runtime.calls.store import behind
from eventpregel.runtime.drivers.flows import Flow, adrive, aiterate
from eventpregel.runtime.execution.ending import Result
from eventpregel.runtime.execution.lifecycle import launch
from eventpregel.runtime.program import Program
from eventpregel.runtime.recording.protocol import (
    CallOutcome,
    Position,
    RecordedResult,
    StartedCall,
)
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.options import Options
from eventpregel.runtime.state.scope import Scope
from eventpregel.runtime.state.streams import Listener
from eventpregel.runtime.views.messages import show


class DriverService:
    """Each `on_` method answers the request of that name."""

    def __init__(self, attempt: Attempt, stop: asyncio.Future[None]) -> None:
        self._attempt, self._stop = attempt, stop
        self._run, self._recorder = attempt.run, Scope.of(attempt).recorder
        loop = asyncio.get_running_loop()
        self.begun: asyncio.Future[None] = loop.create_future()
        self._closed: asyncio.Future[None] = loop.create_future()
        self._serving: set[asyncio.Task[Any]] = set()
        self._scopes = {attempt.path}
        self._subgraphs: dict[int, _Subgraph] = {}
        self._numbers = itertools.count()

    async def serve(self, request: bytes) -> bytes:
        node, task = self._attempt.node.name, asyncio.current_task()
        assert task is not None
        self._serving.add(task)
        try:
            name, args = loads(request, node, "a request to the driver")
            return dumps(await getattr(self, f"on_{name}")(*args), node, "the driver's reply")
        except BaseException as error:
            causes = self._recorder.activity.causes(error)
            return dumps(SerializedError.of(error, causes), node, "an error")
        finally:
            self._serving.discard(task)

    async def close(self) -> None:
        """Once this returns, nothing more is appended for the worker."""
        self._closed.set_result(None)
        await asyncio.gather(*(subgraph.stop() for subgraph in self._subgraphs.values()))
        if self._serving:
            await asyncio.wait(self._serving)

    def rewind(self) -> None:
        """The worker has died, and the node will run again from the top."""
        recorder, is_own = self._recorder, self._recorder is self._attempt.recorder
        assert isinstance(recorder, CallRecorder)
        with recorder.writer.lock:
            recorder.enter(self._attempt.path)
            # The recorder of a subgraph that keeps no log is shared with the task's siblings.
            recorder.questions.asked = {
                key: asked
                for key, asked in recorder.questions.asked.items()
                if not is_own and asked.question.scope not in self._scopes
            }

    # The attempt

    async def on_begin(self) -> None:
        self.begun.set_result(None)

    async def on_await_stop(self) -> bool:
        await asyncio.wait([self._stop, self._closed], return_when=asyncio.FIRST_COMPLETED)
        return self._stop.done()

    async def on_is_stopping(self) -> bool:
        return self._run.is_stopping()

    async def on_sleep(self, seconds: float) -> bool:
        sleep = asyncio.ensure_future(adrive(self._run.sleep(seconds)))
        either: list[asyncio.Future[Any]] = [sleep, self._closed]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return not sleep.cancel() and sleep.result()

    async def on_is_cancelled(self) -> bool:
        return self._run.is_cancelled()

    async def on_progress(self) -> None:
        self._attempt.progress()

    async def on_silence(self) -> float:
        return time.monotonic() - self._attempt.last_progress

    async def on_emit(self, mode: str, chunk: Any) -> None:
        if mode == "messages":
            show(self._attempt, *chunk, once=False)
        else:
            self._run.emit(mode, lambda _: chunk)
            self._run.hurry()

    async def on_value(self, key: str) -> Tree:
        return self._run.frame.values[key]

    async def on_decode(self, tree: Tree) -> Any:
        return self._recorder.codec.decode(tree)

    async def on_store(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        store = behind(self._run.store, self._run)  # The worker has logged the call.
        return await asyncio.to_thread(getattr(store, method), *args, **kwargs)

    async def on_cache(self, method: str, *args: Any) -> Any:
        return getattr(self._run.cache, method)(*args)

    # The recorder

    async def on_recorder(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = getattr(self._recorder, method)(*args, **kwargs)
        return attrs.evolve(result, args=None) if isinstance(result, Call) else result

    async def on_begin_call(
        self, call: Call, position: Position
    ) -> tuple[RecordedResult | StartedCall, EffectRecord | None]:
        opened = await adrive(self._recorder.begin(call, position))
        if not isinstance(opened, StartedCall):
            return opened, None
        self._scopes.add(opened.call.id)
        opened = opened._replace(call=attrs.evolve(opened.call, args=None))  # The worker has them.
        return opened, self._recorder.task.effects[opened.call.id]._replace(args=None, value=None)

    async def on_end_call(self, started: StartedCall, ending: CallOutcome) -> None:
        await adrive(self._recorder.end(started, ending))

    async def on_refuse_answer(
        self, scope: str, value: Tree, failure: SerializedError, aside: bool
    ) -> None:
        error = failure.error()
        assert isinstance(error, Exception)
        self._recorder.refuse_answer(scope, value, error, aside=aside)

    # Subgraphs

    async def on_call_subgraph(
        self,
        path: str,
        position: Position,
        program: Program,
        options: Options,
        given: Any,
        listener: Listener | None,
        inherits_context: bool,
    ) -> int:
        run = self._run
        options = attrs.evolve(
            options,
            context=run.context if inherits_context else options.context,
            store=run.store,
            cache=run.cache,
            executor=options.executor or run.executor,
        )
        caller = Scope(self._attempt, self._recorder, path).as_caller(position)
        number = next(self._numbers)
        # Always on the loop, where it can be cancelled if its caller is, or dies.
        self._subgraphs[number] = _Subgraph(
            launch(program, options, given, listener, caller, is_async=True)
        )
        return number

    async def on_step_subgraph(self, number: int) -> list[Any] | Result:
        return await self._subgraphs[number].step()

    async def on_stop_subgraph(self, number: int) -> None:
        await self._subgraphs[number].stop()
        del self._subgraphs[number]


class _Subgraph:
    """A subgraph's run, which goes only as far as its caller has read."""

    def __init__(self, flow: Flow[Result]) -> None:
        self._result = Result(None)
        self._chunks = aiterate(self._keep_result(flow))
        self._stepping: asyncio.Task[Any] | None = None
        self._stopping: asyncio.Task[None] | None = None

    def _keep_result(self, flow: Flow[Result]) -> Flow[None]:
        self._result = yield from flow

    async def step(self) -> list[Any] | Result:
        """The next chunk in a list, or the result if there are no more."""
        if self._stopping is not None:
            raise asyncio.CancelledError
        self._stepping = asyncio.current_task()
        try:
            return [await anext(self._chunks)]
        except StopAsyncIteration:
            return self._result
        finally:
            self._stepping = None

    def stop(self) -> asyncio.Task[None]:
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        return self._stopping

    async def _stop(self) -> None:
        if self._stepping is not None:
            self._stepping.cancel()
            await asyncio.wait([self._stepping])
        await self._chunks.aclose()
