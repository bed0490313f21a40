"""What a node finds in a worker, in place of the parts of its run that stay on the driver."""

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NoReturn

import attrs

from eventpregel.codec import ValueCodec
from eventpregel.core.calls.decision import Call
from eventpregel.core.errors import StoredTypeError
from eventpregel.core.projection import EffectRecord
from eventpregel.core.values.digest import digest
from eventpregel.core.values.shared_objects import replace_shared
from eventpregel.core.values.trees import Tree
from eventpregel.integrations.ray.broker import WorkerClient
from eventpregel.integrations.ray.job_payload import portable
from eventpregel.integrations.ray.serialization import SerializedError, try_dumps
from eventpregel.runtime.drivers.flows import Deliver, Flow, adrive
from eventpregel.runtime.execution.ending import Result
from eventpregel.runtime.recording.activity import Activity
from eventpregel.runtime.recording.protocol import (
    Answer,
    CallOutcome,
    Position,
    RecordedResult,
    StartedCall,
)
from eventpregel.runtime.recording.site import Site
from eventpregel.runtime.state.run import Caller, Run
from eventpregel.runtime.state.streams import Listener


class RemoteRecorder:
    """Keeps what concerns this process, such as the calls in flight, and forwards the rest.

    Its task holds only the effects that this worker has met, and those without their values.
    """

    is_replay = False

    def __init__(self, client: WorkerClient, site: Site) -> None:
        self.writer, self.codec, self.task = site.writer, site.codec, site.task
        self._client = client
        self.activity = client.activity = Activity()

    def _forward(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._client.call("recorder", method, args, kwargs)

    def _portable(self, call: Call) -> Call:
        """Without a log nothing will store the arguments, and they may not pickle."""
        return call if self.writer.durable else attrs.evolve(call, args=None, implied=())

    def claim(self, call: Call) -> Call:
        for secret in call.secrets:
            self.writer.secrets.learn(secret)
        if not self.writer.durable:
            call = attrs.evolve(call, digest=digest(_by_content(call.args)))
        claimed = self._forward("claim", self._portable(call))
        return attrs.evolve(call, id=claimed.id, job=claimed.job)

    def begin(self, call: Call, position: Position) -> Flow[RecordedResult | StartedCall]:
        opened: RecordedResult | StartedCall
        record: EffectRecord
        opened, record = yield from self._client.request(
            "begin_call", self._portable(call), position
        )
        if not isinstance(opened, StartedCall):
            return RecordedResult(*opened)
        self.task.effects[opened.call.id] = record
        return StartedCall(attrs.evolve(call, id=opened.call.id), *opened[1:])

    def end(self, started: StartedCall, ending: CallOutcome) -> Flow[None]:
        if ending.outcome != "returned" and ending.value is not None:
            if self.writer.durable:  # It may quote a cookie that only this process has seen.
                value = self.writer.scrub(ending.value)
            else:  # It may not pickle.
                value = ValueCodec().encode_error(self.codec.decode_error(ending.value))
            ending = ending._replace(value=value)
        started = started._replace(call=attrs.evolve(started.call, args=None))
        yield from self._client.request("end_call", started, ending)

    def release(self, call: Call) -> None:
        self._forward("release", attrs.evolve(call, args=None))

    def cancel(self, call: Call) -> None:
        self._forward("cancel", attrs.evolve(call, args=None))

    def retry(self, scope: str, causes: Collection[str]) -> None:
        self._forward("retry", scope, causes)

    def enter(self, scope: str) -> None:
        self._forward("enter", scope)

    def count(self, scope: str, what: str) -> int:
        return int(self._forward("count", scope, what))

    def stood_until(self, call: Call, undone: list[str]) -> bool:
        return bool(self._forward("stood_until", call, undone))

    def awaits_claims(self) -> bool:
        return bool(self._forward("awaits_claims"))

    def may_cache(self, *, is_first_attempt: bool) -> bool:
        return bool(self._forward("may_cache", is_first_attempt=is_first_attempt))

    def ask(self, scope: str, value: Tree, schema: Tree, *, bind: bool, aside: bool) -> Answer:
        return Answer(*self._forward("ask", scope, value, schema, bind=bind, aside=aside))

    def refuse_answer(self, scope: str, value: Tree, error: Exception, *, aside: bool) -> NoReturn:
        self._client.call("refuse_answer", scope, value, SerializedError.of(error), aside)
        raise AssertionError("The driver answers this by pausing the task.")


def _by_content(tree: Tree) -> Tree:
    """Without a log, a digest goes by objects' addresses, which mean nothing in the next worker."""

    def mark(value: object) -> str:
        if isinstance(value, type):
            return f"{value.__module__}:{value.__qualname__}"
        return sha256(try_dumps(value) or uuid.uuid4().bytes).hexdigest()

    return replace_shared(tree, mark)


class RemoteCodec(ValueCodec):
    """Has the driver decode a value whose class this worker has not met, such as an answer."""

    def __init__(self, client: WorkerClient, *, durable: bool) -> None:
        super().__init__(mode="run" if durable else "volatile")
        self._client = client

    def decode(self, tree: Tree) -> Any:
        try:
            return super().decode(tree)
        except StoredTypeError:
            return self._client.call("decode", tree)


@attrs.frozen
class RemoteValues(Mapping[str, Tree]):
    """The frame's trees, for the rare code that looks past its node's input."""

    client: WorkerClient
    held: Collection[str]

    def __getitem__(self, key: str) -> Tree:
        if key not in self.held:
            raise KeyError(key)
        return self.client.call("value", key)

    def __contains__(self, key: object) -> bool:
        return key in self.held

    def __iter__(self) -> Iterator[str]:
        return iter(self.held)

    def __len__(self) -> int:
        return len(self.held)


class RemoteListener(Listener):
    def __init__(self, client: WorkerClient, modes: Collection[str]) -> None:
        super().__init__(modes)
        self._client = client

    def push(self, ns: str, mode: str, data: Any, interrupts: Sequence[Any] = ()) -> None:
        self._client.call("emit", mode, data)


class RemoteCache:
    def __init__(self, client: WorkerClient) -> None:
        self._get = partial(client.call, "cache", "_get")
        self._set = partial(client.call, "cache", "_set")


def remote_store(client: WorkerClient) -> Any:
    """An object with a store's methods, which is all that it takes to count as one."""

    def forward(name: str) -> dict[str, Callable[..., Any]]:
        def called(_: object, /, *args: Any, **kwargs: Any) -> Any:
            return client.call("store", name, args, kwargs)

        async def awaited(_: object, /, *args: Any, **kwargs: Any) -> Any:
            return await adrive(client.request("store", name, args, kwargs))

        return {name: called, f"a{name}": awaited}

    names = ("get", "put", "delete", "search", "list_namespaces", "batch")
    methods = {key: method for name in names for key, method in forward(name).items()}
    return type("RemoteStore", (), methods)()


def call_subgraph(client: WorkerClient, run: Run, caller: Caller, given: Any) -> Flow[Result]:
    """Have the driver run a subgraph, whose steps must be logged, and pass on what it streams."""
    outer, own = caller.run, run.streams.own
    if run.store is not outer.store or run.cache is not outer.cache:
        raise ValueError(
            f"Node {caller.task.node!r} runs on Ray, and calls a subgraph that has a store"
            " or a cache of its own, which would be a copy. Give that to the outermost graph."
        )
    inherits_context = run.context is outer.context
    checkpointer = run.options.checkpointer
    options = attrs.evolve(
        run.options,
        config=portable(run.config),
        checkpointer=checkpointer if isinstance(checkpointer, bool) else None,
        context=None if inherits_context else run.context,
        store=None,
        cache=None,
    )
    listener = own and attrs.evolve(own, wake=None)
    about = (caller.path, caller.position, run.program, options, given, listener, inherits_context)
    number = yield from client.request("call_subgraph", *about)
    try:
        while not isinstance(step := (yield from client.request("step_subgraph", number)), Result):
            yield Deliver(step)
    except GeneratorExit:
        raise
    except BaseException:
        yield from client.request("stop_subgraph", number)
        raise
    return step
