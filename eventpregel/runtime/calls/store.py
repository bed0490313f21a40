"""The cross-thread store as nodes see it: inside a task, each read and write is an effect."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from threading import get_ident
from typing import Any, Final

import attrs

from eventpregel.core.calls.decision import AFTER, Call
from eventpregel.core.errors import UnstorableValueError
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.runtime.calls.descriptions import Effect
from eventpregel.runtime.calls.effects import record, recording_scope
from eventpregel.runtime.drivers.flows import Execute, Flow, adrive, current_task, drive
from eventpregel.runtime.recording import store_writes
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.injection import Injected
from eventpregel.runtime.state.run import Run
from eventpregel.runtime.state.scope import CURRENT, Scope

_ITEM_FIELDS: Final = ("namespace", "key", "value", "created_at", "updated_at")


def recorded(store: Any) -> Any:
    if store is None or type(store) is RecordedStore:
        return store
    if not (hasattr(store, "get") and hasattr(store, "search")):
        raise TypeError(
            f"The store must be an InMemoryStore, a LogStore or one of LangGraph's stores,"
            f" not {type(store).__name__}."
        )
    return RecordedStore(store)


def _to_log(result: Any) -> Any:
    """Items as plain dicts, so that a recording names no store's classes."""
    if isinstance(result, list):
        return [_to_log(each) for each in result]
    if not hasattr(result, "namespace"):
        return result
    score = getattr(result, "score", None)
    fields = {name: getattr(result, name) for name in _ITEM_FIELDS}
    return fields if score is None else fields | {"score": float(score)}


def _from_log(logged: Any) -> Any:
    from eventpregel.log.stores import Item

    if isinstance(logged, list):
        return [_from_log(each) for each in logged]
    return Item(**logged) if isinstance(logged, dict) else logged


def _fetch(call: Callable[[], Any]) -> Flow[Any]:
    return _to_log((yield Execute(call)))


def _operation(op: Any) -> Any:
    """One of the named tuples of LangGraph's `batch`, as plain data."""
    if hasattr(op, "_asdict"):
        return {"op": type(op).__name__} | {k: _operation(v) for k, v in op._asdict().items()}
    return tuple(map(_operation, op)) if type(op) is tuple else op


def _record(scope: Scope, call: Call, make: Callable[[], Any], is_async: bool) -> Flow[Any]:
    recorder, caller, handled = scope.recorder, current_task() or get_ident(), sys.exception()
    with recorder.writer.lock:
        written = scope.written = scope.written or store_writes.Writes()
        call = attrs.evolve(
            call,
            kind="read_only" if store_writes.is_read(call) else "ordinary",
            hints={AFTER: after} if (after := written.before(call)) else {},
            may_swap=not (scope.is_in_order() or written.must_precede(call, caller)),
        )
        call = recorder.claim(call)
        undone = written.add(call, caller, handled)
    if handled is not None and undone and recorder.stood_until(call, undone):
        # If that error fails the attempt, both are made afresh.
        recorder.activity.blame([*undone, call.id], handled, indirectly=True)

    def body() -> Any:
        written.make(call)
        return (adrive if is_async else drive)(_fetch(make))

    return _from_log((yield from record(scope, call, body, is_async=is_async)))


def _holds(item: Any, value: Tree, codec: Codec) -> bool:
    """By digest: `==` fails on arrays and NaN, and a database may reorder keys."""
    try:
        return digest(codec.encode(item and item.value)) == digest(value)
    except UnstorableValueError:
        return False


def restore_items(attempt: Attempt) -> Flow[None]:
    """Make again the attempt's served writes that an earlier one went on to replace."""
    recorder, store, decode = attempt.recorder, attempt.run.store, attempt.run.codec.decode
    if store is None or recorder.is_replay or not isinstance(recorder, CallRecorder):
        return

    def bound(method: str, named: Mapping[str, Any]) -> Callable[..., Any]:
        function = getattr(_target(store), f"a{method}" if attempt.on_loop else method)
        return partial(function, **named)

    effects = dict(attempt.task.effects)
    for write, instead in list(store_writes.replaced(effects, recorder.calls.is_current)):
        named = decode({name: tree for name, tree in write.args.items() if name != "op"})
        address = {"namespace": named["namespace"], "key": named["key"]}
        item = yield Execute(bound("get", address))
        if not _holds(item, instead.args.get("value"), attempt.run.codec):
            continue  # A subgraph or another thread has written since.
        method, named = ("delete", address) if named.get("value") is None else ("put", named)
        # Logged within the write that it repeats, so that no later attempt or replay expects it.
        scope = Scope(attempt, recorder, write.call)
        call = Effect(f"store.{method}", key=instead.call, is_data=True).call(scope, (), named)
        yield from record(scope, call, bound(method, named), is_async=attempt.on_loop)


def behind(proxy: "RecordedStore", run: Run | None) -> Any:
    """The store itself, or in an experiment the overlay that keeps writes away from it."""
    store, fork = object.__getattribute__(proxy, "_store"), run.session.fork if run else None
    return store if fork is None or fork.overlay is None else fork.overlay.over(store)


def _target(proxy: "RecordedStore") -> Any:
    scope = CURRENT.get()
    return behind(proxy, scope.attempt.run if scope else None)


def _methods(name: str, *positional: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A method and its async form. They are one effect, so either serves the other's calls."""

    def flow(
        proxy: "RecordedStore", args: Sequence[Any], kwargs: Mapping[str, Any], is_async: bool
    ) -> Flow[Any]:
        named = dict(zip(positional, args, strict=False)) | dict(kwargs)
        if name == "batch":
            ops: Iterable[Any] = named["ops"]
            args, kwargs = [ops := list(ops)], {}
            named = {"ops": [_operation(op) for op in ops]}

        def call() -> Any:
            return getattr(_target(proxy), f"a{name}" if is_async else name)(*args, **kwargs)

        scope = recording_scope()
        if scope is None:
            return (yield Execute(call))
        described = Effect(f"store.{name}", is_data=True).describe_call(scope, (), named)
        return (yield from _record(scope, described, call, is_async))

    def called(self: "RecordedStore", /, *args: Any, **kwargs: Any) -> Any:
        return drive(flow(self, args, kwargs, False))

    async def awaited(self: "RecordedStore", /, *args: Any, **kwargs: Any) -> Any:
        return await adrive(flow(self, args, kwargs, True))

    return called, awaited


class RecordedStore(Injected):
    """Stands in for a store. Whatever else the store has is passed through, unrecorded."""

    def __init__(self, store: Any) -> None:
        self._store = store

    get, aget = _methods("get", "namespace", "key")
    put, aput = _methods("put", "namespace", "key", "value", "index")
    delete, adelete = _methods("delete", "namespace", "key")
    search, asearch = _methods("search", "namespace")
    list_namespaces, alist_namespaces = _methods("list_namespaces")
    batch, abatch = _methods("batch", "ops")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, by which a tool checks the store that it is given."""
        return _target(self).__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(_target(self), name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return recorded, (self._store,)

    def __deepcopy__(self, memo: object) -> "RecordedStore":
        return self

    def __repr__(self) -> str:
        return f"<recorded {self._store!r}>"
