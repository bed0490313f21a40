"""`get_state` and `get_state_history`: readings of the log that take no lock."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import attrs

from eventpregel.core.projection import Projection
from eventpregel.core.trees import Codec
from eventpregel.log import checkpoints
from eventpregel.log.ledger import Ledger
from eventpregel.runtime.program import Program
from eventpregel.runtime.views import StateSnapshot, Viewer, config_of, empty_snapshot


@attrs.frozen
class History:
    ledger: Ledger
    name: str
    locate: Callable[[Projection, str], Program | None]
    """The program that runs a namespace, if it can be found."""
    fallback: Codec

    def _viewer(self, thread: Projection, ns: str, *, subgraphs: bool = False) -> Viewer:
        program = self.locate(thread, ns)
        viewer = Viewer(self.name, program, program.reading_codec if program else self.fallback)
        if not subgraphs:
            return viewer

        def nested(config: dict[str, Any]) -> StateSnapshot:
            return self.state(config["configurable"]["checkpoint_ns"], None, subgraphs=True)

        return attrs.evolve(viewer, subgraph=nested)

    def state(self, ns: str, wanted: object, *, subgraphs: bool) -> StateSnapshot:
        thread = self.ledger.latest(self.name).thread
        viewer, frame = self._viewer(thread, ns, subgraphs=subgraphs), thread.frames.get(ns)
        if wanted is not None:
            place = checkpoints.find(self.ledger, self.name, ns, wanted)
        elif frame is not None and frame.graph:
            return viewer.latest(thread, frame, preview=True)
        elif found := next(checkpoints.places(self.ledger, self.name, ns), None):
            place = found
        else:
            return empty_snapshot(config_of(self.name, ns))
        return self._view(viewer, thread, next(checkpoints.read(self.ledger, ns, iter([place]))))

    def _view(self, viewer: Viewer, thread: Projection, past: checkpoints.Past) -> StateSnapshot:
        frame = thread.frames.get(past.frame.ns)
        if frame is not None and frame.checkpoint == past.frame.checkpoint:
            return viewer.latest(thread, frame, preview=False)
        return viewer.past(past)

    def checkpoints(
        self, ns: str, only: object, before: object, where: Mapping[str, Any], limit: int | None
    ) -> Iterator[StateSnapshot]:
        """Newest first, over every branch of the thread."""
        ledger, thread = self.ledger, self.ledger.latest(self.name).thread
        viewer = self._viewer(thread, ns)
        if only is not None:
            places = iter([checkpoints.find(ledger, self.name, ns, only)])
        else:
            end = None if before is None else checkpoints.find(ledger, self.name, ns, before)
            places = checkpoints.places(ledger, self.name, ns, end)
        found = checkpoints.read(ledger, ns, places if where else islice(places, limit))

        def matches(past: checkpoints.Past) -> bool:
            metadata = viewer.metadata(past.frame) or {}
            return all(metadata.get(key) == value for key, value in where.items())

        for past in islice(filter(matches, found) if where else found, limit):
            yield self._view(viewer, thread, past)
