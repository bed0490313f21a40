"""The data keys of an encrypted log, which its table `eventpregel_keys` holds wrapped.

Each thread has one, stored in the commit of its first event and destroyed when it is deleted. That
of an archived thread stays, so that a rotation reaches it. One more, the log's own, serves
whatever belongs to no thread. Whichever of the user's keys unwraps that one is *current*, and wraps
the keys of new threads.
"""

import os
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeAlias

from eventpregel.core.errors import CorruptLogError, EncryptionKeyError
from eventpregel.log.encryption.keys import KEY_BYTES, VARIABLE, KeyService

if TYPE_CHECKING:
    from eventpregel.log.encryption.cipher import Cipher

Sql: TypeAlias = Callable[[str, Sequence[Any]], list[Any]]

TABLE: Final = "eventpregel_keys"
OWN: Final = "$log"
"""The name under which the log's own key is kept."""

_CREATE: Final = f"CREATE TABLE {TABLE} (thread text NOT NULL PRIMARY KEY, wrapped text NOT NULL)"

_SELECT: Final = f"SELECT thread, wrapped FROM {TABLE}"
_SAVE: Final = f"""INSERT INTO {TABLE} VALUES {{}}
ON CONFLICT (thread) DO UPDATE SET wrapped = excluded.wrapped"""

_CACHED: Final = 4096
_ROWS_A_STATEMENT: Final = 128


class DataKey(NamedTuple):
    """A thread's key. `under` is set until it is stored: the log's own, when it was wrapped."""

    thread: str
    cipher: "Cipher"
    wrapped: str
    under: str | None = None


class Keyring:
    """Unwraps data keys on demand, with any of the user's keys. With none, it only hands them on.

    It takes no lock, so it is safe across `os.fork`. At worst two threads unwrap the same key.
    """

    def __init__(self, name: str, query: Sql, services: Sequence[KeyService]) -> None:
        self.name, self.services, self._query = name, list(services), query
        self._cache: dict[str, DataKey] = {}
        self._current: tuple[str, KeyService] | None = None

    def own(self) -> "Cipher":
        """The cipher for what belongs to no thread, such as the store."""
        return self.last_seen(OWN)

    def last_seen(self, thread: str) -> "Cipher":
        """The thread's cipher as last seen, which may be that of a deleted thread of that name."""
        return (self._cache.get(_owner(thread)) or self.stored(thread)).cipher

    def decrypt(self, thread: str, text: bytes | str, context: bytes) -> bytes | None:
        """None if the text is not what the thread's key encrypted in this context."""
        data = self.last_seen(thread).decrypt(text, context)
        return self.stored(thread).cipher.decrypt(text, context) if data is None else data

    def stored(self, thread: str) -> DataKey:
        """The thread's key as the log holds it now."""
        thread = _owner(thread)
        wrapped, key = self.wrapped(thread), self._cache.get(thread)
        if key is None or key.wrapped != wrapped:
            key = self._remember(DataKey(thread, self.unwrap(thread, wrapped), wrapped))
        return key

    def wrapped(self, thread: str, execute: Sql | None = None) -> str:
        rows = (execute or self._query)(f"{_SELECT} WHERE thread = ?", (_owner(thread),))
        if not rows:
            raise self._damaged(thread, "is missing")
        return self.checked(*rows[0])

    def is_whole(self, thread: str) -> bool:
        with suppress(CorruptLogError):
            return bool(self.wrapped(thread))
        return False

    def new(
        self, thread: str, cipher: "Cipher | None" = None, execute: Sql | None = None
    ) -> DataKey:
        """A key for a thread that has no events yet, to `save` with the first."""
        under, service = self.current(execute)
        cipher = cipher or _cipher(os.urandom(KEY_BYTES))
        wrapped = _wrap(service, thread, cipher)
        return self._remember(DataKey(thread, cipher, wrapped, under))

    def save(self, execute: Sql, key: DataKey) -> None:
        """Store a new key, in a transaction that no rotation overlaps."""
        if key.under != self.wrapped(OWN, execute):  # There has been one since it was wrapped.
            key = self.new(key.thread, key.cipher, execute)
        _put(execute, [(key.thread, key.wrapped)])

    def adopt(self, execute: Sql, thread: str, wrapped: str) -> None:
        """Store the key that a thread came with. With no key to unwrap it, it stays as it is."""
        if self.services:
            self.save(execute, self.new(thread, self.unwrap(thread, wrapped), execute))
        else:
            _put(execute, [(thread, wrapped)])

    def adopt_unwrapped(self, execute: Sql, thread: str, data_key: bytes) -> None:
        self.save(execute, self.new(thread, _cipher(data_key), execute))

    def forget(self, execute: Sql, thread: str) -> None:
        """Destroy a thread's key, in the transaction that erases it."""
        execute(f"DELETE FROM {TABLE} WHERE thread = ?", (thread,))
        self._cache.pop(thread, None)

    def current(self, execute: Sql | None = None) -> tuple[str, KeyService]:
        """The log's own key as it is wrapped now, and the one of the user's keys that did it."""
        wrapped, current = self.wrapped(OWN, execute), self._current
        if current is None or current[0] != wrapped:
            cipher, service = self._open(OWN, wrapped)
            self._remember(DataKey(OWN, cipher, wrapped))
            current = self._current = wrapped, service
        return current

    def unwrap(self, thread: str, wrapped: str) -> "Cipher":
        return self._open(thread, wrapped)[0]

    def rotation(self, new: KeyService) -> Callable[[Sql], int]:
        """Wrap each key anew, and return the function that stores them all in one transaction.

        A key service may be slow, so only the keys that appear meanwhile are wrapped in there.
        """
        self.current()
        self.services.append(new)  # Now, since a commit may succeed and its reply be lost.

        def rewrap(thread: str, wrapped: str) -> str:
            cipher = self.unwrap(thread, self.checked(thread, wrapped))
            return _wrap(new, thread, cipher, prove=True)

        ready = {tuple(row): rewrap(*row) for row in self._query(_SELECT, ())}

        def store(execute: Sql) -> int:
            rows = execute(_SELECT, ())
            _put(execute, [(row[0], ready.get(tuple(row)) or rewrap(*row)) for row in rows])
            return sum(not thread.startswith("$") for thread, _ in rows)

        return store

    def require(self) -> None:
        if not self.services:
            raise EncryptionKeyError(
                f"{self.name} is encrypted, and no key was given. Set {VARIABLE}, or pass `key` to"
                " EventLog. With readonly=True, it can be verified and sealed without one."
            )

    def _open(self, thread: str, wrapped: str) -> tuple["Cipher", KeyService]:
        self.require()
        failures = []
        for service in self.services:
            try:
                return _cipher(
                    _ask(service.unwrap, a2b_base64(wrapped.partition(".")[0]), thread)
                ), service
            except Exception as error:
                failures.append(error)
        what = self.name if thread == OWN else f"thread {thread!r} of {self.name}"
        for failure in failures:
            if not isinstance(failure, EncryptionKeyError):
                raise EncryptionKeyError(
                    f"The key service did not unwrap the key of {what}"
                    f" ({type(failure).__name__}). Check that it is up, and has the right key."
                ) from failure
        raise EncryptionKeyError(
            f"The key is wrong: it does not open {what}. After a rotation, a log needs the new key,"
            " and an earlier backup or export the old one. Give both as NEW,OLD."
        )

    def _remember(self, key: DataKey) -> DataKey:
        if len(self._cache) >= _CACHED:
            self._cache = {OWN: own} if (own := self._cache.get(OWN)) else {}
        self._cache[key.thread] = key._replace(under=None)
        return key

    def checked(self, thread: str, wrapped: object) -> str:
        if not isinstance(wrapped, str) or wrapped != _with_checksum(
            thread, wrapped.partition(".")[0]
        ):
            raise self._damaged(thread, "does not match its checksum")
        return wrapped

    def _damaged(self, thread: str, fault: str) -> CorruptLogError:
        what = "log's own key" if _owner(thread) == OWN else f"data key of thread {thread!r}"
        return CorruptLogError(
            f"In {self.name}, the {what} {fault}. Restore its row of {TABLE} from a backup."
        )


def create(execute: Sql, services: Sequence[KeyService]) -> None:
    """Make a log encrypted under the first of these keys, in the transaction that creates it."""
    execute(_CREATE, ())
    if services:
        own = _wrap(services[0], OWN, _cipher(os.urandom(KEY_BYTES)), prove=True)
    else:  # It only serves to verify an export, so nothing will ever be encrypted with this.
        own = _with_checksum(OWN, "")
    _put(execute, [(OWN, own)])


def _put(execute: Sql, keys: Sequence[tuple[str, str]]) -> None:
    """Store wrapped keys, each under its thread's name."""
    for start in range(0, len(keys), _ROWS_A_STATEMENT):
        some = keys[start : start + _ROWS_A_STATEMENT]
        values = [value for key in some for value in key]
        execute(_SAVE.format(", ".join(["(?, ?)"] * len(some))), values)


def _owner(thread: str) -> str:
    """The record of deletions is never erased, so it needs no key of its own."""
    return OWN if thread == "$deleted" else thread


def _with_checksum(thread: str, wrapped: str) -> str:
    """The checksum tells a damaged key from a wrong one, and needs no key to check."""
    return wrapped + "." + sha256(f"{thread}\n{wrapped}".encode()).hexdigest()[:16]


def _cipher(secret: bytes) -> "Cipher":
    from eventpregel.log.encryption.cipher import Cipher

    return Cipher(secret)


def _ask(method: Callable[[bytes, str], bytes], data: bytes, thread: str) -> bytes:
    """Call a key service outside any task, or its requests would be recorded or refused."""
    return Context().run(method, data, thread)


def _wrap(service: KeyService, thread: str, cipher: "Cipher", *, prove: bool = False) -> str:
    try:
        wrapped = _ask(service.wrap, cipher.secret, thread)
        if not prove or _ask(service.unwrap, wrapped, thread) == cipher.secret:
            return _with_checksum(thread, b2a_base64(wrapped, newline=False).decode())
    except Exception as error:
        raise EncryptionKeyError(
            f"The key service did not wrap a data key ({type(error).__name__}). Check that it is"
            " up, and that `wrap` and `unwrap` return bytes."
        ) from error
    raise EncryptionKeyError(
        "The key service's `unwrap` does not return what its `wrap` was given."
    )
