"""`get_state` and `get_state_history`: readings of the log that take no lock."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import attrs

from eventpregel.core import structs
from eventpregel.core.projection import Projection
from eventpregel.core.values.trees import Codec
from eventpregel.log import checkpoints
from eventpregel.log.repository import ThreadRepository
from eventpregel.runtime.program import Program
from eventpregel.runtime.views.snapshots import (
    SnapshotBuilder,
    StateSnapshot,
    config_of,
    empty_snapshot,
)


@structs.frozen
class History:
    repository: ThreadRepository
    name: str
    locate: Callable[[Projection, str], Program | None]
    """The program that runs a namespace, if it can be found."""
    fallback: Codec

    def _viewer(
        self, projection: Projection, ns: str, *, subgraphs: bool = False
    ) -> SnapshotBuilder:
        program = self.locate(projection, ns)
        viewer = SnapshotBuilder(
            self.name, program, program.reading_codec if program else self.fallback
        )
        if not subgraphs:
            return viewer

        def nested(config: dict[str, Any]) -> StateSnapshot:
            return self.state(config["configurable"]["checkpoint_ns"], None, subgraphs=True)

        return attrs.evolve(viewer, subgraph=nested)

    def state(self, ns: str, wanted: object, *, subgraphs: bool) -> StateSnapshot:
        projection = self.repository.latest(self.name).projection
        viewer, frame = self._viewer(projection, ns, subgraphs=subgraphs), projection.frames.get(ns)
        if frame is not None and checkpoints.is_newest(projection, ns, wanted):
            return viewer.latest(projection, frame, preview=False)
        if wanted is not None:
            place = checkpoints.find(self.repository, self.name, ns, wanted)
        elif frame is not None and frame.graph:
            return viewer.latest(projection, frame, preview=True)
        elif found := next(checkpoints.places(self.repository, self.name, ns), None):
            place = found
        else:
            return empty_snapshot(config_of(self.name, ns))
        return self._view(
            viewer, projection, next(checkpoints.read(self.repository, ns, iter([place])))
        )

    def _view(
        self, viewer: SnapshotBuilder, projection: Projection, past: checkpoints.HistoricCheckpoint
    ) -> StateSnapshot:
        frame = projection.frames.get(past.frame.ns)
        if frame is not None and frame.checkpoint == past.frame.checkpoint:
            return viewer.latest(projection, frame, preview=False)
        return viewer.past(past)

    def checkpoints(
        self, ns: str, only: object, before: object, where: Mapping[str, Any], limit: int | None
    ) -> Iterator[StateSnapshot]:
        """Newest first, over every branch of the thread."""
        repository, projection = self.repository, self.repository.latest(self.name).projection
        viewer = self._viewer(projection, ns)
        if only is not None:
            places = iter([checkpoints.find(repository, self.name, ns, only)])
        else:
            end = None if before is None else checkpoints.find(repository, self.name, ns, before)
            places = checkpoints.places(repository, self.name, ns, end)
        found = checkpoints.read(repository, ns, places if where else islice(places, limit))

        def matches(past: checkpoints.HistoricCheckpoint) -> bool:
            metadata = viewer.metadata(past.frame) or {}
            return all(metadata.get(key) == value for key, value in where.items())

        for past in islice(filter(matches, found) if where else found, limit):
            yield self._view(viewer, projection, past)
