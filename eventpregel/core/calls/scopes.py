"""How the scopes of one task nest.

The node's own scope is "", and the scope inside an effect is that call's id. A scope with a slash
is a task of a subgraph that keeps no log, and starts with the scope that called the subgraph.
"""

from collections.abc import Collection, Iterator

from eventpregel.core.projection import Task


def outwards(task: Task, scope: str) -> Iterator[str]:
    """A scope, and then each one around it."""
    yield scope
    while "/" in scope or scope in task.effects:
        scope = scope.partition("/")[0] if "/" in scope else task.effects[scope].scope
        yield scope


def is_inside(task: Task, scope: str, scopes: Collection[str]) -> bool:
    """Whether `scope` is one of `scopes`, or lies within one."""
    return any(each in scopes for each in outwards(task, scope))


def calls_around(task: Task, scope: str) -> Iterator[str]:
    """The effects within which `scope` lies, from the inside out."""
    return (each for each in outwards(task, scope) if each in task.effects)
