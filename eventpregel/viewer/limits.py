"""How much one page may hold. A browser unpacks all of it at once, into one string."""

from typing import Final

from eventpregel.core.errors import EventPregelError

MOST_EVENTS: Final = 250_000
MOST_BYTES: Final = 100_000_000
"""Of values, as JSON and before compression."""


class PageTooLargeError(EventPregelError):
    """The threads would make a page that a browser may fail to open."""


def check_size(*, events: int = 0, size: int = 0) -> None:
    if events > MOST_EVENTS:
        raise PageTooLargeError(
            f"A page holds up to {MOST_EVENTS:,} events, and this one would have {events:,}."
        )
    if size > MOST_BYTES:
        raise PageTooLargeError(
            f"A page holds up to {MOST_BYTES / 1e6:g} MB of values, and this one would have more."
        )
