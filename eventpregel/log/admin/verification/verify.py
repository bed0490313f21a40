"""Checking a log against its hash chains, its snapshots, and perhaps a seal and its archives."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeAlias

from eventpregel.core.errors import CorruptLogError, LogError, UnknownThreadError
from eventpregel.log import files, sql
from eventpregel.log.admin.deletions import Deletion, Deletions
from eventpregel.log.admin.exports.jsonlines import File
from eventpregel.log.admin.retention.archive import Archive, Folders, named_archives
from eventpregel.log.admin.verification.chains import LOST_SOURCE, walk
from eventpregel.log.admin.verification.report import Problem, Verification
from eventpregel.log.admin.verification.seal import Seal, read_seal, signature_fault
from eventpregel.log.chain import EventRef
from eventpregel.log.database import DELETIONS, Database, Progress
from eventpregel.log.encryption.keyring import OWN
from eventpregel.log.records import source_of

SnapshotCheck: TypeAlias = Callable[[str], Iterable[tuple[int, str]]]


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
            what = "and the store cannot be read: the log's own key is missing or damaged"
            audit.problems.append(Problem(DELETIONS, 0, what))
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
        sound, problem = walk(self._database, thread, stop, rests_on, self._progress)
        if problem:  # A thread that is deleted while it is read looks damaged, but only once.
            sound, problem = walk(self._database, thread, stop, rests_on, None)
        self.events += sound
        self.threads += bool(sound or problem) and thread != DELETIONS
        if problem:
            self._broken.add(thread)
            (self.consequences if problem.what == LOST_SOURCE else self.problems).append(problem)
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
            if is_whole and all(sql.has_event(database.query, each.last) for each in erased):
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


def _parent(database: Database, thread: str) -> str:
    """The thread that this one was forked from, or else itself."""
    with suppress(CorruptLogError):
        for row in database.read(thread, 0, 0, kind="branched"):
            return source_of(row).thread
    return thread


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
