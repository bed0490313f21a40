"""Snapshots: projections saved to bound a cold open. Any of them may be dropped at any time."""

from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Final
from zlib import crc32

import attrs
import orjson

from eventpregel.core.events import EMPTY
from eventpregel.core.projection import (
    Checkpoint,
    Declaration,
    EffectRecord,
    Frame,
    PendingUpdate,
    Projection,
    Question,
    SubgraphRecord,
    Task,
    Trigger,
)
from eventpregel.core.values.pooling import pooled, unpooled
from eventpregel.log.database import Snapshot
from eventpregel.log.encryption.keyring import Keyring

if TYPE_CHECKING:
    from eventpregel.log.encryption.cipher import Cipher

_FOLD_REVISION: Final = 3
"""Raise this when the fold comes to put other values in the same fields."""

_TUPLES = Checkpoint, SubgraphRecord, Declaration, Trigger, EffectRecord, PendingUpdate, Question
_FIELDS: Final = [
    *([field.name for field in attrs.fields(cls)] for cls in (Projection, Frame, Task)),
    *(cls._fields for cls in _TUPLES),
]
LAYOUT: Final = crc32(repr([_FOLD_REVISION, _FIELDS]).encode())
"""Snapshots of any other layout are ignored."""

MIN_BYTES: Final = 18_000
_MAX_OPEN_ITEMS: Final = 64


def is_due(projection: Projection, bytes_since: int, last_size: int, size: int = 0) -> bool:
    """Whether the events since the last snapshot outweigh it, which keeps their total linear.

    `size` is that of the new one, once it is taken.
    """
    if bytes_since < MIN_BYTES or bytes_since < 2 * last_size:
        return False
    # In mid-run they only shorten recovery, so there they are spaced more widely.
    if bytes_since < 4 * MIN_BYTES and projection.frames[""].status == "running":
        return False
    # Open tasks can share one large value, which a snapshot would spell out for each of them.
    items = 0
    for frame in projection.frames.values():
        items += len(frame.tasks) + len(frame.agenda)
        if items <= _MAX_OPEN_ITEMS:
            items += sum(map(_parts, frame.tasks.values()))
        if items > _MAX_OPEN_ITEMS:
            return False
    return items < 2 or size <= last_size + bytes_since  # One item shares with nobody.


def _parts(task: Task) -> int:
    """A paused task and its first question count as one."""
    return (
        len(task.effects) + len(task.children) + len(task.routes) + max(len(task.questions) - 1, 0)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(value)
    if value is EMPTY:
        return {}
    return attrs.astuple(value, recurse=False)


def _checksum(offset: int, event_hash: str, body: bytes) -> str:
    return sha256(f"{offset}\n{event_hash}\n".encode() + body).hexdigest()


def take(projection: Projection) -> Snapshot:
    body = orjson.dumps([LAYOUT, *pooled(projection, _plain)], default=_plain)
    checksum = _checksum(projection.offset, projection.hash, body)
    return Snapshot(projection.thread, projection.offset, projection.hash, body.decode(), checksum)


def encrypt(snapshot: Snapshot, cipher: "Cipher") -> Snapshot:
    return _with_body(snapshot, cipher.encrypt(snapshot.body.encode(), _context(snapshot)))


def decrypt(snapshot: Snapshot, keys: Keyring | None) -> Snapshot | None:
    """A stored snapshot as it was taken, or None if its thread's key did not encrypt it."""
    if keys is None:
        return snapshot
    body = keys.decrypt(snapshot.thread, snapshot.body, _context(snapshot))
    return None if body is None else _with_body(snapshot, body)


def _context(snapshot: Snapshot) -> bytes:
    return f"snapshot\n{snapshot.thread}\n{snapshot.offset}\n{snapshot.hash}".encode()


def _with_body(snapshot: Snapshot, body: bytes) -> Snapshot:
    checksum = _checksum(snapshot.offset, snapshot.hash, body)
    return snapshot._replace(body=body.decode(), checksum=checksum)


def is_intact(snapshot: Snapshot) -> bool:
    return isinstance(snapshot.body, str) and snapshot.checksum == _checksum(
        snapshot.offset, snapshot.hash, snapshot.body.encode()
    )


def is_current(snapshot: Snapshot) -> bool:
    return snapshot.body.startswith(f"[{LAYOUT},")


def restore(snapshot: Snapshot) -> Projection | None:
    """The projection, or None if the snapshot is damaged or of another layout."""
    if not is_intact(snapshot) or not is_current(snapshot):
        return None
    try:
        projection = Projection(*unpooled(*orjson.loads(snapshot.body)[1:]))
        projection.graphs = _each(Declaration, projection.graphs)
        projection.frames = {ns: _frame(raw) for ns, raw in projection.frames.items()}
        projection.once = [EffectRecord._make(raw) for raw in projection.once]
        projection.left = [EffectRecord._make(raw) for raw in projection.left]
    except (TypeError, ValueError, LookupError, AttributeError):
        return None
    place = projection.thread, projection.offset, projection.hash
    return projection if place == (snapshot.thread, snapshot.offset, snapshot.hash) else None


def _each(cls: Any, raw: Any) -> dict[str, Any]:
    return {key: cls(*fields) for key, fields in raw.items()}


def _frame(raw: Any) -> Frame:
    frame = Frame(*raw)
    frame.tasks = {key: _task(task) for key, task in frame.tasks.items()}
    frame.agenda = [Trigger._make(due) for due in frame.agenda]
    frame.checkpoint = frame.checkpoint and Checkpoint._make(frame.checkpoint)
    if frame.intent:
        source, mode, authors = frame.intent
        frame.intent = PendingUpdate(source, mode, [_task(author) for author in authors])
    return frame


def _task(raw: Any) -> Task:
    task = Task(*raw)
    task.triggers = [Trigger._make(due) for due in task.triggers]
    task.effects = _each(EffectRecord, task.effects)
    task.questions = _each(Question, task.questions)
    task.children = {
        call: child._replace(changes=_each(EffectRecord, child.changes))
        for call, child in _each(SubgraphRecord, task.children).items()
    }
    return task


def agrees(snapshot: Snapshot, projection: Projection) -> bool:
    """Whether `snapshot` holds `projection`. Both are written anew, as floats vary in text."""
    restored = restore(snapshot)
    spelled = partial(orjson.dumps, default=_plain)
    return restored is not None and spelled(restored) == spelled(projection)
