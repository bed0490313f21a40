"""Asking a question from inside a node, and matching answers to open questions."""

import re
from collections.abc import Sequence
from typing import Any

from eventpregel.core.commands import Interrupt
from eventpregel.core.errors import UnknownInterruptError
from eventpregel.core.ids import uuid_text
from eventpregel.core.projection import Frame, Projection, Task, Waiting
from eventpregel.core.values.trees import Codec
from eventpregel.runtime.recording.interrupt_matcher import shown
from eventpregel.runtime.state.scope import require_scope
from eventpregel.runtime.state.writes import encode

_ID = re.compile("[0-9a-f]{32}")


def interrupt(value: Any, *, bind: bool = True, response_schema: Any = None) -> Any:
    """Pause the run with `value` as a question, and return the answer once there is one.

    On resuming, the node runs again from its start. The answer belongs to the question that was
    shown: if the node now asks something else, the thread waits on that, unless the answer itself
    brought the edit that changed it, or `bind` is false.

    `response_schema` describes the answer: a JSON Schema, which is only shown; or a type, which
    pydantic validates the answer into. An invalid answer raises, and the question stays open.
    """
    scope = require_scope("interrupt()")
    if not scope.attempt.is_task:
        raise RuntimeError("A router cannot call interrupt() during update_state. Ask in a node.")
    codec = scope.codec
    question = encode(codec, value, "interrupt", scope.attempt.node.name)
    adapter = None
    if response_schema is not None and not isinstance(response_schema, dict):
        from pydantic import TypeAdapter

        adapter = TypeAdapter(response_schema)
    schema = codec.encode(adapter.json_schema() if adapter else response_schema)
    aside = scope.is_in_coroutine_of_its_own()
    given = scope.recorder.ask(scope.path, question, schema, bind=bind, aside=aside)
    if given.branch and scope.idempotency_key is not None:
        # Another branch may have answered otherwise, and go on to make another payment.
        scope.idempotency_key = uuid_text(f"{scope.idempotency_key}/{given.branch}")
    answer = codec.decode(given.value)
    try:
        return adapter.validate_python(answer) if adapter else answer
    except ValueError as error:
        scope.recorder.refuse_answer(scope.path, question, error, aside=aside)


def listed(
    projection: Projection, frame: Frame, codec: Codec, task: Task | None = None
) -> tuple[Interrupt, ...]:
    """The open questions that no edit has come after."""
    if frame.intent is not None:
        return ()
    return tuple(
        shown(question, codec)
        for _, _, question in projection.waiting(frame, task)
        if question.edits == projection.edits
    )


def addressed(resume: Any) -> Sequence[str]:
    """The interrupt ids that `resume` maps to answers; none if it is itself an answer."""
    if isinstance(resume, dict) and all(isinstance(k, str) and _ID.fullmatch(k) for k in resume):
        return list(resume)
    return ()


def match_answers(projection: Projection, resume: Any) -> list[tuple[Waiting, Any]]:
    waiting = {entry.question.id: entry for entry in projection.waiting(projection.root)}
    if not waiting:
        raise UnknownInterruptError(
            f"Thread {projection.thread!r} has no open question to answer. To go on from a"
            " breakpoint or a failure, pass None as the input."
        )
    ids = addressed(resume)
    if unknown := [key for key in ids if key not in waiting]:
        raise UnknownInterruptError(
            f"Thread {projection.thread!r} has no open question {unknown[0]!r}: it was answered,"
            f" replaced or never asked. The open ones are {list(waiting)}."
        )
    if ids:
        return [(waiting[key], resume[key]) for key in ids]
    if len(waiting) > 1:
        raise RuntimeError(
            f"Thread {projection.thread!r} has {len(waiting)} open questions. Say which you answer,"
            f" with Command(resume={{id: answer}}). Their ids are {list(waiting)}."
        )
    return [(entry, resume) for entry in waiting.values()]
