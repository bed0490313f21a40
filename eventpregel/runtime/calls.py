"""A call of an effect, and the two ways in which it can open."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import attrs

from eventpregel.core.events import Outcome
from eventpregel.core.projection import Task
from eventpregel.core.trees import Tree
from eventpregel.log.ledger import Ledger, Segment


@attrs.frozen
class EffectCall:
    """One call of an effect, as the log knows it."""

    name: str
    scope: str
    args: Tree
    digest: str
    key: str | None = None
    fresh_on_retry: bool = False
    at_most_once: bool = False
    id: str = ""
    incidental: Collection[str] = ()  # arguments that a replay does not compare
    after: str = ""  # the calls on which its outcome depends, as a read's does on a write
    may_swap: bool = False  # with those calls, since it runs beside them


class Served(NamedTuple):
    """An outcome that needs no call."""

    outcome: Outcome
    value: Tree


class Live(NamedTuple):
    """A call that is logged as started, and is now to be made."""

    call: EffectCall
    idempotency_key: str
    began: float


class Tap(Protocol):
    """Sits between a run and the outside world."""

    def prepare(self, ledger: Ledger, lineage: list[Segment]) -> None:
        """The run has opened, on the branch that is first in `lineage`."""

    def serve(self, call: EffectCall, task: Task) -> Served | None:
        """An outcome to use in place of making the call, if there is one."""

    def admit(self, call: EffectCall) -> None:
        """The call is about to be made. Raise to prevent that."""
