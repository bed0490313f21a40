"""Whether a log can be written through a URL: what its database stores, and what stands between.

Thread locks, settings and prepared statements belong to a session on the server. A pooler in
transaction mode lends its sessions to any client, so they would pass to other programs, and two
runs could hold one thread. No pooler tells a client its mode, so it is found by watching which
server process answers. That only reads, and leaves nothing behind in a session.
"""

from collections.abc import Callable
from typing import Any, Final

import psycopg

from eventpregel.core.errors import LogError

_HOLDS_ANY_TEXT: Final = ("UTF8", "SQL_ASCII")  # The second keeps bytes as they come.

_TURNS: Final = "aabbab" * 3
"""Which client asks when. A pooler that reuses its latest session gives both the same one, and one
that goes round gives a client another on its second turn. The repeats allow for a busy pool."""


def require_writable(name: str, connect: Callable[[], psycopg.Connection[Any]]) -> None:
    """`connect` makes a connection on which nothing is set or prepared."""
    with connect() as connection:
        encoding = connection.info.parameter_status("server_encoding")
        if encoding not in _HOLDS_ANY_TEXT:
            raise LogError(
                f"Cannot write to the log {name}: its database has the encoding {encoding}, which"
                " cannot hold all text. Use one made with `createdb --encoding=UTF8"
                " --template=template0`. Threads that are already here can be exported."
            )
        # A pooler greets a client with a process id of its own making.
        if _answerer(connection) == connection.info.backend_pid:
            return
        with connect() as other:
            seen = {(turn, _answerer(connection if turn == "a" else other)) for turn in _TURNS}
    if not len(seen) == len({process for _, process in seen}) == 2:
        raise LogError(
            f"Cannot write to the log {name}: it is behind a pooler that shares sessions, such as"
            " PgBouncer in transaction mode, where a run cannot lock its thread. Connect directly"
            " or in session mode. To only read, open it with `readonly=True`."
        )


def _answerer(connection: psycopg.Connection[Any]) -> int:
    [(process,)] = connection.execute("SELECT pg_backend_pid()")
    return int(process)
