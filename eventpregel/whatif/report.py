"""What a what-if found: for one thread, and in all."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Final, Literal, NamedTuple, TypeAlias, get_args

import attrs

from eventpregel.core.values.plain import counted, printable

Outcome: TypeAlias = Literal["same", "changed", "stopped", "failed"]

_MOST_KINDS: Final = 1000
"""Of the lines of a summary under one key. Further ones are counted together."""
_MOST_SHOWN: Final = 5
_OTHERS: Final = "others"


@attrs.define
class Calls:
    """How many calls were served from a log, made, or faked, and the tokens of the first two.

    The clock, chance, the cache and the store cost nothing, and are not counted.
    """

    reused: int = 0
    reused_tokens: int = 0
    live: int = 0
    live_tokens: int = 0
    faked: int = 0

    def add(self, other: "Calls") -> None:
        for name, number in attrs.asdict(other).items():
            setattr(self, name, getattr(self, name) + number)

    def __str__(self) -> str:
        return (
            f"Calls: {self.reused:,} reused, {self.live:,} live, {self.faked:,} faked."
            f" Tokens: {self.reused_tokens:,} reused, {self.live_tokens:,} spent."
        )


@attrs.frozen
class Difference:
    """One thing that differs, with `old` and `new` as plain JSON values, None if it is absent.

    `key` is a key of the state, "(ending)", "(questions)" or "(calls)". `summary` is such as
    "pay → review".
    """

    key: str
    old: Any
    new: Any
    summary: str


@attrs.frozen
class Flip:
    """The first event at which a thread's outcome went another way.

    `thread` and `offset` are in the recording, which for a fork may be in an ancestor.
    `branch_offset` is its counterpart in the branch.
    """

    thread: str
    offset: int
    branch_offset: int
    node: str | None


@attrs.frozen
class ThreadOutcome:
    """What the new code makes of one thread.

    `reason` says why it stopped or failed, or else what the new code first did differently.
    `branch` names its branch, if that was kept.
    """

    thread: str
    outcome: Outcome
    reason: str = ""
    changes: list[Difference] = attrs.Factory(list)
    flip: Flip | None = None
    branch: str | None = None
    calls: Calls = attrs.Factory(Calls)
    skipped_edits: int = 0
    """Recorded edits that were made at a pause which the new code does not come to."""
    cause: str = attrs.field(default="", repr=False)
    """The reason, without what is particular to this thread."""

    @property
    def summary(self) -> str:
        """Its changes in one line."""
        return "; ".join(f"{each.key}: {each.summary}" for each in self.changes)

    @property
    def detail(self) -> str:
        """Why it stopped or failed, or else its changes."""
        text = self.reason if self.outcome in ("stopped", "failed") else self.summary
        skipped = f" ({counted(self.skipped_edits, 'edit')} skipped)" if self.skipped_edits else ""
        return text + skipped

    def __str__(self) -> str:
        return printable(f"{self.thread} {self.outcome}: {self.detail}".removesuffix(": "))


class SummaryLine(NamedTuple):
    """`threads` of them differ under `key` as `text` says, or stopped or failed for that cause."""

    key: str
    text: str
    threads: int

    def __str__(self) -> str:
        return printable(f"{self.key}: {self.text}, {self.threads:,}")


@attrs.define
class WhatIfReport:
    """The totals of a what-if. `threads` is empty if each outcome was handed to a function."""

    threads: list[ThreadOutcome] = attrs.field(factory=list, repr=False)
    outcomes: dict[Outcome, int] = attrs.Factory(lambda: dict.fromkeys(get_args(Outcome), 0))
    calls: Calls = attrs.Factory(Calls)
    _kinds: dict[str, Counter[str]] = attrs.field(factory=dict, init=False, repr=False)
    _causes: dict[str, Counter[str]] = attrs.field(factory=dict, init=False, repr=False)

    def count(self, found: ThreadOutcome) -> None:
        self.outcomes[found.outcome] += 1
        self.calls.add(found.calls)
        for change in found.changes:
            _tally(self._kinds, change.key, change.summary)
        if found.outcome in ("stopped", "failed"):
            _tally(self._causes, found.outcome, found.cause)

    @property
    def summary(self) -> list[SummaryLine]:
        """The commonest changes under each key, and then the commonest causes of stopping."""
        return [line for each in (self._kinds, self._causes) for line in _lines(each)]

    @property
    def verdict(self) -> str:
        """The outcomes in one line."""
        counts = ", ".join(f"{number:,} {outcome}" for outcome, number in self.outcomes.items())
        return f"{counted(sum(self.outcomes.values()), 'thread')}: {counts}."

    def __str__(self) -> str:
        return "\n".join([self.verdict, *(f"  {line}" for line in self.summary), str(self.calls)])


def _tally(groups: dict[str, Counter[str]], key: str, text: str) -> None:
    counts = groups.setdefault(key, Counter())
    counts[text if text in counts or len(counts) < _MOST_KINDS else _OTHERS] += 1


def _lines(groups: dict[str, Counter[str]]) -> Iterator[SummaryLine]:
    for key, counts in groups.items():
        named = [each for each in counts.most_common() if each[0] != _OTHERS][:_MOST_SHOWN]
        yield from (SummaryLine(key, *each) for each in named)
        if rest := counts.total() - sum(number for _, number in named):
            yield SummaryLine(key, _OTHERS, rest)
