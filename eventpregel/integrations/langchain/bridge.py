"""Carries a run's config into LangChain, and LangChain's into a run."""

from collections.abc import Callable, ItemsView, Iterator, Mapping
from contextlib import suppress
from contextvars import Token
from functools import partial
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.runnables.utils import AddableDict

from eventpregel.codec import ValueCodec, register_type
from eventpregel.core.errors import StoredTypeError, UnstorableValueError
from eventpregel.integrations.langchain.handlers import Pulse, Tokens
from eventpregel.integrations.langchain.replies import IN_MODEL
from eventpregel.integrations.langchain.tool_stream import ToolEvents
from eventpregel.runtime.drivers.flows import Execute, Flow, Request, adrive, drive
from eventpregel.runtime.hooks import Config, Observer
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.injection import node_config
from eventpregel.runtime.state.passing import as_values
from eventpregel.runtime.state.run import Run

# What a chain of several branches streams, and so what a node that adds the chunks up may write.
register_type(AddableDict, encode=dict, decode=AddableDict)


def ambient_config() -> Config | None:
    return var_child_runnable_config.get()


def observe(run: Run, given: Any) -> Observer:
    kind = AsyncCallbackManager if run.scheduler.is_async else CallbackManager
    config = run.config
    # This also finds the handlers that no config names, such as a tracer from the environment.
    manager = kind.configure(
        config.get("callbacks"),
        inheritable_tags=config.get("tags"),
        inheritable_metadata=config.get("metadata"),
    )
    for handler in [each for each in manager.handlers if isinstance(each, Tokens | ToolEvents)]:
        manager.remove_handler(handler)  # That of the calling task: ours get their own.
    if manager.handlers or not run.streams.modes.isdisjoint(("messages", "tools")):
        return _Tracer(run, given, manager)
    return _Carrier(run)


def _runs_user_code(attempt: Attempt) -> bool:
    return attempt.node.action is not None or bool(attempt.node.routers)


class _Deferred(Mapping[str, Any]):
    """An attempt's config, built only if it is read. Most nodes call nothing of LangChain's."""

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __getitem__(self, key: str) -> Any:
        return node_config(self._attempt)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(node_config(self._attempt))

    def __len__(self) -> int:
        return len(node_config(self._attempt))

    def items(self) -> ItemsView[str, Any]:
        return node_config(self._attempt).items()

    def copy(self) -> dict[str, Any]:
        return node_config(self._attempt).copy()


class _Carrier:
    """Makes a node's config the ambient one, so that what it calls need not be handed it."""

    awaits = reads_output = False

    def __init__(self, run: Run) -> None:
        self._must_edit = not run.config.keys().isdisjoint(("run_id", "run_name", "callbacks"))
        self._ambient: dict[Attempt, list[Token[Any]]] = {}

    def open(self) -> Request | None:
        return None

    def enter(self, attempt: Attempt) -> Request | None:
        if not _runs_user_code(attempt):
            return None
        if self._must_edit or attempt.node.timeout is not None:
            config = node_config(attempt)
            # These name the graph's own run, and a model would take them for its own.
            config.pop("run_id", None)
            config.pop("run_name", None)
            config["callbacks"] = [] if attempt.node.timeout is None else [Pulse(attempt)]
        ambient: Any = _Deferred(attempt)
        self._ambient[attempt] = [var_child_runnable_config.set(ambient)]
        if IN_MODEL.get():  # A model runs this graph, whose own calls are recorded again.
            self._ambient[attempt].append(IN_MODEL.set(False))
        return None

    def leave(self, attempt: Attempt, result: Any, error: BaseException | None) -> Request | None:
        tokens = self._ambient.pop(attempt, ())
        # A flow that is being collected may be in any context.
        if not isinstance(error, GeneratorExit):
            for token in tokens:
                token.var.reset(token)
        return None

    def around(self, name: str, given: Callable[[], Any], body: Request, is_async: bool) -> Request:
        return body

    def close(self, output: Any, error: BaseException | None) -> Request | None:
        return None


class _Tracer(_Carrier):
    """Also reports a run tree: the graph, under it each attempt of a node, under that its calls."""

    awaits = reads_output = True

    def __init__(self, run: Run, given: Any, manager: Any) -> None:
        super().__init__(run)
        self._run, self._given, self._manager = run, given, manager
        self._spans: dict[Attempt | Run, Any] = {}

    def _request(self, flow: Flow[None]) -> Request:
        return Execute(partial(adrive if self._run.scheduler.is_async else drive, flow))

    def _start(self, of: Attempt | Run, manager: Any, given: Any, **about: Any) -> Flow[None]:
        self._spans[of] = yield Execute(partial(manager.on_chain_start, None, given, **about))

    def _end(self, of: Attempt | Run, result: Any, error: BaseException | None) -> Request | None:
        span = self._spans.pop(of, None)
        if span is None or isinstance(error, GeneratorExit):
            return None
        if error is None:
            return Execute(partial(span.on_chain_end, result))
        return Execute(partial(span.on_chain_error, error))

    def open(self) -> Request:
        run = self._run
        name, run_id = run.config.get("run_name") or run.program.name, run.config.get("run_id")
        given = self._copy(as_values(self._given))
        return self._request(self._start(run, self._manager, given, name=name, run_id=run_id))

    def _copy(self, value: Any) -> Any:
        """A handler may keep what it is given, or mask parts of it in place."""
        if self._manager.handlers:
            codec = ValueCodec(mode="volatile")
            with suppress(StoredTypeError, UnstorableValueError):
                return codec.decode(codec.encode(value))
        return value

    def enter(self, attempt: Attempt) -> Request | None:
        super().enter(attempt)
        return self._request(self._enter(attempt)) if _runs_user_code(attempt) else None

    def _enter(self, attempt: Attempt) -> Flow[None]:
        config, node = node_config(attempt), attempt.node
        graph = self._spans.get(self._run)  # A replay opens none.
        manager = self._manager.configure(self._manager if graph is None else graph.get_child())
        manager.add_tags(list(node.tags))
        manager.add_metadata(config["metadata"])
        if manager.handlers and node.action is not None:
            manager.add_tags([f"graph:step:{attempt.step}"], inherit=False)
            given = self._masked(attempt, "process_inputs", attempt.input())
            yield from self._start(attempt, manager, given, name=node.name)
            manager = self._spans[attempt].get_child()
        for handler in config.get("callbacks") or ():
            manager.add_handler(handler)
        if "messages" in self._run.streams.modes:
            manager.add_handler(Tokens(attempt))
        if "tools" in self._run.streams.modes:
            manager.add_handler(ToolEvents(attempt))
        config["callbacks"] = manager

    def leave(self, attempt: Attempt, result: Any, error: BaseException | None) -> Request | None:
        super().leave(attempt, result, error)
        if error is None and attempt in self._spans:
            result = self._masked(attempt, "process_outputs", result)
            self._tap(self._spans[attempt], result)
        return self._end(attempt, result, error)

    def _masked(self, attempt: Attempt, rule: str, value: Any) -> Any:
        mask = getattr(attempt.node.trace_policy, rule, None)
        try:
            return value if mask is None else mask(self._copy(value))
        except Exception as error:  # It must neither fail the node nor show what it would hide.
            return {"hidden": f"{rule} raised {type(error).__name__}"}

    def _tap(self, span: Any, result: Any) -> None:
        """Show a result as its run's one chunk, to the handler behind `astream_events`."""
        for handler in span.handlers:
            if hasattr(handler, "tap_output_iter") and not isinstance(handler, Tokens):
                list(handler.tap_output_iter(span.run_id, iter([self._copy(result)])))

    def around(self, name: str, given: Callable[[], Any], body: Request, is_async: bool) -> Request:
        kind = AsyncCallbackManager if is_async else CallbackManager
        return Execute(partial(adrive if is_async else drive, self._task(kind, name, given, body)))

    def _task(self, kind: Any, name: str, given: Callable[[], Any], body: Request) -> Flow[Any]:
        """A `@task` is a run under its caller's, and the parent of whatever it calls."""
        config: Any = dict(ambient_config() or {})
        metadata = {**config.get("metadata", {}), "langgraph_node": name}
        manager = kind.configure(config.get("callbacks"), inheritable_metadata=metadata)
        span = yield Execute(partial(manager.on_chain_start, None, given(), name=name))
        config |= {"callbacks": span.get_child(), "metadata": metadata}
        token = var_child_runnable_config.set(config)
        try:
            result = yield body
        except GeneratorExit:
            raise
        except BaseException as error:
            var_child_runnable_config.reset(token)
            yield Execute(partial(span.on_chain_error, error))
            raise
        var_child_runnable_config.reset(token)
        self._tap(span, result)
        yield Execute(partial(span.on_chain_end, self._copy(result)))
        return result

    def close(self, output: Any, error: BaseException | None) -> Request | None:
        return self._end(self._run, self._copy(output), error)
