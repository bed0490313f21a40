"""The clock and chance as effects, so that recovery and replay see the values that the run saw."""

import random as _random
import uuid
from datetime import UTC, datetime

from eventpregel.runtime.calls.effects import effect

CHANCE = ("now", "random", "uuid4")
"""Their names in the log."""


@effect(name="now", read_only=True)
def now() -> datetime:
    """The current time, in UTC."""
    return datetime.now(UTC)


@effect(name="random", read_only=True)
def random() -> float:
    """A random number from 0 up to, but not including, 1."""
    return _random.random()


@effect(name="uuid4", read_only=True)
def uuid4() -> uuid.UUID:
    """A random UUID."""
    return uuid.uuid4()
