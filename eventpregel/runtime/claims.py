"""Matching what one attempt of a task does against what its earlier attempts did.

A task may run many times. Its record in the projection holds the effects, questions and subgraph
calls so far, and each attempt *claims* them as its code meets them again.
"""

from collections import Counter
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

    def claim_child(self, scope: str, name: str, given: Tree) -> str:
        """The id of this call of a subgraph: that of an earlier attempt's, if there was one."""
        with self.writer.lock:
            claims, graphs = self._claims(scope), self.writer.thread.graphs
            free = [
                (call, child)
                for call, child in self.task.children.items()
                if child.scope == scope
                and call not in claims
                and ((was := graphs[child.graph].outline)["name"] == name or IMPORTED in was)
            ]
            # Concurrent calls may come in any order, and an edit may have changed the input.
            call = next((call for call, child in free if same(child.input, given)), None)
            if call is None and len(free) > 1:
                wanted = digest(given)
                call = next((call for call, child in free if digest(child.input) == wanted), None)
            if call is None:
                call = free[0][0] if free else str(len(self.task.children))
            claims.add(call)
            return call
