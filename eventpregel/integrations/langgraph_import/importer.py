"""`import_langgraph`: each thread is written to a log in memory, then moved in one commit."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

import attrs

from eventpregel.core.errors import LogError, StoredTypeError, ThreadBusyError, UnstorableValueError
from eventpregel.core.events import GraphDeclared
from eventpregel.core.projection import IMPORTED, Frame, Projection
from eventpregel.core.values.plain import counted, printable
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.graph.subgraphs import locate, program_of
from eventpregel.integrations.langgraph_import.source import DAMAGE, Source, Uncarried, open_file
from eventpregel.log import snapshots
from eventpregel.log.admin.deletions import Deletions
from eventpregel.log.admin.exports.copying import copy_threads
from eventpregel.log.chain import EventRef
from eventpregel.log.database import Batch, Progress
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.records import thread_name
from eventpregel.log.repository import ThreadRepository
from eventpregel.log.writer import LogWriter
from eventpregel.runtime.bridge import adopted
from eventpregel.runtime.program import Program

_NEEDS: Final = ("ormsgpack", "xxhash")
_NAMED: Final = 3  # of the threads that share a line of the report


@attrs.frozen
class ImportReport:
    """What `import_langgraph` brought over, and what it left behind. Print it for a summary."""

    threads: list[str] = attrs.Factory(list)
    """The source's threads that the log now has, from this import or an earlier one."""
    skipped: list[tuple[str | None, str]] = attrs.Factory(list)
    """What was left behind, by thread; None stands for the file itself."""

    @property
    def left_whole(self) -> list[str]:
        """The source's threads that the log does not have."""
        named = {thread for thread, _ in self.skipped if thread is not None}
        return sorted(named - set(self.threads), key=str)

    def __str__(self) -> str:
        lines = [f"Imported {counted(len(self.threads), 'thread')}."]
        if self.skipped:
            lines.append("Not carried over:")
            labels: dict[str, list[str]] = {}
            for thread, what in self.skipped:
                labels.setdefault(what, []).append(_label(thread))
            lines += [f"  {_some(names)}: {what}." for what, names in labels.items()]
        return "\n".join(map(printable, lines))


def _label(thread: str | None) -> str:
    return "(the file)" if thread is None else thread or '""'


def _some(names: list[str]) -> str:
    if len(names) <= _NAMED + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_NAMED])} and {len(names) - _NAMED} more threads"


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def open_source(location: str | os.PathLike[str]) -> AbstractContextManager[Source]:
    if not is_postgres(os.fspath(location)):
        return open_file(Path(location))
    try:
        from eventpregel.integrations.langgraph_import.postgres import open_tables
    except ImportError as error:
        raise LogError(
            'Importing from PostgreSQL needs psycopg. Run: pip install "eventpregel[postgres]"'
        ) from error
    return open_tables(os.fspath(location))


def import_langgraph(
    source_path: str | os.PathLike[str],
    log: EventLog,
    *,
    graph: Any = None,
    force: bool = False,
    progress: Progress | None = None,
) -> ImportReport:
    """Bring the threads of a LangGraph saver into `log`, each whole or not at all.

    The source is a `SqliteSaver`'s file, or the `postgresql://` URL of a `PostgresSaver`'s
    database. It is not changed, and a thread that is already in the log is left as it is.

    Args:
        graph: The graph, compiled with eventpregel. Only threads with a `DeltaChannel`, a channel
            class of your own, a bare `Pregel` or a format from before LangGraph 0.4 need it.
            With it, a thread whose values do not fit their classes is
            listed now, and does not fail later.
        force: Also bring over the threads that were deleted from `log`.
        progress: Called after each new thread, with the number of its events.
    """
    if missing := [name for name in _NEEDS if find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"Importing from LangGraph needs {' and '.join(missing)}."
            " Run: pip install 'eventpregel[langgraph-import]'"
        )
    if not isinstance(log, EventLog):
        raise TypeError(f"import_langgraph writes to an EventLog(...), not to {log!r}.")
    program = program_of(adopted(graph))
    if graph is not None and program is None:
        raise TypeError(
            f"graph= takes a LangGraph graph or a compiled one of ours, not {graph!r:.80}."
        )
    report, repository = ImportReport(), repository_of(log)
    deletions = None if force else Deletions(repository.database)
    with open_source(source_path) as source:
        for thread in source.threads():
            try:
                notes = _import_thread(source, thread, repository, program, deletions, progress)
            except Uncarried as reason:
                notes = [f"the whole thread, as {str(reason).rstrip('.')}"]
            else:
                report.threads.append(thread)
            report.skipped.extend((thread, note) for note in notes)
        if items := source.stored_items():
            report.skipped.append((None, f"its store, which you can go on using. Items: {items}"))
    return report


def _import_thread(
    source: Source,
    thread: str,
    repository: ThreadRepository,
    program: Program | None,
    deletions: Deletions | None,
    progress: Progress | None,
) -> list[str]:
    try:
        name = thread_name(thread)
    except ValueError as error:
        raise Uncarried(error) from None
    try:
        lease = repository.database.lock(name)
    except ThreadBusyError:
        raise Uncarried("a thread of that name is running in the log") from None
    try:
        with EventLog() as scratch, closing(LogWriter(repository_of(scratch), name)) as writer:
            if repository.database.head(name) is not None:
                _check_same(source, thread, repository)
                return []
            if deletions and (erased := deletions.of(name)):
                raise Uncarried(
                    f"it was deleted from the log {erased[-1]}. Bring it back with force=True"
                )
            notes = _transcribe(source, thread, writer, program)
            rows = list(writer.repository.database.read(name, 0, None))
            is_due = snapshots.is_due(writer.projection, sum(len(row.payload) for row in rows), 0)
            batch = Batch(lease, rows, snapshots.take(writer.projection) if is_due else None)
            if repository.database.keys:
                with repository.database.transaction() as execute:
                    ends = [EventRef.of(rows[-1])]
                    copy_threads(writer.repository.database, ends, repository.database, execute)
            else:
                repository.committer.wait(repository.committer.enqueue(batch))
    finally:
        lease.release()
    if progress is not None:
        progress(len(rows))
    return notes


def _check_same(source: Source, thread: str, repository: ThreadRepository) -> None:
    _, first, _ = next(repository.scan(thread, 0, 0))
    about = first.outline.get(IMPORTED) if isinstance(first, GraphDeclared) else None
    if about is None:
        raise Uncarried("the log has another thread of that name")
    if about["fingerprint"] != source.fingerprint(thread):
        raise Uncarried(
            "it has changed in the source since it was imported. To import it again, first delete"
            " it from the log, then import with force=True"
        )


def _transcribe(
    source: Source, thread: str, writer: LogWriter, program: Program | None
) -> list[str]:
    from eventpregel.integrations.langgraph_import.event_writer import ThreadImport, write_thread
    from eventpregel.integrations.langgraph_import.history import SavedThread

    try:
        history = SavedThread(source, thread)
        job = ThreadImport(writer, history, program, source.fingerprint(thread))
        write_thread(job)
        if program is not None:
            _check_fit(writer.projection, program)
    except (UnstorableValueError, StoredTypeError) as error:
        raise Uncarried(f"of a value in it. {error}") from error
    except DAMAGE as error:
        raise Uncarried(f"its rows cannot be read ({error!r})") from error
    writer.commit()
    notes = list(history.notes)
    if unread := history.unread():
        notes.append(
            f"subgraph checkpoints that were rewound, or that no saved step leads to: {unread}"
        )
    return notes


def _check_fit(projection: Projection, program: Program) -> None:
    """Whether the graph's classes accept the values that a thread needs to go on.

    Raises `StoredTypeError` now, where the first run would. A class may yet be loaded later.
    """
    for ns, frame in projection.frames.items():
        codec = (locate(program, projection, ns) or program).codec
        for instance in _instances(list(_needed(frame))):
            if codec.class_named(instance["type"]):
                codec.decode(instance)


def _needed(frame: Frame) -> Iterator[Tree]:
    yield from frame.values.values()
    yield from (due.arg for due in frame.agenda)
    for task in frame.tasks.values():
        yield task.arg
        yield from (value for _, value in task.writes or ())
        yield from (list(route[2:]) for route in task.routes)
        if task.writes is None:
            yield from (question.answer for question in task.questions.values())


def _instances(tree: Tree) -> Iterator[Tree]:
    if type(tree) is dict and tree.get(TAG) in ("object", "enum"):
        yield tree
    elif type(tree) in (dict, list):
        for item in tree.values() if type(tree) is dict else tree:
            yield from _instances(item)
