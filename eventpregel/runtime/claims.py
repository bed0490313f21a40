"""Matching what one attempt of a task does against what its earlier attempts did.

A task may run many times. Its record in the projection holds the effects, questions and subgraph
calls so far, and each attempt *claims* them as its code meets them again.
"""

from collections import Counter
from itertools import count
from typing import TYPE_CHECKING

from eventpregel.core.deltas import same
from eventpregel.core.digest import digest
from eventpregel.core.packing import pack
from eventpregel.core.projection import IMPORTED, Task
from eventpregel.core.trees import Tree

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run


class Claims:
    def __init__(self, run: "Run", task: Task, attempt: int) -> None:
        self.run, self.task, self.attempt = run, task, attempt
        self.codec = run.codec
        self.writer = run.writer
        self.place = (run.ns, run.frame.step + 1, task.id, task.node)
        self._claimed: dict[str, set[str]] = {}
        self._counts: dict[str, Counter[str]] = {}

    def count(self, scope: str, what: str) -> int:
        """How many times `what` has come up in `scope` before."""
        with self.writer.lock:
            counts = self._counts.setdefault(scope, Counter())
            counts[what] += 1
            return counts[what] - 1

    def enter(self, scope: str) -> None:
        """A scope's code starts from the top."""
        self._counts.pop(scope, None)
        self._claimed.pop(scope, None)

    def _claims(self, scope: str) -> set[str]:
        return self._claimed.setdefault(scope, set())

    def pack(self, tree: Tree, name: str) -> Tree:
        return pack(tree, self.writer.thread.recent, name) if self.writer.durable else tree

    def claim_child(self, scope: str, name: str, given: Tree, *, in_order: bool = True) -> str:
        """The id of this call of a subgraph: that of an earlier attempt's, if there was one.

        An edit may have changed the input, so a call that comes `in_order` takes the next record
        whatever its input. One that may have overtaken another must not take that one's.
        """
        with self.writer.lock:
            children, taken = self.task.children, set().union(*self._claimed.values())
            free = [
                call for call in children if call not in taken and self._fits(call, scope, name)
            ]
            call = next((call for call in free if same(children[call].input, given)), None)
            if call is None and free:
                wanted = digest(given)
                call = next((c for c in free if digest(children[c].input) == wanted), None)
            if call is None and free and self._has_new_answers():
                free = [c for c in free if self._paused(c)]  # The rest worked on the old ones.
            if call is None and free and (in_order or (len(free) == 1 and self._paused(free[0]))):
                call = free[0]
            if call is None:
                call = next(n for n in map(str, count()) if n not in children and n not in taken)
            self._claims(scope).add(call)
            return call

    def _has_new_answers(self) -> bool:
        """Whether a retry has thrown away a result from which an input may have been made."""
        return any(
            record.fresh_on_retry and (record.starts > 1 or record.status == "forgotten")
            for record in self.task.effects.values()
        )

    def _fits(self, call: str, scope: str, name: str) -> bool:
        child = self.task.children[call]
        outline = self.writer.thread.graphs[child.graph].outline
        if IMPORTED in outline:  # An import knows neither its name nor which tool called it.
            return child.scope == scope or len(self.task.children) == 1
        return child.scope == scope and outline["name"] == name

    def _paused(self, call: str) -> bool:
        frame = self.writer.thread.frames.get(self.task.children[call].ns)
        return frame is not None and frame.status == "paused"
