"""`check` and `migrate`: going through a log, one thread at a time."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property, partial
from typing import Any, Final

import attrs

from eventpregel.core.commands import START
from eventpregel.core.errors import CorruptLogError, ThreadBusyError, UnknownThreadError
from eventpregel.core.events import GraphMigrated
from eventpregel.core.joins import is_join
from eventpregel.core.projection import IMPORTED, Projection
from eventpregel.graph.arguments import as_names
from eventpregel.graph.calls import as_recorded
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.graph.subgraphs import ONLY_ASYNC
from eventpregel.log.checkpoints import ancestry
from eventpregel.log.database import Progress
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.metadata import encode_metadata
from eventpregel.log.queues import Queues
from eventpregel.log.records import thread_names
from eventpregel.log.repository import project
from eventpregel.log.writer import LogWriter
from eventpregel.migration.plan import Plan, places, plan
from eventpregel.migration.rehearsal import interrupted, rehearse
from eventpregel.migration.report import MigrationReport
from eventpregel.migration.spec import Migration, Transform
from eventpregel.runtime.bridge import adopted
from eventpregel.runtime.drivers.flows import adrive, drive, run_blocking
from eventpregel.runtime.execution.changes import Problem
from eventpregel.runtime.hooks import Config
from eventpregel.runtime.program import UNNAMED
from eventpregel.runtime.state.options import Options

Log = EventLog | str | os.PathLike[str] | None

_DEFAULT_NAMES: Final = (UNNAMED, "LangGraph")
_BUSY: Final = Problem("busy", "is running", "Let its run end, and migrate again.")
_QUEUED: Final = Problem(
    "busy", "has a run in its queue", "Let the old code finish it, or cancel it, and migrate again."
)


def check(
    graph: Any,
    log: Log = None,
    threads: Iterable[object] | None = None,
    *,
    allow_unchecked: bool = False,
    context: Any = None,
    config: Config | None = None,
    allow_hosts: Collection[str] = (),
    progress: Progress | None = None,
) -> MigrationReport:
    """Find the unfinished threads that `graph` could not continue. It writes nothing.

    Each interrupted node is run as far as it had got, with its finished calls served.

    Args:
        log: An `EventLog`, a path or a URL. By default, the graph's own.
        threads: By default, all of this graph's but the experiments.
        allow_unchecked: Pass a thread that could be checked only in part. It is still listed.
        context: As for `invoke`, like `config` and `allow_hosts`.
        progress: Called with 1 for each thread.
    """
    compiled = _compiled(graph)
    options = compiled._options(config, {"context": context, "allow_hosts": allow_hosts})
    with _opened(compiled, log, readonly=True) as opened:
        migration = Migration(compiled._program)
        walk = _Walk(migration, opened, threads, options, "check", allow_unchecked)
        return walk.run(progress)


def migrate(
    graph: Any,
    log: Log = None,
    threads: Iterable[object] | None = None,
    *,
    rename_nodes: Mapping[str, str] | None = None,
    rename_keys: Mapping[str, str] | None = None,
    rename_effects: Mapping[str, str] | None = None,
    values: Mapping[str, Any] | None = None,
    drop_keys: Collection[str] = (),
    transform: Transform | None = None,
    name: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    actor: str | None = None,
    allow_unchecked: bool = False,
    context: Any = None,
    config: Config | None = None,
    allow_hosts: Collection[str] = (),
    progress: Progress | None = None,
) -> MigrationReport:
    """Bring threads up to `graph`, by appending an event to each. It is safe to run again.

    A thread that `check` would still find fault with is reported, and left as it was.

    Args:
        rename_nodes: From old names to new ones, like `rename_keys` and `rename_effects`.
        values: New values by key, which replace the old ones without a reducer.
        drop_keys: Keys whose values are to go.
        transform: Given the state as a dict, under the new names, returns the keys to replace.
            It must be pure, since it is also called for a subgraph's or a Send's copy of a key.
        name: No thread has its values changed twice under one name. A `transform` needs one.
        dry_run: Report what would happen, and write nothing.
        force: Migrate a thread in spite of its problems, unless it would lose a node or a key.
        actor: Who is doing this, for the record.

    The other arguments are those of `check`.
    """
    compiled = _compiled(graph)
    options = compiled._options(config, {"context": context, "allow_hosts": allow_hosts})
    renames = (dict(each or {}) for each in (rename_nodes, rename_keys, rename_effects))
    nodes, keys, effects = renames
    migration = Migration(
        compiled._program, nodes, keys, effects, values or {}, as_names(drop_keys), transform, name
    )
    if not (nodes or keys or effects or values or drop_keys or transform):
        raise ValueError("The migration changes nothing. Say what to rename, set or drop.")
    with _opened(compiled, log, readonly=dry_run) as opened:
        action = "dry run" if dry_run else "migrate"
        walk = _Walk(migration, opened, threads, options, action, allow_unchecked, force, actor)
        migration.validate(walk.is_hidden)
        return walk.run(progress)


def _compiled(graph: Any) -> CompiledGraph:
    if not isinstance(compiled := adopted(graph), CompiledGraph):
        raise TypeError(f"The first argument is the new graph, compiled, and not {graph!r:.80}.")
    return compiled


def _opened(graph: CompiledGraph, log: Log, *, readonly: bool) -> AbstractContextManager[EventLog]:
    given = graph.checkpointer if log is None else log
    if isinstance(given, EventLog):
        return nullcontext(given)
    if not isinstance(given, str | os.PathLike):
        raise ValueError("The graph has no log. Give one: an EventLog, a path or a URL.")
    if not readonly:
        EventLog(given, readonly=True).close()  # A mistyped path must not become a new log.
    return EventLog(given, readonly=readonly)


class _Walk:
    def __init__(
        self,
        migration: Migration,
        log: EventLog,
        threads: Iterable[object] | None,
        options: Options,
        action: str,
        allow_unchecked: bool,
        force: bool = False,
        actor: str | None = None,
    ) -> None:
        self._migration, self._repository, self._options = migration, repository_of(log), options
        self._report, self._force = MigrationReport(action), force
        self._allowed = {"unchecked"} if allow_unchecked else set()
        self._metadata = encode_metadata(
            {"actor": actor} if actor else None, migration.program.codec
        )
        self._queues = Queues(self._repository)
        self._named: list[str] | None = None
        if threads is not None:  # A name that is wrong must not stop it halfway.
            self._named = [self._repository.locate(name).thread for name in thread_names(threads)]

    def _names(self) -> Iterable[str]:
        return self._repository.database.threads() if self._named is None else self._named

    def is_hidden(self, what: str, name: str) -> bool:
        return any(
            place.program is None and name in place.old.outline[f"{what}s"]
            for thread in self._names()
            for place in places(self._migration, project(self._repository, thread))
        )

    def run(self, progress: Progress | None) -> MigrationReport:
        for thread in self._names():
            try:
                self._visit(project(self._repository, thread))
            except UnknownThreadError:
                pass  # It was deleted since it was listed.
            except CorruptLogError as error:  # One damaged thread must not hold up the others.
                damage = Problem("error", "is damaged", "Run `eventpregel verify`.", str(error))
                self._block(thread, [damage])
            if progress:
                progress(1)
        return self._report

    def _visit(self, before: Projection) -> None:
        report, thread = self._report, before.thread
        if report.action == "check" and not before.root.has_work():
            return
        if self._named is None and (before.is_experiment or not self._is_ours(before)):
            name = before.graphs[before.root.graph].outline["name"]
            report.skipped["experiments" if before.is_experiment else f"of the graph {name!r}"] += 1
            return
        report.threads += 1
        report.unfinished += before.root.has_work()
        is_new = self._is_new(before)
        planned = plan(self._migration, before, is_new=is_new)
        problems = planned.problems or self._rehearse(planned.after)
        # A plan that was refused, as when the transform raises, has nothing to force.
        is_forced = self._force and planned.after is not before
        is_forced = is_forced and all(each.kind not in ("node", "key") for each in problems)
        if not is_forced and any(each.kind not in self._allowed for each in problems):
            self._block(thread, problems)
        elif planned.events and self._queues.read(thread).open:
            self._block(thread, [_QUEUED])
        elif planned.events and report.action == "migrate" and not self._append(before, planned):
            self._block(thread, [_BUSY])
        else:
            report.note(thread, problems)
            if planned.events:
                report.migrated.add(thread)
                report.changes.update(list(dict.fromkeys(_changes(planned))))
            elif self._migration.name in before.migrations:
                report.earlier += 1
            elif is_new:
                report.new += 1

    def _block(self, thread: str, problems: list[Problem]) -> None:
        self._report.blocked += 1
        self._report.note(thread, problems)

    def _is_ours(self, thread: Projection) -> bool:
        """By the graph's name or, where either has none of its own, by what the two share."""
        migration, theirs = self._migration, thread.graphs[thread.root.graph].outline
        program = migration.program
        names = program.name, migration.name_of(theirs)
        if IMPORTED not in theirs and not any(name in _DEFAULT_NAMES for name in names):
            return len(set(names)) == 1
        new = migration.renames(theirs, program)
        shares_node = any(
            new.node(node) in program.nodes for node in theirs["nodes"] if node != START
        )
        # An import knows only the keys that held a value.
        shares_key = IMPORTED in theirs or any(
            new.key(k) in program.writable for k in theirs["keys"]
        )
        # Better a false alarm than a thread that is passed over and then cannot go on.
        return shares_node or (shares_key and thread.root.has_work())

    def _is_new(self, thread: Projection) -> bool:
        """Whether the new code began it, so that its values are in the new form already.

        It must have had today's shape throughout. If a rename shows that shape to be new, that is
        enough. Otherwise it must also have begun after this migration first ran.
        """
        migration = self._migration
        program, shapes = migration.program, {next(iter(thread.graphs)), thread.root.graph}
        if not migration.changes_values or shapes != {program.declaration.graph}:
            return False
        if migration.nodes_in(program) or migration.keys_in(program):
            return True
        if (first := self._first_applied) is None:
            return False
        *_, origin = ancestry(self._repository, thread.thread)  # A fork is as old as its source.
        return self._repository.locate(origin.thread, 0).at > first

    @cached_property
    def _first_applied(self) -> str | None:
        """When this migration was first made in any thread."""
        repository, database = self._repository, self._repository.database
        rows = (
            r for name in database.threads() for r in database.read(name, kind=GraphMigrated.kind)
        )
        name = self._migration.name
        return min(
            (r.at for r in rows if getattr(repository.body(r), "name", "") == name), default=None
        )

    def _rehearse(self, thread: Projection) -> list[Problem]:
        if not interrupted(thread):
            return []
        program = self._migration.program
        own = {"thread_id": thread.thread}
        config = as_recorded(program, thread.root.metadata, None, self._options.config, own)
        flow = partial(rehearse, program, attrs.evolve(self._options, config=config), thread)
        if not any(each.needs_loop for each in self._migration.family):
            problems = drive(flow(is_async=False))
            if not any(ONLY_ASYNC in each.summary for each in problems):
                return problems
        return run_blocking(adrive(flow(is_async=True)))

    def _append(self, before: Projection, planned: Plan) -> bool:
        """In one commit. False if the thread is running, or has moved on since it was planned."""
        try:
            writer = LogWriter(self._repository, before.thread)
        except ThreadBusyError:
            return False
        with closing(writer):
            if writer.projection.hash != before.hash:
                return False
            for event in planned.events:
                if isinstance(event, GraphMigrated):
                    event = attrs.evolve(event, metadata=self._metadata)
                writer.append(event)
            writer.commit()
            return True


def _changes(planned: Plan) -> Iterator[str]:
    event = planned.events[-1]
    assert isinstance(event, GraphMigrated)
    for entry in event.frames:
        yield from (f"node {old} → {new}" for old, new in entry.get("nodes", {}).items())
        yield from (f"key {o} → {n}" for o, n in entry.get("keys", {}).items() if not is_join(o))
        for key, change in entry.get("values", {}).items():
            yield f"{'drop' if change == 'clear' else 'set'} {key}"
    yield from (f"effect {old} → {new}" for old, new in event.effects.items())
