"""Writing the tables to a file that stands alone, for Datasette or a notebook."""

import os
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

from eventpregel.core.errors import LogError
from eventpregel.core.values.plain import plain
from eventpregel.log import files
from eventpregel.query import schema
from eventpregel.query.reading import Reader
from eventpregel.query.values import Value

APPLICATION_ID: Final = int.from_bytes(b"EvPt")

WHOLE_VERSIONS: Final = 20
"""How many of the values that a thread has left in the log are whole in each table of a copy.

A value that grows with each step would otherwise make the file grow with the square of the steps.
"""


class Written(NamedTuple):
    rows: dict[str, int]
    """By table."""
    shortened: int
    """How many values are not whole."""


def require_free(target: str) -> None:
    """Only an earlier copy of the tables is written over."""
    if os.path.lexists(target) and not _is_copy(target):
        raise LogError(
            f"{target} already exists, and is not a copy of the tables. Choose another name."
        )
    for leftover in (f"{target}-wal", f"{target}-journal"):  # SQLite would apply it to the new one.
        if os.path.lexists(leftover):
            raise LogError(f"{leftover} exists, so {target} may be in use. Choose another name.")


def _is_copy(path: str) -> bool:
    if not os.path.isfile(path) or files.may_be_open(path):
        return False
    uri = f"{Path(path).resolve().as_uri()}?immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as connection:
        return bool(connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)
    return False


def write_copy(reader: Reader, target: str) -> Written:
    """The file appears once it is whole."""
    counts = {}
    seen: Counter[tuple[str, str]] = Counter()

    def spell(thread: str, value: Value) -> Any:
        seen[table, thread] += 1
        return plain(value.tree) if seen[table, thread] <= WHOLE_VERSIONS else value.news()

    reader.spell = spell
    try:
        with files.drafted(target) as draft:
            files.create_private(draft)
            with closing(sqlite3.connect(draft, isolation_level=None)) as copy:
                copy.execute("PRAGMA journal_mode = OFF")
                copy.execute("BEGIN")
                copy.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                schema.create_tables(copy)
                for table, insert in schema.INSERTS.items():
                    rows = reader.select(f"SELECT * FROM {table} ORDER BY 1, 2").rows
                    counts[table] = copy.executemany(insert, rows).rowcount
                copy.execute("COMMIT")
    except (OSError, sqlite3.OperationalError) as error:
        reason = getattr(error, "strerror", error)
        raise LogError(f"Cannot write {files.shown(target)}: {reason}. Check the path.") from error
    return Written(counts, sum(max(count - WHOLE_VERSIONS, 0) for count in seen.values()))
