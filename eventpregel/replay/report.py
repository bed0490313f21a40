"""What a replay found."""

from typing import Any, Literal, TypeAlias

import attrs

from eventpregel.core.values.plain import printable

What: TypeAlias = Literal["effect", "write", "route", "question", "reducer", "error", "graph"]


@attrs.frozen
class Divergence:
    """The first place where today's code does not do what the recording did.

    `expected` is from the recording and `actual` from today, both as plain JSON values.
    """

    thread: str
    offset: int
    ns: str
    step: int
    node: str | None
    what: What
    summary: str
    diff: str = ""
    expected: Any = None
    actual: Any = None

    def __str__(self) -> str:
        where = f"Thread {self.thread!r} diverges at offset {self.offset}, step {self.step}"
        where += f", node {self.node!r}" if self.node else ""
        where += f", in {self.ns!r}" if self.ns else ""
        legend = f"\n(- recorded, + now)\n{self.diff}" if self.diff else ""
        return f"{where}: {printable(self.summary)}.{legend}"


@attrs.frozen
class ReplayReport:
    """True if the replay passed. `tasks` counts the attempts run, `effects` the calls served."""

    thread: str
    divergence: Divergence | None
    tasks: int
    effects: int

    @property
    def ok(self) -> bool:
        """Whether today's code did all that the recording says."""
        return self.divergence is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.divergence is not None:
            return str(self.divergence)
        return f"Thread {self.thread!r} replays clean: {self.tasks} tasks, {self.effects} effects."
