"""A model's reply as an effect's result: whole, or chunk by chunk as it is streamed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Final

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from eventpregel.core.calls.decision import Call
from eventpregel.core.errors import LogError
from eventpregel.core.ids import uuid_text
from eventpregel.core.values.trees import Tree
from eventpregel.graph.messages import has_made_up_id
from eventpregel.runtime.calls.effects import record, unwrap
from eventpregel.runtime.drivers.flows import Cancelled, Deliver, Execute, Flow, adrive, drive
from eventpregel.runtime.recording.protocol import CallOutcome, RecordedResult, StartedCall
from eventpregel.runtime.state.scope import CURRENT, Scope
from eventpregel.runtime.state.writes import encode

IN_MODEL: ContextVar[bool] = ContextVar("eventpregel_in_model", default=False)
"""True below a recorded call, whose methods call each other and must not be recorded again."""

_CHUNK_FIELDS: Final = (
    "name",
    "additional_kwargs",
    "response_metadata",
    "tool_call_chunks",
    "usage_metadata",
    "chunk_position",
)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _as_reply(logged: Any, scope: Scope, call: Call) -> BaseMessage:
    """A logged reply, or the text or message that someone put in its place."""
    reply = AIMessage(logged) if isinstance(logged, str) else logged
    if not isinstance(reply, BaseMessage):
        raise TypeError(f"A model's result must be a text or an AIMessage, not {logged!r:.80}.")
    if not reply.id or has_made_up_id(reply):
        reply.id = "lc_run--" + uuid_text(f"{scope.recorder.task.id}/{call.id}")
    return reply


def whole(
    scope: Scope, call: Call, generate: Callable[[], Any], *, is_async: bool
) -> Flow[ChatResult]:
    """The log holds the message, or a list if the model gave several to choose from."""
    live: list[ChatResult] = []

    def ask() -> Flow[Any]:
        with _setting(IN_MODEL, True):
            live.append((yield Execute(generate)))
        replies = [generation.message for generation in live[0].generations]
        return replies[0] if len(replies) == 1 else replies

    driver = adrive if is_async else drive
    logged = yield from record(scope, call, lambda: driver(ask()), is_async=is_async)
    replies = [
        _as_reply(each, scope, call) for each in (logged if type(logged) is list else [logged])
    ]
    infos = (
        [each.generation_info for each in live[0].generations] if live else [None] * len(replies)
    )
    return ChatResult(
        generations=[
            ChatGeneration(message=reply, generation_info=info)
            for reply, info in zip(replies, infos, strict=True)
        ],
        llm_output=live[0].llm_output if live else None,
    )


class _LoggedStream:
    """A stream as it is logged. A chunk that is like the last but for its text is that text."""

    def __init__(self, scope: Scope, call: Call, start: object, reply_id: str = "") -> None:
        self._scope, self._call, self._start = scope, call, start
        self._codec = scope.codec.near(start)
        self._fields: Tree = {"id": reply_id}
        self.trees: list[Tree] = []

    def _encode(self, value: Any) -> Tree:
        where = f"the result of {self._call.name}()"
        return encode(self._codec, value, where, self._scope.attempt.node.name)

    @property
    def has_ended(self) -> bool:
        return "chunk_position" in self._fields

    def empty_content(self) -> Any:
        last = self.trees[-1]
        return [] if type(last) is dict and type(last["content"]) is list else ""

    def add(self, chunk: ChatGenerationChunk) -> ChatGenerationChunk:
        """Keep a live chunk. Returns it as a later attempt will see it."""
        message = chunk.message
        fields = {name: value for name in _CHUNK_FIELDS if (value := getattr(message, name, None))}
        if chunk.generation_info:
            fields["response_metadata"] = chunk.generation_info | message.response_metadata
        is_providers = message.id and not message.id.startswith("lc_")
        piece = self._encode(fields | {"id": message.id if is_providers else self._fields["id"]})
        content = self._encode(message.content)
        is_text = bool(self.trees) and type(content) is str and piece == self._fields
        self.trees.append(content if is_text else piece | {"content": content})
        return self.read(self.trees[-1])

    def read(self, piece: Tree) -> ChatGenerationChunk:
        if type(piece) is str:
            piece = self._fields | {"content": piece}
        self._fields = {name: tree for name, tree in piece.items() if name != "content"}
        return ChatGenerationChunk(message=AIMessageChunk(**self._codec.decode(piece)))

    def result(self, *, unfinished: bool) -> Tree:
        reader = _LoggedStream(self._scope, self._call, self._start)
        chunks: list[Any] = [reader.read(tree).message for tree in self.trees]
        reply = message_chunk_to_message(add_ai_message_chunks(*chunks)) if chunks else None
        result = {"reply": self._encode(reply), "chunks": list(self.trees)}
        return result | {"unfinished": True} if unfinished else result


def streamed(scope: Scope, call: Call, start: Callable[[], Any], *, is_async: bool) -> Flow[None]:
    """Delivers the chunks of the iterator that `start` returns, or those that the log holds."""
    opened = yield from scope.recorder.begin(call, scope.position())
    if isinstance(opened, StartedCall):
        return (yield from _live(scope, opened, start, is_async=is_async))
    logged = unwrap(scope, call, opened, start)
    if not isinstance(logged, dict):
        reply = _as_reply(logged, scope, call)
        fields = {name: value for name, value in reply if name != "type" and value}
        fields |= {"content": reply.content, "chunk_position": "last"}
        yield Deliver([ChatGenerationChunk(message=AIMessageChunk(**fields))])
        return None
    yield Deliver([*map(_LoggedStream(scope, call, start).read, opened.value["chunks"])])
    if "error" in opened.value:
        unwrap(scope, call, RecordedResult("raised", opened.value["error"]))
    if logged.get("unfinished"):
        raise RuntimeError(
            f"An earlier attempt left this model's stream after {len(logged['chunks'])} chunks, so"
            " the log has no more. Read a stream to its end before calling interrupt(). If the"
            " thread goes on, the model is asked again."
        )


def _live(
    scope: Scope, live: StartedCall, start: Callable[[], Any], *, is_async: bool
) -> Flow[None]:
    recorder, call = scope.recorder, live.call
    pieces = _LoggedStream(scope, call, start, f"lc_run--{live.idempotency_key}")
    inner = scope.within(live)
    source, loose_ends = start(), scope.attempt.recorder.activity.loose_ends

    def give_up() -> Flow[None]:
        # Not left to the generator's own end, which Python may get to after the task's.
        yield from recorder.end(live, CallOutcome("returned", pieces.result(unfinished=True)))

    def pull() -> Flow[Any]:
        with _setting(CURRENT, inner), _setting(IN_MODEL, True):
            return (yield Execute(partial(anext if is_async else next, source, None)))

    loose_ends.append(give_up)
    try:
        while (chunk := (yield from pull())) is not None:
            scope.attempt.progress()
            yield Deliver([pieces.add(chunk)])
    except Cancelled:
        if (close := getattr(source, "aclose" if is_async else "close", None)) is not None:
            yield Execute(close)
        raise
    except Exception as error:
        loose_ends.remove(give_up)
        if not isinstance(error, LogError):
            recorder.activity.blame([call.id], error)
            ending = CallOutcome("raised", scope.codec.encode_error(error))
            if pieces.trees:  # The node may keep what had come, so a later attempt needs that too.
                stored = {"error": recorder.writer.scrub(ending.value)}
                ending = CallOutcome(
                    "returned", pieces.result(unfinished=True) | stored, failed=True
                )
            yield from recorder.end(live, ending)
        raise
    last = []
    if pieces.trees and not pieces.has_ended:  # LangChain would add this one, with a random id.
        end = AIMessageChunk(content=pieces.empty_content(), chunk_position="last")
        last.append(pieces.add(ChatGenerationChunk(message=end)))
    if give_up in loose_ends:
        loose_ends.remove(give_up)
    yield from recorder.end(live, CallOutcome("returned", pieces.result(unfinished=False)))
    yield Deliver(last)
