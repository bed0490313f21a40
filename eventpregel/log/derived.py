"""The log's link to its query tables, which a higher layer builds and which load on first use."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from importlib import import_module
from typing import Any, Final, Protocol, TypeAlias, cast

from eventpregel.core.errors import LogError
from eventpregel.log.database import Database

Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]

_PACKAGE: Final = "eventpregel.query"

# The same by whichever URL the log is reached, so that a deletion finds the file.
_IDENTITY: Final = """SELECT system_identifier, current_database(), 'events'::regclass::oid
FROM pg_control_system()"""


class QueryTables(Protocol):
    def query(
        self,
        database: Database,
        sql: str,
        parameters: Parameters,
        *,
        experiments: bool,
        archived: bool,
    ) -> list[dict[str, Any]]: ...

    def search(self, database: Database, text: str, *, archived: bool) -> list[dict[str, Any]]: ...

    def maybe_unended(self, database: Database) -> list[str] | None: ...

    def erase(self, database: Database) -> str | None: ...


def query_tables() -> QueryTables:
    return cast(QueryTables, import_module(_PACKAGE))


def tables_file(database: Database) -> str | None:
    """Where this log's tables belong: beside its file, or in the user's cache for a server."""
    if not database.is_remote:
        return f"{database.files[0]}-tables" if database.files else None
    name = sha256(repr(database.query(_IDENTITY)).encode()).hexdigest()[:24]
    return os.path.join(_cache_folder(), f"{name}-tables")


def encrypted_tables_file(database: Database) -> str | None:
    """Where an encrypted log's tables are saved between processes."""
    path = tables_file(database) if database.keys else None
    return path and f"{path}.encrypted"


def discard_encrypted_tables(database: Database) -> None:
    """Remove that file, and any draft of it."""
    from glob import escape, glob

    path = encrypted_tables_file(database)
    for each in glob(f"{escape(path)}*") if path else ():
        try:
            with suppress(FileNotFoundError):
                os.unlink(each)
        except OSError as error:
            raise LogError(f"{each} could not be removed ({error.strerror}).") from error


def has_tables(database: Database) -> bool:
    """Whether anyone has built them on disk."""
    if database.is_remote and not os.path.isdir(_cache_folder()):
        return False
    return (path := tables_file(database)) is not None and os.path.exists(path)


def erase_from_tables(database: Database) -> str | None:
    """Wipe the threads that have left the log from its tables, or return why some may remain."""
    try:
        discard_encrypted_tables(database)
        is_due = _PACKAGE in sys.modules or has_tables(database)
        return query_tables().erase(database) if is_due else None
    except LogError as error:
        return str(error).removesuffix(".")


def maybe_unended(database: Database) -> list[str] | None:
    """Names that include every thread with an open run, if there are tables that can tell."""
    with suppress(LogError):
        if has_tables(database):
            return query_tables().maybe_unended(database)
    return None


def _cache_folder() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.environ.get("EVENTPREGEL_CACHE_DIR") or f"{cache}/eventpregel")
