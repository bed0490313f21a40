"""Keeping an encrypted log's tables from one process to the next.

They are used in memory only. After slow work that whole database is written to a file, encrypted
under a new key of its own, and the next process starts from there. The file is never changed: a
deletion or a rotation removes it.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Final

from eventpregel.core.errors import EventPregelError
from eventpregel.log import files
from eventpregel.log.database import DELETIONS, Database
from eventpregel.log.derived import discard_encrypted_tables, encrypted_tables_file
from eventpregel.log.encryption.keyring import OWN, Keyring
from eventpregel.query.schema import VERSION

SLOW: Final = 0.5
"""Work is saved if it took this many seconds, and as many more for each `_BYTES_SAVED`."""

_BYTES_SAVED: Final = 50_000_000
_BYTES_A_LINE: Final = 1 << 20
_OWNER: Final = "$tables"

# The tables can always be built again, so no failure to load or save them is an error. SQLite
# gives an image of at most 2 GB.
_FAILURES: Final = (OSError, ValueError, MemoryError, sqlite3.Error, EventPregelError)


def load(connection: sqlite3.Connection, database: Database) -> bool:
    """Fill a blank database with what was saved, and return whether there was any."""
    path, keys = encrypted_tables_file(database), database.keys
    if path is None or keys is None:
        return False
    with suppress(*_FAILURES), closing(sqlite3.connect(":memory:")) as image:
        image.deserialize(_read(path, keys))
        image.backup(connection)  # An image itself cannot grow beyond 1 GB.
        return True
    return False


@contextmanager
def saving(connection: sqlite3.Connection, database: Database) -> Iterator[None]:
    """Save the tables after the block, if it took longer than that will."""
    before, start = _removers(database), time.monotonic()
    yield
    [(size,)] = connection.execute(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    )
    if time.monotonic() - start >= SLOW * (1 + size / _BYTES_SAVED):
        with suppress(*_FAILURES):
            _write(connection.serialize(), database)
        if _removers(database) != before:  # It may have looked for the file too early.
            discard_encrypted_tables(database)


def _removers(database: Database) -> object:
    """Changes with each deletion and each rotation."""
    return database.head(DELETIONS), database.keys and database.keys.wrapped(OWN)


def _context(start: int, size: int) -> bytes:
    return f"{_OWNER} {VERSION} {start} {size}".encode()


def _write(image: bytes, database: Database) -> None:
    """A line with the size and the wrapped key, and then a line for each part of the image."""
    path, keys = encrypted_tables_file(database), database.keys
    if path is None or keys is None:
        return
    key, size = keys.new(_OWNER), len(image)
    discard_encrypted_tables(database)  # with the drafts of any process that was killed
    with files.drafted(path, f"{path}-{os.urandom(6).hex()}.tmp") as draft:
        files.create_private(draft, like=next(iter(database.files), None))
        with open(draft, "r+b") as file:
            file.write(f"{size} {key.wrapped}\n".encode())
            for start in range(0, size, _BYTES_A_LINE):
                part = image[start : start + _BYTES_A_LINE]
                file.write(key.cipher.encrypt(part, _context(start, size)) + b"\n")


def _read(path: str, keys: Keyring) -> bytearray:
    with open(path, "rb") as file:
        size, wrapped = file.readline().decode().split()
        cipher, image = keys.unwrap(_OWNER, wrapped), bytearray()
        while not image or len(image) < int(size):
            part = cipher.decrypt(file.readline().rstrip(), _context(len(image), int(size)))
            if not part:
                raise ValueError("The file is damaged, or of another version.")
            image += part
    return image
