"""What the log asks of a database. `sql` holds what SQLite and PostgreSQL do in the same way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Final, NamedTuple, Protocol, TypeAlias

from eventpregel.core.errors import LogError
from eventpregel.log.encryption.keyring import DataKey, Keyring

RESERVED: Final = "$"
"""Names that start so are kept for the log's own threads."""

DELETIONS: Final = "$deleted"
"""The reserved thread that holds the `thread_deleted` events."""

QUEUES: Final = "$runs/"
"""This, and then a thread's name, names the reserved thread that holds its accepted runs."""

WRITE: Final = "eventpregel.write"
"""The `sys.audit` event before a change that no run makes, by which an experiment refuses it."""

SNAPSHOTS_KEPT: Final = 3

FORMAT_VERSION: Final = 2
"""An earlier log is read as it is, and takes this version in the commit that next adds to it."""

Progress: TypeAlias = Callable[[int], object]
"""Called now and then during long work, with the number of events done since the last call."""


def name_fault(name: str) -> str | None:
    """Why a thread cannot have this name. It must suit every database, so that it can be moved."""
    if not name:
        cure = "It is empty."
    elif name.startswith(RESERVED):
        cure = f"Names that start with {RESERVED} are reserved. Choose another."
    elif "\0" in name or name.encode(errors="ignore").decode() != name:
        cure = "It holds a NUL or a lone surrogate. Remove that."
    else:
        return None
    return f"The thread name {name!r} cannot be used. {cure}"


class UnreachableError(LogError):
    """The database's server did not answer within the timeout."""


class Row(NamedTuple):
    """An event as it is stored. `payload` is JSON text, which only `records` looks into."""

    thread: str
    offset: int
    kind: str
    at: str
    payload: str
    hash: str


class Snapshot(NamedTuple):
    """A projection as of the event at `offset`, whose hash is `hash`."""

    thread: str
    offset: int
    hash: str
    body: str
    checksum: str


class Lease(Protocol):
    """The right to append to one thread. It dies with its process."""

    is_hurried: bool
    """Set once its run has been interrupted. See `patience`."""

    def release(self) -> None:
        """Give the thread up. Harmless when called twice."""


class Batch(NamedTuple):
    """Consecutive events of one thread, and perhaps a snapshot as of one of them."""

    lease: Lease
    rows: Sequence[Row]
    snapshot: Snapshot | None = None
    key: DataKey | None = None
    """In an encrypted log, the new key of the thread that these events start."""


class ExecuteSql(Protocol):
    """Runs one statement, written with `?` for each parameter, and returns its rows."""

    def __call__(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]: ...


OnCreation: TypeAlias = Callable[[ExecuteSql], None] | None
"""What to do in the transaction that creates a log, if this opener is the one to create it."""


class Database(Protocol):
    """Safe to share between threads, and to inherit across `fork`. Raises only `LogError`."""

    name: str
    """Where the log is, fit for a message: it holds no password."""

    files: Sequence[str]
    """The real paths that belong to the log, whether or not they exist just now."""

    is_remote: bool
    """Whether even releasing a lease waits for a server."""

    keys: Keyring | None
    """The data keys, if the log is encrypted. Rows pass through here as they are stored."""

    def lock(self, thread: str) -> Lease:
        """Take the thread at once, or raise `ThreadBusyError`."""

    def is_locked(self, thread: str) -> bool:
        """Whether any process holds the thread. Never makes a `lock` fail."""

    def write(self, batches: Sequence[Batch]) -> None:
        """Commit all the batches or none.

        Refuses a batch that does not start at its thread's head, and a fork whose source event is
        gone. Keeps a thread's newest `SNAPSHOTS_KEPT` snapshots, and the older ones that are light.
        """

    def read(
        self,
        thread: str,
        start: int = 0,
        stop: int | None = None,
        *,
        kind: str | None = None,
        reverse: bool = False,
    ) -> Iterator[Row]:
        """The rows with `start <= offset <= stop`, fetched in pages with no lock held between."""

    def head(self, thread: str) -> Row | None:
        """The thread's last row."""

    def threads(self) -> Iterator[str]:
        """The names of the threads in order, without the reserved ones."""

    def queues(self) -> Iterator[str]:
        """The names of the threads' queues, in order."""

    def snapshot(self, thread: str, at: int) -> Snapshot | None:
        """The thread's newest snapshot at or before offset `at`."""

    def snapshots(self, thread: str) -> Iterator[Snapshot]:
        """All the thread's snapshots, newest first."""

    def query(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        """The rows of one statement that only reads. It waits for no writer."""

    def has_table(self, name: str) -> bool:
        """Whether a table exists, such as one that an earlier `transaction` added."""

    def transaction(self) -> AbstractContextManager[ExecuteSql]:
        """Commit all the statements of a block or none. Such blocks run one at a time."""

    def append(self, execute: ExecuteSql, rows: Sequence[Row]) -> None:
        """Within a `transaction`, add events."""

    def remove(self, execute: ExecuteSql, thread: str) -> None:
        """Within a `transaction`, take a thread's events, snapshots and key past the triggers."""

    def scrub(self) -> str | None:
        """Wipe what `remove` left in the files, or return why some of it may remain."""

    def close(self) -> None:
        """Let go of every connection and file."""
