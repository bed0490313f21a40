"""Lays out text from a log safely, since whoever talked to the agent may have written it."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from eventpregel.core.values.plain import printable
from eventpregel.core.values.widths import clip, width_of

Role: TypeAlias = Literal["plain", "faint", "strong", "good", "bad", "notice", "outside", "person"]
Span: TypeAlias = tuple[str, Role]
Paint: TypeAlias = Callable[[str, Role], str]
"""Makes one line of text safe to show, and perhaps colours it."""


def unpainted(text: str, role: Role) -> str:
    return printable(text)


def fitted(
    before: Sequence[Span], middle: Span, after: Sequence[Span], paint: Paint, columns: int | None
) -> str:
    """One line. Only its middle is cut to fit, so it never loses who did something."""
    if columns is not None:
        room = columns - sum(width_of(printable(text)) for text, _ in (*before, *after))
        middle = clip(printable(middle[0]), max(room, 20)), middle[1]
    return "".join(paint(*span) for span in (*before, middle, *after) if span[0])


def moment(at: str) -> str:
    """An event's timestamp to the second. It is in UTC."""
    return at[:19].replace("T", " ")


def path(ns: str | None, node: str | None = None) -> str:
    """A node's name after those of the subgraph nodes that it is inside: `billing/charge`."""
    parts = ns.split("|") if ns else []  # A bare number counts a task's calls of a subgraph.
    outer = [part.partition(":")[0] for part in parts if not part.isdecimal()]
    return "/".join([*outer, node] if node else outer)
