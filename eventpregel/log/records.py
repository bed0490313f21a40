"""The one mapping between events and stored rows. No other module looks inside a payload.

In an encrypted log a payload is `{"encrypted": ...}`, after the few fields that `verify` needs. The
ciphertext is bound to those fields, to its row and to the hash before it, so that no event can be
moved or changed by one who can only recompute the chain.

A thread's first payload also has the hash of its data key. GCM alone lets whoever writes a
ciphertext make it valid under two keys, and so show two readings of one sealed thread.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

import orjson

from eventpregel.core.errors import CorruptLogError, LogError, UnstorableValueError
from eventpregel.core.events import KINDS, Body, Branched, RunEnded, ThreadDeleted, payload_of
from eventpregel.log.chain import EventRef, check, damaged, link, new_row
from eventpregel.log.database import Row, name_fault
from eventpregel.log.encryption.keyring import Keyring

if TYPE_CHECKING:
    from eventpregel.log.encryption.cipher import Cipher

MAX_EVENT_BYTES = 128 * 2**20

NOT_AUTHENTIC: Final = "was not written there with its thread's key"

_ENCRYPTED: Final = b'"encrypted":"'
_KEY_HASH: Final = b'"key_hash":"%b",'
_ENCRYPTED_FORM: Final = re.compile(
    r'\{(?:"\w+":(?:\d+|true|"(?:[^"\\]|\\.)*+"),){0,7}"encrypted":"'
)
_OF_ROOT: Final = b'{"ns":"",'
_VISIBLE: Final = {
    RunEnded.kind: ("ns",),
    Branched.kind: ("source", "source_offset", "source_hash"),
    ThreadDeleted.kind: ("name", "last_offset", "last_hash", "source_hash", "archived"),
}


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


def encrypted_row(
    previous: str,
    thread: str,
    offset: int,
    kind: str,
    at: str,
    data: bytes,
    cipher: "Cipher",
    origin: str | None = None,
) -> Row:
    """`new_row` for an encrypted log. `origin` is the hash that a copied event used to have."""
    visible = _visible(kind, data) if kind in _VISIBLE else b"{"
    if origin is not None:
        visible += b'"origin":"%b",' % cipher.encrypt(origin.encode(), b"origin\n%d" % offset)
    if not offset:
        visible += _KEY_HASH % cipher.key_hash()
    context = f"{previous}\n{thread}\n{offset}\n{kind}\n{at}\n".encode() + visible
    payload = b"".join((visible, _ENCRYPTED, cipher.encrypt(data, context), b'"}'))
    hashed = link(previous, thread, offset, kind, at, payload)
    return tuple.__new__(Row, (thread, offset, kind, at, payload.decode(), hashed))  # quicker


def _visible(kind: str, data: bytes) -> bytes:
    """The start of an encrypted payload."""
    if kind == RunEnded.kind:  # A subgraph's `ns` would name its node.
        return _OF_ROOT if data.startswith(_OF_ROOT) else b"{"
    fields = orjson.loads(data)
    return orjson.dumps({key: fields[key] for key in _VISIBLE[kind] if key in fields})[:-1] + b","


def row_of(
    previous: str, thread: str, offset: int, at: str, body: Body, cipher: "Cipher | None"
) -> Row:
    """The row of a new event, encrypted if there is a cipher."""
    place = previous, thread, offset, body.kind, at, serialise(body)
    return new_row(*place) if cipher is None else encrypted_row(*place, cipher)


def is_encrypted(row: Row) -> bool:
    """Whether a row has the form of an encrypted one. No event has a field of that name."""
    return _ENCRYPTED_FORM.match(row.payload) is not None


def plain_payload(row: Row, previous: str, offset: int, keys: Keyring | None) -> bytes:
    """The event's JSON, checked to be the one at `offset`, after the hash `previous`."""
    stored = check(row, previous, offset)
    return stored if keys is None else _decrypt(row, previous, stored, keys)


def _decrypt(row: Row, previous: str, stored: bytes, keys: Keyring) -> bytes:
    thread, offset, kind, at, _, _ = row
    visible, found, text = stored.partition(_ENCRYPTED)
    if found and text.endswith(b'"}'):
        context = f"{previous}\n{thread}\n{offset}\n{kind}\n{at}\n".encode() + visible
        data = keys.decrypt(thread, text[:-2], context)
        if data is not None and (
            offset or visible.endswith(_KEY_HASH % keys.last_seen(thread).key_hash())
        ):
            return data
    raise damaged(thread, offset, NOT_AUTHENTIC)


def origin_of(row: Row, keys: Keyring) -> EventRef:
    """What an event that has an `origin` was in the log from which it was copied."""
    found = keys.decrypt(row.thread, str(peek(row).get("origin")), b"origin\n%d" % row.offset)
    if found is None:
        raise damaged(row.thread, row.offset, NOT_AUTHENTIC)
    return EventRef(row.thread, row.offset, found.decode())


def parse(row: Row, previous: str, offset: int, keys: Keyring | None) -> Body:
    """The event in `row`, checked to be the one at `offset`, after the hash `previous`."""
    data = check(row, previous, offset)
    if keys is not None:
        data = _decrypt(row, previous, data, keys)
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
    """A row's fields, not checked against its hash. It serves to find events, not to fold them.

    Of an encrypted row, it gives only those that are visible.
    """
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


def thread_names(given: object) -> list[str]:
    """Those of one thread or of several, each once."""
    ids = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return list(dict.fromkeys(map(thread_name, ids)))
