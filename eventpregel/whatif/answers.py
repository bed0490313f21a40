"""Which recorded answers belong to the questions that a branch has open (I11).

An answer goes to the same question from the same node. Where several Sends or tools ask the very
same thing, it goes only to the one that asked it then.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from eventpregel.core.projection import Question
from eventpregel.whatif.script import Move
from eventpregel.whatif.trace import Asked, Standing

Open = Sequence[tuple[Asked, Question]]


def recorded_as(questions: Open, moves: Iterable[Move], ending: Standing) -> dict[str, Asked]:
    """By id, what each open question was in the recording: answered by a move, or left open."""
    if not questions:
        return {}
    left = Counter(asked for move in moves for asked, _ in move.answers)
    left.update(asked for asked, _ in ending.questions)
    found: dict[str, Asked] = {}
    others: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for asked, question in questions:
        if left[asked]:
            left[asked] -= 1
            found[question.id] = asked
        else:
            others[asked[:2]].append(question.id)
    # A Send whose argument has changed still gets its answer, if no other could be meant.
    unclaimed = left.keys() - found.values()
    for what, ids in others.items():
        candidates = [asked for asked in unclaimed if asked[:2] == what]
        if len(ids) == len(candidates) == 1:
            found[ids[0]] = candidates[0]
    return found
