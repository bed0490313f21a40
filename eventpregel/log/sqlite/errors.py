"""SQLite's and the file system's failures, told as a cause and a cure."""

import sqlite3
from typing import Final

from eventpregel.core.errors import CorruptLogError, LogError
from eventpregel.log.sql import busy, closed, not_at_head
from eventpregel.log.sqlite.guards import LocksLostError

FAILURES: Final = (sqlite3.Error, OSError, UnicodeError, OverflowError)


def is_busy(error: BaseException) -> bool:
    codes = sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL
    return isinstance(error, BlockingIOError) or _code(error) in codes


def explain(error: BaseException, name: str, timeout: float) -> LogError:
    if is_busy(error):
        return busy(name, timeout)
    if isinstance(error, LocksLostError):
        return LogError(
            f"The log {name} lost its locks, because this process read or copied its files, and"
            " another process has used it since. What was committed is safe. Close the log and"
            " open it again, and make copies from another process."
        )
    match _code(error):
        case sqlite3.SQLITE_FULL:
            return LogError(
                f"Cannot write to the log {name}: the disk is full. What was committed is safe."
                " Free some space, then run the thread again."
            )
        case sqlite3.SQLITE_NOTADB:
            return not_a_log(name)
        case sqlite3.SQLITE_CORRUPT:
            return truncated(name)
        case sqlite3.SQLITE_CONSTRAINT if "not at the head" in str(error):
            return not_at_head(name)
        case sqlite3.SQLITE_IOERR | sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
            return LogError(
                f"Cannot use the log {name}: {error}. Check that the file is still there, that you"
                " may use it and its folder, and that the disk has space."
            )
    if isinstance(error, sqlite3.ProgrammingError) and "closed" in str(error):
        return closed(name)
    return LogError(f"Cannot use the log {name}: {error}.")


def not_a_log(name: str) -> LogError:
    return LogError(
        f"{name} is not an eventpregel log: it is not a SQLite database. Check the path. If it is"
        " an exported thread, import it into a log first."
    )


def truncated(name: str) -> CorruptLogError:
    return CorruptLogError(
        f"The log {name} is truncated or damaged. Restore a backup, or salvage a copy with"
        " sqlite3's `.recover`."
    )


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
