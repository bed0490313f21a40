"""What a check or a migration found, grouped by cause."""

import json
import weakref
from collections import Counter
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import Final

import attrs

from eventpregel.core.values.plain import counted, printable
from eventpregel.runtime.execution.changes import Problem, ProblemKind

_IN_MEMORY: Final = 64 * 1024


class Threads:
    """The names of some threads: iterate over it, or take its `len`. Many are kept on disk."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._count = 0
        weakref.finalize(self, self._file.close)

    def add(self, thread: str) -> None:
        self._file.seek(0, 2)
        self._file.write(json.dumps(thread).encode() + b"\n")
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        position = 0
        for _ in range(self._count):
            self._file.seek(position)  # Another iterator may have moved it.
            line = self._file.readline()
            position += len(line)
            yield json.loads(line)

    def __repr__(self) -> str:
        return f"<{counted(self._count, 'thread')}>"


@attrs.frozen
class Cause:
    """One reason why threads could not go on. `example` is what the first of them showed."""

    kind: ProblemKind
    summary: str
    cure: str
    example: str
    threads: Threads = attrs.Factory(Threads)


@attrs.define
class MigrationReport:
    """What `check` or `migrate` found. `str()` gives the report that the commands print."""

    action: str
    """`check`, `migrate` or `dry run`."""
    threads: int = 0
    """How many threads of this graph were looked at. A check passes over finished ones."""
    unfinished: int = 0
    skipped: Counter[str] = attrs.Factory(Counter)
    """How many others there are: `experiments`, and for each other graph `of the graph 'name'`."""
    blocked: int = 0
    """How many could not go on, or could not be migrated. Nothing was written to them."""
    migrated: Threads = attrs.Factory(Threads)
    """Those that were migrated, or in a dry run would be."""
    earlier: int = 0
    """How many had had a migration of this name already."""
    new: int = 0
    """How many kept their values, because the new code began them."""
    changes: Counter[str] = attrs.Factory(Counter)
    """For each change, such as `node review → approve`, in how many threads it was made."""
    _causes: dict[str, Cause] = attrs.field(factory=dict, init=False, repr=False)

    @property
    def ok(self) -> bool:
        return not self.blocked

    @property
    def causes(self) -> list[Cause]:
        """The commonest first."""
        return sorted(self._causes.values(), key=lambda cause: -len(cause.threads))

    def note(self, thread: str, problems: list[Problem]) -> None:
        for summary, problem in {each.summary: each for each in problems}.items():
            if summary not in self._causes:
                self._causes[summary] = Cause(*problem)
            self._causes[summary].threads.add(thread)

    def lines(self) -> Iterator[str]:
        for cause in self.causes:
            count = len(cause.threads)
            yield f"{'Each of ' if count > 1 else ''}{counted(count, 'thread')} {cause.summary}."
            for line in *cause.example.splitlines(), cause.cure:
                yield f"  {line}"
            yield from (f"    {thread}" for thread in cause.threads)
            yield ""
        for change, count in self.changes.items():
            yield f"{change}: {counted(count, 'thread')}"

    @property
    def verdict(self) -> str:
        skipped = ", ".join(f"{count:,} {which}" for which, count in self.skipped.items())
        others = skipped and f" Skipped {skipped}."
        if self.action == "check":
            outcome = f"{self.blocked:,} did not pass" if self.blocked else "none is held up"
            return f"Checked {counted(self.unfinished, 'unfinished thread')}: {outcome}.{others}"
        verb = "Migrated" if self.action == "migrate" else "Would migrate"
        rest = {
            "had it already": self.earlier,
            "began under the new code": self.new,
            "cannot be, for the reasons above": self.blocked,
        }
        left = "".join(f" {count:,} {words}." for words, count in rest.items() if count)
        return f"{verb} {len(self.migrated):,} of {counted(self.threads, 'thread')}.{left}{others}"

    def __str__(self) -> str:
        return "\n".join(map(printable, [*self.lines(), self.verdict]))
