"""What a verification found, and how that is said."""

import attrs

from eventpregel.core.values.plain import counted, printable


@attrs.frozen
class Problem:
    """What is wrong with the event at `offset` of `thread`; or, with neither, with a signature."""

    thread: str | None
    offset: int | None
    what: str

    def __str__(self) -> str:
        if self.thread is None:
            return f"{self.what}."
        return f"The event at offset {self.offset} of thread {self.thread!r} {self.what}."


@attrs.frozen
class Verification:
    """What `verify` found. True if there are no problems."""

    problems: list[Problem]
    threads: int
    events: int
    """How many events were found sound."""
    sealed: int | None = None
    """How many threads were compared with a seal, if one was given."""
    deleted: list[str] = attrs.Factory(list)
    """The sealed threads that were since erased by `delete_thread`."""
    restored: list[str] = attrs.Factory(list)
    """Those of `deleted` that were imported again, with every event that they had."""
    past_seal: int | None = None
    """How many events the seal does not cover, if one was given."""
    archived: list[str] = attrs.Factory(list)
    """The archived threads that were checked in an archive."""
    unchecked: list[str] = attrs.Factory(list)
    """The archived threads that were not, since no archive was given."""
    signer: str | None = None
    """The name of the key whose signature was found good, if a key was given."""
    signed_at: str | None = None
    """When the signer says that it signed."""
    proved: str | None = None
    """The thread that a proof was found to hold."""

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "OK" if self.ok else f"FAILED with {counted(len(self.problems), 'problem')}"
        summary = f"{verdict}: {counted(self.events, 'sound event')}"
        summary += f" in {counted(self.threads, 'thread')}"
        if self.archived:
            summary += f" ({len(self.archived):,} archived)"
        if self.sealed is not None:
            summary += f", {self.sealed:,} compared with the seal"
            summary += f"; {counted(self.past_seal or 0, 'event')} past the seal"
        lines = [summary + ".", *map(str, self.problems)]
        if self.signer:
            lines.append(f"Signed by {self.signer}, as of {self.signed_at}.")
        if self.proved:
            lines.append(f"This is all of thread {self.proved!r} as it was then, unchanged.")
        if self.unchecked:
            threads = counted(len(self.unchecked), "archived thread")
            lines.append(f"Not checked, since no archive was given: {threads}.")
        for name in self.deleted:
            back = ", and imported again" if name in self.restored else ""
            lines.append(f"Thread {name!r} was deleted on record since the seal{back}.")
        return "\n".join(map(printable, lines))
