"""From a location to its database. Each driver is imported only when it is asked for."""

import os
import re
import weakref
from collections.abc import Sequence
from functools import partial

from eventpregel.core.errors import EncryptionKeyError, LogError
from eventpregel.log.database import Database, OnCreation
from eventpregel.log.encryption import keyring
from eventpregel.log.encryption.keys import VARIABLE, Keys, KeyService, services


def connect(
    location: str | os.PathLike[str] | None,
    *,
    fsync: bool = True,
    timeout: float = 30.0,
    readonly: bool = False,
    key: Keys = False,
) -> Database:
    """Open a SQLite file, a PostgreSQL URL, or memory (`None` or `":memory:"`).

    A log is encrypted from its creation or never, so no two processes can disagree about it.
    """
    if not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
    where = ":memory:" if location is None else os.fsdecode(location)
    given = [] if key is None and where == ":memory:" else services(key)
    on_creation = partial(keyring.create, services=given) if given else None
    database = _open(where, fsync, timeout, readonly, on_creation)
    try:
        if database.has_table(keyring.TABLE):
            keys = attach_keys(database, given)
            if given or not readonly:
                keys.current()
        elif given:
            plainly = f"unset {VARIABLE}" if key is None else "pass key=False"
            raise EncryptionKeyError(
                f"A key was given, but {database.name} is not encrypted. Copy it into a log that"
                f" is, with `eventpregel encrypt`. To use it as it is, {plainly}."
            )
    except BaseException:
        database.close()
        raise
    return database


def attach_keys(database: Database, given: Sequence[KeyService]) -> keyring.Keyring:
    weak = weakref.proxy(database)  # A cycle would keep a dropped log's files open.
    database.keys = keyring.Keyring(database.name, lambda *query: weak.query(*query), given)
    return database.keys


def _open(
    where: str, fsync: bool, timeout: float, readonly: bool, on_creation: OnCreation
) -> Database:
    if where.startswith(("postgresql://", "postgres://")):
        try:
            from eventpregel.log.postgres.database import PostgresDatabase
        except ImportError as error:
            raise LogError(
                'A log on PostgreSQL needs psycopg. Run: pip install "eventpregel[postgres]"'
            ) from error
        return PostgresDatabase(
            where, fsync=fsync, timeout=timeout, readonly=readonly, on_creation=on_creation
        )
    if re.search(r"(^|\s)(password|dbname)=", where):
        raise LogError("Give a PostgreSQL log as a URL: postgresql://user@host:port/database.")
    if url := re.match(r"\s*(\w[\w+.-]+):(//|/(?=.*@))", where):
        # Only the scheme is shown, since the rest may hold a password.
        raise LogError(
            f"Cannot open a log at this {url[1]}: URL. Give the path of a SQLite file, or a string"
            " that starts with postgresql://."
        )
    from eventpregel.log.sqlite.opening import open_file, open_memory

    if where == ":memory:":
        return open_memory(timeout=timeout, readonly=readonly, on_creation=on_creation)
    return open_file(
        where, fsync=fsync, timeout=timeout, readonly=readonly, on_creation=on_creation
    )
