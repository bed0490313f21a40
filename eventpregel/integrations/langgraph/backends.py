"""deepagents' backends, which reach files and sandboxes, as effects.

Its middleware uses them outside any tool: to read its memory, and to put away a summarized history
or a large result. Unrecorded, a replay would read today's files and write them again.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Final

from eventpregel.runtime.calls.effects import effect, recording_scope

_READS: Final = ("ls", "read", "grep", "glob", "download_files")
_CHANGES: Final = ("write", "edit", "delete", "upload_files", "execute")
_THROUGH_THE_ENGINE: Final = ("StateBackend", "StoreBackend", "CompositeBackend")
_MARK: Final = "_eventpregel_recorded"


def record_backends() -> None:
    """Those whose classes are defined by now, the user's own included."""
    if (backends := sys.modules.get("deepagents.backends")) is None:
        return
    # These only use the state, the store or other backends, all of which are logged.
    logged = tuple(getattr(backends, name) for name in _THROUGH_THE_ENGINE)
    classes = backends.BackendProtocol.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
        for action in () if issubclass(cls, logged) else (*_READS, *_CHANGES):
            for name in (action, f"a{action}"):
                method = vars(cls).get(name)
                if inspect.isfunction(method) and not hasattr(method, _MARK):
                    setattr(cls, name, _recorded(method, action))


def _recorded(method: Callable[..., Any], action: str) -> Callable[..., Any]:
    # A backend's folder differs from machine to machine, and a recording must replay on any.
    as_effect = effect(
        method, name=f"backend.{action}", ignore=["self"], read_only=action in _READS
    )

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        scope = recording_scope()
        is_covered = scope is None or scope.idempotency_key is not None  # as by a tool's effect
        return (method if is_covered else as_effect)(*args, **kwargs)

    setattr(call, _MARK, True)
    return call
