"""The one mapping between events and stored rows. No other module looks inside a payload."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from eventpregel.core.errors import CorruptLogError, LogError, UnstorableValueError
from eventpregel.core.events import KINDS, Body, RunEnded, payload_of
from eventpregel.log.chain import EventRef, check, damaged
from eventpregel.log.database import Row, name_fault

MAX_EVENT_BYTES = 128 * 2**20


def serialise(body: Body) -> bytes:
    data = orjson.dumps(payload_of(type(body))(body))
    if len(data) > MAX_EVENT_BYTES:
        error = UnstorableValueError(
            f"{body.kind} event",
            f"it takes {len(data) / 2**20:.0f} MiB, and the limit is 128 MiB."
            " Keep large data elsewhere and store a reference to it.",
        )
        error.node = getattr(body, "node", None)
        raise error
    return data


def parse(row: Row, previous: str, offset: int) -> Body:
    """The event in `row`, checked to be the one at `offset`, after the hash `previous`."""
    data = check(row, previous, offset)
    try:
        return KINDS[row.kind](**orjson.loads(data))
    except orjson.JSONDecodeError:
        raise damaged(row.thread, offset, "is not JSON") from None
    except (KeyError, TypeError):
        raise LogError(
            f"The {row.kind} event at offset {offset} of thread {row.thread!r} is not one that this"
            " version knows. Upgrade eventpregel."
        ) from None


def peek(row: Row) -> dict[str, Any]:
    """A row's fields, not checked against its hash. It serves to find events, not to fold them."""
    try:
        return dict(orjson.loads(row.payload))
    except (ValueError, TypeError):
        raise damaged(row.thread, row.offset, "is not JSON") from None


def source_of(row: Row) -> EventRef:
    """The event that a `branched` event goes on from."""
    with suppress(CorruptLogError, KeyError):
        fields = peek(row)
        source = EventRef(fields["source"], fields["source_offset"], fields["source_hash"])
        if tuple(map(type, source)) == (str, int, str) and 0 <= source.offset < 2**63:
            return source
    raise damaged(row.thread, row.offset, "does not say where it branches from")


def ends_root_run(row: Row) -> bool:
    """Whether this is the root graph's `run_ended`. Its `ns` is stored first, so none is parsed."""
    return row.kind == RunEnded.kind and '"ns":""' in str(row.payload)[:9]


def thread_name(given: object) -> str:
    """The name under which a thread id is stored: ints and UUIDs stand for their text."""
    if isinstance(given, Mapping):
        raise TypeError("A thread is named by its id: pass config['configurable']['thread_id'].")
    # An object with no text of its own would give its address, or a set its members in any order.
    has_text = type(given).__str__ is not object.__str__ and not isinstance(given, bytes)
    if not (has_text or (isinstance(given, int) and not isinstance(given, bool))):
        raise ValueError(f"{given!r} cannot name a thread. Use text, an int or a UUID.")
    if fault := name_fault(name := str(given)):
        raise ValueError(fault)
    return name
