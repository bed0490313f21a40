"""The callback handlers through which one attempt hears of the models that it calls."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, Final, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult

from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.injection import node_config
from eventpregel.runtime.views.messages import TAG_NOSTREAM, show

T = TypeVar("T")

_QUIET: Final = frozenset({TAG_NOSTREAM, "langsmith:nostream"})


def is_quiet(tags: Iterable[str]) -> bool:
    return not _QUIET.isdisjoint(tags)


class Tokens(BaseCallbackHandler):
    """Feeds `stream_mode="messages"` with tokens, or with the whole reply if there were none."""

    run_inline = raise_error = True

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._metadata: dict[UUID, dict[str, Any]] = {}

    def on_chat_model_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        tags = [tag for tag in kwargs.get("tags") or () if not tag.startswith("seq:step:")]
        if not is_quiet(tags):
            metadata = {**node_config(self._attempt)["metadata"], **(kwargs.get("metadata") or {})}
            self._metadata[run_id] = metadata | ({"tags": tags} if tags else {})

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **kwargs: Any) -> None:
        chunk = kwargs.get("chunk")
        if run_id in self._metadata and isinstance(chunk, ChatGenerationChunk):
            show(self._attempt, chunk.message, self._metadata[run_id], once=False)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        metadata = self._metadata.pop(run_id, None)
        reply = next((each for choices in response.generations for each in choices), None)
        if metadata is not None and isinstance(reply, ChatGeneration):
            show(self._attempt, reply.message, metadata, once=True)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._metadata.pop(run_id, None)

    # A handler with these two methods makes a model stream even under `invoke`.

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output


class Pulse(BaseCallbackHandler):
    """Counts what models and tools do as progress, for a node's idle timeout."""

    run_inline = True

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def _beat(self, *args: Any, **kwargs: Any) -> None:
        self._attempt.progress()

    on_chat_model_start = on_llm_start = on_llm_new_token = on_llm_end = _beat
    on_tool_start = on_tool_end = on_retriever_start = on_retriever_end = _beat
