"""A task's `interrupt` calls. LangGraph keeps the last question, and the answers before it."""

from typing import Any

from eventpregel.core.calls.decision import HANDLER
from eventpregel.core.events import InterruptAnswered, InterruptRaised
from eventpregel.core.ids import long_id
from eventpregel.core.packing import slot
from eventpregel.core.projection import IMPORTED
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.integrations.langgraph_import.steps import SavedTask
from eventpregel.log.writer import LogWriter

Place = tuple[str, int, str, str]


def write_questions(
    writer: LogWriter, codec: Codec, place: Place, work: SavedTask, *, is_finished: bool
) -> None:
    scope = IMPORTED if work.id == place[2] else HANDLER
    alone = len(work.questions) <= 1

    def ask(question_id: str, value: Tree, fingerprint: str) -> None:
        packed, lane = writer.pack(value, slot("question", place[3]))
        about = question_id, packed, fingerprint, scope
        writer.append(InterruptRaised(*place, *about, alone=alone, lane=lane))

    def answer(question_id: str, value: Any) -> None:
        packed, lane = writer.pack(codec.encode(value), slot("answer", place[3]))
        writer.append(InterruptAnswered(*place, question_id, packed, lane=lane))

    last_is_known = is_finished and work.is_answered and len(work.questions) == 1
    for number, given in enumerate(work.answers[: -1 if last_is_known else None]):
        ask(question_id := long_id(f"{work.id}/{number}"), None, "")
        answer(question_id, given)
    for question in work.questions:
        tree = codec.encode(question.value)
        ask(question.id, tree, digest(tree))
        if last_is_known:
            answer(question.id, work.answers[-1])
