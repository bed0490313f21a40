"""All that a recorder needs to know of the attempt that it serves."""

from typing import NamedTuple

from eventpregel.core.projection import Task
from eventpregel.core.values.trees import Codec
from eventpregel.log.writer import Writer
from eventpregel.runtime.program import Program
from eventpregel.runtime.recording.forks import Fork
from eventpregel.runtime.recording.protocol import Recorder


class Site(NamedTuple):
    writer: Writer
    codec: Codec
    program: Program
    ns: str
    step: int
    task: Task
    attempt: int
    fork: Fork | None
    is_hosted: bool  # in a subgraph that keeps no log
    outer: Recorder | None  # of the task that called its subgraph

    @property
    def place(self) -> tuple[str, int, str, str]:
        """The first four fields of each event of its task."""
        return self.ns, self.step, self.task.id, self.task.node
