"""No false alarms: concurrent calls may come in another order than before.

A new call that overtakes a logged one finds that record unclaimed, takes it for a rival, and pauses
the attempt. If other code of the attempt then accounts for the record, the doubt is *dispelled*.
Nobody is asked: the node runs again, knowing which records have calls of their own.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Self

from eventpregel.core.calls.scopes import is_inside
from eventpregel.core.projection import Task


class Doubts:
    """Those of one attempt. `is_current` is as in `CallMatcher`."""

    def __init__(self, task: Task, is_current: Callable[[str, str], bool]) -> None:
        self._task, self._is_current = task, is_current
        self._doubted: set[tuple[str, str]] = set()  # each rival, with the scope of the new call
        self._put_off: set[str] = set()
        self._expected: set[str] = set()  # the attempts just before this one came to their calls

    def follow(self, earlier: Self, claimed: Iterable[str], unsure: Collection[str]) -> None:
        """The node runs again after `earlier`. What that `claimed` is expected, unless `unsure`."""
        met = (other for other, _ in earlier._doubted if earlier._has_own_call(other))
        self._expected = earlier._expected.union(met, claimed).difference(unsure)
        self._put_off = earlier._put_off.difference(unsure)

    def add(self, other: str, scope: str) -> None:
        """A call in `scope` has paused the attempt over this record."""
        if not self.is_accounted_for(other, scope):  # Else running again would change nothing.
            self._doubted.add((other, scope))

    def put_off(self, call: str) -> None:
        """The call has come, but a pause has kept it from going on."""
        self._put_off.add(call)

    def is_accounted_for(self, other: str, scope: str) -> bool:
        """Whether a record has a call of its own, and so is no rival to a new call in `scope`.

        A call that was put off accounts for the records inside it too, except to its own code.
        """
        if self._has_own_call(other):
            return True
        beside = {call for call in self._put_off if not is_inside(self._task, scope, [call])}
        return other in beside or is_inside(self._task, self._task.record_of(other).scope, beside)

    def _has_own_call(self, other: str) -> bool:
        return other in self._expected or self._is_current(other, self._task.record_of(other).scope)

    @property
    def any_dispelled(self) -> bool:
        return any(self.is_accounted_for(*doubt) for doubt in self._doubted)

    @property
    def all_dispelled(self) -> bool:
        return all(self.is_accounted_for(*doubt) for doubt in self._doubted)
