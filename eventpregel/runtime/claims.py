"""Matching what one attempt of a task does against what its earlier attempts did.

A task may run many times. Its record in the projection holds the effects, questions and subgraph
calls so far, and each attempt *claims* them as its code meets them again.
"""

from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from eventpregel.core.digest import digest
from eventpregel.core.errors import StoredTypeError, UnstorableValueError
from eventpregel.core.projection import Task
from eventpregel.core.trees import Tree

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run

NAMES: Final = "names"
"""No scope of code: what is counted in it lasts from one attempt to the next."""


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

    def digest_today(self, logged: Tree) -> str:
        """The digest that a logged value would get now that its classes may have moved or grown."""
        if self.writer.durable:
            with suppress(StoredTypeError, UnstorableValueError):
                logged = self.codec.encode(self.codec.decode(logged))
        return digest(logged)

    def enter(self, scope: str) -> None:
        """A scope's code starts from the top."""
        self._counts.pop(scope, None)
        self._claimed.pop(scope, None)

    def _claims(self, scope: str) -> set[str]:
        return self._claimed.setdefault(scope, set())
