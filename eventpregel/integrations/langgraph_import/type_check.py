"""Whether the graph's classes accept the values that a thread needs to go on."""

from collections.abc import Iterator

from eventpregel.core.projection import Frame, Projection
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.graph.subgraphs import locate
from eventpregel.runtime.program import Program


def check_fit(projection: Projection, program: Program) -> None:
    """Raises `StoredTypeError` now, where the first run would. A class may yet be loaded later."""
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
