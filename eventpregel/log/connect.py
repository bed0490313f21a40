"""From a location to its database. Each driver is imported only when it is asked for."""

import os
import re

from eventpregel.core.errors import LogError
from eventpregel.log.database import Database


def connect(
    location: str | os.PathLike[str] | None,
    *,
    fsync: bool = True,
    timeout: float = 30.0,
    readonly: bool = False,
) -> Database:
    """Open a SQLite file, a PostgreSQL URL, or memory (`None` or `":memory:"`)."""
    if not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
    where = ":memory:" if location is None else os.fsdecode(location)
    if where.startswith(("postgresql://", "postgres://")):
        try:
            from eventpregel.log.postgres.database import PostgresDatabase
        except ImportError as error:
            raise LogError(
                'A log on PostgreSQL needs psycopg. Run: pip install "eventpregel[postgres]"'
            ) from error
        return PostgresDatabase(where, fsync=fsync, timeout=timeout, readonly=readonly)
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
        return open_memory(timeout=timeout, readonly=readonly)
    return open_file(where, fsync=fsync, timeout=timeout, readonly=readonly)
