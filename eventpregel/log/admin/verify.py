"""Checking a log against its hash chains, its snapshots, and perhaps a seal and its archives."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeAlias

import attrs

from eventpregel.core.errors import CorruptLogError, LogError, UnknownThreadError
from eventpregel.log import files, sql
from eventpregel.log.admin.archive import Archive, Folders, named_archives
from eventpregel.log.admin.deletions import Deletion, Deletions
from eventpregel.log.admin.jsonlines import File
from eventpregel.log.admin.seal import Seal, read_seal, signature_fault
from eventpregel.log.chain import GENESIS, EventRef, link
from eventpregel.log.database import DELETIONS, Database, Progress, Row
from eventpregel.log.encryption.keyring import OWN, Keyring
from eventpregel.log.plain import counted, printable
from eventpregel.log.records import NOT_AUTHENTIC, is_encrypted, plain_payload, source_of

SnapshotCheck: TypeAlias = Callable[[str], Iterable[tuple[int, str]]]

_NEARBY = 1000
"""How far ahead to look for an event that is not in its place."""

_LOST_SOURCE = "branches from an event that is missing or has changed"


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


def verify(
    database: Database,
    thread: str | None = None,
    *,
    seal: File | None = None,
    signer: files.Path | None = None,
    archive: Folders = (),
    check_snapshots: SnapshotCheck | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check every thread, or one and as much of its ancestors as it rests on."""
    if signer is not None and seal is None:
        raise LogError("A signer's key checks a seal, and none was given.")
    archives = named_archives(archive)
    sealed = None if seal is None else read_seal(database, seal)
    checkpoint = sealed.checkpoint if sealed and signer is not None else None
    if (
        sealed
        and signer is not None
        and (fault := signature_fault(sealed.name, checkpoint, signer))
    ):
        return Verification([Problem(None, None, fault)], 0, 0)
    audit = _Audit(database, check_snapshots, progress)
    if thread is None:
        for name in sql.all_threads(database):
            audit.check(name)
        if database.keys and not database.keys.is_whole(OWN):
            audit.problems.append(
                Problem(
                    DELETIONS,
                    0,
                    "and the store cannot be read: the log's own key is missing or damaged",
                )
            )
    else:
        audit.check_with_ancestors(thread)
    audit.check_archived(archives, thread, sealed)
    compared = audit.compare(sealed, thread) if sealed else None
    if thread is not None and (audit.deleted or audit.archived or audit.unchecked):
        audit.check(DELETIONS)
    elif thread is not None and not (compared or audit.threads or database.head(thread)):
        raise sql.unknown_thread(database, thread)
    threads = sql.all_threads(database) if thread is None else [thread]
    return Verification(
        audit.problems + audit.consequences,
        audit.threads,
        audit.events,
        compared,
        audit.deleted,
        audit.restored,
        audit.past_seal(threads) if sealed else None,
        audit.archived,
        audit.unchecked,
        *((checkpoint.signer, checkpoint.at) if checkpoint else ()),
    )


class _Audit:
    def __init__(
        self, database: Database, check_snapshots: SnapshotCheck | None, progress: Progress | None
    ) -> None:
        self._database, self._check_snapshots, self._progress = database, check_snapshots, progress
        self.problems: list[Problem] = []
        self.consequences: list[Problem] = []  # Listed last, as they follow from damage elsewhere.
        self.deleted: list[str] = []
        self.restored: list[str] = []
        self.archived: list[str] = []
        self.unchecked: list[str] = []
        self.threads = self.events = 0
        self._broken: set[str] = set()
        self._covered: dict[str, int] = {}  # By thread: how many of its events match the seal.
        self._archived_past_seal = 0
        self._record = Deletions(database)

    def check(
        self, thread: str, stop: int | None = None, rests_on: dict[str, int] | None = None
    ) -> None:
        sound, problem = self._walk(thread, stop, rests_on, self._progress)
        if problem:  # A thread that is deleted while it is read looks damaged, but only once.
            sound, problem = self._walk(thread, stop, rests_on, None)
        self.events += sound
        self.threads += bool(sound or problem) and thread != DELETIONS
        if problem:
            self._broken.add(thread)
            (self.consequences if problem.what == _LOST_SOURCE else self.problems).append(problem)
        elif self._check_snapshots and sound and stop is None and thread != DELETIONS:
            try:
                self.problems += [Problem(thread, *f) for f in self._check_snapshots(thread)]
            except (CorruptLogError, UnknownThreadError) as error:
                if self._database.head(thread):
                    what = f"starts a thread whose snapshots could not be checked ({error})"
                    self.consequences.append(Problem(thread, 0, what))

    def check_with_ancestors(self, thread: str) -> None:
        rests_on: dict[str, int] = {}
        self.check(thread, None, rests_on)
        seen = {thread}
        while (parent := _parent(self._database, thread)) in rests_on and parent not in seen:
            thread = parent
            seen.add(thread)
            self.check(thread, rests_on[thread], rests_on)

    def _walk(
        self,
        thread: str,
        stop: int | None,
        rests_on: dict[str, int] | None,
        progress: Progress | None,
    ) -> tuple[int, Problem | None]:
        """How many of the thread's events are sound, and what is wrong with the next."""
        database, previous, offset, problem = self._database, GENESIS, 0, None
        try:
            for row in database.read(thread, 0, stop):
                if row.offset != offset or not _fits(row, previous, offset):
                    problem = _diagnose(database, row, previous, offset)
                    break
                if database.keys and (fault := _key_fault(database.keys, row, previous)):
                    problem = Problem(thread, offset, fault)
                    break
                if row.kind == "branched" and not _is_linked(database, row, rests_on):
                    problem = Problem(thread, offset, _LOST_SOURCE)
                    break
                previous, offset = row.hash, offset + 1
                if progress:
                    progress(1)
            else:
                problem = _stray(database, thread, offset) if stop is None else None
        except CorruptLogError:
            problem = Problem(
                thread, offset, "or one soon after it is in a damaged part of the file"
            )
        return offset, problem

    def check_archived(self, archives: list[Archive], only: str | None, seal: Seal | None) -> None:
        """Hold each archived thread to its record, and to the seal, wherever it is now."""
        database = self._database
        if only is not None and database.head(only):
            return
        sealed = {head.thread: head for head in seal.heads} if seal else {}
        try:
            moves = self._record.archivings()
        except CorruptLogError:  # The record's own check reports it.
            return
        for last in (moved.last for moved in moves if only in (None, moved.name)):
            name = last.thread
            if database.head(name):
                # Encrypting a log changes its hashes, but there nobody can forge a thread anyway.
                is_same = database.keys or sql.has_event(database.query, last)
                if not is_same and name not in self._broken:
                    self.problems.append(Problem(name, last.offset, "is not the one archived"))
            elif not archives:
                self.unchecked.append(name)
            elif problem := self._check_file(archives, last, sealed.get(name)):
                self.problems.append(problem)

    def _check_file(
        self, archives: list[Archive], last: EventRef, sealed: EventRef | None
    ) -> Problem | None:
        name = last.thread
        problem = Problem(name, 0, "is missing with its whole thread, which no archive has")
        self.threads += 1
        for archive in (each for each in archives if each.has(name)):
            try:
                contents = archive.inspect(self._database, name)
            except LogError as error:
                problem = Problem(name, 0, f"starts a thread whose file is damaged ({error})")
                continue
            if contents.head != last:
                problem = Problem(name, last.offset, f"is not the last in {contents.name}")
            elif sealed and sealed not in contents.events:
                return Problem(name, sealed.offset, f"differs from the seal in {contents.name}")
            else:
                self.archived.append(name)
                self.events += last.offset + 1
                self._archived_past_seal += last.offset - (sealed.offset if sealed else -1)
                return None
        return problem

    def compare(self, seal: Seal, only: str | None) -> int:
        """Hold the log to a seal, and return how many of its threads that concerned."""
        database, count = self._database, 0
        deletions = Deletions(database)
        for head in seal.heads:
            if head.thread == DELETIONS:
                deletions = Deletions(database, head.offset + 1)
            if only in (None, head.thread):
                count += head.thread != DELETIONS
                problem = self._compare_head(head, deletions)
                if problem and head.thread not in self._broken:
                    self.problems.append(problem)
        if only is not None and not count:
            self.problems.append(Problem(only, 0, "starts a thread that is not in the seal"))
        return count

    def _compare_head(self, sealed: EventRef, deletions: Deletions) -> Problem | None:
        """A sealed thread must be whole, or deleted on record, or back with all that it had."""
        database, thread = self._database, sealed.thread
        is_whole = sql.has_event(database.query, sealed)
        if is_whole:
            self._covered[thread] = sealed.offset + 1
        erased = deletions.of(thread)
        if erased and database.head(thread):
            self.deleted.append(thread)
            if is_whole and all(_is_undone(database, each) for each in erased):
                self.restored.append(thread)
                return None
            what = f"starts a thread that replaced the sealed one, which was deleted {erased[0]}"
            return Problem(thread, 0, what)
        if any(_accounts_for(each, sealed) for each in erased):
            self.deleted.append(thread)
            return None
        moved = None if is_whole or database.head(thread) else self._record.archiving(thread)
        if is_whole or (moved and _accounts_for(moved, sealed)):
            return None
        return _against_seal(database, sealed)

    def past_seal(self, threads: Iterable[str]) -> int:
        """How many events of these threads the seal that was compared does not cover."""
        heads = filter(None, map(self._database.head, threads))
        return self._archived_past_seal + sum(
            max(head.offset + 1 - self._covered.get(head.thread, 0), 0)
            for head in heads
            if type(head.offset) is int
        )


def _accounts_for(deletion: Deletion, sealed: EventRef) -> bool:
    """Whether the thread was erased at its sealed head, or after growing beyond it."""
    return deletion.last_offset > sealed.offset or deletion.last_hash == sealed.hash


def _is_undone(database: Database, deletion: Deletion) -> bool:
    """Whether the log again has every event that this deletion erased."""
    return sql.hash_at(database.query, deletion.name, deletion.last_offset) == deletion.last_hash


def _fits(row: Row, previous: str, offset: int) -> bool:
    """Whether the row was written at this offset, after the event hashed `previous`."""
    payload = row.payload.encode() if type(row.payload) is str else b""
    return link(previous, row.thread, offset, row.kind, row.at, payload) == row.hash


def _key_fault(keys: Keyring, row: Row, previous: str) -> str | None:
    """Its thread's data key must be whole and, if it can be unwrapped, have encrypted the row."""
    if row.offset == 0 and not keys.is_whole(row.thread):
        return "starts a thread whose data key is missing or damaged"
    try:
        if keys.services:
            plain_payload(row, previous, row.offset, keys)
    except CorruptLogError:
        return NOT_AUTHENTIC
    return None if is_encrypted(row) else "is not encrypted"


def _is_linked(database: Database, row: Row, rests_on: dict[str, int] | None) -> bool:
    try:
        source = source_of(row)
    except CorruptLogError:
        return False
    if rests_on is not None:
        rests_on[source.thread] = max(source.offset, rests_on.get(source.thread, 0))
    return sql.has_event(database.query, source)


def _parent(database: Database, thread: str) -> str:
    """The thread that this one was forked from, or else itself."""
    with suppress(CorruptLogError):
        for row in database.read(thread, 0, 0, kind="branched"):
            return source_of(row).thread
    return thread


def _diagnose(database: Database, row: Row, previous: str, offset: int) -> Problem:
    """Name the fault, given the first row that is not the one expected at `offset`."""
    thread = row.thread
    if row.offset < offset:
        return Problem(thread, offset, "has an inserted event before it")
    here = database.read(thread, offset, offset + _NEARBY)
    moved = next((found.offset for found in here if _fits(found, previous, offset)), None)
    if moved is not None:
        if row.offset == offset and not _belongs_later(database, row, moved):
            return Problem(thread, offset, "was inserted")
        return Problem(thread, offset, f"is out of order: it is stored at offset {moved}")
    if row.offset > offset:
        return Problem(thread, offset, "is missing")
    if offset and _fits(
        row, sql.hash_at(database.query, thread, offset - 2) or GENESIS, offset - 1
    ):
        return Problem(thread, offset - 1, "was inserted")
    return Problem(thread, offset, "was changed: it does not match its hash")


def _belongs_later(database: Database, row: Row, moved: int) -> bool:
    """Whether the row is a real event, that was swapped with `moved`, pushed up or pulled down."""
    return any(
        _fits(row, before.hash, offset)
        for before in database.read(row.thread, row.offset, row.offset + _NEARBY)
        for offset in (before.offset, before.offset + 1, row.offset + 1, moved)
    )


def _stray(database: Database, thread: str, length: int) -> Problem | None:
    """A row that no read would reach: its offset is negative or, in SQLite, not a number."""
    outside = 'SELECT "offset" FROM events WHERE thread = ? AND "offset" {} ?'
    found = database.query(
        f"{outside.format('<')} UNION ALL {outside.format('>')} LIMIT 1",
        (thread, 0, thread, sql.LAST_OFFSET),
    )
    if not found:
        return None
    [(offset,)] = found
    return Problem(thread, offset if type(offset) is int else length, "was inserted or renumbered")


def _against_seal(database: Database, sealed: EventRef) -> Problem:
    head = database.head(sealed.thread)
    if head is None:
        what = "is missing with its whole thread, and no deletion on record accounts for that"
        return Problem(sealed.thread, 0, what)
    if head.offset < sealed.offset:
        what = f"is missing: the tail was cut, since the seal goes up to offset {sealed.offset}"
        return Problem(sealed.thread, head.offset + 1, what)
    what = "differs from the seal: the chain was rewritten, here or earlier"
    return Problem(sealed.thread, sealed.offset, what)
