"""The logged calls that an attempt has not come to, indexed so that thousands stay quick."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Final

from eventpregel.core.calls.decision import Call
from eventpregel.core.calls.identity import Redigest, digests_of, likeness
from eventpregel.core.projection import EffectRecord, Projection, Task

_SUBGRAPHS: Final = "subgraphs"


def records_of(task: Task, call: str) -> Iterable[EffectRecord]:
    """An effect's record, or the records of the changes that a subgraph call made."""
    return task.children[call].changes.values() if call in task.children else [task.effects[call]]


class Unclaimed:
    """The ids of effects and of subgraph calls, which are found by `records_of`. Oldest first."""

    def __init__(self, projection: Projection, task: Task, redigest: Redigest) -> None:
        self._projection, self._task, self._redigest = projection, task, redigest
        self._by_key: dict[Hashable, dict[str, None]] = {}
        self._keys_of: dict[str, set[Hashable]] = {}
        self._has_todays_digests = False  # They are slow to work out, and seldom needed.
        self.names: set[str] = set()
        """Of all effects that have been here. A call with another name needs no search."""
        if task.effects or task.children:
            self.add([*task.effects, *task.children])

    def add(self, calls: Collection[str]) -> None:
        """The index is built anew, to keep it in the order of the log."""
        wanted, self._by_key = {*calls, *self._keys_of}, {}
        for call in filter(wanted.__contains__, (*self._task.effects, *self._task.children)):
            self._keys_of[call] = self._keys(call)
            for key in self._keys_of[call]:
                self._by_key.setdefault(key, {})[call] = None

    def discard(self, call: str) -> None:
        for key in self._keys_of.pop(call, ()):
            del self._by_key[key][call]

    def _keys(self, call: str) -> set[Hashable]:
        keys: set[Hashable] = {_SUBGRAPHS} if call in self._task.children else set()
        for record in records_of(self._task, call):
            self.names.add(name := record.name)
            keys.add((name, record.edits != self._projection.edits))
            keys.add((name, record.digest))
            keys.add(alike := likeness(record, self._projection.counters))
            keys.add((*alike, record.job))
            if record.varies:
                keys.add((name, "varies"))
            if self._has_todays_digests:
                keys.add((name, self._redigest(record)))
        return keys

    def subgraphs(self) -> Collection[str]:
        return self._by_key.get(_SUBGRAPHS, ())

    def named(self, name: str, *, before_edit: bool) -> Collection[str]:
        """Those from before the last edit of the state, or else those since."""
        return self._by_key.get((name, before_edit), ())

    def varying(self, name: str) -> Collection[str]:
        """Those of which a person has accepted that they differ on every attempt."""
        return self._by_key.get((name, "varies"), ())

    def with_marks(self, call: Call, *, own_job_first: bool) -> Iterator[str]:
        """Those with the call's name, arguments, traits and hints."""
        alike = likeness(call, self._projection.counters)
        if own_job_first:
            yield from self._by_key.get((*alike, call.job), ())
        yield from self._by_key.get(alike, ())

    def with_args(self, call: Call) -> Iterator[str]:
        """Those that may have the call's name and arguments, the likeliest first."""
        yield from self._by_key.get((call.name, call.digest), ())
        if self.named(call.name, before_edit=False) or self.named(call.name, before_edit=True):
            if not self._has_todays_digests:
                self._has_todays_digests = True
                self.add(())
            for digest in digests_of(call):
                yield from self._by_key.get((call.name, digest), ())
