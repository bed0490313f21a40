"""One attempt in a worker: the engine's own `Attempt`, in a stand-in for its run."""

import asyncio
import inspect
import pickle
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any

from eventpregel.codec import register_type
from eventpregel.core.errors import LogError, NodeTimeoutError
from eventpregel.core.projection import Projection
from eventpregel.core.topology import Topology
from eventpregel.integrations.ray import proxies
from eventpregel.integrations.ray.broker import WorkerClient
from eventpregel.integrations.ray.job_payload import Job, RunSettings
from eventpregel.integrations.ray.serialization import SerializedError, WorkerResult, dumps, loads
from eventpregel.log.writer import Writer
from eventpregel.runtime import bridge
from eventpregel.runtime.calls.store import recorded
from eventpregel.runtime.control_flow import ParentCommand
from eventpregel.runtime.drivers.flows import Execute, Flow, adrive, call_on, drive
from eventpregel.runtime.execution.lifecycle import isolate_experiments, new_scheduler
from eventpregel.runtime.execution.node import call_of, run_attempt, wait_for_stragglers
from eventpregel.runtime.program import InputSpec, Node, NodeCallable, Program
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.inputs import present
from eventpregel.runtime.state.options import Options
from eventpregel.runtime.state.run import Caller, Run, Session


def work(broker: Any, service_id: int, name: str, job: bytes, *parts: bytes) -> bytes:
    """The Ray task. Returns a `WorkerResult`, pickled."""
    client = WorkerClient(broker, service_id, name)
    try:
        client.call("begin")
        about: Job = loads(job, name, "its task")
        flow = _attempt(client, about, *parts)
        if about.is_async:
            ending = _runner().run(_until_stopped(client, flow), context=copy_context())
        else:
            ending = drive(flow)
        return dumps(ending, name, "its result")
    except (Exception, asyncio.CancelledError) as error:
        return dumps(WorkerResult(failure=SerializedError.of(error)), name, "its error")
    finally:
        client.drain()


def work_then_exit(*arguments: Any) -> bytes:
    """`work` under another name, since Ray keeps one `max_calls` for each function."""
    return work(*arguments)


@cache
def _runner() -> asyncio.Runner:
    """One loop for all of a worker's tasks, since async clients are tied to the first they meet."""
    return asyncio.Runner()


async def _until_stopped(client: WorkerClient, flow: Flow[WorkerResult]) -> WorkerResult:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()

    def answered(reply: Future[bytes | None]) -> None:
        with suppress(LogError):
            if client.read(reply) and task is not None:
                call_on(loop, task.cancel)

    client.send("await_stop").add_done_callback(answered)
    return await adrive(flow)


def _attempt(
    client: WorkerClient, job: Job, settings: bytes, code: bytes, *state: bytes
) -> Flow[WorkerResult]:
    name = job.task.node
    node = loads(code, name, "its code")
    values = [loads(value, name, "its input") for value in state]
    run = _WorkerRun(client, job, loads(settings, name, "the run's context or config"), node)
    executor = run.executor = _WorkerExecutor(job, values)
    attempt = _RemoteAttempt(run, job)
    try:
        yield from _observed(run, run_attempt(attempt))
        return WorkerResult(executor.result)
    except GeneratorExit:
        raise
    except BaseException as error:
        if isinstance(error, NodeTimeoutError):
            # The retry may run in another worker, where it could not wait for calls in flight.
            yield from wait_for_stragglers(attempt)
        activity = attempt.recorder.activity
        return WorkerResult(
            None, SerializedError.of(error, activity.causes(error)), error is activity.aborted
        )
    finally:
        run.scheduler.close()


def _observed(run: Run, flow: Flow[Any]) -> Flow[Any]:
    """Let LangChain's calls find the node's config, and stream their tokens."""
    langchain = bridge.langchain()
    observer = run.observer = None if langchain is None else langchain.observe(run, None)
    if observer is None:
        return (yield from flow)
    if request := observer.open():
        yield request
    try:
        result = yield from flow
    except Exception as error:
        if request := observer.close(None, error):
            yield request
        raise
    if request := observer.close(result, None):
        yield request
    return result


@cache
def _register(registration: bytes) -> None:
    with suppress(ImportError):  # Then no code here can make such a value.
        cls, arguments = pickle.loads(registration)
        register_type(cls, **arguments)


class _WorkerRun(Run):
    """The run as a node sees it. It has no steps, and appends nothing."""

    def __init__(self, client: WorkerClient, job: Job, settings: RunSettings, node: Node) -> None:
        self.client, self.is_timed, self.has_subgraphs = client, settings.is_timed, False
        for registration in settings.types:
            _register(registration)
        shown, topology = InputSpec(settings.keys), Topology({}, {})
        program = Program(node.name, {node.name: node}, topology, list, list, (), shown, shown)
        options = Options(
            settings.config,
            shown,
            context=settings.context,
            store=recorded(proxies.remote_store(client)) if settings.has_store else None,
            cache=proxies.RemoteCache(client) if settings.has_cache else None,
            allow_hosts=settings.allow_hosts,
        )
        super().__init__(program, options, new_scheduler(options, is_async=job.is_async))
        writer = Writer(Projection(settings.thread))
        writer.durable = settings.durable
        session = Session(
            writer,
            recorder=partial(proxies.RemoteRecorder, client),
            subgraphs=self._call_subgraph,
            is_experiment=settings.is_experiment,
        )
        self.attach(session, job.frame.ns)
        if settings.is_experiment:
            isolate_experiments()
        self.codec = proxies.RemoteCodec(client, durable=settings.durable)
        self.enter(job.frame)
        self.frame.values = proxies.RemoteValues(client, job.held)  # type: ignore[assignment]
        self.streams.listeners.append(proxies.RemoteListener(client, settings.modes))
        self.streams.modes.update(settings.modes)

    def is_stopping(self) -> bool:
        return self.client.call("is_stopping")  # type: ignore[no-any-return]

    def sleep(self, seconds: float) -> Flow[bool]:
        return self.client.request("sleep", seconds)

    def is_cancelled(self) -> bool:
        return self.client.call("is_cancelled")  # type: ignore[no-any-return]

    def _call_subgraph(self, run: Run, caller: Caller, given: Any) -> Flow[Any]:
        self.has_subgraphs = True
        with caller.recorder.activity.running(is_async=run.scheduler.is_async):
            return (yield from proxies.call_subgraph(self.client, run, caller, given))


class _WorkerExecutor:
    """Calls the node, and keeps the result for the driver to act on."""

    result: Any = None

    def __init__(self, job: Job, values: Sequence[Any]) -> None:
        self._job, self._values = job, values

    def check(self, node: Node) -> None:
        pass

    def call(self, attempt: Attempt, action: NodeCallable) -> Flow[None]:
        try:
            # The timeout runs here, so that time in Ray's queue does not count.
            result = yield call_of(attempt, action, self._input(attempt), attempt.node.timeout)
            if inspect.iscoroutine(result) and not self._job.is_async:  # as from a lambda
                result = yield Execute(partial(_runner().run, result, context=copy_context()))
        except ParentCommand as command:
            result = command.args[0]
        self.result = result

    def _input(self, attempt: Attempt) -> Any:
        if attempt.task.sent:
            return self._values[0]
        state = dict(zip(self._job.keys, self._values, strict=True))
        return present(attempt.node.reads, state, self._job.frame.last_step - attempt.step)


class _RemoteAttempt(Attempt):
    run: _WorkerRun
    _last_progress = 0.0

    def __init__(self, run: _WorkerRun, job: Job) -> None:
        super().__init__(run, job.task, job.number)
        self.first_began, self.path = job.first_began, job.path

    def progress(self) -> None:
        super().progress()
        if self.run.is_timed:
            self.run.client.call("progress")

    @property
    def last_progress(self) -> float:
        if not self.run.has_subgraphs:
            return self._last_progress
        silence: float = self.run.client.call("silence")  # A subgraph's steps are on the driver.
        return max(self._last_progress, time.monotonic() - silence)

    @last_progress.setter
    def last_progress(self, moment: float) -> None:
        self._last_progress = moment
