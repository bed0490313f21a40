"""Forking a thread, and replacing a call's result in one. Neither needs its graph."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from eventpregel.codec import ValueCodec
from eventpregel.core.errors import LogError
from eventpregel.core.events import Branched, EffectFinished
from eventpregel.core.ids import new_seed
from eventpregel.core.packing import slot
from eventpregel.core.projection import Projection
from eventpregel.log import archived
from eventpregel.log.chain import GENESIS, now
from eventpregel.log.database import Batch
from eventpregel.log.metadata import encode_metadata
from eventpregel.log.records import row_of
from eventpregel.log.repository import ThreadRepository, project
from eventpregel.log.writer import LogWriter


def fork(
    repository: ThreadRepository,
    thread: str,
    at: int | None,
    name: str,
    live: bool,
    metadata: Mapping[str, Any] | None,
) -> str:
    cut = repository.locate(thread, at)
    about = encode_metadata(metadata, ValueCodec())
    if live and project(repository, cut.thread).is_experiment:
        raise ValueError(
            f"Thread {cut.thread!r} is an experiment, whose results may be pretended, so no"
            " fork of it can be live. Fork the real thread that it came from."
        )
    event = Branched(cut.thread, cut.offset, cut.hash, new_seed(), "cut", about, not live)
    key = repository.database.keys.new(name) if repository.database.keys else None
    row = row_of(GENESIS, name, 0, now(), event, key.cipher if key else None)
    lease = repository.database.lock(name)
    try:
        if repository.database.head(name) is not None:
            raise LogError(f"Thread {name!r} already exists. Fork into a new name.")
        if elsewhere := archived.error(repository.database, name):
            raise elsewhere
        repository.committer.wait(repository.committer.enqueue(Batch(lease, [row], key=key)))
    finally:
        lease.release()
    return name


def replace_result(
    repository: ThreadRepository,
    name: str,
    result: Any,
    effect: str | None,
    metadata: Mapping[str, Any] | None,
) -> None:
    codec = ValueCodec()
    repository.locate(name)
    with closing(LogWriter(repository, name)) as writer:
        place, call, effect = open_effect(writer.projection, effect)
        packed, lane = writer.pack(codec.encode(result), slot("result", place[3], effect))
        about = encode_metadata(metadata, codec), lane
        writer.append(
            EffectFinished(*place, call, effect, "returned", 0, packed, None, "replaced", *about)
        )
        writer.commit()


def open_effect(
    projection: Projection, wanted: str | None
) -> tuple[tuple[str, int, str, str], str, str]:
    calls = [
        ((frame.ns, frame.step + 1, task.id, task.node), call, record.name)
        for frame in projection.frames.values()
        for task in frame.tasks.values()
        if task.writes is None
        for call, record in task.effects.items()
    ]
    matching = [found for found in calls if wanted is None or wanted in found[1:]]
    if len(matching) == 1:
        return matching[0]
    if not calls:
        raise LogError(
            f"No unfinished task of thread {projection.thread!r} has called an effect."
            " To replace a result, fork at the effect's own event first."
        )
    listed = ", ".join(f"{name} (call {call})" for _, call, name in calls)
    raise LogError(f"Name just one of the effects open in thread {projection.thread!r}: {listed}.")
