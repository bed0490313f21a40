"""New values for a thread: what a transform, `values` and `drop_keys` make of it.

A key's value may stand in more places than the state: in a subgraph, in a Send, or in the write of
a task that has finished. Left alone, such a copy would bring the old form back. So each is laid
over the state, converted with it, and read back.
"""

from collections.abc import Collection, Mapping
from typing import Any

from eventpregel.core.channels import LastValue
from eventpregel.core.commands import MISSING
from eventpregel.core.errors import did_you_mean
from eventpregel.core.ids import minter
from eventpregel.core.joins import is_join
from eventpregel.core.merging import describe
from eventpregel.core.projection import Frame, Projection
from eventpregel.core.renaming import rewrite_pending
from eventpregel.core.values.deltas import diff, same
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.migration.spec import Migration
from eventpregel.runtime.execution.changes import Problem
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.writes import encode

Trees = Mapping[str, Tree]


class Refused(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class NewValues:
    """`projection` has its new names already. Unless it `converts`, only lost keys are dropped."""

    def __init__(
        self,
        migration: Migration,
        projection: Projection,
        programs: Mapping[str, Program | None],
        *,
        converts: bool,
    ) -> None:
        self._migration, self._projection, self._programs = migration, projection, programs
        self._converts = converts
        self._state = _state_of(projection.root)
        self._outcome: Trees | None = None

    def changes(self, frame: Frame) -> dict[str, Any]:
        """The `values` and `pending` of the frame's entry in `graph_migrated`."""
        old = _state_of(frame)
        # A thread that has yet to apply its first input holds all that it has in that input.
        new = self._copy(old, frame.ns, is_state=True) if frame.versions else old
        values = {
            key: describe(old.get(key, MISSING), new.get(key, MISSING), (), compact=True)
            for key in {**old, **new}
            if not _is_kept(key, old, new) and (key in new or key in frame.versions)
        }
        for key in (key for key in values if key in new and key in frame.saved):
            summary = f"holds {key!r} in a channel that saves more than it shows"
            raise Refused(Problem("key", summary, "Leave it as it is, or drop it."))
        values |= {key: "clear" for key in frame.saved if self._is_dropped(key, frame.ns)}
        pending = {}

        def convert(place: str, tree: Tree) -> Tree:
            if not same(tree, changed := self._pending(frame, place, tree, values)):
                pending[place] = diff(tree, changed)
            return tree

        rewrite_pending(frame.copy(), convert)
        return {name: part for name, part in (("values", values), ("pending", pending)) if part}

    def _pending(self, frame: Frame, place: str, tree: Tree, changed: Collection[str]) -> Tree:
        kind, *path = place.split("/")
        if kind in ("writes", "escape"):
            is_leaving = (
                kind == "writes" and path[0] in frame.tasks and frame.tasks[path[0]].to_parent
            )
            ns = frame.caller[0] if is_leaving and frame.caller else frame.ns
            return self._writes(tree, ns, changed)
        if type(tree) is not dict or TAG in tree:
            return tree
        is_call = kind in ("input", "result")
        return self._copy(tree, frame.tasks[path[0]].children[path[1]].ns if is_call else frame.ns)

    def _copy(self, copy: Trees, ns: str, *, is_state: bool = False) -> dict[str, Tree]:
        """It gains the migration's new keys if it held a whole state, or has lost a key."""
        given, keys = {**self._state, **copy}, self._keys(ns)
        outcome = self._converted(given)
        new = {k: outcome[k] for k in copy if k in outcome and not self._is_dropped(k, ns)}
        written = (key for key in self._state if key in self._projection.root.versions)
        if is_state or len(new) < len(copy) or all(k in copy for k in written if k in keys):
            gained = (key for key in outcome if key in keys and not _is_kept(key, given, outcome))
            new |= {key: outcome[key] for key in gained}
        return new

    def _writes(self, writes: list[Any], ns: str, changed: Collection[str]) -> list[Any]:
        program = self._programs[ns]
        channels = program.topology.channels if program else {}
        plain = {k: tree for k, tree in writes if type(channels.get(k)) is LastValue}
        plain |= {k: tree for k, tree in writes if k not in channels and not is_join(k)}
        given = {**self._state, **plain}
        outcome = self._converted(given) if plain else given
        new = []
        for key, tree in writes:
            if key not in plain and not is_join(key):
                self._check_merged_write(key, tree, changed)
            if not self._is_dropped(key, ns) and (key in outcome or key not in plain):
                new.append([key, outcome[key] if key in plain else tree])
        # What follows from this write, where the state alone would have given something else.
        for key in (k for k in outcome if k not in plain and not _is_kept(k, given, outcome)):
            self._outcome = self._outcome or self._converted(self._state)
            if not _is_kept(key, self._outcome, outcome) and key in channels:
                if type(channels[key]) is not LastValue:
                    raise Refused(_unmergeable(key))
                new.append([key, outcome[key]])
        return new

    def _check_merged_write(self, key: str, tree: Tree, changed: Collection[str]) -> None:
        """A write to a reducer is no value of its key, so there is no telling what it should be."""
        if key in changed:
            raise Refused(_unmergeable(key))
        if type(tree) is type(self._state.get(key)) and self._migration.transform:
            given = {**self._state, key: tree}
            if not _is_kept(key, given, self._converted(given)):
                raise Refused(_unmergeable(key))

    def _keys(self, ns: str) -> Collection[str]:
        program = self._programs[ns]
        return program.writable - program.topology.untracked if program else ()

    def _is_dropped(self, key: str, ns: str) -> bool:
        """A subgraph that still has the key keeps its value. The root starts it anew."""
        program = self._programs[ns]
        is_gone = program is None or key not in program.topology.channels
        return key in self._migration.drop and (is_gone or (self._converts and not ns))

    def _converted(self, trees: Trees) -> Trees:
        migration = self._migration
        if not self._converts:
            return trees
        try:
            outcome = self._transformed(trees) if migration.transform else dict(trees)
            return outcome | {key: self._encoded(key, v) for key, v in migration.values.items()}
        except Exception as error:
            summary = f"makes the transform raise {type(error).__name__}"
            cure = "Mend the transform, and run the migration again under the same name."
            raise Refused(Problem("error", summary, cure, str(error))) from error

    def _transformed(self, trees: Trees) -> dict[str, Tree]:
        migration, codec = self._migration, self._migration.program.reading_codec
        assert migration.transform is not None
        state = {key: codec.decode(tree) for key, tree in trees.items()}
        # Decoding may add a class's new defaults, which is no change by the transform.
        untouched = {key: self._encoded(key, value) for key, value in state.items()}
        returned = migration.transform(state)
        if not isinstance(returned, Mapping | None):
            raise TypeError(f"It returned {returned!r:.80}, and not a dict of keys or None.")
        outcome = {k: self._encoded(k, value) for k, value in {**state, **(returned or {})}.items()}
        for key in outcome.keys() - trees.keys():
            if key not in (known := {k for each in migration.family for k in each.writable}):
                raise ValueError(f"The graph has no key {key!r}. {did_you_mean(key, known)}")
        return {k: trees[k] if _is_kept(k, untouched, outcome) else outcome[k] for k in outcome}

    def _encoded(self, key: str, value: Any) -> Tree:
        program = self._migration.program
        if reducer := program.topology.tree_reducers.get(key):  # Messages need ids.
            stem = f"{self._projection.seed}/{self._migration.name}/{key}"
            value = reducer.prepare(value, minter(stem))
        return encode(program.reading_codec, value, key, None)


def _state_of(frame: Frame) -> dict[str, Tree]:
    return {key: tree for key, tree in frame.values.items() if not is_join(key)}


def _is_kept(key: str, old: Trees, new: Trees) -> bool:
    return key in old and key in new and same(old[key], new[key])


def _unmergeable(key: str) -> Problem:
    return Problem(
        "key",
        f"has a write to {key!r} that its reducer has yet to merge",
        "Merge it with update_state(config, {}) under the old code, and migrate again.",
    )
