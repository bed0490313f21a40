"""Finding a text in every thread. The index gives the events that have its words in that order,
and each of those is then checked for the text itself, with its punctuation."""

import re
from collections.abc import Iterator
from typing import Any, Final

from eventpregel.log.database import Database
from eventpregel.query import words
from eventpregel.query.reading import Reader, Result, reading

_AROUND: Final = 40
_MOST_WORDS: Final = 64
_COLUMNS: Final = "SELECT thread, offset, kind, node, text FROM texts"


def search(database: Database, text: str, *, archived: bool) -> list[dict[str, Any]]:
    require_text(text)
    with reading(database, archived=archived) as reader:
        return list(matches(reader, text).dicts())


def require_text(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"A search takes text, not {type(text).__name__}. Use str().")
    if not words.folded(text).strip():
        raise ValueError("The text to search for is empty.")


def matches(reader: Reader, text: str) -> Result:
    """By thread and offset. Experiments are searched too, since they hold the same data."""
    order = "ORDER BY thread, offset"
    if phrase := phrase_of(text):
        having = "WHERE id IN (SELECT rowid FROM words WHERE words MATCH ?)"
        found = reader.select(f"{_COLUMNS} {having} {order}", [phrase])
    else:
        found = reader.select(f"{_COLUMNS} {order}")
    return Result(found.header, _checked(found.rows, words.pattern(text)))


def phrase_of(text: str) -> str | None:
    """What the index must match to find the text's words in their order, if it has any."""
    phrase = " ".join(words.words(text)[:_MOST_WORDS])  # Its words hold no quotation mark.
    return f'"{phrase}"' if phrase else None


def _checked(
    rows: Iterator[tuple[Any, ...]], pattern: re.Pattern[str]
) -> Iterator[tuple[Any, ...]]:
    for *place, text in rows:
        folded = words.folded(text)
        if found := pattern.search(folded):
            shown = text if len(text) == len(folded) else folded  # Folding may shift positions.
            start, stop = max(found.start() - _AROUND, 0), found.end() + _AROUND
            excerpt = " ".join(shown[start:stop].split())
            yield *place, f"{'…' if start else ''}{excerpt}{'…' if stop < len(shown) else ''}"
