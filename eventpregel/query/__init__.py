"""Answers questions about the whole log, from SQL tables that are one more projection of it.

The tables are a SQLite database of their own, whatever holds the log. They can be thrown away, no
run waits for them, and each reader first brings them up to date. `schema` lists them, `rows` says
what each event adds, `updating` finds the events that are new, and `reading` runs a query.
"""

from eventpregel.query.reading import query
from eventpregel.query.searching import search
from eventpregel.query.updating import erase, maybe_unended

__all__ = ["erase", "maybe_unended", "query", "search"]
